//! Sums, products and extremes along one dim.

use tensorjack::op::{Extreme, ReduceOp};
use tensorjack::{DType, Layout, Result};

use super::lanes::{Lane, Lanes};
use super::rows::{Reader, Rows, RowsKind};
use super::with_size;
use crate::device::{Array, Gpu, Kernel};
use crate::ir::{Input, Output, Value, Var, parameter, uint, when};
use crate::numeric::{encode, ordered, size, working_type};

pub(crate) fn reduce(gpu: &Gpu, x: &Array, op: ReduceOp, dim: usize) -> Result<Array> {
    let result = match op {
        ReduceOp::Sum | ReduceOp::Prod => fold(gpu, x, dim, op == ReduceOp::Prod, x.dtype)?,
        ReduceOp::Max => search(gpu, x, dim, Extreme::Max, Wanted::Value)?,
        ReduceOp::Min => search(gpu, x, dim, Extreme::Min, Wanted::Value)?,
    };
    Ok(result.viewed(Layout::dense(&with_size(x.shape(), dim, 1))))
}

pub(crate) fn arg_reduce(gpu: &Gpu, x: &Array, op: Extreme, dim: usize) -> Result<Array> {
    search(gpu, x, dim, op, Wanted::Position(None))
}

fn share(gpu: &Gpu, rows: &Rows<'_>) -> Lanes {
    Lanes::new(
        gpu,
        rows.count() / rows.kind().abreast as usize,
        rows.len / rows.kind().run as usize,
        rows.is_contiguous(),
    )
}

/// The array for a kernel's `[splits, rows]` of results. Parts keep the working precision.
pub(super) fn parts(gpu: &Gpu, splits: usize, rows: usize, dtype: DType) -> Result<Array> {
    gpu.empty(
        &[splits, rows],
        if splits > 1 {
            dtype.accumulator()
        } else {
            dtype
        },
    )
}

/// The sums of what a kernel wrote to [`parts`].
pub(super) fn add_parts(gpu: &Gpu, parts: Array, dtype: DType) -> Result<Array> {
    if parts.shape()[0] > 1 {
        fold(gpu, &parts, 0, false, dtype)
    } else {
        Ok(parts)
    }
}

fn fold(gpu: &Gpu, x: &Array, dim: usize, multiplies: bool, dtype: DType) -> Result<Array> {
    let rows = Rows::along(x, dim).in_runs(4).four_abreast();
    let lanes = share(gpu, &rows);
    let result = parts(gpu, lanes.splits, rows.count(), dtype)?;
    let mut arguments = lanes.arguments();
    rows.add_to(&mut arguments);
    arguments.buffer(&result.memory);
    gpu.launch(
        Fold {
            x: rows.kind(),
            multiplies,
            result: result.dtype,
        },
        arguments,
    )?;
    if lanes.splits > 1 {
        fold(gpu, &result, 0, multiplies, dtype)
    } else {
        Ok(result)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Fold {
    x: RowsKind,
    multiplies: bool,
    result: DType,
}

impl Kernel for Fold {
    const NAME: &'static str = "fold";

    fn write(&self) {
        let (lane, x, RowsKind { run, abreast, .. }) = (Lane::new(), Reader::new(self.x), self.x);
        let result = Output::in_runs(size(self.result), abreast);
        let join = |a: Value, b: Value| if self.multiplies { a * b } else { a + b };
        let neutral = Value::constant(working_type(self.result), self.multiplies.into());
        let totals: Vec<_> = (0..abreast).map(|_| Var::new(neutral)).collect();
        let row = x.row(lane.row * abreast);
        lane.for_each_item(|item| {
            let numbers = row.numbers(item * run, run);
            for (total, run) in totals.iter().zip(numbers.chunks(run as usize)) {
                let joined = run[1..].iter().copied().fold(run[0], join);
                total.set(join(total.get(), joined));
            }
        });
        lane.combine(&totals, |ours, theirs| {
            ours.iter().zip(theirs).map(|(&a, &b)| join(a, b)).collect()
        });
        when(lane.leads, || {
            let bits: Vec<_> = totals
                .iter()
                .map(|total| encode(self.result, total.get()))
                .collect();
            result.store_run(lane.job * abreast, &bits);
        });
    }
}

#[derive(Clone, Copy)]
enum Wanted<'a> {
    Value,
    /// When the elements are the extremes of parts, this tells where each was found.
    Position(Option<&'a Array>),
}

fn search(gpu: &Gpu, x: &Array, dim: usize, op: Extreme, wanted: Wanted<'_>) -> Result<Array> {
    let rows = Rows::along(x, dim).in_runs(4);
    let lanes = share(gpu, &rows);
    let shape = [lanes.splits, rows.count()];
    let (gives_position, origins) = match wanted {
        Wanted::Value => (false, None),
        Wanted::Position(origins) => (true, origins),
    };
    let values = (!gives_position || lanes.splits > 1)
        .then(|| gpu.empty(&shape, x.dtype))
        .transpose()?;
    let positions = gives_position
        .then(|| gpu.empty(&shape, DType::U32))
        .transpose()?;

    let mut arguments = lanes.arguments();
    rows.add_to(&mut arguments);
    arguments.sizes([rows.count()]);
    for array in [values.as_ref(), origins, positions.as_ref()]
        .into_iter()
        .flatten()
    {
        arguments.buffer(&array.memory);
    }
    let kernel = Search {
        x: rows.kind(),
        op,
        gives_value: values.is_some(),
        has_origins: origins.is_some(),
        gives_position,
    };
    gpu.launch(kernel, arguments)?;

    match (values, positions) {
        (Some(values), None) if lanes.splits > 1 => search(gpu, &values, 0, op, Wanted::Value),
        (Some(values), Some(positions)) => {
            search(gpu, &values, 0, op, Wanted::Position(Some(&positions)))
        }
        (values, positions) => Ok(values.or(positions).expect("one of the two is wanted")),
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Search {
    x: RowsKind,
    op: Extreme,
    gives_value: bool,
    has_origins: bool,
    gives_position: bool,
}

impl Kernel for Search {
    const NAME: &'static str = "search";

    fn write(&self) {
        let (lane, x, rows) = (Lane::new(), Reader::new(self.x), parameter());
        let (row, run, dtype) = (x.row(lane.row), self.x.run, self.x.dtype());
        // A candidate is a key, the element, and its position if that is wanted. NaN has the largest
        // key at either end.
        let parts = if self.gives_position { 3 } else { 2 };
        let better = |a: &[Value], b: &[Value]| -> Vec<Value> {
            let keeps_a = if self.gives_position {
                a[0].gt(b[0]) | (a[0].eq(b[0]) & a[2].lt(b[2]))
            } else {
                b[0].le(a[0])
            };
            a.iter()
                .zip(b)
                .map(|(&a, &b)| keeps_a.select(a, b))
                .collect()
        };
        let key = |bits: Value| match (self.op, ordered(dtype, bits)) {
            (Extreme::Max, order) => order.key,
            (Extreme::Min, order) => order.is_nan.select(order.key, !order.key),
        };
        // Until a lane has met an element, it holds the row's first, which changes nothing.
        let first = row.bits(uint(0), run)[0];
        let best: Vec<_> = [key(first), first, uint(0)]
            .into_iter()
            .take(parts)
            .map(Var::new)
            .collect();
        lane.for_each_item(|item| {
            for (bits, i) in row.bits(item * run, run).into_iter().zip(0..) {
                let held: Vec<_> = best.iter().map(|part| part.get()).collect();
                let winner = better(&held, &[key(bits), bits, item * run + i]);
                best.iter()
                    .zip(winner)
                    .for_each(|(part, value)| part.set(value));
            }
        });
        lane.combine(&best, better);

        when(lane.leads, || {
            if self.gives_value {
                Output::new(size(dtype)).store(lane.job, best[1].get());
            }
            if let Some(position) = best.get(2).map(|position| position.get()) {
                let position = if self.has_origins {
                    Input::new(4).load(position * rows + lane.row)
                } else {
                    position
                };
                Output::new(4).store(lane.job, position);
            }
        });
    }
}
