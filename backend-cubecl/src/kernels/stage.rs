//! Shared memory on either side of the tensor cores: factors on their way in, and sums on their
//! way out. Both are counted in items of 16 bytes, and a line is padded with one, which spreads the
//! lines over the memory banks.

use tensorjack::DType;

use super::rows::{Reader, Row};
use crate::ir::{
    Cores, FRAGMENT, Fragment, GROUP_SIZE, PLANE, Shared, Value, plane_and_lane, plane_barrier,
    thread_in_group, uint, when,
};
use crate::numeric::{split, to_native_bf16, to_tf32};

pub(super) const PLANES: u32 = GROUP_SIZE / PLANE;

/// Some terms of each of some rows of a factor.
#[derive(Clone, Copy)]
pub(super) struct StageShape {
    pub(super) cores: Cores,
    pub(super) rows: u32,
    pub(super) depth: u32,
    /// Whether a line is a row, or else one term of every row, as suits rows that are loaded together.
    pub(super) is_along_sum: bool,
    pub(super) copies: u32,
}

impl StageShape {
    /// How many lines there are, and the items in one.
    fn lines(self) -> (u32, u32) {
        let (lines, len) = match self.is_along_sum {
            true => (self.rows, self.depth),
            false => (self.depth, self.rows),
        };
        (lines, len / self.cores.per_item())
    }

    fn items_in_copy(self) -> u32 {
        self.lines().0 * (self.lines().1 + 1)
    }

    pub(super) fn bytes(self) -> usize {
        16 * (self.copies * self.items_in_copy()) as usize
    }
}

#[derive(Clone, Copy)]
pub(super) struct Stage {
    shape: StageShape,
    shared: Shared,
}

impl Stage {
    pub(super) fn new(shape: StageShape) -> Stage {
        let shared = shape.cores.shared(shape.copies * shape.items_in_copy());
        Stage { shape, shared }
    }

    fn pitch(self) -> u32 {
        self.shape.lines().1 + 1
    }

    fn item(self, copy: Value, row: Value, term: Value) -> Value {
        let (line, within) = if self.shape.is_along_sum {
            (row, term)
        } else {
            (term, row)
        };
        copy * self.shape.items_in_copy()
            + line * self.pitch()
            + within / self.shape.cores.per_item()
    }

    /// Stores the bits of the factors that fill one item.
    pub(super) fn store(self, copy: Value, row: Value, term: Value, bits: &[Value]) {
        self.shared.store_packed(self.item(copy, row, term), bits);
    }

    /// The fragment whose first row and first term these are.
    pub(super) fn fragment(self, is_left: bool, copy: Value, row: Value, term: u32) -> Fragment {
        let fragment = Fragment::factor(self.shape.cores, is_left, self.shape.is_along_sum);
        self.load(fragment, copy, row, term);
        fragment
    }

    pub(super) fn load(self, fragment: Fragment, copy: Value, row: Value, term: u32) {
        fragment.load(self.shared, self.item(copy, row, uint(term)), self.pitch());
    }

    /// Prepares to fill the stage from rows `first` onwards of the `count` that start at `base`.
    pub(super) fn feed(self, reader: &Reader, base: Value, first: Value, count: Value) -> Feed<'_> {
        let StageShape {
            rows,
            cores,
            is_along_sum,
            ..
        } = self.shape;
        let (lines, per_line) = self.shape.lines();
        let item = |start: u32| {
            let index = thread_in_group() + start;
            let (line, within) = (
                index / per_line % lines,
                index % per_line * cores.per_item(),
            );
            // Neighbouring threads go whichever way memory is contiguous.
            let (row, term) = match (is_along_sum, reader.is_contiguous()) {
                (false, _) => (within, line),
                (true, along_rows) => (
                    along_rows.select(line, index % rows),
                    along_rows.select(within, index / rows % per_line * cores.per_item()),
                ),
            };
            // Rows past the last repeat it. Their results are dropped.
            let source = reader.row(base + (first + row).min(count - reader.kind.rows_per_load));
            (row, term, source)
        };
        Feed {
            stage: self,
            dtype: reader.dtype(),
            items: (0..lines * per_line)
                .step_by(GROUP_SIZE as usize)
                .map(item)
                .collect(),
        }
    }
}

/// One thread's part in filling a [`Stage`]: the row and the term of each item, and its source.
pub(super) struct Feed<'a> {
    stage: Stage,
    dtype: DType,
    items: Vec<(Value, Value, Row<'a>)>,
}

impl Feed<'_> {
    /// The bits of each item from term `first`, with zeros from `end` on.
    pub(super) fn fetch(&self, first: Value, end: Value) -> Vec<Vec<Value>> {
        let StageShape {
            cores,
            is_along_sum,
            ..
        } = self.stage.shape;
        let terms = if is_along_sum { cores.per_item() } else { 1 };
        let fetch =
            |&(_, term, row): &(Value, Value, Row<'_>)| row.bits_below(first + term, terms, end);
        self.items.iter().map(fetch).collect()
    }

    /// Stores what was fetched in `parts` copies from `copy` on, which add up to it.
    pub(super) fn store(&self, copy: Value, parts: u32, fetched: &[Vec<Value>]) {
        let convert = |bits: Value| match (self.stage.shape.cores, self.dtype) {
            (Cores::Tf32, _) => vec![to_tf32(bits.as_float())],
            (_, DType::F32) if parts == 1 => vec![to_native_bf16(bits.as_float())],
            (_, DType::F32) => split(bits.as_float(), DType::BF16, parts),
            _ => vec![bits],
        };
        let store = || {
            for (&(row, term, _), bits) in self.items.iter().zip(fetched) {
                let converted: Vec<_> = bits.iter().copied().map(convert).collect();
                for part in 0..parts {
                    let bits: Vec<_> = converted.iter().map(|it| it[part as usize]).collect();
                    self.stage.store(copy + part, row, term, &bits);
                }
            }
        };
        let (lines, per_line) = self.stage.shape.lines();
        match lines * per_line {
            items @ ..GROUP_SIZE => when(thread_in_group().lt(items), store),
            _ => store(),
        }
    }
}

/// Where each plane puts some fragments of sums side by side, so that its threads can tell which is which.
#[derive(Clone, Copy)]
pub(super) struct Scratch {
    shared: Shared,
    pitch: u32,
    first: Value,
}

impl Scratch {
    /// The items in a row of one fragment.
    const QUADS: u32 = FRAGMENT / 4;

    pub(super) fn new(cores: Cores, fragments: u32) -> Scratch {
        let pitch = fragments * Self::QUADS + 1;
        Scratch {
            shared: Shared::for_fragments(cores.sum_type(), PLANES * FRAGMENT * pitch),
            pitch,
            first: plane_and_lane().0 * (FRAGMENT * pitch),
        }
    }

    pub(super) fn bytes(fragments: u32) -> usize {
        16 * (PLANES * FRAGMENT * (fragments * Self::QUADS + 1)) as usize
    }

    /// Replaces the contents, once the plane has done with them.
    pub(super) fn put(self, fragments: &[Fragment]) {
        plane_barrier();
        for (fragment, i) in fragments.iter().zip(0..) {
            fragment.store(self.shared, self.first + i * Self::QUADS, self.pitch);
        }
        plane_barrier();
    }

    /// Loads the fragments again, with what the plane has changed.
    pub(super) fn take(self, fragments: &[Fragment]) {
        plane_barrier();
        for (fragment, i) in fragments.iter().zip(0..) {
            fragment.load(self.shared, self.first + i * Self::QUADS, self.pitch);
        }
    }

    /// Four sums of a row, from a multiple of four.
    pub(super) fn load(self, row: Value, column: Value) -> Vec<Value> {
        self.shared.load(self.first + row * self.pitch + column / 4)
    }

    pub(super) fn store(self, row: Value, column: Value, sums: &[Value]) {
        self.shared
            .store(self.first + row * self.pitch + column / 4, sums);
    }
}
