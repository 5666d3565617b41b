//! A weight times the few rows of a batch that is being decoded.
//!
//! Packing the weight would cost several times the arithmetic, and a pass for each row would read
//! it again. So a tile of dot products reads it where it lies, once.

use std::ops::RangeInclusive;

use bytemuck::cast_slice;
use tensorjack::{DType, Result};

use super::Matrices;
use super::blocked::{Share, Sizes, TERMS, share_out, streamed_columns};
use super::dot::Stored;
use super::tile::Rows;
use crate::kernels::vector::{MAX_LANES, prefetch};
use crate::simd::{Floats, Isa, Vector, array, with_vectors};

/// The counts of rows that it suits.
pub(super) const BATCHES: RangeInclusive<usize> = 2..=16;

/// With four rows, a tile's sums, its weights and one input fill 16 registers. With eight, 28.
const LINES: usize = 3;

/// `weight` has a dense row for each column of `out`.
pub(super) fn linear(
    sizes: Sizes,
    x: Rows<'_>,
    weight: &Matrices<'_>,
    out: &mut [f32],
) -> Result<()> {
    let rectangle = [sizes.rows, streamed_columns(sizes, 16 * LINES)];
    let work = |(): &mut (), share: Share<'_>| {
        with_vectors!(weight.level, isa => {
            let (zero, operands) = (isa.splat(0), (x, weight, sizes.depth));
            match weight.dtype() {
                DType::F16 => multiply(isa, operands, share, #[inline(always)] |it: &[half::f16]| zero.load_f16(cast_slice(it))),
                DType::BF16 => multiply(isa, operands, share, #[inline(always)] |it: &[half::bf16]| zero.load_u16(cast_slice(it)).shl(16)),
                _ => multiply(isa, operands, share, #[inline(always)] |it: &[f32]| isa.load(it)),
            }
        })
    };
    share_out(sizes, rectangle, out, || Ok(()), work)
}

#[inline(always)]
fn multiply<I: Isa, T: Stored>(
    isa: I,
    (x, weight, depth): (Rows<'_>, &Matrices<'_>, usize),
    mut share: Share<'_>,
    widen: impl Fn(&[T]) -> I::Vector + Copy,
) {
    let (weights, stride) = weight.stored::<T>(0, share.column);
    let (rows, columns, ahead) = (share.out.rows, share.out.columns, 2 * LINES * stride);
    for column in (0..columns).step_by(LINES) {
        for start in (0..depth).step_by(TERMS) {
            // A tile at an edge repeats the last line or row.
            let len = TERMS.min(depth - start);
            let lines = array(
                #[inline(always)]
                |line| &weights[(column + line).min(columns - 1) * stride + start..][..len],
            );
            let mut first = 0;
            while first < rows {
                let input = |row: usize| x.from((first + row).min(rows - 1), start).row(0, len);
                let (tall, short): ([_; 8], [_; 4]);
                let sums: &[_] = if I::MANY_REGISTERS && rows - first > 4 {
                    tall = tile(isa, array(input), lines, ahead, widen);
                    &tall
                } else {
                    short = tile(isa, array(input), lines, ahead, widen);
                    &short
                };
                for (row, sums) in (first..rows).zip(sums) {
                    for (out, sum) in share.out.row(row)[column..].iter_mut().zip(sums) {
                        *out = if start == 0 { *sum } else { *out + sum };
                    }
                }
                first += sums.len();
            }
        }
    }
}

/// Each input's dot product with each line. It asks for the weights that lie `ahead` elements on.
#[inline(always)]
fn tile<I: Isa, T: Stored, const ROWS: usize>(
    isa: I,
    inputs: [&[f32]; ROWS],
    lines: [&[T]; LINES],
    ahead: usize,
    widen: impl Fn(&[T]) -> I::Vector,
) -> [[f32; LINES]; ROWS] {
    let (len, lanes) = (inputs[0].len(), isa.lanes());
    assert!(inputs.iter().all(|it| it.len() == len) && lines.iter().all(|it| it.len() == len));
    let (mut sums, whole) = ([[isa.splat(0); LINES]; ROWS], len / lanes * lanes);
    for at in (0..whole).step_by(lanes) {
        // A later tile's lines follow one another, so one stream covers them.
        let later = lines[0].as_ptr().wrapping_add(ahead + LINES * at);
        for byte in (0..LINES * lanes * size_of::<T>()).step_by(64) {
            prefetch(later.wrapping_byte_add(byte));
        }
        // SAFETY: `at + lanes` is at most `len`, which every line has.
        let weights: [_; LINES] = array(
            #[inline(always)]
            |line| widen(unsafe { lines[line].get_unchecked(at..at + lanes) }),
        );
        for row in 0..ROWS {
            // SAFETY: every input has that length too.
            let x = isa.load(unsafe { inputs[row].get_unchecked(at..at + lanes) });
            for line in 0..LINES {
                sums[row][line] = weights[line].mul_add(x, sums[row][line]);
            }
        }
    }
    let mut totals = [[0.0; LINES]; ROWS];
    for row in (0..ROWS).step_by(4) {
        for line in 0..LINES {
            let four = totals_of_four(array(
                #[inline(always)]
                |next| sums[row + next][line],
            ));
            (0..4).for_each(|next| totals[row + next][line] = four[next]);
        }
    }
    for at in whole..len {
        for (totals, input) in totals.iter_mut().zip(inputs) {
            for (total, line) in totals.iter_mut().zip(lines) {
                *total += input[at] * line[at].widen();
            }
        }
    }
    totals
}

/// The sum of each vector's lanes, in the first four places.
#[inline(always)]
pub(super) fn totals_of_four<V: Floats>([a, b, c, d]: [V; 4]) -> [f32; MAX_LANES] {
    let mut all = a.add_neighbours(b).add_neighbours(c.add_neighbours(d));
    for _ in 0..(V::LANES / 4).ilog2() {
        all = all.add_neighbours(all);
    }
    let mut totals = [0.0; MAX_LANES];
    all.store(&mut totals);
    totals
}
