//! What becomes of a convolution's sums as they are stored.

use crate::kernels::arithmetic::maximum;
use crate::simd::{Floats, Isa, Vector};

#[derive(Clone, Copy)]
pub(super) enum Epilogue<'a> {
    None,
    Relu,
    /// Adds a residual first, which lies as the result does.
    ResidualRelu(&'a [f32]),
    /// The same, for a residual that the result is written over.
    InPlaceRelu,
}

impl Epilogue<'_> {
    /// For the results from `start` on.
    #[inline(always)]
    pub(super) fn from(self, start: usize) -> Self {
        match self {
            Self::ResidualRelu(residual) => Self::ResidualRelu(&residual[start..]),
            other => other,
        }
    }

    /// Stores the result at `at`.
    #[inline(always)]
    pub(super) fn store(self, sum: f32, at: usize, out: &mut [f32]) {
        out[at] = match self {
            Self::None => sum,
            Self::Relu => maximum(sum, 0.0),
            Self::ResidualRelu(residual) => maximum(sum + residual[at], 0.0),
            Self::InPlaceRelu => maximum(sum + out[at], 0.0),
        };
    }

    /// Stores `N` vectors of results from the first on.
    #[inline(always)]
    pub(super) fn store_vectors<I: Isa, const N: usize>(
        self,
        isa: I,
        mut sums: [I::Vector; N],
        out: &mut [f32],
    ) {
        let (lanes, out) = (isa.lanes(), &mut out[..N * isa.lanes()]);
        let residual = match self {
            Self::None | Self::Relu => None,
            Self::ResidualRelu(residual) => Some(&residual[..N * lanes]),
            Self::InPlaceRelu => Some(&*out),
        };
        if let Some(residual) = residual {
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = sum.add(isa.load(&residual[vector * lanes..]));
            }
        }
        if !matches!(self, Self::None) {
            for sum in &mut sums {
                *sum = sum.rectified();
            }
        }
        for (vector, sum) in sums.into_iter().enumerate() {
            sum.store(&mut out[vector * lanes..]);
        }
    }
}
