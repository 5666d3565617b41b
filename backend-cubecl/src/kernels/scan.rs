//! Running sums. Each thread sums one chunk, starting from a scan of the chunks' totals.

use tensorjack::{DType, Result};

use super::rows::{Reader, Rows, RowsKind};
use super::{Map, MapParameters, Rank};
use crate::device::{Arguments, Array, Gpu, Kernel};
use crate::ir::{Input, Output, Value, Var, for_range, parameter, parameters, thread_index, when};
use crate::numeric::{decode, encode, size, working_type};

const CHUNK: u32 = 32;

pub(crate) fn scan(gpu: &Gpu, x: &Array, dim: usize) -> Result<Array> {
    let rows = Rows::along(x, dim);
    let (count, chunks) = (rows.count(), rows.len.div_ceil(CHUNK as usize));
    let begin = || {
        let mut arguments = Arguments::for_threads(count * chunks);
        rows.add_to(&mut arguments);
        arguments.sizes([count, chunks]);
        arguments
    };
    let mut carries = None;
    if chunks > 1 {
        let totals = gpu.empty(&[chunks, count], x.dtype.accumulator())?;
        let mut arguments = begin();
        arguments.buffer(&totals.memory);
        gpu.launch(Totals(rows.kind()), arguments)?;
        carries = Some(scan(gpu, &totals, 0)?);
    }

    let result = gpu.empty(x.shape(), x.dtype)?;
    let starts = Map::of_lines(&result.layout, dim);
    let (rank, mut arguments) = (Rank::general(&starts), begin());
    // With one chunk no carry is read, and any buffer can stand in.
    arguments.buffer(&carries.as_ref().unwrap_or(x).memory);
    starts.add_to(rank, &mut arguments);
    arguments.sizes([result.layout.strides()[dim]]);
    arguments.buffer(&result.memory);
    gpu.launch(RunningSums(rows.kind(), rank), arguments)?;
    Ok(result)
}

/// One thread's chunk. Neighbouring threads take neighbouring rows.
struct Chunk {
    x: Reader,
    rows: Value,
    exists: Value,
    sum: Var,
    wide: DType,
}

impl Chunk {
    fn new(kind: RowsKind) -> Chunk {
        let (x, [rows, chunks], wide) =
            (Reader::new(kind), parameters(), kind.dtype().accumulator());
        let sum = Var::new(Value::constant(working_type(wide), 0));
        Chunk {
            x,
            rows,
            exists: thread_index().lt(rows * chunks),
            sum,
            wide,
        }
    }

    fn add_up(&self, after_each: impl FnOnce(Value)) {
        let (row, first) = (
            self.x.row(thread_index() % self.rows),
            thread_index() / self.rows * CHUNK,
        );
        for_range(first, (first + CHUNK).min(self.x.len), 1, |at| {
            self.sum.set(self.sum.get() + row.number(at));
            after_each(at);
        });
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Totals(RowsKind);

impl Kernel for Totals {
    const NAME: &'static str = "scan_totals";

    fn write(&self) {
        let chunk = Chunk::new(self.0);
        when(chunk.exists, || {
            chunk.add_up(|_| {});
            Output::new(size(chunk.wide))
                .store(thread_index(), encode(chunk.wide, chunk.sum.get()));
        });
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct RunningSums(RowsKind, Rank);

impl Kernel for RunningSums {
    const NAME: &'static str = "scan";

    fn write(&self) {
        let (chunk, thread, dtype) = (Chunk::new(self.0), thread_index(), self.0.dtype());
        let carries = Input::new(size(chunk.wide));
        let (start, stride) = (
            MapParameters::new(self.1).apply(thread % chunk.rows),
            parameter(),
        );
        let result = Output::new(size(dtype));
        when(chunk.exists, || {
            let carry = Var::new(chunk.sum.get());
            when(thread.ge(chunk.rows), || {
                carry.set(decode(chunk.wide, carries.load(thread - chunk.rows)))
            });
            chunk.add_up(|at| {
                result.store(
                    start + at * stride,
                    encode(dtype, carry.get() + chunk.sum.get()),
                )
            });
        });
    }
}
