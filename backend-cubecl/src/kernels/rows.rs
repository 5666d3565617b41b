//! An operand read as rows, whatever its strides and however it is stored.

use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Layout, Result};

use super::packed::{self, Codes};
use super::patches::{Patches, PatchesKind, Taps};
use super::{Map, MapParameters, Rank};
use crate::device::{Arguments, Array, Gpu, Memory};
use crate::fusion::{self, Code, Contents, Fused, Program, RUN, Source};
use crate::ir::{BOOL, Input, Shared, Value, parameters, uint};
use crate::numeric::{decode, size};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Storage {
    Elements(DType),
    /// Each row is a whole number of blocks.
    Packed(QuantFormat),
    /// Each row is a column of a packed matrix.
    PackedColumns(QuantFormat),
    /// Each row is what one window of a convolution sees of an image.
    Patches(DType, PatchesKind),
}

/// Where elements come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Origin<M, P> {
    Memory(M),
    Prologue(P),
    /// The kernel has put them in shared memory.
    Staged,
}

/// What rows can be read from: an [`Array`] or a [`Source`].
pub(crate) trait Readable {
    fn parts(&self) -> (Origin<&Memory, &Fused>, &Layout, DType);
}

impl Readable for Array {
    fn parts(&self) -> (Origin<&Memory, &Fused>, &Layout, DType) {
        (Origin::Memory(&self.memory), &self.layout, self.dtype)
    }
}

impl Readable for Source {
    fn parts(&self) -> (Origin<&Memory, &Fused>, &Layout, DType) {
        let origin = match &self.contents {
            Contents::Stored(memory) => Origin::Memory(&**memory),
            Contents::Computed(prologue) => Origin::Prologue(&**prologue),
            Contents::Normalized(_) => Origin::Staged,
        };
        (origin, &self.layout, self.dtype)
    }
}

/// What a kernel's code depends on, of some [`Rows`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RowsKind {
    origin: Origin<(), Program>,
    storage: Storage,
    rank: Rank,
    /// How many neighbours one load fetches.
    pub(super) run: u32,
    /// How many neighbouring rows one load fetches an element of.
    pub(super) rows_per_load: u32,
}

impl RowsKind {
    /// The dtype of what is read.
    pub(super) fn dtype(self) -> DType {
        match self.storage {
            Storage::Elements(dtype) | Storage::Patches(dtype, _) => dtype,
            Storage::Packed(_) | Storage::PackedColumns(_) => DType::F32,
        }
    }

    /// The format, if each row is packed.
    pub(super) fn format(self) -> Option<QuantFormat> {
        match self.storage {
            Storage::Packed(format) => Some(format),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub(super) struct Rows<'a> {
    origin: Origin<&'a Memory, &'a Fused>,
    storage: Storage,
    starts: Map,
    rank: Rank,
    pub(super) len: usize,
    stride: usize,
    /// Where a matrix that is read by packed columns starts.
    offset: usize,
    patches: Option<&'a Patches>,
    run: u32,
    rows_per_load: u32,
}

impl<'a> Rows<'a> {
    /// The lines of `x` along `dim`, in row-major order of the other dims.
    pub(super) fn along(x: &'a impl Readable, dim: usize) -> Self {
        let (origin, layout, dtype) = x.parts();
        let (starts, len) = (Map::of_lines(layout, dim), layout.shape()[dim]);
        Self {
            origin,
            storage: Storage::Elements(dtype),
            rank: Rank::general(&starts),
            starts,
            len,
            stride: if len == 1 { 1 } else { layout.strides()[dim] },
            offset: 0,
            patches: None,
            run: 1,
            rows_per_load: 1,
        }
    }

    pub(super) fn along_last(x: &'a impl Readable) -> Self {
        Self::along(x, x.parts().1.shape().len() - 1)
    }

    /// The rows of a matrix of floats, or of one from [`readable`] if it has a format.
    pub(super) fn of_weights(x: &'a impl Readable, format: Option<QuantFormat>) -> Self {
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
    pub(super) fn of_packed_columns(x: &'a Source, format: QuantFormat) -> Self {
        let columns = Self::of_weights(x, Some(format)).len;
        Self {
            storage: Storage::PackedColumns(format),
            starts: Map::new([(columns, 1)].into_iter(), 0),
            offset: x.layout.offset(),
            ..Self::along(x, 0)
        }
    }

    /// A row for each window over each image of `x`, which is `[batch, groups, channels]` of
    /// top left pixels.
    pub(super) fn of_patches(x: &'a Source, patches: &'a Patches) -> Self {
        let channels = Self::along_last(x);
        Self {
            storage: Storage::Patches(x.dtype, patches.kind),
            len: channels.len * patches.kind.taps(),
            patches: Some(patches),
            ..channels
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
            Storage::PackedColumns(_) | Storage::Patches(..) => false,
        };
        Self {
            run: [run, 4].into_iter().find(|&run| allows(run)).unwrap_or(1),
            ..self
        }
    }

    /// Reads `count` rows at once, if they are the columns of a matrix whose layout allows it. Each
    /// matrix has `rows` of them.
    pub(super) fn with_rows_per_load(self, count: u32, rows: usize) -> Self {
        let allows = matches!(self.storage, Storage::Elements(_))
            && self.stride > 1
            && self.stride.is_multiple_of(count as usize)
            && self.starts.keeps_runs(count)
            && rows.is_multiple_of(count as usize);
        Self {
            rows_per_load: if allows { count } else { 1 },
            ..self
        }
    }

    /// As [`with_rows_per_load`](Self::with_rows_per_load), if there is enough to read to repay a kernel of its own.
    pub(super) fn four_rows_per_load(self, rows: usize) -> Self {
        if self.is_large() {
            self.with_rows_per_load(4, rows)
        } else {
            self
        }
    }

    /// Finds a row with no division, if the rows are evenly spaced and there is enough to read.
    pub(super) fn fitted(self) -> Self {
        let rank = Rank::even(&self.starts).filter(|_| self.is_large());
        Self {
            rank: rank.unwrap_or(self.rank),
            ..self
        }
    }

    fn is_large(&self) -> bool {
        Rank::is_worth_fitting(self.count().saturating_mul(self.len))
    }

    pub(super) fn count(&self) -> usize {
        self.starts.count() * self.patches.map_or(1, Patches::count)
    }

    /// Whether neighbouring threads should take neighbouring elements of a row, and not of a column.
    pub(super) fn is_contiguous(&self) -> bool {
        self.stride <= 1 && self.patches.is_none()
    }

    pub(super) fn kind(&self) -> RowsKind {
        RowsKind {
            origin: match self.origin {
                Origin::Memory(_) => Origin::Memory(()),
                Origin::Prologue(prologue) => Origin::Prologue(prologue.program),
                Origin::Staged => Origin::Staged,
            },
            storage: self.storage,
            rank: self.rank,
            run: self.run,
            rows_per_load: self.rows_per_load,
        }
    }

    pub(super) fn add_to(&self, arguments: &mut Arguments<'a>) {
        match self.origin {
            Origin::Memory(memory) => arguments.buffer(memory),
            Origin::Prologue(prologue) => _ = prologue.add_to(arguments),
            Origin::Staged => {}
        }
        self.starts.add_to(self.rank, arguments);
        arguments.sizes([self.len, self.stride, self.offset]);
        self.patches.inspect(|patches| patches.add_to(arguments));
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

enum Elements {
    Memory(Input),
    Prologue(Code),
    /// Four to an item, each in a word of its own.
    Staged(Shared),
}

/// [`Rows`] inside a kernel.
pub(super) struct Reader {
    pub(super) kind: RowsKind,
    elements: Elements,
    starts: MapParameters,
    pub(super) len: Value,
    stride: Value,
    offset: Value,
    taps: Option<Taps>,
}

impl Reader {
    pub(super) fn new(kind: RowsKind) -> Self {
        Self::with_stage(kind, None)
    }

    /// `stage` holds the elements, if they are staged.
    pub(super) fn with_stage(kind: RowsKind, stage: Option<Shared>) -> Self {
        let at_once = kind.run * kind.rows_per_load;
        let elements = match (kind.origin, kind.storage) {
            (Origin::Staged, _) => Elements::Staged(stage.expect("only thin products stage")),
            (Origin::Prologue(program), _) => {
                Elements::Prologue(Code::new(program, at_once.min(RUN)))
            }
            (_, Storage::Packed(_) | Storage::PackedColumns(_)) => Elements::Memory(Input::new(4)),
            _ => Elements::Memory(Input::in_runs(size(kind.dtype()), at_once)),
        };
        let (starts, [len, stride, offset]) = (MapParameters::new(kind.rank), parameters());
        let taps = match kind.storage {
            Storage::Patches(_, kind) => Some(Taps::new(kind)),
            _ => None,
        };
        Self {
            kind,
            elements,
            starts,
            len,
            stride,
            offset,
            taps,
        }
    }

    pub(super) fn is_contiguous(&self) -> Value {
        match self.taps {
            Some(_) => Value::constant(BOOL, 0),
            None => self.stride.le(1),
        }
    }

    pub(super) fn dtype(&self) -> DType {
        self.kind.dtype()
    }

    /// The row of an operand of rank 1.
    pub(super) fn only_row(&self) -> Row<'_> {
        self.row(uint(0))
    }

    pub(super) fn row(&self, index: Value) -> Row<'_> {
        let (index, corner) = match &self.taps {
            Some(taps) => taps.window(index),
            None => (index, [uint(0); 2]),
        };
        Row {
            reader: self,
            start: self.starts.apply(index),
            corner,
        }
    }

    /// The bits of as many elements as are read at once.
    fn load(&self, place: Value) -> Vec<Value> {
        match &self.elements {
            Elements::Memory(input) => input.load_run(place),
            Elements::Staged(shared) => shared.load(place / 4),
            // Opaque, or the prologue's last product could be fused into the kernel's first sum.
            Elements::Prologue(code) => (0..self.kind.run * self.kind.rows_per_load)
                .step_by(RUN as usize)
                .flat_map(|i| code.run(place + i, &[]))
                .map(Value::opaque)
                .collect(),
        }
    }

    fn words(&self) -> Input {
        match self.elements {
            Elements::Memory(words) => words,
            _ => unreachable!("a packed matrix is always stored"),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    reader: &'a Reader,
    start: Value,
    /// Where a patch lies in its image.
    corner: [Value; 2],
}

impl Row<'_> {
    /// The bits of `count` elements. Both it and `first` are multiples of the run. Rows that are
    /// loaded together give each element in turn for all of them.
    pub(super) fn bits(self, first: Value, count: u32) -> Vec<Value> {
        let reader = self.reader;
        let (kind, stride) = (reader.kind, reader.stride);
        let run = |at: Value| match (kind.storage, &reader.taps) {
            (Storage::Packed(format), _) => {
                packed::unpack(format, reader.words(), self.start, at, kind.run)
            }
            (Storage::PackedColumns(format), _) => packed::unpack(
                format,
                reader.words(),
                reader.offset + at * stride,
                self.start,
                1,
            ),
            (_, Some(taps)) => {
                let (channel, is_inside, pixel) = taps.locate(self.corner, at);
                let place = self.start + channel * stride + is_inside.select(pixel, 0);
                vec![is_inside.select(reader.load(place)[0], 0)]
            }
            _ if kind.run == 1 => reader.load(self.start + at * stride),
            _ => reader.load(self.start + at),
        };
        (0..count)
            .step_by(kind.run as usize)
            .flat_map(|i| run(first + i))
            .collect()
    }

    /// Like [`bits`](Self::bits), with zeros from `end` on.
    pub(super) fn bits_below(self, first: Value, count: u32, end: Value) -> Vec<Value> {
        let run = self.reader.kind.run;
        let load = |at: Value| {
            let is_inside = at.lt(end);
            let bits = self.bits(is_inside.select(at, 0), run);
            bits.into_iter().map(move |bits| is_inside.select(bits, 0))
        };
        (0..count)
            .step_by(run as usize)
            .flat_map(|i| load(first + i))
            .collect()
    }

    /// Like [`bits`](Self::bits), in the working type.
    pub(super) fn numbers(self, first: Value, count: u32) -> Vec<Value> {
        self.decoded(self.bits(first, count))
    }

    /// One number, from rows that are not read in runs.
    pub(super) fn number(self, at: Value) -> Value {
        self.numbers(at, 1)[0]
    }

    /// Four numbers from a multiple of four, with zeros from `end` on.
    pub(super) fn four_below(self, first: Value, end: Value) -> Vec<Value> {
        self.decoded(self.bits_below(first, 4, end))
    }

    fn decoded(self, bits: Vec<Value>) -> Vec<Value> {
        let dtype = self.reader.dtype();
        bits.into_iter().map(|bits| decode(dtype, bits)).collect()
    }

    /// Eight weights of a packed row, before they are scaled.
    pub(super) fn codes(self, format: QuantFormat, first: Value) -> Codes {
        packed::codes(format, self.reader.words(), self.start, first, 8)
    }
}
