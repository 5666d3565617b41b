//! A stable merge sort, in which each thread finds the place of one element.

use tensorjack::{DType, Result};

use super::rows::{Reader, Rows, RowsKind};
use super::{Map, MapParameters, Rank};
use crate::device::{Arguments, Array, Gpu, Kernel};
use crate::ir::{
    Input, Output, Value, Var, for_range, parameter, parameters, thread_index, uint, when,
    while_true,
};
use crate::numeric::{ordered, size};

/// The length of the runs that are sorted by counting, before any merge.
const FIRST_RUN: u32 = 64;

/// The values and their positions.
pub(crate) fn sort(gpu: &Gpu, x: &Array, dim: usize, descending: bool) -> Result<[Array; 2]> {
    let order = Order::of(gpu, x, dim, descending)?;
    let (values, positions) = (
        gpu.empty(x.shape(), x.dtype)?,
        gpu.empty(x.shape(), DType::U32)?,
    );
    let (rows, starts) = (Rows::along(x, dim), Map::of_lines(&values.layout, dim));
    let (rank, mut arguments) = (
        Rank::general(&starts),
        Arguments::for_threads(x.layout.numel()),
    );
    rows.add_to(&mut arguments);
    starts.add_to(rank, &mut arguments);
    arguments.sizes([x.layout.numel(), values.layout.strides()[dim]]);
    [&order.positions, &values, &positions]
        .into_iter()
        .for_each(|array| arguments.buffer(&array.memory));
    gpu.launch(Arrange(rows.kind(), rank), arguments)?;
    Ok([values, positions])
}

/// Sorted lines, each dense, in row-major order of the other dims.
pub(super) struct Order {
    /// From [`ordered`], and inverted if descending.
    pub(super) keys: Array,
    pub(super) positions: Array,
}

impl Order {
    pub(super) fn of(gpu: &Gpu, x: &Array, dim: usize, descending: bool) -> Result<Order> {
        let (rows, count) = (Rows::along(x, dim), x.layout.numel());
        let key_dtype = if x.dtype.size() == 8 {
            DType::I64
        } else {
            DType::U32
        };
        let empty = || -> Result<Order> {
            Ok(Order {
                keys: gpu.empty(&[count], key_dtype)?,
                positions: gpu.empty(&[count], DType::U32)?,
            })
        };
        let mut order = empty()?;
        let mut arguments = Arguments::for_threads(count);
        rows.add_to(&mut arguments);
        arguments.sizes([count, descending.into()]);
        order.add_to(&mut arguments);
        gpu.launch(SortRuns(rows.kind()), arguments)?;

        let widths = std::iter::successors(Some(FIRST_RUN as usize), |width| Some(2 * width));
        for width in widths.take_while(|&width| width < rows.len) {
            let merged = empty()?;
            let mut arguments = Arguments::for_threads(count);
            arguments.sizes([count, rows.len, width]);
            order.add_to(&mut arguments);
            merged.add_to(&mut arguments);
            gpu.launch(
                Merge {
                    key_size: size(key_dtype),
                },
                arguments,
            )?;
            order = merged;
        }
        Ok(order)
    }

    pub(super) fn add_to<'a>(&'a self, arguments: &mut Arguments<'a>) {
        arguments.buffer(&self.keys.memory);
        arguments.buffer(&self.positions.memory);
    }
}

/// The first place from `start` and below `end` at which `is_before` fails, or `end`.
pub(super) fn partition_point(
    start: Value,
    end: Value,
    is_before: impl FnOnce(Value) -> Value,
) -> Value {
    let (low, high) = (Var::new(start), Var::new(end));
    while_true(
        || low.get().lt(high.get()),
        || {
            let middle = low.get() + (high.get() - low.get()) / 2;
            let is_before = is_before(middle);
            low.set(is_before.select(middle + 1, low.get()));
            high.set(is_before.select(high.get(), middle));
        },
    );
    low.get()
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct SortRuns(RowsKind);

impl Kernel for SortRuns {
    const NAME: &'static str = "sort_runs";

    fn write(&self) {
        let (x, [count, descending], thread) = (Reader::new(self.0), parameters(), thread_index());
        let (keys, positions) = (Output::new(size(self.0.dtype()).max(4)), Output::new(4));
        when(thread.lt(count), || {
            let (row, position) = (x.row(thread / x.len), thread % x.len);
            let key_at = |at: Value| {
                let key = ordered(self.0.dtype(), row.bits(at, 1)[0]).key;
                descending.eq(0).select(key, !key)
            };
            let (key, first) = (key_at(position), position / FIRST_RUN * FIRST_RUN);
            let place = Var::new(thread - position + first);
            for_range(first, (first + FIRST_RUN).min(x.len), 1, |at| {
                let other = key_at(at);
                place.set(
                    place.get()
                        + (other.lt(key) | (other.eq(key) & at.lt(position))).select(uint(1), 0),
                );
            });
            keys.store(place.get(), key);
            positions.store(place.get(), position);
        });
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Merge {
    key_size: u32,
}

impl Kernel for Merge {
    const NAME: &'static str = "sort_merge";

    fn write(&self) {
        let ([count, len, width], thread) = (parameters(), thread_index());
        let (keys, positions) = (Input::new(self.key_size), Input::new(4));
        let (merged_keys, merged_positions) = (Output::new(self.key_size), Output::new(4));
        when(thread.lt(count), || {
            let (at, key) = (thread % len, keys.load(thread));
            let (row, run) = (thread - at, at / width);
            let sibling = ((run ^ 1) * width).min(len);
            let is_second = (run & 1).eq(1);
            let passed =
                partition_point(row + sibling, row + (sibling + width).min(len), |other| {
                    let other = keys.load(other);
                    other.lt(key) | (other.eq(key) & is_second)
                });
            let place = passed - sibling + at - (run & 1) * width;
            merged_keys.store(place, key);
            merged_positions.store(place, positions.load(thread));
        });
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Arrange(RowsKind, Rank);

impl Kernel for Arrange {
    const NAME: &'static str = "sort_arrange";

    fn write(&self) {
        let (x, starts, count, stride) = (
            Reader::new(self.0),
            MapParameters::new(self.1),
            parameter(),
            parameter(),
        );
        let (order, values, positions) = (
            Input::new(4),
            Output::new(size(self.0.dtype())),
            Output::new(4),
        );
        let thread = thread_index();
        when(thread.lt(count), || {
            let (row, position) = (thread / x.len, order.load(thread));
            let place = starts.apply(row) + thread % x.len * stride;
            values.store(place, x.row(row).bits(position, 1)[0]);
            positions.store(place, position);
        });
    }
}
