//! Reading elements and rows by index.

use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Result};

use super::rows::{Reader, Rows, RowsKind, readable};
use super::{Map, MapParameters, Rank};
use crate::device::{Arguments, Array, Gpu, IndexFlag, Kernel};
use crate::ir::{Input, Output, U32, Value, parameter, parameters, thread_index, uint, when};
use crate::numeric::{cast, size};

/// An [`IndexFlag`] inside a kernel.
pub(super) struct IndexCheck {
    flags: Output,
    slot: Value,
    ticket: Value,
    bound: Value,
}

impl IndexCheck {
    pub(super) fn new() -> Self {
        let (flags, [slot, ticket, bound]) = (Output::new(4), parameters());
        Self {
            flags,
            slot,
            ticket,
            bound,
        }
    }

    /// The index with these bits. If it is bad, raises the flag and gives 0, which is safe to use.
    pub(super) fn checked(&self, bits: Value) -> Value {
        // Read as unsigned, a negative index is above any bound.
        let is_bad = bits.ge(self.bound.to(bits.ty()));
        when(is_bad, || self.flags.store(self.slot, self.ticket));
        is_bad.select(uint(0), bits.to(U32))
    }
}

pub(crate) fn gather(
    gpu: &Gpu,
    x: &Array,
    index: &Array,
    dim: usize,
    flag: IndexFlag<'_>,
) -> Result<Array> {
    let (result, count) = (gpu.empty(index.shape(), x.dtype)?, index.layout.numel());
    let maps = [
        Map::of(&index.layout),
        Map::still_along(index.shape(), &x.layout, dim),
    ];
    let ranks = maps.each_ref().map(|map| Rank::fitting(map, count));
    let mut arguments = Arguments::for_threads(count);
    flag.add_to(&mut arguments);
    maps.iter()
        .zip(ranks)
        .for_each(|(map, rank)| map.add_to(rank, &mut arguments));
    arguments.sizes([count, x.layout.strides()[dim]]);
    [index, x, &result]
        .into_iter()
        .for_each(|array| arguments.buffer(&array.memory));
    gpu.launch(
        Gather {
            size: size(x.dtype),
            index_size: size(index.dtype),
            ranks,
        },
        arguments,
    )?;
    Ok(result)
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Gather {
    size: u32,
    index_size: u32,
    ranks: [Rank; 2],
}

impl Kernel for Gather {
    const NAME: &'static str = "gather";

    fn write(&self) {
        let (check, [index_map, x_map]) = (IndexCheck::new(), self.ranks.map(MapParameters::new));
        let ([count, stride], thread) = (parameters(), thread_index());
        let (index, x, result) = (
            Input::new(self.index_size),
            Input::new(self.size),
            Output::new(self.size),
        );
        when(thread.lt(count), || {
            let at = check.checked(index.load(index_map.apply(thread)));
            result.store(thread, x.load(x_map.apply(thread) + at * stride));
        });
    }
}

/// The rows of `table` that `ids` name, in `dtype`.
pub(crate) fn embedding(
    gpu: &Gpu,
    (table, format): (&Array, Option<QuantFormat>),
    ids: &Array,
    dtype: DType,
    flag: IndexFlag<'_>,
) -> Result<Array> {
    copy_rows(gpu, table, format, Some((ids, flag)), dtype)
}

pub(crate) fn dequantize(
    gpu: &Gpu,
    packed: &Array,
    format: QuantFormat,
    dtype: DType,
) -> Result<Array> {
    copy_rows(gpu, packed, Some(format), None, dtype)
}

fn copy_rows(
    gpu: &Gpu,
    table: &Array,
    format: Option<QuantFormat>,
    picks: Option<(&Array, IndexFlag<'_>)>,
    dtype: DType,
) -> Result<Array> {
    let table = readable(gpu, table, format)?;
    let rows = Rows::of_weights(&table, format).in_runs(4);
    let count = picks
        .as_ref()
        .map_or(rows.count(), |(ids, _)| ids.layout.numel());
    let result = gpu.empty(&[count, rows.len], dtype)?;
    let threads = result.layout.numel() / rows.kind().run as usize;

    let mut arguments = Arguments::for_threads(threads);
    rows.add_to(&mut arguments);
    arguments.sizes([threads]);
    arguments.buffer(&result.memory);
    let ids = picks.map(|(ids, flag)| {
        let map = Map::of(&ids.layout);
        let rank = Rank::general(&map);
        map.add_to(rank, &mut arguments);
        arguments.buffer(&ids.memory);
        flag.add_to(&mut arguments);
        (size(ids.dtype), rank)
    });
    gpu.launch(
        CopyRows {
            table: rows.kind(),
            ids,
            dtype,
        },
        arguments,
    )?;
    Ok(result)
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct CopyRows {
    table: RowsKind,
    /// The size and the rank of the ids. With none, every row is copied.
    ids: Option<(u32, Rank)>,
    dtype: DType,
}

impl Kernel for CopyRows {
    const NAME: &'static str = "copy_rows";

    fn write(&self) {
        let (table, threads, run) = (Reader::new(self.table), parameter(), self.table.run);
        let (result, from) = (Output::in_runs(size(self.dtype), run), self.table.dtype());
        when(thread_index().lt(threads), || {
            let first = thread_index() * run;
            let row = self
                .ids
                .iter()
                .fold(first / table.len, |position, &(size, rank)| {
                    let place = MapParameters::new(rank).apply(position);
                    let id = Input::new(size).load(place);
                    IndexCheck::new().checked(id)
                });
            let convert = |bits| {
                if from == self.dtype {
                    bits
                } else {
                    cast(from, self.dtype, bits)
                }
            };
            let elements: Vec<_> = table
                .row(row)
                .bits(first % table.len, run)
                .into_iter()
                .map(convert)
                .collect();
            result.store_run(first, &elements);
        });
    }
}
