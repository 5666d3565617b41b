//! The loss and its gradient, straight from the logits: no probabilities are stored.

use tensorjack::{DType, Result};

use super::gather::IndexCheck;
use super::normalize::Share;
use super::partition::{RowPartition, RowThread};
use super::reduce::{add_parts, parts};
use super::rows::{Reader, Rows, RowsKind};
use crate::device::{Arguments, Array, Gpu, IndexFlag, Kernel};
use crate::ir::{F32, Input, Output, U64, Value, Var, float, parameter, parameters, uint, when};
use crate::numeric::{decode, divide, encode, nan_if, size};

/// The mean loss. Given that loss's gradient, it gives the gradient of the logits instead.
pub(crate) fn cross_entropy(
    gpu: &Gpu,
    [logits, target]: [&Array; 2],
    ignore_index: Option<i64>,
    grad: Option<&Array>,
    flag: IndexFlag<'_>,
) -> Result<Array> {
    let (lowest, highest) = target.dtype.range();
    let targets = Targets {
        rows: Rows::along_last(target),
        ignored: ignore_index.filter(|index| (lowest.to_i64()..=highest.to_i64()).contains(index)),
    };
    let count = targets.count(gpu)?;
    let rows = Rows::along_last(logits).in_runs(4);
    let result = match grad {
        Some(grad) => gpu.empty(logits.shape(), grad.dtype)?,
        None => parts(gpu, rows.count(), 1, logits.dtype)?,
    };

    let items = rows.len / rows.kind().run as usize;
    let mut arguments = RowPartition::new(gpu, rows.count(), items, rows.is_contiguous())
        .unsplit()
        .arguments();
    rows.add_to(&mut arguments);
    targets.add_to(&mut arguments);
    flag.add_to(&mut arguments);
    arguments.buffer(&count.memory);
    if let Some(grad) = grad {
        arguments.buffer(&grad.memory);
        arguments.sizes([grad.layout.offset()]);
    }
    arguments.buffer(&result.memory);
    let kernel = CrossEntropy {
        logits: rows.kind(),
        target: targets.rows.kind(),
        is_backward: grad.is_some(),
        result: result.dtype,
    };
    gpu.launch(kernel, arguments)?;
    match grad {
        Some(_) => Ok(result),
        None => add_parts(gpu, result, logits.dtype),
    }
}

struct Targets<'a> {
    rows: Rows<'a>,
    ignored: Option<i64>,
}

impl<'a> Targets<'a> {
    fn add_to(&self, arguments: &mut Arguments<'a>) {
        self.rows.add_to(arguments);
        let bits = self.ignored.unwrap_or(0) as u64;
        arguments.words([
            self.ignored.is_some().into(),
            bits as u32,
            (bits >> 32) as u32,
        ]);
    }

    /// How many are not ignored.
    fn count(&self, gpu: &Gpu) -> Result<Array> {
        let lanes = RowPartition::new(gpu, 1, self.rows.len, true);
        let result = parts(gpu, lanes.splits, 1, DType::U32)?;
        let mut arguments = lanes.arguments();
        self.add_to(&mut arguments);
        arguments.buffer(&result.memory);
        gpu.launch(CountTargets(self.rows.kind()), arguments)?;
        add_parts(gpu, result, DType::U32)
    }
}

/// [`Targets`] inside a kernel. It gives the bits of a row's class, and whether the row counts.
fn targets(kind: RowsKind) -> impl Fn(Value) -> (Value, Value) {
    let (reader, [ignores, low, high]) = (Reader::new(kind), parameters());
    let ignored = match size(kind.dtype()) {
        8 => (high.to(U64) << 32) | low.to(U64),
        _ => low,
    };
    move |row| {
        let class = reader.only_row().bits(row, 1)[0];
        (class, ignores.eq(0) | class.ne(ignored))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct CountTargets(RowsKind);

impl Kernel for CountTargets {
    const NAME: &'static str = "count_targets";

    fn write(&self) {
        let (lane, target, result) = (RowThread::new(), targets(self.0), Output::new(4));
        let count = Var::new(uint(0));
        lane.for_each_item(|row| count.set(target(row).1.select(count.get() + 1, count.get())));
        lane.add_up(&[count]);
        when(lane.leads, || result.store(lane.job, count.get()));
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct CrossEntropy {
    logits: RowsKind,
    target: RowsKind,
    is_backward: bool,
    result: DType,
}

impl Kernel for CrossEntropy {
    const NAME: &'static str = "cross_entropy";

    fn write(&self) {
        let (lane, logits) = (RowThread::new(), Reader::new(self.logits));
        let (class, counts) = targets(self.target)(lane.row);
        let class = IndexCheck::new().checked(counts.select(class, 0));
        let count = Input::new(4).load(uint(0));
        let (row, run) = (logits.row(lane.row), self.logits.run);
        let share = Share {
            lane: &lane,
            row,
            run,
            len: logits.len.to(F32),
        };
        let softmax = share.softmax(!self.is_backward);
        let part_of = |whole: Value| counts.select(divide(whole, count.to(F32)), 0.0);

        if self.is_backward {
            let grad = Input::new(size(self.result)).load(parameter());
            let (part, result) = (
                part_of(decode(self.result, grad)),
                Output::in_runs(size(self.result), run),
            );
            lane.for_each_item(|item| {
                let first = item * run;
                let gradients = row.numbers(first, run).into_iter().zip(0..).map(|(x, i)| {
                    let wanted = (first + i).eq(class).select(float(1.0), 0.0);
                    encode(self.result, (softmax(x) - wanted) * part)
                });
                result.store_run(
                    lane.row * logits.len + first,
                    &gradients.collect::<Vec<_>>(),
                );
            });
        } else {
            let result = Output::new(size(self.result));
            when(lane.leads, || {
                let neighbours = row.numbers(class / run * run, run).into_iter().zip(0..);
                let logit = neighbours.fold(float(0.0), |picked, (x, i)| {
                    (class % run).eq(i).select(x, picked)
                });
                let loss = nan_if(count.eq(0), part_of(-softmax(logit)));
                result.store(lane.row, encode(self.result, loss));
            });
        }
    }
}
