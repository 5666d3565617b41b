//! Writing by index, with no races: the indices are sorted, and each result finds its own sources.

use tensorjack::op::ScatterMode;
use tensorjack::{DType, Layout, Result};

use super::gather::IndexCheck;
use super::rows::{Reader, Rows, RowsKind};
use super::sort::{Order, partition_point};
use super::{Map, MapParameters, Rank, with_size};
use crate::device::{Arguments, Array, Gpu, IndexFlag, Kernel};
use crate::fusion;
use crate::ir::{Input, Output, Value, Var, for_range, parameters, thread_index, when, while_true};
use crate::numeric::{decode, encode, ordered, size, working_type};

/// Lines longer than this are added in chunks first, lest one thread add a whole line.
const MAX_UNCHUNKED: usize = 512;

pub(crate) fn scatter(
    gpu: &Gpu,
    [x, index, source]: [&Array; 3],
    dim: usize,
    mode: ScatterMode,
    flag: IndexFlag<'_>,
) -> Result<Array> {
    // Lines of the index that only repeat another are sorted once.
    let repeats = |d: usize| d != dim && index.layout.strides()[d] == 0;
    let distinct = index
        .layout
        .dims()
        .enumerate()
        .map(|(d, (size, stride))| (if repeats(d) { 1 } else { size }, stride));
    let distinct = index.viewed(Layout::strided(distinct, index.layout.offset()));
    let order = Order::of(gpu, &distinct, dim, false)?;
    let (len, slots) = (index.shape()[dim], x.shape()[dim]);
    let line_numbers = Layout::dense(&with_size(distinct.shape(), dim, 1));
    let sorted_starts = index.shape().iter().zip(line_numbers.strides()).enumerate();
    let sorted_starts =
        sorted_starts.map(|(d, (&size, &step))| (size, if repeats(d) { 0 } else { step * len }));
    let sorted_starts = Map::of_lines(&Layout::strided(sorted_starts, 0), dim);
    let sources = Sources {
        rows: Rows::along(source, dim),
        sorted_starts,
        order: &order,
    };

    let chunk = len.isqrt().next_power_of_two();
    let is_chunked = mode == ScatterMode::Add && len > MAX_UNCHUNKED;
    let chunk_sums = is_chunked
        .then(|| sources.chunk_sums(gpu, chunk))
        .transpose()?;

    // The index may be smaller than `x` in the other dims. What it does not reach is copied.
    let region = with_size(index.shape(), dim, slots);
    let result = if region == x.shape() {
        gpu.empty(x.shape(), x.dtype)?
    } else {
        fusion::cast(gpu, x, x.dtype)?
    };
    let within = |layout: &Layout| {
        Layout::strided(
            region.iter().copied().zip(layout.strides().iter().copied()),
            layout.offset(),
        )
    };
    let maps = [&x.layout, &result.layout].map(|layout| Map::of(&within(layout)));
    let (ranks, count) = (maps.each_ref().map(Rank::general), maps[0].count());

    let mut arguments = Arguments::for_threads(count);
    sources.add_to(&mut arguments);
    flag.add_to(&mut arguments);
    maps.iter()
        .zip(ranks)
        .for_each(|(map, rank)| map.add_to(rank, &mut arguments));
    arguments.sizes([count, slots, region[dim + 1..].iter().product(), chunk]);
    [x, &result]
        .into_iter()
        .chain(&chunk_sums)
        .for_each(|array| arguments.buffer(&array.memory));
    gpu.launch(
        Scatter {
            sources: sources.kind(),
            index: index.dtype,
            ranks,
            mode,
            is_chunked,
        },
        arguments,
    )?;
    Ok(result)
}

/// The lines of the source, and the order of each by index.
struct Sources<'a> {
    rows: Rows<'a>,
    /// Where each line's order starts.
    sorted_starts: Map,
    order: &'a Order,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct SourcesKind {
    rows: RowsKind,
    rank: Rank,
    key_size: u32,
}

impl<'a> Sources<'a> {
    fn kind(&self) -> SourcesKind {
        SourcesKind {
            rows: self.rows.kind(),
            rank: Rank::general(&self.sorted_starts),
            key_size: size(self.order.keys.dtype),
        }
    }

    fn add_to(&self, arguments: &mut Arguments<'a>) {
        self.rows.add_to(arguments);
        self.sorted_starts.add_to(self.kind().rank, arguments);
        self.order.add_to(arguments);
    }

    /// The sum of each whole chunk of each sorted line, as `[chunks, lines]`.
    fn chunk_sums(&self, gpu: &Gpu, chunk: usize) -> Result<Array> {
        let (lines, dtype) = (self.rows.count(), self.rows.kind().dtype().accumulator());
        let sums = gpu.empty(&[self.rows.len / chunk, lines], dtype)?;
        let mut arguments = Arguments::for_threads(sums.layout.numel());
        self.add_to(&mut arguments);
        arguments.sizes([sums.layout.numel(), lines, chunk]);
        arguments.buffer(&sums.memory);
        gpu.launch(ChunkSums(self.kind()), arguments)?;
        Ok(sums)
    }
}

impl SourcesKind {
    /// The source, the starts of the sorted lines, the keys and the positions.
    fn declare(self) -> (Reader, MapParameters, Input, Input) {
        (
            Reader::new(self.rows),
            MapParameters::new(self.rank),
            Input::new(self.key_size),
            Input::new(4),
        )
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct ChunkSums(SourcesKind);

impl Kernel for ChunkSums {
    const NAME: &'static str = "scatter_chunks";

    fn write(&self) {
        let ((source, sorted_starts, _, positions), [count, lines, chunk]) =
            (self.0.declare(), parameters());
        let (wide, thread) = (self.0.rows.dtype().accumulator(), thread_index());
        when(thread.lt(count), || {
            let (row, first) = (
                source.row(thread % lines),
                sorted_starts.apply(thread % lines) + thread / lines * chunk,
            );
            let sum = Var::new(Value::constant(working_type(wide), 0));
            for_range(first, first + chunk, 1, |at| {
                sum.set(sum.get() + row.number(positions.load(at)))
            });
            Output::new(size(wide)).store(thread, encode(wide, sum.get()));
        });
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Scatter {
    sources: SourcesKind,
    index: DType,
    ranks: [Rank; 2],
    mode: ScatterMode,
    is_chunked: bool,
}

impl Kernel for Scatter {
    const NAME: &'static str = "scatter";

    fn write(&self) {
        let (source, sorted_starts, keys, positions) = self.sources.declare();
        let (check, [x_map, result_map]) = (IndexCheck::new(), self.ranks.map(MapParameters::new));
        let ([count, slots, inner, chunk], thread) = (parameters(), thread_index());
        let (dtype, wide) = (
            self.sources.rows.dtype(),
            self.sources.rows.dtype().accumulator(),
        );
        let (x, result) = (Input::new(size(dtype)), Output::new(size(dtype)));
        let chunk_sums = self.is_chunked.then(|| Input::new(size(wide)));

        when(thread.lt(count), || {
            let (slot, line) = (
                thread / inner % slots,
                thread / (inner * slots) * inner + thread % inner,
            );
            let (row, start) = (source.row(line), sorted_starts.apply(line));
            let key_at = |at: Value| keys.load(start + at);
            // For integers, making a key undoes making a key. A sorted line is good if its ends are.
            let ends = [slot.like(0), source.len - 1]
                .map(|at| check.checked(ordered(self.index, key_at(at)).key));

            let element = Var::new(x.load(x_map.apply(thread)));
            when(slot.ge(ends[0]) & slot.le(ends[1]), || {
                let key = ordered(self.index, slot.to(key_at(slot.like(0)).ty())).key;
                let first = partition_point(slot.like(0), source.len, |at| key_at(at).lt(key));
                let end = partition_point(first, source.len, |at| key_at(at).le(key));
                when(first.lt(end), || {
                    if self.mode == ScatterMode::Replace {
                        return element.set(row.bits(positions.load(start + end - 1), 1)[0]);
                    }
                    let (sum, next) = (Var::new(decode(dtype, element.get())), Var::new(first));
                    while_true(
                        || next.get().lt(end),
                        || {
                            let at = next.get();
                            let (term, taken) = (
                                Var::new(row.number(positions.load(start + at))),
                                Var::new(at.like(1)),
                            );
                            if let Some(chunk_sums) = chunk_sums {
                                when((at % chunk).eq(0) & (at + chunk).le(end), || {
                                    term.set(decode(
                                        wide,
                                        chunk_sums.load(at / chunk * (count / slots) + line),
                                    ));
                                    taken.set(chunk);
                                });
                            }
                            sum.set(sum.get() + term.get());
                            next.set(at + taken.get());
                        },
                    );
                    element.set(encode(dtype, sum.get()));
                });
            });
            result.store(result_map.apply(thread), element.get());
        });
    }
}
