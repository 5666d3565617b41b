//! Widening quantized weights to `f32`.

use bytemuck::cast;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x16};
use tensorjack::quant::{NF4_LEVELS, QuantFormat};

use super::formats::{Block, Format, Kind, PerFormat, for_format};
use crate::simd::{Level, dispatch};

/// Widens whole blocks to `f32`.
pub(crate) type Unpacker = fn(Level, &[u8], &mut [f32]);

impl PerFormat for Unpacker {
    fn of<F: Format>() -> Self {
        widen::<F>
    }
}

/// How to widen `format`, if this backend knows it.
pub(crate) fn unpacker(format: QuantFormat) -> Option<Unpacker> {
    match format {
        QuantFormat::Nf4 => Some(widen_nf4),
        _ => for_format(format),
    }
}

fn widen<F: Format>(level: Level, blocks: &[u8], out: &mut [f32]) {
    dispatch!(level, simd => {
        for (block, out) in blocks.chunks_exact(F::BYTES).zip(out.chunks_exact_mut(32 * F::RUNS)) {
            F::runs(Block::new(0_u32, block, 0), #[inline(always)] |index, run| {
                let out = &mut out[32 * index..][..32];
                let groups = run.codes.as_chunks::<4>().0.iter().zip(out.as_chunks_mut().0);
                for (group, (codes, out)) in groups.enumerate() {
                    let (low, high) = (i8x16::load_array(simd, cast(*codes)) - F::BIAS as i8).widen();
                    let (low, high) = low.combine(high).widen();
                    let scaled = low.combine(high).to_float::<f32x16<_>>() * f32::from_bits(run.scales[group]);
                    let offset = f32::from_bits(run.offsets[group]);
                    (if F::Kind::OFFSETS { scaled + offset } else { scaled }).store_array(out);
                }
            });
        }
    });
}

fn widen_nf4(level: Level, blocks: &[u8], out: &mut [f32]) {
    /// The two levels of each byte.
    static PAIRS: [[f32; 2]; 256] = {
        let (mut pairs, mut byte) = ([[0.0; 2]; 256], 0);
        while byte < 256 {
            pairs[byte] = [NF4_LEVELS[byte >> 4], NF4_LEVELS[byte & 15]];
            byte += 1;
        }
        pairs
    };
    dispatch!(level, _ => {
        for ([a, b, c, d, codes @ ..], out) in blocks.as_chunks::<36>().0.iter().zip(out.as_chunks_mut::<64>().0) {
            let scale = f32::from_le_bytes([*a, *b, *c, *d]);
            for (&byte, out) in codes.iter().zip(out.as_chunks_mut::<2>().0) {
                *out = PAIRS[usize::from(byte)].map(|level| level * scale);
            }
        }
    });
}
