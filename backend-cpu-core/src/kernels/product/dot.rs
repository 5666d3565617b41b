//! Kernels for products with one row on the left, which are bound by memory rather than arithmetic.

use fearless_simd::f32x8;
use fearless_simd::prelude::*;
use half::f16;

use super::tile::Rows;
use crate::convert::bf16_to_f32;
use crate::kernels::vector::{prefetch, splat};
use crate::simd::{Level, dispatch};

/// How far ahead of the weights being read their cache lines are asked for. Hardware prefetchers
/// stop at each page boundary.
const PREFETCH_BYTES: usize = 512;

/// Parts of the weights, far apart, that are read side by side. A core draws half as much again
/// from memory that way as from one stream.
const STREAMS: usize = 8;

/// A float that widens to `f32` in registers.
pub(crate) trait Stored: bytemuck::Pod {
    fn widen(self) -> f32;

    #[inline(always)]
    fn widen_eight<S: Simd>(simd: S, values: &[Self; 8]) -> f32x8<S> {
        f32x8::from_fn(
            simd,
            #[inline(always)]
            |lane| values[lane].widen(),
        )
    }
}

impl Stored for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn widen_eight<S: Simd>(simd: S, values: &[Self; 8]) -> f32x8<S> {
        f32x8::load_array_ref(simd, values)
    }
}

impl Stored for half::bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        bf16_to_f32(self.to_bits())
    }
}

impl Stored for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    fn widen_eight<S: Simd>(simd: S, values: &[Self; 8]) -> f32x8<S> {
        #[cfg(target_arch = "x86_64")]
        if simd.level().as_avx2().is_some() {
            // SAFETY: the AVX2 level includes F16C.
            let wide = unsafe { std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(*values)) };
            return f32x8::load_array(simd, bytemuck::cast(wide));
        }
        let mut wide = [0.0; 8];
        half::slice::HalfFloatSliceExt::convert_to_f32_slice(&values[..], &mut wide);
        f32x8::load_array(simd, wide)
    }
}

/// The dot product of `x` with each of `N` lines. The order of the sums does not depend on `N`.
#[inline(always)]
fn side_by_side<S: Simd, T: Stored, const N: usize>(
    simd: S,
    x: &[f32],
    lines: [&[T]; N],
) -> [f32; N] {
    assert!(lines.iter().all(|line| line.len() >= x.len()));
    let mut sums = [f32x8::splat(simd, 0.0); N];
    let (parts, rest) = x.as_chunks::<8>();
    let per_cache_line = 64 / size_of::<[T; 8]>();
    for (group, parts) in parts.chunks(per_cache_line).enumerate() {
        let start = 8 * per_cache_line * group;
        for line in lines {
            prefetch(
                line.as_ptr()
                    .wrapping_add(start)
                    .wrapping_byte_add(PREFETCH_BYTES),
            );
        }
        for (part, x) in parts.iter().enumerate() {
            let x = f32x8::load_array_ref(simd, x);
            for line in 0..N {
                // SAFETY: these eight positions lie within `x`, and every line is at least as long.
                let weights =
                    unsafe { &*lines[line].as_ptr().add(start + 8 * part).cast::<[T; 8]>() };
                sums[line] = T::widen_eight(simd, weights).mul_add(x, sums[line]);
            }
        }
    }
    let mut totals = [0.0; N];
    for line in 0..N {
        let pairs = rest.iter().zip(&lines[line][8 * parts.len()..]);
        totals[line] = pairs.fold(sums[line].reduce_sum(), |sum, (x, weight)| {
            sum + x * weight.widen()
        });
    }
    totals
}

/// `out[i]` is the dot product of `x` and the line of `weights` from `i * stride`.
pub(crate) fn dots<T: Stored>(
    level: Level,
    x: &[f32],
    weights: &[T],
    stride: usize,
    out: &mut [f32],
) {
    let apart = out.len() / STREAMS;
    dispatch!(level, simd => {
        for first in 0..apart {
            let mut lines = [weights; STREAMS];
            for (stream, line) in lines.iter_mut().enumerate() {
                *line = &weights[(first + stream * apart) * stride..];
            }
            for (stream, total) in side_by_side(simd, x, lines).into_iter().enumerate() {
                out[first + stream * apart] = total;
            }
        }
        for (line, out) in out.iter_mut().enumerate().skip(STREAMS * apart) {
            [*out] = side_by_side(simd, x, [&weights[line * stride..]]);
        }
    });
}

/// Adds to `out` each of `lines` times its weight.
pub(crate) fn add_weighted(level: Level, weights: &[f32], lines: Rows<'_>, out: &mut [f32]) {
    /// Takes `N` vectors of columns at a time, and gives the first column that is left.
    #[inline(always)]
    fn columns<S: Simd, const N: usize>(
        simd: S,
        weights: &[f32],
        lines: Rows<'_>,
        out: &mut [f32],
        mut start: usize,
    ) -> usize {
        let lanes = S::f32s::LEN;
        while let Some(out) = out.get_mut(start..start + N * lanes) {
            let mut sums = [splat(simd, 0.0); N];
            for (line, &weight) in weights.iter().enumerate() {
                for (sum, part) in sums.iter_mut().zip(
                    lines
                        .from(line, start)
                        .row(0, N * lanes)
                        .chunks_exact(lanes),
                ) {
                    *sum = S::f32s::from_slice(simd, part).mul_add(splat(simd, weight), *sum);
                }
            }
            for (out, sum) in out.chunks_exact_mut(lanes).zip(sums) {
                (sum + S::f32s::from_slice(simd, out)).store_slice(out);
            }
            start += N * lanes;
        }
        start
    }
    let start = dispatch!(level, simd => {
        let start = columns::<_, 8>(simd, weights, lines, out, 0);
        columns::<_, 1>(simd, weights, lines, out, start)
    });
    for (column, out) in out.iter_mut().enumerate().skip(start) {
        *out += weights
            .iter()
            .enumerate()
            .map(|(line, weight)| weight * lines.values[line * lines.stride + column])
            .sum::<f32>();
    }
}
