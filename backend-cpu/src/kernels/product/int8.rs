//! Products with activations rounded to 8 bits.

use super::blocked::Sizes;
use super::tile::Rows;
use fearless_simd::Level;
use tensorjack::{Result, quant::QuantFormat};

pub(super) type Kernel = fn(Level, Sizes, Rows<'_>, &[u8], &mut [f32]) -> Result<()>;

pub(super) fn kernel(_: Level, _: QuantFormat, _: usize) -> Option<Kernel> {
    None
}
