//! Products whose three matrices are each found through two tables of offsets.
//!
//! A convolution, its transpose and its weight's gradient are all such products, so no window is
//! ever copied out. Elements of the left matrix are read where they lie; a few vectors' worth of
//! columns of the right one are packed a block at a time.

use std::ops::Range;

use tensorjack::Result;

use super::blocked::even_parts;
use super::tile::ROWS;
use crate::kernels::vector;
use crate::memory::Block;
use crate::parallel::{self, Disjoint};
use crate::simd::{Isa, Level, Vector, array, dispatch, with_vectors};

/// About the floats in a packed block, which stays in the first cache.
const BLOCK: usize = 6 << 10;
/// Keeps a task's sums in the second cache.
const MAX_ROWS: usize = 128 * ROWS;
/// Where results are few, their sums are cut into parts of at least this many terms, for the threads.
const PART: usize = 3072;
/// The most floats that those parts may take.
const PARTS_ROOM: usize = 1 << 18;

/// Where the elements of a matrix lie: at the sum of a row's offset, a column's and a group's.
pub(super) struct Offsets {
    pub(super) rows: Vec<usize>,
    pub(super) columns: Vec<usize>,
    /// From one group's matrix to the next.
    pub(super) group: usize,
}

impl Offsets {
    fn end(&self, groups: usize) -> usize {
        let most = |offsets: &[usize]| offsets.iter().copied().max().unwrap_or(0);
        most(&self.rows) + most(&self.columns) + (groups - 1) * self.group + 1
    }
}

/// `count` offsets that lie `stride` apart.
pub(super) fn steps(count: usize, stride: usize) -> Vec<usize> {
    (0..count).map(|step| step * stride).collect()
}

/// The sum of one offset from each list, for every choice in row-major order.
pub(super) fn grid(lists: impl IntoIterator<Item = Vec<usize>>) -> Vec<usize> {
    lists.into_iter().fold(vec![0], |outer, inner| {
        let mut sums = Vec::with_capacity(outer.len() * inner.len());
        for outer in outer {
            sums.extend(inner.iter().map(|inner| outer + inner));
        }
        sums
    })
}

/// A product for each group.
pub(super) struct Product<'a> {
    pub(super) level: Level,
    pub(super) groups: usize,
    pub(super) left: (&'a [f32], Offsets),
    pub(super) right: (&'a [f32], Offsets),
}

/// One thread's share at a time.
struct Task {
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    depth: Range<usize>,
}

impl Product<'_> {
    /// Writes the results to their `places` in `out`.
    ///
    /// # Safety
    /// No two results may have the same place.
    pub(super) unsafe fn write(&self, places: &Offsets, out: &mut [f32]) -> Result<()> {
        let (values, left) = &self.left;
        assert!(left.end(self.groups) <= values.len());
        let (rows, depth, columns) = (places.rows.len(), left.columns.len(), places.columns.len());
        let width = self.width(columns);
        let (across, size) = (columns.div_ceil(width), rows * width);
        let panels = self.groups * across;
        // The parts follow from the sizes alone, so the sums do not depend on the count of threads.
        let part = depth.div_ceil((depth / PART).min(PARTS_ROOM / (panels * size)).max(1));
        let parts = depth.div_ceil(part);
        let wanted = match panels * parts < 4 * parallel::threads() {
            true => (2 * parallel::threads())
                .div_ceil(panels * parts)
                .min(rows.div_ceil(8 * ROWS)),
            false => 1,
        };
        let height = even_parts(rows, MAX_ROWS, ROWS, wanted);
        let down = rows.div_ceil(height);
        // Neighbouring tasks share rows of the left matrix, which is the one that is read again.
        let task = |index: usize| {
            let (column, row) = (index % across * width, index / across % down * height);
            let (group, first) = (
                index / across / down % self.groups,
                index / panels / down * part,
            );
            Task {
                group,
                rows: row..rows.min(row + height),
                columns: column..columns.min(column + width),
                depth: first..depth.min(first + part),
            }
        };
        let (count, room, out) = (panels * down, height * width, Disjoint::new(out));
        let place = |task: &Task, sums: &[f32]| {
            let rows = &places.rows[task.rows.clone()];
            let columns = &places.columns[task.columns.clone()];
            // SAFETY: each task's results are placed once, and the caller vouches that places differ.
            unsafe {
                scatter(
                    self.level,
                    sums,
                    width,
                    task.group * places.group,
                    [rows, columns],
                    out,
                )
            }
        };
        let mut partial = Block::of::<f32>(if parts > 1 { parts * count * room } else { 0 })?;
        let shared = Disjoint::new(partial.get_mut::<f32>());
        parallel::run(parts * count, &|tasks| {
            let (mut panel, mut own) = (
                Block::of::<f32>(depth.min(2 * BLOCK / width) * width)?,
                Block::of::<f32>(room)?,
            );
            for index in tasks {
                let task = task(index);
                if parts == 1 {
                    self.multiply(&task, width, panel.get_mut(), own.get_mut());
                    place(&task, own.get());
                } else {
                    // SAFETY: each task is claimed once, and has its own room.
                    let sums = unsafe { shared.slice(index * room, room) };
                    self.multiply(&task, width, panel.get_mut(), sums);
                }
            }
            Ok(())
        })?;
        if parts > 1 {
            let (totals, rest) = partial.get_mut::<f32>().split_at_mut(count * room);
            for part in rest.chunks_exact(totals.len()) {
                totals
                    .iter_mut()
                    .zip(part)
                    .for_each(|(total, sum)| *total += sum);
            }
            (0..)
                .zip(totals.chunks_exact(room))
                .for_each(|(index, sums)| place(&task(index), sums));
        }
        Ok(())
    }

    /// The columns in a panel: as many whole vectors as the registers hold sums for.
    fn width(&self, columns: usize) -> usize {
        fn most<I: Isa>(_: I) -> usize {
            if I::MANY_REGISTERS { 4 } else { 2 }
        }
        let lanes = self.level.lanes();
        even_parts(
            columns,
            with_vectors!(self.level, isa => most(isa)) * lanes,
            lanes,
            1,
        )
    }

    fn multiply(&self, task: &Task, width: usize, panel: &mut [f32], sums: &mut [f32]) {
        let ((left, by_left), (right, by_right)) = (&self.left, &self.right);
        let (left, right) = (
            &left[task.group * by_left.group..],
            &right[task.group * by_right.group..],
        );
        let (rows, columns) = (
            &by_left.rows[task.rows.clone()],
            &by_right.columns[task.columns.clone()],
        );
        let step = task
            .depth
            .len()
            .div_ceil(((task.depth.len() * width + BLOCK / 2) / BLOCK).max(1));
        for start in task.depth.clone().step_by(step) {
            let (depth, add) = (
                start..task.depth.end.min(start + step),
                start > task.depth.start,
            );
            gather(
                self.level,
                right,
                [&by_right.rows[depth.clone()], columns],
                width,
                panel,
            );
            let next = &by_right.rows[depth.end..task.depth.end.min(depth.end + step)];
            let (offsets, ahead) = (
                [rows, &by_left.columns[depth]],
                lines(right, [next, columns]),
            );
            // SAFETY: `write` checked that the offsets lie in the left matrix.
            with_vectors!(self.level, isa => unsafe {
                match width / isa.lanes() {
                    1 => tiles::<_, 1>(isa, left, offsets, panel, sums, add, &ahead),
                    2 => tiles::<_, 2>(isa, left, offsets, panel, sums, add, &ahead),
                    3 => tiles::<_, 3>(isa, left, offsets, panel, sums, add, &ahead),
                    _ => tiles::<_, 4>(isa, left, offsets, panel, sums, add, &ahead),
                }
            });
        }
    }
}

/// Writes, or adds, the product with a panel of `N` vectors to whole tiles of `sums`. Meanwhile
/// it fetches the lines `ahead`.
///
/// # Safety
/// Every row's offset plus every step's must lie in `left`.
#[inline(always)]
unsafe fn tiles<I: Isa, const N: usize>(
    isa: I,
    left: &[f32],
    [rows, depth]: [&[usize]; 2],
    panel: &[f32],
    sums: &mut [f32],
    add: bool,
    ahead: &[*const f32],
) {
    let lanes = isa.lanes();
    let mut ahead = ahead.chunks(ahead.len().div_ceil(rows.len().div_ceil(ROWS)).max(1));
    for (rows, out) in rows
        .chunks(ROWS)
        .zip(sums.chunks_exact_mut(ROWS * N * lanes))
    {
        ahead
            .next()
            .into_iter()
            .flatten()
            .for_each(|&line| vector::prefetch_far(line));
        // Past the last row the tile repeats it.
        let rows: [_; ROWS] = array(
            #[inline(always)]
            |row| left.as_ptr().wrapping_add(rows[row.min(rows.len() - 1)]),
        );
        let mut sums = [[isa.splat(0); N]; ROWS];
        for (&step, columns) in depth.iter().zip(panel.chunks_exact(N * lanes)) {
            let columns: [_; N] = array(
                #[inline(always)]
                |vector| isa.load(&columns[vector * lanes..]),
            );
            for row in 0..ROWS {
                // SAFETY: the caller vouches for the offsets.
                let x = isa.splat_float(unsafe { *rows[row].add(step) });
                for (sum, column) in sums[row].iter_mut().zip(columns) {
                    *sum = x.mul_add(column, *sum);
                }
            }
        }
        for (out, &sum) in out.chunks_exact_mut(lanes).zip(sums.as_flattened()) {
            (if add { sum.add(isa.load(out)) } else { sum }).store(out);
        }
    }
}

/// The cache lines of a block: too many short runs for a hardware prefetcher to follow.
fn lines(values: &[f32], [rows, columns]: [&[usize]; 2]) -> Vec<*const f32> {
    let starts = |offsets: &[usize]| {
        let mut starts = offsets.to_vec();
        starts.dedup_by(|next, kept| next.abs_diff(*kept) < 16);
        starts
    };
    let all = grid([starts(columns), starts(rows)]).into_iter();
    all.map(|offset| values.as_ptr().wrapping_add(offset))
        .collect()
}

fn is_run(offsets: &[usize]) -> bool {
    offsets.windows(2).all(|pair| pair[1] == pair[0] + 1)
}

/// Visits squares of 8 whose rows lie side by side, which transpose in registers, and the rows that
/// are left. Squares overlap where 8 does not divide a size.
#[inline(always)]
fn squares(rows: &[usize], columns: usize, mut visit: impl FnMut(Piece)) {
    let starts = |len: usize| (0..len).step_by(8).map(move |start| start.min(len - 8));
    let (mut first, mut loose) = (0, 0);
    for run in rows.chunk_by(|a, b| *b == a + 1) {
        if run.len() >= 8 && columns >= 8 {
            visit(Piece::Rows(loose..first));
            for column in starts(columns) {
                for row in starts(run.len()) {
                    visit(Piece::Square(first + row, column));
                }
            }
            loose = first + run.len();
        }
        first += run.len();
    }
    visit(Piece::Rows(loose..first));
}

enum Piece {
    Square(usize, usize),
    Rows(Range<usize>),
}

/// Copies a matrix out of `from`, as rows that lie `width` apart.
fn gather(
    level: Level,
    from: &[f32],
    [rows, columns]: [&[usize]; 2],
    width: usize,
    out: &mut [f32],
) {
    if columns.len() < width {
        // Stale values could be subnormal, which is slow.
        out.fill(0.0);
    }
    if is_run(columns) {
        for (row, out) in rows.iter().zip(out.chunks_exact_mut(width)) {
            out[..columns.len()].copy_from_slice(&from[row + columns[0]..][..columns.len()]);
        }
        return;
    }
    dispatch!(level, simd => squares(rows, columns.len(), #[inline(always)] |piece| match piece {
        Piece::Square(row, column) => {
            let lines = array(#[inline(always)] |line| &from[rows[row] + columns[column + line]..][..8]);
            vector::transpose(simd, lines, &mut out[row * width + column..][..7 * width + 8], width);
        }
        Piece::Rows(range) => {
            for row in range {
                let from = &from[rows[row]..];
                out[row * width..].iter_mut().zip(columns).for_each(|(out, &column)| *out = from[column]);
            }
        }
    }));
}

/// Undoes [`gather`], from `start` in `out`.
///
/// # Safety
/// Nothing else may be using those places.
unsafe fn scatter(
    level: Level,
    from: &[f32],
    width: usize,
    start: usize,
    [rows, columns]: [&[usize]; 2],
    out: Disjoint<'_, f32>,
) {
    // SAFETY: each call is for places of this matrix, for which the caller vouches.
    let at = |offset: usize, len: usize| unsafe { out.slice(start + offset, len) };
    if is_run(columns) {
        for (row, from) in rows.iter().zip(from.chunks_exact(width)) {
            at(row + columns[0], columns.len()).copy_from_slice(&from[..columns.len()]);
        }
        return;
    }
    dispatch!(level, simd => squares(rows, columns.len(), #[inline(always)] |piece| match piece {
        Piece::Square(row, column) => {
            let mut square = [[0.0; 8]; 8];
            let lines = array(#[inline(always)] |line| &from[(row + line) * width + column..][..8]);
            vector::transpose(simd, lines, square.as_flattened_mut(), 8);
            for (line, column) in square.iter().zip(&columns[column..]) {
                at(rows[row] + column, 8).copy_from_slice(line);
            }
        }
        Piece::Rows(range) => {
            for first in range.clone().step_by(32) {
                for (column, offset) in columns.iter().enumerate() {
                    for row in first..range.end.min(first + 32) {
                        at(rows[row] + offset, 1)[0] = from[row * width + column];
                    }
                }
            }
        }
    }));
}
