//! Kernels for products with one row on the left, which are bound by memory rather than arithmetic.

use fearless_simd::prelude::*;
use fearless_simd::{Level, f32x8};
use half::f16;

use super::tile::Rows;
use crate::convert::bf16_to_f32;
use crate::kernels::vector::{prefetch, splat};
use crate::simd::dispatch;

/// How far ahead of the weights being read their cache lines are asked for. Hardware prefetchers
/// stop at each page boundary.
pub(crate) const PREFETCH_BYTES: usize = 2048;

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

#[inline(always)]
pub(crate) fn dot<S: Simd, T: Stored>(simd: S, x: &[f32], weights: &[T]) -> f32 {
    let mut sums = [f32x8::splat(simd, 0.0); 4];
    let ((x_groups, x), (groups, weights)) =
        (x.as_chunks::<32>(), weights[..x.len()].as_chunks::<32>());
    for (x, weights) in x_groups.iter().zip(groups) {
        for line in 0..size_of::<T>() / 2 {
            prefetch(
                weights
                    .as_ptr()
                    .wrapping_byte_add(PREFETCH_BYTES + 64 * line),
            );
        }
        for ((sum, x), weights) in sums
            .iter_mut()
            .zip(x.as_chunks::<8>().0)
            .zip(weights.as_chunks::<8>().0)
        {
            *sum = T::widen_eight(simd, weights).mul_add(f32x8::load_array_ref(simd, x), *sum);
        }
    }
    let mut sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    let ((x_parts, x), (parts, weights)) = (x.as_chunks::<8>(), weights.as_chunks::<8>());
    for (x, weights) in x_parts.iter().zip(parts) {
        sum = T::widen_eight(simd, weights).mul_add(f32x8::load_array_ref(simd, x), sum);
    }
    x.iter()
        .zip(weights)
        .fold(sum.reduce_sum(), |sum, (x, weight)| {
            sum + x * weight.widen()
        })
}

/// `out[i]` is the dot product of `x` and the line of `weights` from `i * stride`.
pub(crate) fn dots<T: Stored>(
    level: Level,
    x: &[f32],
    weights: &[T],
    stride: usize,
    out: &mut [f32],
) {
    dispatch!(level, simd => {
        for (line, out) in out.iter_mut().enumerate() {
            *out = dot(simd, x, &weights[line * stride..]);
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
