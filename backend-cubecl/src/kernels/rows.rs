//! An operand read as rows, whatever its strides and however it is stored.

use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Result};

use super::packed;
use super::{Map, MapParameters, Rank};
use crate::device::{Arguments, Array, Gpu, Memory};
use crate::fusion;
use crate::ir::{Input, Value, parameters, uint};
use crate::numeric::{decode, size};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Storage {
    Elements(DType),
    /// Each row is a whole number of blocks.
    Packed(QuantFormat),
    /// Each row is a column of a packed matrix.
    PackedColumns(QuantFormat),
}

/// What a kernel's code depends on, of some [`Rows`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RowsKind {
    storage: Storage,
    rank: Rank,
    /// How many neighbours one load fetches.
    pub(super) run: u32,
    /// How many neighbouring rows one load fetches an element of.
    pub(super) abreast: u32,
}

impl RowsKind {
    /// The dtype of what is read.
    pub(super) fn dtype(self) -> DType {
        match self.storage {
            Storage::Elements(dtype) => dtype,
            Storage::Packed(_) | Storage::PackedColumns(_) => DType::F32,
        }
    }
}

#[derive(Clone)]
pub(super) struct Rows<'a> {
    memory: &'a Memory,
    storage: Storage,
    starts: Map,
    pub(super) len: usize,
    stride: usize,
    /// Where a matrix that is read by packed columns starts.
    origin: usize,
    run: u32,
    abreast: u32,
}

impl<'a> Rows<'a> {
    /// The lines of `x` along `dim`, in row-major order of the other dims.
    pub(super) fn along(x: &'a Array, dim: usize) -> Self {
        let (starts, len, stride) = (
            Map::of_lines(&x.layout, dim),
            x.shape()[dim],
            x.layout.strides()[dim],
        );
        let stride = if len == 1 { 1 } else { stride };
        Self {
            memory: &x.memory,
            storage: Storage::Elements(x.dtype),
            starts,
            len,
            stride,
            origin: 0,
            run: 1,
            abreast: 1,
        }
    }

    pub(super) fn along_last(x: &'a Array) -> Self {
        Self::along(x, x.shape().len() - 1)
    }

    /// The rows of a matrix of floats, or of one from [`readable`] if it has a format.
    pub(super) fn of_weights(x: &'a Array, format: Option<QuantFormat>) -> Self {
        let rows = Self::along_last(x);
        let Some(format) = format else { return rows };
        let len = rows.len / format.block_bytes() * format.block_len();
        Self {
            storage: Storage::Packed(format),
            len,
            ..rows
        }
    }

    /// The columns of a matrix from [`readable`].
    pub(super) fn of_packed_columns(x: &'a Array, format: QuantFormat) -> Self {
        let columns = Self::of_weights(x, Some(format)).len;
        let (starts, storage) = (
            Map::new([(columns, 1)].into_iter(), 0),
            Storage::PackedColumns(format),
        );
        Self {
            storage,
            starts,
            origin: x.layout.offset(),
            ..Self::along(x, 0)
        }
    }

    /// Reads `run` elements at once, or else 4, if the layout allows.
    pub(super) fn in_runs(self, run: u32) -> Self {
        let allows = |run: u32| match self.storage {
            Storage::Elements(_) => {
                self.stride == 1
                    && self.len.is_multiple_of(run as usize)
                    && self.starts.is_aligned(run)
            }
            Storage::Packed(_) => true,
            Storage::PackedColumns(_) => false,
        };
        Self {
            run: [run, 4].into_iter().find(|&run| allows(run)).unwrap_or(1),
            ..self
        }
    }

    /// Reads four rows at once, if they are the columns of a large matrix whose layout allows it.
    pub(super) fn four_abreast(self) -> Self {
        let allows = matches!(self.storage, Storage::Elements(_))
            && self.stride > 1
            && self.stride.is_multiple_of(4)
            && self.starts.keeps_runs(4)
            && self.count().is_multiple_of(4)
            && Rank::is_worth_fitting(self.count() * self.len);
        Self {
            abreast: if allows { 4 } else { 1 },
            ..self
        }
    }

    pub(super) fn count(&self) -> usize {
        self.starts.count()
    }

    /// Whether neighbouring threads should take neighbouring elements of a row, and not of a column.
    pub(super) fn is_contiguous(&self) -> bool {
        self.stride <= 1
    }

    pub(super) fn kind(&self) -> RowsKind {
        RowsKind {
            storage: self.storage,
            rank: Rank::general(&self.starts),
            run: self.run,
            abreast: self.abreast,
        }
    }

    pub(super) fn add_to(&self, arguments: &mut Arguments<'a>) {
        arguments.buffer(self.memory);
        self.starts.add_to(self.kind().rank, arguments);
        arguments.sizes([self.len, self.stride, self.origin]);
    }
}

/// A packed matrix whose blocks are whole and aligned, as they are unless it is an odd view.
pub(super) fn readable(gpu: &Gpu, x: &Array, format: Option<QuantFormat>) -> Result<Array> {
    let is_awkward = |format| {
        x.layout.strides()[1] != 1
            || !Map::of_lines(&x.layout, 1).is_aligned(packed::alignment(format))
    };
    if format.is_some_and(is_awkward) {
        fusion::cast(gpu, x, x.dtype)
    } else {
        Ok(x.clone())
    }
}

/// [`Rows`] inside a kernel.
pub(super) struct Reader {
    kind: RowsKind,
    input: Input,
    starts: MapParameters,
    pub(super) len: Value,
    stride: Value,
    origin: Value,
}

impl Reader {
    pub(super) fn new(kind: RowsKind) -> Self {
        let input = match kind.storage {
            Storage::Elements(dtype) => Input::in_runs(size(dtype), kind.run * kind.abreast),
            Storage::Packed(_) | Storage::PackedColumns(_) => Input::new(4),
        };
        let (starts, [len, stride, origin]) = (MapParameters::new(kind.rank), parameters());
        Self {
            kind,
            input,
            starts,
            len,
            stride,
            origin,
        }
    }

    pub(super) fn is_contiguous(&self) -> Value {
        self.stride.le(1)
    }

    pub(super) fn dtype(&self) -> DType {
        self.kind.dtype()
    }

    /// The row of an operand of rank 1.
    pub(super) fn only_row(&self) -> Row<'_> {
        self.row(uint(0))
    }

    pub(super) fn row(&self, index: Value) -> Row<'_> {
        Row {
            reader: self,
            start: self.starts.apply(index),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    reader: &'a Reader,
    start: Value,
}

impl Row<'_> {
    /// The bits of `count` elements. Both it and `first` are multiples of the run. Rows that are
    /// read abreast give each element in turn for all of them.
    pub(super) fn bits(self, first: Value, count: u32) -> Vec<Value> {
        let &Reader {
            kind,
            input,
            stride,
            origin,
            ..
        } = self.reader;
        let run = |at: Value| match kind.storage {
            Storage::Elements(_) if kind.run == 1 => input.load_run(self.start + at * stride),
            Storage::Elements(_) => input.load_run(self.start + at),
            Storage::Packed(format) => packed::unpack(format, input, self.start, at, kind.run),
            Storage::PackedColumns(format) => {
                packed::unpack(format, input, origin + at * stride, self.start, 1)
            }
        };
        (0..count)
            .step_by(kind.run as usize)
            .flat_map(|i| run(first + i))
            .collect()
    }

    /// Like [`bits`](Self::bits), in the working type.
    pub(super) fn numbers(self, first: Value, count: u32) -> Vec<Value> {
        self.bits(first, count)
            .into_iter()
            .map(|bits| decode(self.reader.kind.dtype(), bits))
            .collect()
    }

    /// One number, from rows that are not read in runs.
    pub(super) fn number(self, at: Value) -> Value {
        self.numbers(at, 1)[0]
    }

    /// Four numbers from a multiple of four, with zeros from `end` on.
    pub(super) fn four_below(self, first: Value, end: Value) -> Vec<Value> {
        let run = self.reader.kind.run;
        let load = |at: Value| {
            let is_inside = at.lt(end);
            let numbers = self.numbers(is_inside.select(at, 0), run);
            numbers
                .into_iter()
                .map(move |number| is_inside.select(number, 0))
        };
        (0..4)
            .step_by(run as usize)
            .flat_map(|i| load(first + i))
            .collect()
    }
}
