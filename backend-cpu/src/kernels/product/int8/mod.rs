//! Products of packed weights with activations rounded to 8 bits, in integer arithmetic.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod tiled;

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use fearless_simd::{Level, f32x8, i16x16, i32x8};
use tensorjack::Result;
use tensorjack::quant::QuantFormat;

use super::blocked::{self, Sizes};
use super::dot::PREFETCH_BYTES;
use super::tile::Rows;
use super::unpack::{self, Format};
use crate::kernels::rows_a_task;
use crate::kernels::vector::prefetch;
use crate::memory::Block;
use crate::parallel;
use crate::simd::dispatch;

/// With no more rows than this, each streams the weights on its own.
const FEW_ROWS: usize = 4;

/// Multiplies rows of activations by the transpose of packed weights.
pub(super) type Kernel = fn(Level, Sizes, Rows<'_>, &[u8], &mut [f32]) -> Result<()>;

/// The kernel for a format whose weights are integers.
pub(super) fn kernel(format: QuantFormat) -> Option<Kernel> {
    Some(match format {
        QuantFormat::Q8_0 => multiply::<unpack::Q8_0>,
        QuantFormat::Q4_0 => multiply::<unpack::Q4_0>,
        QuantFormat::Q4_1 => multiply::<unpack::Q4_1>,
        QuantFormat::Q5_0 => multiply::<unpack::Q5_0>,
        QuantFormat::Q5_1 => multiply::<unpack::Q5_1>,
        QuantFormat::Q4_K => multiply::<unpack::Q4_K>,
        QuantFormat::Q5_K => multiply::<unpack::Q5_K>,
        QuantFormat::Q6_K => multiply::<unpack::Q6_K>,
        _ => return None,
    })
}

/// 32 activations, each about `scale * code`. The codes are within ±127, and wide for multiplying.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Rounded {
    codes: [i16; 32],
    scale: f32,
    /// The sum of the activations, which a run's offset multiplies.
    sum: f32,
}

#[inline(always)]
fn round<S: Simd>(simd: S, values: &[f32; 32]) -> Rounded {
    let parts: [f32x8<S>; 4] = std::array::from_fn(
        #[inline(always)]
        |part| f32x8::from_slice(simd, &values[8 * part..][..8]),
    );
    // Compared as bits, NaN is the largest magnitude, so it reaches the scale and the result.
    let [a, b, c, d] = parts.map(
        #[inline(always)]
        |part| part.abs().bitcast::<i32x8<S>>(),
    );
    let largest = f32::from_bits(a.max(b).max(c.max(d)).reduce_max() as u32);
    let inverse = (127.0 / largest).min(f32::MAX);
    let [a, b, c, d] = parts.map(
        #[inline(always)]
        |part| (part * inverse).round_ties_even().to_int::<i32x8<S>>(),
    );
    Rounded {
        codes: bytemuck::cast([a.narrow(b).to_array(), c.narrow(d).to_array()]),
        scale: if largest.is_finite() {
            1.0 / inverse
        } else {
            largest
        },
        sum: ((parts[0] + parts[1]) + (parts[2] + parts[3])).reduce_sum(),
    }
}

fn multiply<F: Format>(
    level: Level,
    sizes: Sizes,
    x: Rows<'_>,
    weights: &[u8],
    out: &mut [f32],
) -> Result<()> {
    let runs = sizes.depth / 32;
    let mut rounded = Block::of::<Rounded>(sizes.rows * runs)?;
    parallel::chunks(
        rounded.get_mut(),
        rows_a_task(sizes.depth) * runs,
        |(), first, chunk: &mut [Rounded]| {
            dispatch!(level, simd => {
                for (row, out) in (first / runs..).zip(chunk.chunks_exact_mut(runs)) {
                    for (out, values) in out.iter_mut().zip(x.row(row, sizes.depth).as_chunks().0) {
                        *out = round(simd, values);
                    }
                }
            });
            Ok(())
        },
    )?;
    let (rounded, row_bytes) = (rounded.get::<Rounded>(), runs / F::RUNS * F::BYTES);
    #[cfg(target_arch = "x86_64")]
    if let Some(token) = level
        .as_avx2()
        .filter(|_| avx2::takes(F::FORMAT, sizes.rows))
    {
        return avx2::multiply(token, F::FORMAT, sizes, rounded, weights, out);
    }
    if sizes.rows > FEW_ROWS {
        return tiled::multiply::<F>(level, sizes, rounded, weights, out);
    }
    streamed(sizes, out, &|row, first, out| {
        dispatch!(level, simd => {
            for (out, blocks) in out.iter_mut().zip(weights[first * row_bytes..].chunks_exact(row_bytes)) {
                *out = dot::<_, F>(simd, &rounded[row * runs..][..runs], blocks);
            }
        })
    })
}

/// Computes one row's results from a first column on.
type Dots<'a> = &'a (dyn Fn(usize, usize, &mut [f32]) + Sync);

fn streamed(sizes: Sizes, out: &mut [f32], dots: Dots<'_>) -> Result<()> {
    blocked::share_out(
        sizes,
        [sizes.rows, blocked::streamed_columns(sizes, 16)],
        out,
        || Ok(()),
        |(), mut share| {
            (0..sizes.rows).for_each(|row| dots(row, share.column, share.out.row(row)));
        },
    )
}

#[inline(always)]
fn dot<S: Simd, F: Format>(simd: S, x: &[Rounded], blocks: &[u8]) -> f32 {
    let (mut sums, mut offsets) = (f32x8::splat(simd, 0.0), 0.0);
    for (x, block) in x.chunks_exact(F::RUNS).zip(blocks.chunks_exact(F::BYTES)) {
        for (index, x) in x.iter().enumerate() {
            prefetch(
                block
                    .as_ptr()
                    .wrapping_add(PREFETCH_BYTES + index * F::BYTES / F::RUNS),
            );
            let run = F::run(block, index);
            let (low, high) = fearless_simd::i8x32::load_array(simd, run.codes).widen();
            let low = low.pairwise_dot_product(i16x16::from_slice(simd, &x.codes[..16]));
            let high = high.pairwise_dot_product(i16x16::from_slice(simd, &x.codes[16..]));
            let scale = |half: usize| f32x8::splat(simd, run.scales[half] * x.scale);
            sums = if F::HALVES {
                low.to_float::<f32x8<S>>()
                    .mul_add(scale(0), high.to_float::<f32x8<S>>() * scale(1))
                    + sums
            } else {
                (low + high).to_float::<f32x8<S>>().mul_add(scale(0), sums)
            };
            if F::OFFSETS {
                offsets += run.offset * x.sum;
            }
        }
    }
    sums.reduce_sum() - offsets
}
