//! Rounding activations to 8 bits.

use bytemuck::{Pod, Zeroable, cast};
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};
use tensorjack::Result;

use crate::kernels::product::blocked::Sizes;
use crate::kernels::product::tile::Rows;
use crate::kernels::rows_a_task;
use crate::memory::Block;
use crate::parallel;
use crate::simd::{Level, dispatch};

/// 32 activations, each about `scale * code`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Rounded {
    /// Signed bytes within ±127, four to a word.
    pub(super) codes: [u32; 8],
    pub(super) scale: f32,
    /// For each group, the `i32` that cancels the weights' bias, or the `f32` sum that their offset multiplies.
    pub(super) totals: [u32; 2],
}

/// What the weights' format needs of the totals.
#[derive(Clone, Copy)]
pub(super) struct Rounding {
    pub(super) groups: usize,
    /// `None` for weights with offsets.
    pub(super) bias: Option<u8>,
}

impl Rounding {
    /// The runs of each row in turn.
    pub(super) fn apply(self, level: Level, sizes: Sizes, x: Rows<'_>) -> Result<Block> {
        let runs = sizes.depth / 32;
        let mut rounded = Block::of::<Rounded>(sizes.rows * runs)?;
        parallel::chunks(
            rounded.get_mut(),
            rows_a_task(sizes.depth) * runs,
            |(), first, chunk: &mut [Rounded]| {
                dispatch!(level, simd => {
                    for (row, out) in (first / runs..).zip(chunk.chunks_exact_mut(runs)) {
                        for (out, values) in out.iter_mut().zip(x.row(row, sizes.depth).as_chunks().0) {
                            *out = self.round(simd, values);
                        }
                    }
                });
                Ok(())
            },
        )?;
        Ok(rounded)
    }

    #[inline(always)]
    fn round<S: Simd>(self, simd: S, values: &[f32; 32]) -> Rounded {
        let (low, high) = (
            f32x16::from_slice(simd, &values[..16]),
            f32x16::from_slice(simd, &values[16..]),
        );
        // Compared as bits, NaN is the largest magnitude, so it reaches the scale and the result.
        let magnitudes = low
            .abs()
            .bitcast::<i32x16<S>>()
            .max(high.abs().bitcast::<i32x16<S>>());
        let largest = f32::from_bits(magnitudes.reduce_max() as u32);
        let inverse = (127.0 / largest).min(f32::MAX);
        let scale = if largest.is_finite() && largest != 0.0 {
            1.0 / inverse
        } else {
            largest
        };
        let low: i32x16<S> = (low * inverse).round_ties_even().to_int();
        let high: i32x16<S> = (high * inverse).round_ties_even().to_int();
        let totals = if self.groups == 1 {
            [(low + high).reduce_sum(), 0]
        } else {
            [low.reduce_sum(), high.reduce_sum()]
        };
        let (low, high) = low.narrow(high).split();
        Rounded {
            codes: cast(low.narrow(high).to_array()),
            scale,
            totals: match self.bias {
                Some(bias) => cast(totals.map(|total| total.wrapping_mul(-i32::from(bias)))),
                None => cast(totals.map(|total| total as f32 * scale)),
            },
        }
    }
}
