//! Reading each quantized format, as runs of 32 small integers under a scale.

use fearless_simd::Level;
use tensorjack::quant::{NF4_LEVELS, QuantFormat};

use crate::simd::dispatch;

/// 32 weights, each `scale * code - offset`, with one scale for each half.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) codes: [i8; 32],
    pub(super) scales: [f32; 2],
    pub(super) offset: f32,
}

/// Widens whole blocks to `f32`.
pub(crate) type Unpacker = fn(Level, &[u8], &mut [f32]);

/// A block format whose weights are small integers.
pub(super) trait Format {
    const FORMAT: QuantFormat;
    const BYTES: usize = Self::FORMAT.block_bytes();
    const RUNS: usize = Self::FORMAT.block_len() / 32;
    /// Whether the halves of a run have different scales.
    const HALVES: bool = matches!(Self::FORMAT, QuantFormat::Q6_K);
    const OFFSETS: bool = matches!(
        Self::FORMAT,
        QuantFormat::Q4_1 | QuantFormat::Q5_1 | QuantFormat::Q4_K | QuantFormat::Q5_K
    );

    fn run(block: &[u8], index: usize) -> Run;
}

/// An `f16` in the bytes from `at`. It is done with integers, so that it inlines on any processor.
#[inline(always)]
fn half_at(block: &[u8], at: usize) -> f32 {
    let bits = u32::from(u16::from_le_bytes([block[at], block[at + 1]]));
    let size = bits & 0x7fff;
    let value = match size {
        0..0x400 => size as f32 * (1.0 / 16_777_216.0),
        0x400..0x7c00 => f32::from_bits((size << 13) + (112 << 23)),
        _ => f32::from_bits(size << 13 | 0x7f80_0000),
    };
    f32::from_bits(value.to_bits() | (bits & 0x8000) << 16)
}

#[inline(always)]
fn codes(code: impl Fn(usize) -> u8) -> [i8; 32] {
    let mut codes = [0; 32];
    for (i, out) in codes.iter_mut().enumerate() {
        *out = code(i) as i8;
    }
    codes
}

/// Sixteen bytes as their low halves and then their high halves, each plus `extra(i)`.
#[inline(always)]
fn nibbles(bytes: &[u8], extra: impl Fn(usize) -> u8) -> [i8; 32] {
    let mut split = [0; 32];
    for (i, byte) in bytes[..16].iter().enumerate() {
        (split[i], split[i + 16]) = (byte & 15, byte >> 4);
    }
    codes(
        #[inline(always)]
        |i| split[i].wrapping_add(extra(i)),
    )
}

/// 16 if bit `i` of four bytes is set.
#[inline(always)]
fn fifth_bit(bytes: &[u8], i: usize) -> u8 {
    if bytes[i / 8] & 1 << (i % 8) != 0 {
        16
    } else {
        0
    }
}

/// One run of a `Q4_K` or `Q5_K` block, under its six-bit scale and offset.
#[inline(always)]
fn k_run(block: &[u8], index: usize, codes: [i8; 32]) -> Run {
    let packed = &block[4..16];
    let (scale, offset) = if index < 4 {
        (packed[index] & 63, packed[index + 4] & 63)
    } else {
        (
            packed[index + 4] & 15 | packed[index - 4] >> 6 << 4,
            packed[index + 4] >> 4 | packed[index] >> 6 << 4,
        )
    };
    Run {
        codes,
        scales: [half_at(block, 0) * f32::from(scale); 2],
        offset: half_at(block, 2) * f32::from(offset),
    }
}

macro_rules! formats {
    ($($name:ident, |$block:ident, $index:pat_param| $run:expr;)*) => {
        $(
            #[allow(non_camel_case_types, reason = "it is the format's name")]
            pub(super) struct $name;

            impl Format for $name {
                const FORMAT: QuantFormat = QuantFormat::$name;

                #[inline(always)]
                fn run($block: &[u8], $index: usize) -> Run {
                    $run
                }
            }
        )*

        /// How to widen `format`, if this backend knows it.
        pub(crate) fn unpacker(format: QuantFormat) -> Option<Unpacker> {
            match format {
                $(QuantFormat::$name => Some(widen::<$name>),)*
                QuantFormat::Nf4 => Some(widen_nf4),
                _ => None,
            }
        }
    };
}

formats! {
    Q8_0, |block, _| Run { codes: codes(|i| block[2 + i]), scales: [half_at(block, 0); 2], offset: 0.0 };
    Q4_0, |block, _| Run { codes: nibbles(&block[2..], |_| -8_i8 as u8), scales: [half_at(block, 0); 2], offset: 0.0 };
    Q4_1, |block, _| Run { codes: nibbles(&block[4..], |_| 0), scales: [half_at(block, 0); 2], offset: -half_at(block, 2) };
    Q5_0, |block, _| {
        let codes = nibbles(&block[6..], |i| fifth_bit(&block[2..6], i).wrapping_sub(16));
        Run { codes, scales: [half_at(block, 0); 2], offset: 0.0 }
    };
    Q5_1, |block, _| {
        let codes = nibbles(&block[8..], |i| fifth_bit(&block[4..8], i));
        Run { codes, scales: [half_at(block, 0); 2], offset: -half_at(block, 2) }
    };
    Q4_K, |block, index| {
        let low = &block[16 + index / 2 * 32..][..32];
        k_run(block, index, codes(|i| low[i] >> (index % 2 * 4) & 15))
    };
    Q5_K, |block, index| {
        let (high, low) = (&block[16..48], &block[48 + index / 2 * 32..][..32]);
        k_run(block, index, codes(|i| low[i] >> (index % 2 * 4) & 15 | (high[i] >> index & 1) << 4))
    };
    Q6_K, |block, index| {
        let (low, high) = (&block[index / 4 * 64 + index % 2 * 32..][..32], &block[128 + index / 4 * 32..][..32]);
        let codes = codes(|i| (low[i] >> (index / 2 % 2 * 4) & 15 | (high[i] >> (index % 4 * 2) & 3) << 4).wrapping_sub(32));
        let scale = |half: usize| half_at(block, 208) * f32::from(block[192 + 2 * index + half] as i8);
        Run { codes, scales: [scale(0), scale(1)], offset: 0.0 }
    };
}

fn widen<F: Format>(level: Level, blocks: &[u8], out: &mut [f32]) {
    dispatch!(level, _ => {
        for (block, out) in blocks.chunks_exact(F::BYTES).zip(out.chunks_exact_mut(32 * F::RUNS)) {
            for (index, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                let Run { codes, scales, offset } = F::run(block, index);
                for (i, out) in out.iter_mut().enumerate() {
                    *out = scales[i / 16] * f32::from(codes[i]) - offset;
                }
            }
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
