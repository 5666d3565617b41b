//! The two products of decoding, which widen each cached value once for several queries.

use std::ops::Range;

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};

use crate::kernels::vector::{MAX_LANES, prefetch};
use crate::simd::{Floats, Isa, Vector, array};

/// The most positions that are taken at once.
pub(super) const SPAN: usize = 512;
/// How many lines ahead of the one being read are asked for.
const AHEAD: usize = 48;

/// A float that widens to `f32` as it is loaded.
pub(super) trait Cached: Pod {
    fn load<I: Isa>(isa: I, values: &[Self]) -> I::Vector;
}

impl Cached for f32 {
    #[inline(always)]
    fn load<I: Isa>(isa: I, values: &[Self]) -> I::Vector {
        isa.load(values)
    }
}

impl Cached for f16 {
    #[inline(always)]
    fn load<I: Isa>(isa: I, values: &[Self]) -> I::Vector {
        isa.splat(0).load_f16(cast_slice(values))
    }
}

impl Cached for bf16 {
    #[inline(always)]
    fn load<I: Isa>(isa: I, values: &[Self]) -> I::Vector {
        isa.splat(0).load_u16(cast_slice(values)).shl(16)
    }
}

/// The keys or the values of some positions. Their width is a whole number of vectors.
#[derive(Clone, Copy)]
pub(super) struct Lines<'a, T> {
    pub(super) values: &'a [T],
    pub(super) stride: usize,
    pub(super) count: usize,
    pub(super) width: usize,
}

impl<'a, T> Lines<'a, T> {
    /// Part of a line, which past the last line is the last's.
    #[inline(always)]
    fn read(self, line: usize, columns: Range<usize>) -> &'a [T] {
        let part =
            &self.values[line.min(self.count - 1) * self.stride + columns.start..][..columns.len()];
        let ahead = part.as_ptr().wrapping_add(AHEAD * self.stride);
        for cache_line in 0..size_of_val(part).div_ceil(64) {
            prefetch(ahead.wrapping_byte_add(64 * cache_line));
        }
        part
    }
}

/// Writes the product of each of `queries` with each key, and more up to a whole vector.
#[inline(always)]
pub(super) fn scores<I: Isa, T: Cached, const ROWS: usize>(
    isa: I,
    queries: [&[f32]; ROWS],
    keys: Lines<'_, T>,
    out: &mut [[f32; SPAN]; ROWS],
) {
    let lanes = isa.lanes();
    assert!(queries.iter().all(|query| query.len() == keys.width));
    for first in (0..keys.count).step_by(lanes) {
        let mut fours = [[isa.splat(0); MAX_LANES / 4]; ROWS];
        for four in 0..lanes / 4 {
            let lines: [_; 4] = array(
                #[inline(always)]
                |key| keys.read(first + 4 * four + key, 0..keys.width),
            );
            let mut sums = [[isa.splat(0); 4]; ROWS];
            for part in 0..keys.width / lanes {
                let columns = part * lanes..(part + 1) * lanes;
                // SAFETY: the columns are within the width, which is the length of every key and query.
                let parts: [_; 4] = array(
                    #[inline(always)]
                    |key| T::load(isa, unsafe { lines[key].get_unchecked(columns.clone()) }),
                );
                for (sums, query) in sums.iter_mut().zip(queries) {
                    // SAFETY: as above.
                    let query = isa.load(unsafe { query.get_unchecked(columns.clone()) });
                    *sums = array(
                        #[inline(always)]
                        |key| parts[key].mul_add(query, sums[key]),
                    );
                }
            }
            for (fours, [a, b, c, d]) in fours.iter_mut().zip(sums) {
                fours[four] = a.add_neighbours(b).add_neighbours(c.add_neighbours(d));
            }
        }
        for (out, [a, b, c, d]) in out.iter_mut().zip(fours) {
            let totals = match lanes {
                4 => a,
                8 => a.add_neighbours(b),
                _ => a.add_neighbours(b).add_neighbours(c.add_neighbours(d)),
            };
            totals.store(&mut out[first..]);
        }
    }
}

/// For each row of `weights`, the sum of `N` vectors of each line, from `column`, times its weight.
#[inline(always)]
pub(super) fn weighted_sums<I: Isa, T: Cached, const ROWS: usize, const N: usize>(
    isa: I,
    weights: &[[f32; SPAN]; ROWS],
    values: Lines<'_, T>,
    column: usize,
) -> [[I::Vector; N]; ROWS] {
    let (lanes, mut sums) = (isa.lanes(), [[isa.splat(0); N]; ROWS]);
    for line in 0..values.count {
        let part = values.read(line, column..column + N * lanes);
        let parts: [_; N] = array(
            #[inline(always)]
            |vector| T::load(isa, &part[vector * lanes..][..lanes]),
        );
        for (sums, weights) in sums.iter_mut().zip(weights) {
            let weight = isa.splat_float(weights[line]);
            *sums = array(
                #[inline(always)]
                |vector| parts[vector].mul_add(weight, sums[vector]),
            );
        }
    }
    sums
}
