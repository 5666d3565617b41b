//! Cuts a batch of `f32` products into tasks and cache-sized blocks.
//!
//! The right matrix is widened or unpacked a block at a time, so no copy of it is ever whole.

use tensorjack::Result;

use super::tile::{self, Panels, ROWS, Region, Rows};
use super::{dot, few_rows};
use crate::input::Scratch;
use crate::memory::Block;
use crate::parallel::{self, Disjoint};
use crate::simd::Level;

/// Every block of depth starts at a multiple of this, unless the source asks for more.
const DEPTH_STEP: usize = 32;
/// Keeps a tile's rows of the left matrix in the first cache while a panel streams past.
const MAX_DEPTH: usize = 384;
/// Keeps the packed block in the second cache. Processors with wider vectors than 8 floats have a larger one.
const BLOCK_FLOATS: usize = 48 << 10;
/// With no more rows than this, packing costs more than it saves.
pub(super) const FEW_ROWS: usize = 3;
/// Multiplications that are worth handing to another thread.
const TASK_WORK: usize = 32 << 10;
/// Terms that one running sum takes in the kernels for few rows.
pub(super) const TERMS: usize = 4096;

/// The right matrices of a batch, each `[depth, columns]`, read a line at a time.
pub(crate) trait Right: Sync {
    /// Whether a line is a column, running along the depth, rather than a row.
    fn along_depth(&self) -> bool;

    /// What the start of any part of a line must be a multiple of.
    fn granule(&self) -> usize {
        1
    }

    /// `len` values from `start` of one line of one matrix.
    fn line<'s>(
        &'s self,
        matrix: usize,
        line: usize,
        start: usize,
        len: usize,
        scratch: &'s mut Scratch,
    ) -> &'s [f32];

    /// Writes the dot product of `x` with each column from `first`, from depth `start`, if the
    /// source can do that without widening them first.
    fn dots(
        &self,
        _matrix: usize,
        _first: usize,
        _start: usize,
        _x: &[f32],
        _out: &mut [f32],
    ) -> bool {
        false
    }

    /// The rows of one matrix, if they are `f32` in memory.
    fn rows(&self, _matrix: usize) -> Option<Rows<'_>> {
        None
    }

    /// Writes, or adds, the product of `left` and panels that were packed from these lines.
    fn tiles(
        &self,
        level: Level,
        left: Rows<'_>,
        panels: Panels<'_>,
        out: &mut Region<'_>,
        add: bool,
    ) {
        tile::multiply(level, left, panels, out, add);
    }
}

/// The sizes of a batch of products of `[rows, depth]` and `[depth, columns]`.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) batch: usize,
    pub(crate) rows: usize,
    pub(crate) depth: usize,
    pub(crate) columns: usize,
}

/// One thread's share of a product: a matrix, its first row and column, and where they go.
pub(crate) struct Share<'a> {
    pub(crate) matrix: usize,
    pub(crate) row: usize,
    pub(crate) column: usize,
    pub(crate) out: Region<'a>,
}

/// The largest multiple of `step` up to about `most` that cuts `total` into equal parts, whose
/// count is a multiple of `parts`.
pub(crate) fn even_parts(total: usize, most: usize, step: usize, parts: usize) -> usize {
    total
        .div_ceil(total.div_ceil(most).next_multiple_of(parts))
        .next_multiple_of(step)
}

/// Calls `work` on rectangles of `[rows, columns]` that cover `out`. `state` is made once a thread.
pub(crate) fn share_out<State>(
    sizes: Sizes,
    [rows, columns]: [usize; 2],
    out: &mut [f32],
    state: impl Fn() -> Result<State> + Sync,
    work: impl Fn(&mut State, Share<'_>) + Sync,
) -> Result<()> {
    let (down, across, out) = (
        sizes.rows.div_ceil(rows),
        sizes.columns.div_ceil(columns),
        Disjoint::new(out),
    );
    let count = sizes.batch * down * across;
    let together =
        (TASK_WORK / (rows.min(sizes.rows) * columns.min(sizes.columns) * sizes.depth)).max(1);
    parallel::run(count.div_ceil(together), &|tasks| {
        let mut state = state()?;
        for index in tasks.flat_map(|task| task * together..count.min((task + 1) * together)) {
            let (matrix, row, column) = (
                index / (down * across),
                index / across % down * rows,
                index % across * columns,
            );
            let size = [
                rows.min(sizes.rows - row),
                columns.min(sizes.columns - column),
            ];
            // SAFETY: each index is claimed once, and the rectangles of two indices do not overlap.
            let out = unsafe {
                Region::shared(
                    out,
                    (matrix * sizes.rows + row) * sizes.columns + column,
                    sizes.columns,
                    size,
                )
            };
            work(
                &mut state,
                Share {
                    matrix,
                    row,
                    column,
                    out,
                },
            );
        }
        Ok(())
    })
}

/// The rectangle that gives every thread work, with at most `most_columns`, a multiple of `step`.
pub(crate) fn rectangle(sizes: Sizes, most_columns: usize, step: usize) -> [usize; 2] {
    let work = sizes.rows * sizes.depth * sizes.columns;
    let wanted = parallel::threads()
        .div_ceil(sizes.batch)
        .min(work.div_ceil(8 * TASK_WORK));
    if sizes.columns <= most_columns && sizes.rows >= 64 * wanted {
        // So many rows repay each thread's packing of the whole right matrix. Threads that write
        // parts of one row take cache lines from one another.
        return [
            even_parts(sizes.rows, 1024, ROWS, wanted),
            sizes.columns.next_multiple_of(step),
        ];
    }
    let columns = even_parts(sizes.columns, most_columns, step, wanted)
        .max(most_columns.min(3 * step).next_multiple_of(step));
    // Splitting the rows repeats the packing, so it comes second.
    let across = sizes.columns.div_ceil(columns);
    let down = if across.is_multiple_of(wanted) || across >= 4 * wanted {
        1
    } else {
        (2 * wanted).div_ceil(across).next_multiple_of(2)
    };
    [sizes.rows.div_ceil(down).next_multiple_of(ROWS), columns]
}

/// The columns in a task of a product with few rows: long streams, and several for each thread.
pub(crate) fn streamed_columns(sizes: Sizes, step: usize) -> usize {
    let least = TASK_WORK.div_ceil(sizes.depth);
    even_parts(sizes.columns, 64 * least, step, parallel::threads())
        .max(least.next_multiple_of(step))
}

/// Writes each `left(matrix)` times that matrix of `right` to `out`.
pub(crate) fn multiply<'a>(
    level: Level,
    sizes: Sizes,
    left: impl Fn(usize) -> Rows<'a> + Sync,
    right: &dyn Right,
    out: &mut [f32],
) -> Result<()> {
    let (depth_step, column_step) = if right.along_depth() {
        (right.granule(), 1)
    } else {
        (1, right.granule())
    };
    if sizes.rows <= FEW_ROWS {
        let step = if right.along_depth() {
            16
        } else {
            column_step.max(256)
        };
        let rectangle = [sizes.rows, streamed_columns(sizes, step)];
        return share_out(
            sizes,
            rectangle,
            out,
            || Ok(Default::default()),
            |scratch, share| {
                let left = left(share.matrix);
                if right.along_depth() {
                    by_dots(level, left, right, sizes.depth, share, scratch);
                } else {
                    by_weighted_rows(level, left, right, sizes.depth, share, scratch);
                }
            },
        );
    }
    let width = tile::panel_width(level);
    if right
        .rows(0)
        .is_some_and(|right| few_rows::suits(level, sizes, right))
    {
        let right = |matrix| {
            right
                .rows(matrix)
                .expect("the matrices of a batch lie alike")
        };
        return few_rows::multiply(level, sizes, left, right, out);
    }
    let depth = even_parts(sizes.depth, MAX_DEPTH, depth_step.max(DEPTH_STEP), 1).min(sizes.depth);
    let rectangle = rectangle(
        sizes,
        (BLOCK_FLOATS * level.lanes().max(8) / 8 / depth).clamp(width, 512),
        // A tile takes panels two at a time where it can.
        (if sizes.columns >= 8 * width {
            2 * width
        } else {
            width
        })
        .max(column_step),
    );
    let packed_len = depth * rectangle[1].min(sizes.columns).next_multiple_of(width);
    let state = || Ok((Block::of::<f32>(packed_len)?, <[Scratch; 8]>::default()));
    share_out(
        sizes,
        rectangle,
        out,
        state,
        |(packed, scratch), mut share| {
            for start in (0..sizes.depth).step_by(depth) {
                let (depth, packed) = (depth.min(sizes.depth - start), packed.get_mut());
                pack(
                    level,
                    right,
                    share.matrix,
                    [start, depth],
                    [share.column, share.out.columns],
                    packed,
                    scratch,
                );
                let panels = Panels {
                    values: packed,
                    stride: depth * width,
                    depth,
                };
                right.tiles(
                    level,
                    left(share.matrix).from(share.row, start),
                    panels,
                    &mut share.out,
                    start > 0,
                );
            }
        },
    )
}

/// Packs a `[start, len]` of the depth and of the columns of one matrix into panels.
pub(crate) fn pack(
    level: Level,
    right: &dyn Right,
    matrix: usize,
    [start, depth]: [usize; 2],
    [first, columns]: [usize; 2],
    panels: &mut [f32],
    scratch: &mut [Scratch; 8],
) {
    let width = tile::panel_width(level);
    if !right.along_depth() {
        if let Some(rows) = right.rows(matrix) {
            return tile::pack_steps(
                level,
                rows.from(start, first),
                [depth, columns],
                panels,
                depth * width,
            );
        }
        for step in 0..depth {
            let values = right.line(matrix, start + step, first, columns, &mut scratch[0]);
            tile::pack_steps(
                level,
                Rows { values, stride: 0 },
                [1, columns],
                &mut panels[step * width..],
                depth * width,
            );
        }
        return;
    }
    for column in (0..columns.next_multiple_of(width)).step_by(8) {
        let (mut lines, from) = ([&[][..]; 8], column.min(columns - 1));
        for ((line, scratch), column) in lines.iter_mut().zip(&mut *scratch).zip(from..columns) {
            *line = right.line(matrix, first + column, start, depth, scratch);
        }
        let panel = &mut panels[column / width * depth * width..][..depth * width];
        tile::pack_columns(
            level,
            &lines[..(columns - from).min(8)],
            panel,
            column % width,
        );
    }
}

fn by_dots(
    level: Level,
    left: Rows<'_>,
    right: &dyn Right,
    depth: usize,
    mut share: Share<'_>,
    [line, partial]: &mut [Scratch; 2],
) {
    for start in (0..depth).step_by(TERMS) {
        let len = TERMS.min(depth - start);
        for row in 0..share.out.rows {
            let (x, out) = (left.from(row, start).row(0, len), share.out.row(row));
            let sums = if start == 0 {
                &mut *out
            } else {
                partial.values(out.len())
            };
            if !right.dots(share.matrix, share.column, start, x, sums) {
                for (column, sum) in (share.column..).zip(sums.chunks_mut(1)) {
                    dot::dots(
                        level,
                        x,
                        right.line(share.matrix, column, start, len, line),
                        0,
                        sum,
                    );
                }
            }
            if start > 0 {
                let sums = partial.values::<f32>(out.len());
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out += *sum);
            }
        }
    }
}

fn by_weighted_rows(
    level: Level,
    left: Rows<'_>,
    right: &dyn Right,
    depth: usize,
    mut share: Share<'_>,
    [line, band]: &mut [Scratch; 2],
) {
    /// Rows of the right matrix that are streamed side by side.
    const BAND: usize = 8;
    let columns = share.out.columns;
    (0..share.out.rows).for_each(|row| share.out.row(row).fill(0.0));
    for start in (0..depth).step_by(BAND) {
        let len = BAND.min(depth - start);
        let lines = right.rows(share.matrix).map_or_else(
            || {
                let values = band.values(len * columns);
                for (step, out) in (start..).zip(values.chunks_exact_mut(columns)) {
                    out.copy_from_slice(right.line(
                        share.matrix,
                        step,
                        share.column,
                        columns,
                        line,
                    ));
                }
                Rows {
                    values,
                    stride: columns,
                }
            },
            |rows| rows.from(start, share.column),
        );
        for row in 0..share.out.rows {
            dot::add_weighted(
                level,
                left.from(row, start).row(0, len),
                lines,
                share.out.row(row),
            );
        }
    }
}
