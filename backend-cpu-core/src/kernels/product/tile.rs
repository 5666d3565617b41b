//! The innermost kernel of matrix products, and the packing that feeds it.
//!
//! A panel holds two vectors' worth of columns of the right matrix, one step of depth after
//! another. The left matrix is read where it lies.

use std::ops::Range;

use crate::kernels::vector::{self, MAX_LANES};
use crate::parallel::Disjoint;
use crate::simd::{Isa, Level, Vector, array, dispatch, with_vectors};

/// Rows in a tile. With two vectors a row, that is twelve sums in registers for each panel.
pub(crate) const ROWS: usize = 6;

/// Columns in a panel.
pub(crate) fn panel_width(level: Level) -> usize {
    2 * level.lanes()
}

/// Rows of `f32` that lie `stride` apart.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub(crate) values: &'a [f32],
    pub(crate) stride: usize,
}

impl<'a> Rows<'a> {
    /// The rows from `row` on, each from `column` on.
    #[inline(always)]
    pub(crate) fn from(self, row: usize, column: usize) -> Self {
        Self {
            values: &self.values[row * self.stride + column..],
            stride: self.stride,
        }
    }

    #[inline(always)]
    pub(crate) fn row(self, row: usize, len: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..len]
    }
}

/// A rectangle of a row-major result that one thread owns.
pub(crate) struct Region<'a> {
    out: Disjoint<'a, f32>,
    start: usize,
    stride: usize,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl<'a> Region<'a> {
    /// The first `columns` of each row of `out`.
    pub(crate) fn of(out: &'a mut [f32], stride: usize, columns: usize) -> Self {
        Self::part(out, stride, 0..columns)
    }

    /// Some `columns` of each row of `out`.
    pub(crate) fn part(out: &'a mut [f32], stride: usize, columns: Range<usize>) -> Self {
        assert!(columns.end <= stride);
        Self {
            rows: out.len() / stride,
            out: Disjoint::new(out),
            start: columns.start,
            stride,
            columns: columns.len(),
        }
    }

    /// # Safety
    /// While the region lives, nothing else may use its elements.
    pub(crate) unsafe fn shared(
        out: Disjoint<'a, f32>,
        start: usize,
        stride: usize,
        [rows, columns]: [usize; 2],
    ) -> Self {
        Self {
            out,
            start,
            stride,
            rows,
            columns,
        }
    }

    #[inline(always)]
    pub(crate) fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the row lies in this region, which `&mut self` holds alone.
        unsafe { self.out.slice(self.start + row * self.stride, self.columns) }
    }

    /// Asks for the cache lines of a tile of `rows`, so that storing it later does not wait.
    #[inline(always)]
    pub(crate) fn prefetch(&mut self, [row, column]: [usize; 2], rows: usize) {
        let first = self.row(row).as_ptr().wrapping_add(column);
        (0..rows).for_each(|line| vector::prefetch(first.wrapping_add(line * self.stride)));
    }

    /// Writes, or adds, a tile's sums from `[row, column]`, as far as the region reaches.
    #[inline(always)]
    pub(crate) fn put<I: Isa, const N: usize>(
        &mut self,
        isa: I,
        [row, column]: [usize; 2],
        sums: [[I::Vector; 2]; N],
        add: bool,
    ) {
        let lanes = isa.lanes();
        for (line, sums) in sums.iter().enumerate() {
            if row + line >= self.rows {
                break;
            }
            let out = &mut self.row(row + line)[column..];
            if let Some(out) = out.get_mut(..2 * lanes) {
                for (out, &sum) in out.chunks_exact_mut(lanes).zip(sums) {
                    (if add { sum.add(isa.load(out)) } else { sum }).store(out);
                }
            } else {
                let mut spilled = [0.0; 2 * MAX_LANES];
                sums[0].store(&mut spilled);
                sums[1].store(&mut spilled[lanes..]);
                out.iter_mut()
                    .zip(spilled)
                    .for_each(|(out, sum)| *out = if add { *out + sum } else { sum });
            }
        }
    }
}

/// `N` rows of `left` times `P` panels.
#[inline(always)]
fn tile<I: Isa, const N: usize, const P: usize>(
    isa: I,
    left: [&[f32]; N],
    panels: [&[f32]; P],
    mul_add: &impl Fn(I::Vector, I::Vector, I::Vector) -> I::Vector,
) -> [[[I::Vector; 2]; N]; P] {
    let (lanes, depth) = (isa.lanes(), left[0].len());
    assert!(
        left.iter().all(|row| row.len() >= depth)
            && panels.iter().all(|it| it.len() >= depth * 2 * lanes)
    );
    let mut sums = [[[isa.splat(0); 2]; N]; P];
    for step in 0..depth {
        let columns: [_; P] = array(
            #[inline(always)]
            |panel| {
                // SAFETY: `step` is below `depth`, and every panel was checked to have that many.
                let columns = unsafe {
                    panels[panel].get_unchecked(step * 2 * lanes..(step + 1) * 2 * lanes)
                };
                [isa.load(columns), isa.load(&columns[lanes..])]
            },
        );
        for row in 0..N {
            // SAFETY: `step` is below `depth`, and every row was checked to be that long.
            let x = isa.splat_float(unsafe { *left[row].get_unchecked(step) });
            for (sums, [low, high]) in sums.iter_mut().zip(columns) {
                sums[row] = [
                    mul_add(x, low, sums[row][0]),
                    mul_add(x, high, sums[row][1]),
                ];
            }
        }
    }
    sums
}

/// Panels that lie `stride` apart, of which the first `depth` steps are used.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a> {
    pub(crate) values: &'a [f32],
    pub(crate) stride: usize,
    pub(crate) depth: usize,
}

/// Writes, or adds, the product of `left` and `panels` to all of `out`.
pub(crate) fn multiply(
    level: Level,
    left: Rows<'_>,
    panels: Panels<'_>,
    out: &mut Region<'_>,
    add: bool,
) {
    with_vectors!(level, isa => bands(isa, left, panels, out, add, #[inline(always)] |a, b, sum| a.mul_add(b, sum)));
}

/// [`multiply`], in which `mul_add(left, right, sum)` takes one step.
#[inline(always)]
pub(super) fn bands<I: Isa>(
    isa: I,
    left: Rows<'_>,
    panels: Panels<'_>,
    out: &mut Region<'_>,
    add: bool,
    mul_add: impl Fn(I::Vector, I::Vector, I::Vector) -> I::Vector,
) {
    for row in (0..out.rows).step_by(ROWS) {
        match out.rows - row {
            1 | 2 => band::<_, 2>(isa, left, row, panels, out, add, &mul_add),
            3 | 4 => band::<_, 4>(isa, left, row, panels, out, add, &mul_add),
            _ => band::<_, ROWS>(isa, left, row, panels, out, add, &mul_add),
        }
    }
}

#[inline(always)]
fn band<I: Isa, const N: usize>(
    isa: I,
    left: Rows<'_>,
    row: usize,
    panels: Panels<'_>,
    out: &mut Region<'_>,
    add: bool,
    mul_add: &impl Fn(I::Vector, I::Vector, I::Vector) -> I::Vector,
) {
    let width = 2 * isa.lanes();
    // Past the last row the tile repeats it, and `put` drops those sums.
    let rows: [_; N] = array(
        #[inline(always)]
        |line| left.row((row + line).min(out.rows - 1), panels.depth),
    );
    let values = |panel: usize| &panels.values[panel * panels.stride..][..panels.depth * width];
    // Two panels at once halve the loads of the left matrix.
    let count = out.columns.div_ceil(width);
    let paired = if I::MANY_REGISTERS && N == ROWS {
        count / 2 * 2
    } else {
        0
    };
    for panel in (0..paired).step_by(2) {
        let columns = [panel * width, (panel + 1) * width];
        columns
            .iter()
            .for_each(|&column| out.prefetch([row, column], N));
        let [first, second] = tile(isa, rows, [values(panel), values(panel + 1)], mul_add);
        out.put(isa, [row, columns[0]], first, add);
        out.put(isa, [row, columns[1]], second, add);
    }
    for panel in paired..count {
        out.prefetch([row, panel * width], N);
        let [sums] = tile(isa, rows, [values(panel)], mul_add);
        out.put(isa, [row, panel * width], sums, add);
    }
}

/// Writes up to eight lines, each running along the depth, as the columns of `panel` from `column`.
pub(crate) fn pack_columns(level: Level, lines: &[&[f32]], panel: &mut [f32], column: usize) {
    let (width, depth) = (panel_width(level), lines[0].len());
    // Columns past the last line repeat it; their sums are never stored.
    let lines: [&[f32]; 8] = std::array::from_fn(|line| &lines[line.min(lines.len() - 1)][..depth]);
    let tiled = depth / 8 * 8;
    dispatch!(level, simd => {
        for step in (0..tiled).step_by(8) {
            let parts = std::array::from_fn(#[inline(always)] |line| &lines[line][step..step + 8]);
            vector::transpose(simd, parts, &mut panel[step * width + column..][..7 * width + 8], width);
        }
    });
    for step in tiled..depth {
        panel[step * width + column..][..8]
            .iter_mut()
            .zip(lines)
            .for_each(|(out, line)| *out = line[step]);
    }
}

/// Writes `lines` that run across the columns as the first steps of panels that lie `stride` apart.
pub(crate) fn pack_steps(
    level: Level,
    lines: Rows<'_>,
    [steps, columns]: [usize; 2],
    panels: &mut [f32],
    stride: usize,
) {
    with_vectors!(level, isa => for step in 0..steps {
        let width = 2 * isa.lanes();
        let mut parts = lines.row(step, columns).chunks_exact(width);
        for (panel, part) in (&mut parts).enumerate() {
            // Short parts of long rows are more than a hardware prefetcher follows.
            (0..width).step_by(16).for_each(|line| vector::prefetch(part.as_ptr().wrapping_add(8 * lines.stride + line)));
            panels[panel * stride + step * width..][..width].copy_from_slice(part);
        }
        let rest = parts.remainder();
        if !rest.is_empty() {
            vector::prefetch(rest.as_ptr().wrapping_add(8 * lines.stride));
            let out = &mut panels[columns / width * stride + step * width..][..width];
            out.fill(0.0);
            out[..rest.len()].copy_from_slice(rest);
        }
    });
}
