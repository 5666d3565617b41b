//! Products of packed weights with activations rounded to 8 bits, in integer arithmetic.
//!
//! Each lane of a vector is a row of weights, so no sum ever crosses lanes. The rows are brought
//! side by side as they are loaded, and stay in memory as their file has them.

mod round;
mod streamed;
mod tiled;
mod weights;

use round::{Rounded, Rounding};
use tensorjack::Result;

use self::weights::Weights;
use super::blocked::Sizes;
use super::formats::{Format, Kind, PerFormat};
use super::tile::Rows;
use crate::simd::{Isa, Level, SIGNED, with_isa};

/// With no more rows than this, each streams the weights on its own.
const FEW_ROWS: usize = 2;

/// The kernels of one format.
pub(super) struct Kernels {
    rounding: Rounding,
    signed: bool,
    dots: streamed::Dots,
    tiles: tiled::Kernels,
}

impl PerFormat for Kernels {
    fn of<F: Format>() -> Self {
        Self {
            rounding: Rounding {
                groups: F::Kind::GROUPS,
                bias: (!F::Kind::OFFSETS).then_some(F::BIAS),
            },
            signed: F::Kind::MOST == SIGNED,
            dots: streamed::dots::<F>,
            tiles: tiled::Kernels::of::<F>(),
        }
    }
}

impl Kernels {
    /// Multiplies rows of activations by the transpose of packed weights.
    pub(super) fn multiply(
        mut self,
        level: Level,
        sizes: Sizes,
        x: Rows<'_>,
        weights: &[u8],
        out: &mut [f32],
    ) -> Result<()> {
        fn unsigned_only<I: Isa>(_: I) -> bool {
            I::UNSIGNED_ONLY
        }
        let flip = self.signed && with_isa!(level, isa => unsigned_only(isa));
        if flip {
            self.rounding.bias = Some(128);
        }
        let x = self.rounding.apply(level, sizes, x)?;
        let weights = Weights {
            bytes: weights,
            row_bytes: weights.len() / sizes.columns,
        };
        if sizes.rows <= FEW_ROWS {
            streamed::multiply(level, self.dots, sizes, x.get(), weights, out)
        } else {
            self.tiles
                .multiply(level, flip, sizes, x.get(), weights, out)
        }
    }
}
