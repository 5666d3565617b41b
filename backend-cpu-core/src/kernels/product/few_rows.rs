//! A few rows times a matrix whose rows lie side by side.
//!
//! The product is bound by reading that matrix, so it is not packed. Tiles take a band of its rows
//! where they lie, and ask for the next band meanwhile.

use tensorjack::Result;

use super::blocked::{Share, Sizes, even_parts, share_out};
use super::tile::{self, Rows};
use crate::kernels::vector::{MAX_LANES, prefetch};
use crate::parallel;
use crate::simd::{Isa, Level, Vector, array, with_vectors};

/// With fewer steps between them, the stores of two threads to one row of the result slow each other.
const BAND: usize = 64;
/// Keeps two bands in the second cache.
const MOST_COLUMNS: usize = 256;

/// Whether it is faster than packing `right`.
pub(super) fn suits(level: Level, sizes: Sizes, right: Rows<'_>) -> bool {
    // Each tile of rows reads a band again. Rows that are whole pages apart would evict one another.
    let rereads_well =
        level.lanes() == MAX_LANES && sizes.depth > BAND && !right.stride.is_multiple_of(1024);
    sizes.rows <= if rereads_well { 128 } else { 16 }
        && sizes.columns.is_multiple_of(tile::panel_width(level))
}

pub(super) fn multiply<'a, 'b>(
    level: Level,
    sizes: Sizes,
    left: impl Fn(usize) -> Rows<'a> + Sync,
    right: impl Fn(usize) -> Rows<'b> + Sync,
    out: &mut [f32],
) -> Result<()> {
    let wanted = parallel::threads().div_ceil(sizes.batch);
    let columns = even_parts(
        sizes.columns,
        MOST_COLUMNS,
        tile::panel_width(level),
        wanted,
    );
    let work = |(): &mut (), share: Share<'_>| {
        let operands = [
            left(share.matrix),
            right(share.matrix).from(0, share.column),
        ];
        with_vectors!(level, isa => bands(isa, operands, sizes.depth, share));
    };
    share_out(sizes, [sizes.rows, columns], out, || Ok(()), work)
}

#[inline(always)]
fn bands<I: Isa>(isa: I, [left, right]: [Rows<'_>; 2], depth: usize, mut share: Share<'_>) {
    let rows = share.out.rows;
    for start in (0..depth).step_by(BAND) {
        let len = BAND.min(depth - start);
        for column in (0..share.out.columns).step_by(2 * isa.lanes()) {
            let (mut row, right) = (0, right.from(start, column));
            while row < rows {
                let line = |line: usize| left.from((row + line).min(rows - 1), start).row(0, len);
                let ahead = if row == 0 { BAND * right.stride } else { 0 };
                if I::MANY_REGISTERS && rows - row > 4 {
                    let sums = tile::<I, 8>(isa, array(line), right, ahead);
                    share.out.put(isa, [row, column], sums, start > 0);
                    row += 8;
                } else {
                    let sums = tile::<I, 4>(isa, array(line), right, ahead);
                    share.out.put(isa, [row, column], sums, start > 0);
                    row += 4;
                }
            }
        }
    }
}

/// `left` times two vectors of each row of `right`. It asks for what lies `ahead` elements on.
#[inline(always)]
fn tile<I: Isa, const N: usize>(
    isa: I,
    left: [&[f32]; N],
    right: Rows<'_>,
    ahead: usize,
) -> [[I::Vector; 2]; N] {
    let (lanes, len) = (isa.lanes(), left[0].len());
    assert!(left.iter().all(|row| row.len() == len));
    let mut sums = [[isa.splat(0); 2]; N];
    for step in 0..len {
        let values = right.row(step, 2 * lanes);
        if ahead > 0 {
            for line in (0..2 * lanes).step_by(16) {
                prefetch(values.as_ptr().wrapping_add(ahead + line));
            }
        }
        let [low, high] = [isa.load(values), isa.load(&values[lanes..])];
        for (sums, row) in sums.iter_mut().zip(left) {
            // SAFETY: every row was checked to have `len` elements.
            let x = isa.splat_float(unsafe { *row.get_unchecked(step) });
            *sums = [x.mul_add(low, sums[0]), x.mul_add(high, sums[1])];
        }
    }
    sums
}
