//! Sums, products and extremes along one dim.

use tensorjack::op::{Extreme, ReduceOp};
use tensorjack::{DType, Result};

use super::partition::{RowPartition, RowThread};
use super::rows::{Reader, Rows, RowsKind};
use crate::device::{Array, Gpu, Kernel};
use crate::fusion::{Code, Fused, Program, Source, View};
use crate::ir::{Input, Value, Var, parameter, uint, when};
use crate::numeric::{encode, ordered, working_type};

pub(crate) struct Reduce {
    pub(super) x: Source,
    op: ReduceOp,
    dim: usize,
}

impl Reduce {
    pub(crate) fn new(gpu: &Gpu, x: &View, op: ReduceOp, dim: usize) -> Result<Reduce> {
        let x = x.source(gpu, 1)?;
        Ok(Reduce { x, op, dim })
    }

    pub(super) fn count(&self) -> usize {
        self.x.layout.numel() / self.x.shape()[self.dim]
    }

    pub(super) fn launch(&self, gpu: &Gpu, epilogue: &Fused) -> Result<()> {
        let rows = Rows::along(&self.x, self.dim);
        match self.op {
            ReduceOp::Sum => fold(gpu, rows, false, self.x.dtype, epilogue),
            ReduceOp::Prod => fold(gpu, rows, true, self.x.dtype, epilogue),
            ReduceOp::Max => search(gpu, rows, Extreme::Max, Wanted::Value, epilogue),
            ReduceOp::Min => search(gpu, rows, Extreme::Min, Wanted::Value, epilogue),
        }
    }
}

pub(crate) fn arg_reduce(gpu: &Gpu, x: &View, op: Extreme, dim: usize) -> Result<Array> {
    let x = x.source(gpu, 1)?;
    let rows = Rows::along(&x, dim);
    let result = gpu.empty(&[rows.count()], DType::U32)?;
    search(
        gpu,
        rows,
        op,
        Wanted::Position(None),
        &Fused::storing(&result),
    )?;
    Ok(result)
}

fn share(gpu: &Gpu, rows: &Rows<'_>) -> RowPartition {
    RowPartition::new(
        gpu,
        rows.count() / rows.kind().rows_per_load as usize,
        rows.len / rows.kind().run as usize,
        rows.is_contiguous(),
    )
}

/// Has `launch` give `[splits, count]` results in some dtype to some epilogue, and sees to it that
/// their sums, or products, reach `epilogue` in `dtype`. Parts keep the working precision.
pub(super) fn in_parts(
    gpu: &Gpu,
    (splits, multiplies): (usize, bool),
    (dtype, epilogue): (DType, &Fused),
    launch: impl FnOnce(DType, &Fused) -> Result<()>,
) -> Result<()> {
    if splits == 1 {
        return launch(dtype, epilogue);
    }
    let parts = parts(gpu, splits, epilogue.count, dtype)?;
    launch(parts.dtype, &Fused::storing(&parts))?;
    fold(gpu, Rows::along(&parts, 0), multiplies, dtype, epilogue)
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
    if parts.shape()[0] == 1 {
        return Ok(parts);
    }
    let sums = gpu.empty(&parts.shape()[1..], dtype)?;
    fold(
        gpu,
        Rows::along(&parts, 0),
        false,
        dtype,
        &Fused::storing(&sums),
    )?;
    Ok(sums)
}

fn fold(gpu: &Gpu, rows: Rows<'_>, multiplies: bool, dtype: DType, epilogue: &Fused) -> Result<()> {
    let rows = rows.in_runs(4).four_rows_per_load(epilogue.count);
    let lanes = share(gpu, &rows);
    in_parts(
        gpu,
        (lanes.splits, multiplies),
        (dtype, epilogue),
        |result, epilogue| {
            let mut arguments = lanes.arguments();
            rows.add_to(&mut arguments);
            let kernel = Fold {
                x: rows.kind(),
                multiplies,
                result,
                epilogue: epilogue.add_to(&mut arguments),
            };
            gpu.launch(kernel, arguments)
        },
    )
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Fold {
    x: RowsKind,
    multiplies: bool,
    result: DType,
    epilogue: Program,
}

impl Kernel for Fold {
    const NAME: &'static str = "fold";

    fn write(&self) {
        let (
            lane,
            x,
            RowsKind {
                run, rows_per_load, ..
            },
        ) = (RowThread::new(), Reader::new(self.x), self.x);
        let epilogue = Code::new(self.epilogue, rows_per_load);
        let join = |a: Value, b: Value| if self.multiplies { a * b } else { a + b };
        let neutral = Value::constant(working_type(self.result), self.multiplies.into());
        let totals: Vec<_> = (0..rows_per_load).map(|_| Var::new(neutral)).collect();
        let row = x.row(lane.row * rows_per_load);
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
            epilogue.store(lane.job * rows_per_load, &bits);
        });
    }
}

#[derive(Clone, Copy)]
enum Wanted<'a> {
    Value,
    /// When the elements are the extremes of parts, this tells where each was found.
    Position(Option<&'a Array>),
}

fn search(
    gpu: &Gpu,
    rows: Rows<'_>,
    op: Extreme,
    wanted: Wanted<'_>,
    epilogue: &Fused,
) -> Result<()> {
    let rows = rows.in_runs(4);
    let lanes = share(gpu, &rows);
    let (gives_position, origins) = match wanted {
        Wanted::Value => (false, None),
        Wanted::Position(origins) => (true, origins),
    };
    let launch = |values: Option<&Fused>, positions: Option<&Fused>| {
        let mut arguments = lanes.arguments();
        rows.add_to(&mut arguments);
        let kernel = Search {
            x: rows.kind(),
            op,
            values: values.map(|it| it.add_to(&mut arguments)),
            positions: positions.map(|it| it.add_to(&mut arguments)),
            has_origins: origins.is_some(),
        };
        arguments.sizes([rows.count()]);
        origins.inspect(|origins| arguments.buffer(&origins.memory));
        gpu.launch(kernel, arguments)
    };
    match (lanes.splits, gives_position) {
        (1, false) => launch(Some(epilogue), None),
        (1, true) => launch(None, Some(epilogue)),
        (splits, _) => {
            let parts = |dtype| gpu.empty(&[splits, rows.count()], dtype);
            let values = parts(rows.kind().dtype())?;
            let positions = gives_position.then(|| parts(DType::U32)).transpose()?;
            let storing = positions.as_ref().map(Fused::storing);
            launch(Some(&Fused::storing(&values)), storing.as_ref())?;
            let wanted = match &positions {
                Some(positions) => Wanted::Position(Some(positions)),
                None => Wanted::Value,
            };
            search(gpu, Rows::along(&values, 0), op, wanted, epilogue)
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Search {
    x: RowsKind,
    op: Extreme,
    values: Option<Program>,
    positions: Option<Program>,
    has_origins: bool,
}

impl Kernel for Search {
    const NAME: &'static str = "search";

    fn write(&self) {
        let (lane, x) = (RowThread::new(), Reader::new(self.x));
        let [values, positions] = [self.values, self.positions].map(|it| Some(Code::new(it?, 1)));
        let rows = parameter();
        let (row, run, dtype) = (x.row(lane.row), self.x.run, self.x.dtype());
        // A candidate is a key, the element, and its position if that is wanted. NaN has the largest
        // key at either end.
        let parts = if positions.is_some() { 3 } else { 2 };
        let better = |a: &[Value], b: &[Value]| -> Vec<Value> {
            let keeps_a = if positions.is_some() {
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
            if let Some(values) = &values {
                values.store(lane.job, &[best[1].get()]);
            }
            if let Some(positions) = &positions {
                let position = best[2].get();
                let position = if self.has_origins {
                    Input::new(4).load(position * rows + lane.row)
                } else {
                    position
                };
                positions.store(lane.job, &[position]);
            }
        });
    }
}
