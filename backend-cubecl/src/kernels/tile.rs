//! Multiplying tiles in shared memory, for matrix products and attention.
//!
//! A workgroup is a [`Grid`] of threads. In the square one, thread `(y, x)` owns the results of rows
//! `y`, `y + 16`, … and columns `x`, `x + 16`, …, and keeps their sums in registers.

use super::rows::{Reader, Row};
use crate::ir::{
    GROUP_SIZE, Shared, Ty, Value, Var, barrier, for_range, target, thread_in_group, uint, when,
};

/// The threads on a side of the square, and the terms of each sum that a tile holds.
pub(super) const SIDE: u32 = 16;
/// A tile's row is four vectors of four. A fifth of padding spreads rows over the memory banks.
const PITCH: u32 = 5;
/// The rows that the workgroup fetches at once, one vector for each thread.
const FETCHED: u32 = 64;

/// How a workgroup's threads are laid over a tile of results.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Grid {
    pub(super) down: u32,
    pub(super) across: u32,
}

impl Grid {
    pub(super) const SQUARE: Grid = Grid::with_width(SIDE);

    pub(super) const fn with_width(across: u32) -> Grid {
        Grid {
            down: GROUP_SIZE / across,
            across,
        }
    }

    pub(super) fn row(self) -> Value {
        thread_in_group() / self.across
    }

    pub(super) fn column(self) -> Value {
        thread_in_group() % self.across
    }
}

/// [`SIDE`] elements of each of some rows, in shared memory.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    shared: Shared,
    rows: u32,
}

impl Tile {
    pub(super) fn new(ty: Ty, rows: u32) -> Tile {
        Tile {
            shared: Shared::new(ty, 4, rows * PITCH),
            rows,
        }
    }

    /// The shared memory that a tile of `rows` takes.
    pub(super) fn bytes(rows: u32, element_size: usize) -> usize {
        (rows * PITCH * 4) as usize * element_size
    }

    /// Vector `quad` of a row.
    pub(super) fn load(self, row: Value, quad: Value) -> Vec<Value> {
        self.shared.load(row * PITCH + quad)
    }

    /// Prepares to fill the tile. `source` gives the row of `reader` for each row of the tile, and
    /// must stay in range even for rows whose results are dropped.
    pub(super) fn feed(self, reader: &Reader, source: impl Fn(Value) -> Value) -> Feed<'_> {
        // Neighbouring threads go whichever way memory is contiguous.
        let (thread, along_rows) = (thread_in_group(), reader.is_contiguous());
        let (row, quad) = (
            along_rows.select(thread / 4, thread % FETCHED),
            along_rows.select(thread % 4, thread / FETCHED),
        );
        let rows = (0..self.rows)
            .step_by(FETCHED as usize)
            .map(|first| (row + first, reader.row(source(row + first))));
        Feed {
            tile: self,
            quad,
            rows: rows.collect(),
        }
    }
}

/// One thread's part in filling a tile.
pub(super) struct Feed<'a> {
    tile: Tile,
    quad: Value,
    rows: Vec<(Value, Row<'a>)>,
}

impl Feed<'_> {
    fn fetch(&self, first: Value, end: Value) -> Vec<Value> {
        self.rows
            .iter()
            .flat_map(|(_, row)| row.four_below(first + self.quad * 4, end))
            .collect()
    }

    fn store(&self, fetched: &[Value]) {
        for (&(row, _), vector) in self.rows.iter().zip(fetched.chunks(4)) {
            when(row.lt(self.tile.rows), || {
                self.tile.shared.store(row * PITCH + self.quad, vector)
            });
        }
    }
}

/// Fills the tiles with each [`SIDE`] elements from `start` to `end` in turn, and runs `multiply`
/// on them. The next are fetched meanwhile. The whole workgroup must call it.
pub(super) fn sweep(feeds: &[&Feed<'_>], start: Value, end: Value, multiply: impl FnOnce(Value)) {
    let hold = |feed: &&Feed<'_>| {
        feed.fetch(start, end)
            .into_iter()
            .map(Var::new)
            .collect::<Vec<_>>()
    };
    let held: Vec<_> = feeds.iter().map(hold).collect();
    for_range(start, end, SIDE, |first| {
        for (feed, held) in feeds.iter().zip(&held) {
            feed.store(&held.iter().map(|value| value.get()).collect::<Vec<_>>());
        }
        barrier();
        for (feed, held) in feeds.iter().zip(&held) {
            held.iter()
                .zip(feed.fetch(first + SIDE, end))
                .for_each(|(held, next)| held.set(next));
        }
        multiply(first);
        barrier();
    });
}

/// One thread's sums, by row and then by column.
pub(super) struct Sums(pub(super) Vec<Vec<Var>>, Grid);

impl Sums {
    pub(super) fn new(ty: Ty, grid: Grid, rows: u32, columns: u32) -> Sums {
        let row = |_| {
            (0..columns / grid.across)
                .map(|_| Var::new(Value::constant(ty, 0)))
                .collect()
        };
        Sums((0..rows / grid.down).map(row).collect(), grid)
    }

    /// Adds the dot product of each row of `a`, as `Tile::load` would give it, with each of `b`.
    pub(super) fn add_products(&self, a: impl Fn(Value, Value) -> Vec<Value>, b: Tile) {
        let (grid, y, x) = (self.1, self.1.row(), self.1.column());
        for_each_quad(|quad| {
            let columns: Vec<_> = (0..b.rows)
                .step_by(grid.across as usize)
                .map(|j| b.load(x + j, quad))
                .collect();
            for (sums, i) in self.0.iter().zip(0..) {
                let row = a(y + i * grid.down, quad);
                for (sum, column) in sums.iter().zip(&columns) {
                    sum.set(
                        row.iter()
                            .zip(column)
                            .fold(sum.get(), |sum, (&a, &b)| a.mul_add(b, sum)),
                    );
                }
            }
        });
    }
}

/// Unrolled, except for a software driver, which takes long to compile each load.
fn for_each_quad(body: impl Fn(Value)) {
    if target().is_software {
        for_range(0, uint(SIDE / 4).opaque(), 1, body);
    } else {
        (0..SIDE / 4).map(uint).for_each(body);
    }
}
