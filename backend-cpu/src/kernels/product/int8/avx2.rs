//! The commonest formats on AVX2, which multiplies 32 bytes at once. The portable vectors have no
//! such instruction, and decoding speed rests on it.

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast};
use fearless_simd::x86::Avx2;
use fearless_simd::{Level, SimdBase, f32x8};
use tensorjack::Result;
use tensorjack::quant::QuantFormat;

use super::tiled::{self, ROWS, Weights};
use super::{FEW_ROWS, Rounded, streamed};
use crate::kernels::product::blocked::Sizes;
use crate::kernels::product::dot::{PREFETCH_BYTES, STREAMS};
use crate::kernels::product::tile::Region;
use crate::kernels::vector::prefetch;
use crate::memory::Block;

const Q8_0: usize = QuantFormat::Q8_0.block_bytes();
const Q4_0: usize = QuantFormat::Q4_0.block_bytes();
const Q5_0: usize = QuantFormat::Q5_0.block_bytes();
/// Words for each run in a panel of `Q4_0`: eight of four codes, and the scale.
const WORDS: usize = 9;

/// 32 rounded activations, as bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Run {
    codes: [u8; 32],
    scale: f32,
    /// The sum of the codes, which the bias of unsigned weights multiplies.
    total: i32,
}

pub(super) fn takes(format: QuantFormat, rows: usize) -> bool {
    format == QuantFormat::Q4_0
        || rows <= FEW_ROWS && matches!(format, QuantFormat::Q8_0 | QuantFormat::Q5_0)
}

/// Multiplies a format and a number of rows that [`takes`] allows.
pub(super) fn multiply(
    avx2: Avx2,
    format: QuantFormat,
    sizes: Sizes,
    x: &[Rounded],
    weights: &[u8],
    out: &mut [f32],
) -> Result<()> {
    let (runs, mut narrowed) = (sizes.depth / 32, Block::of::<Run>(x.len())?);
    // SAFETY: the token proves AVX2, FMA and F16C, here and below.
    unsafe { narrow(x, narrowed.get_mut()) };
    let (x, row_bytes) = (narrowed.get::<Run>(), runs * format.block_bytes());
    if sizes.rows > FEW_ROWS {
        let weights = Weights {
            level: Level::Avx2(avx2),
            bytes: weights,
            row_bytes,
            words: WORDS,
            spread,
        };
        // SAFETY: as above.
        return tiled::in_blocks(
            sizes,
            x,
            &weights,
            out,
            |rows, panel, out, at, add| unsafe { tile(avx2, rows, panel, out, at, add) },
        );
    }
    streamed(sizes, out, &|row, first, out| {
        let (x, weights) = (&x[row * runs..][..runs], &weights[first * row_bytes..]);
        // SAFETY: as above.
        unsafe {
            match format {
                QuantFormat::Q4_0 => dots(x, weights, out, |x, rows| nibble_dots(x, rows)),
                QuantFormat::Q5_0 => dots(x, weights, out, |x, rows| byte_dots::<Q5_0>(x, rows)),
                _ => dots(x, weights, out, |x, rows| byte_dots::<Q8_0>(x, rows)),
            }
        }
    })
}

#[target_feature(enable = "avx2")]
fn narrow(rounded: &[Rounded], out: &mut [Run]) {
    for (run, out) in rounded.iter().zip(out) {
        let [low, high]: [__m256i; 2] = cast(run.codes);
        let codes = cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(
            _mm256_packs_epi16(low, high),
        ));
        *out = Run {
            codes,
            scale: run.scale,
            total: run.codes.iter().sum::<i16>().into(),
        };
    }
}

#[inline(always)]
fn bytes_at<const N: usize>(block: &[u8], at: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&block[at..at + N]);
    bytes
}

/// Rows of weights from different streams. Each has a block for every run that it is used with.
struct Streams<'a, const BYTES: usize>([&'a [[u8; BYTES]]; STREAMS]);

impl<const BYTES: usize> Streams<'_, BYTES> {
    /// # Safety
    /// `index` must be below the length of the runs that came with these rows.
    #[inline(always)]
    unsafe fn block(&self, stream: usize, index: usize) -> &[u8; BYTES] {
        // SAFETY: `dots` cut every row to that length.
        let block = unsafe { self.0[stream].get_unchecked(index) };
        prefetch(block.as_ptr().wrapping_add(PREFETCH_BYTES));
        block
    }
}

/// `out[i]` is the dot product of `x` with row `i` of `weights`.
#[inline(always)]
fn dots<const BYTES: usize>(
    x: &[Run],
    weights: &[u8],
    out: &mut [f32],
    kernel: impl Fn(&[Run], &Streams<'_, BYTES>) -> [f32; STREAMS],
) {
    let (blocks, last, apart) = (
        weights.as_chunks::<BYTES>().0,
        out.len() - 1,
        out.len().div_ceil(STREAMS),
    );
    for first in 0..apart {
        let mut rows = Streams([blocks; STREAMS]);
        for (stream, row) in rows.0.iter_mut().enumerate() {
            *row = &blocks[last.min(first + stream * apart) * x.len()..][..x.len()];
        }
        for (stream, total) in kernel(x, &rows).into_iter().enumerate() {
            out[last.min(first + stream * apart)] = total;
        }
    }
}

/// `Q8_0` and `Q5_0`, a block in each vector. No 16-bit sum overflows: activations are within ±127.
#[target_feature(enable = "avx2,fma,f16c")]
fn byte_dots<const BYTES: usize>(x: &[Run], rows: &Streams<'_, BYTES>) -> [f32; STREAMS] {
    let mut sums = [_mm256_setzero_ps(); STREAMS];
    for (index, run) in x.iter().enumerate() {
        let (x, x_scale): (__m256i, _) = (cast(run.codes), _mm256_set1_ps(run.scale));
        for (stream, sum) in sums.iter_mut().enumerate() {
            // SAFETY: `index` counts the runs.
            let block = unsafe { rows.block(stream, index) };
            let widen = |pairs| _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
            let products = if BYTES == Q8_0 {
                // One side must be unsigned, so the weights' signs move to the activations.
                let codes: __m256i = cast(bytes_at::<32>(block, 2));
                widen(_mm256_maddubs_epi16(
                    _mm256_abs_epi8(codes),
                    _mm256_sign_epi8(x, codes),
                ))
            } else {
                // The bias of 16 is shared among the eight lanes.
                _mm256_sub_epi32(
                    widen(_mm256_maddubs_epi16(five_bit_codes(block), x)),
                    _mm256_set1_epi32(2 * run.total),
                )
            };
            let scale = _mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes(bytes_at(block, 0))));
            *sum = _mm256_fmadd_ps(
                _mm256_cvtepi32_ps(products),
                _mm256_mul_ps(scale, x_scale),
                *sum,
            );
        }
    }
    let four = |sums: &[__m256]| {
        let halves = _mm256_hadd_ps(
            _mm256_hadd_ps(sums[0], sums[1]),
            _mm256_hadd_ps(sums[2], sums[3]),
        );
        _mm_add_ps(
            _mm256_castps256_ps128(halves),
            _mm256_extractf128_ps::<1>(halves),
        )
    };
    cast([four(&sums[..4]), four(&sums[4..])])
}

/// The low halves of sixteen bytes, then their high halves.
#[inline]
#[target_feature(enable = "avx2")]
fn nibbles(bytes: [u8; 16]) -> __m256i {
    let twice = _mm256_broadcastsi128_si256(cast(bytes));
    _mm256_and_si256(
        _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)),
        _mm256_set1_epi8(15),
    )
}

#[inline]
#[target_feature(enable = "avx2")]
fn five_bit_codes(block: &[u8]) -> __m256i {
    let byte_of_lane = _mm256_setr_epi64x(
        0,
        0x0101_0101_0101_0101,
        0x0202_0202_0202_0202,
        0x0303_0303_0303_0303,
    );
    let bytes = _mm256_shuffle_epi8(
        _mm256_set1_epi32(i32::from_le_bytes(bytes_at(block, 2))),
        byte_of_lane,
    );
    let bit_of_lane = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
    let set = _mm256_cmpeq_epi8(_mm256_and_si256(bytes, bit_of_lane), bit_of_lane);
    _mm256_or_si256(
        nibbles(bytes_at(block, 6)),
        _mm256_and_si256(set, _mm256_set1_epi8(16)),
    )
}

/// `Q4_0`, with eight bytes of each of four rows in a vector, so that four blocks share one scaling.
#[target_feature(enable = "avx2,fma,f16c")]
fn nibble_dots(x: &[Run], rows: &Streams<'_, Q4_0>) -> [f32; STREAMS] {
    let (mut sums, mask) = ([_mm256_setzero_ps(); STREAMS / 4], _mm256_set1_epi8(15));
    for (index, run) in x.iter().enumerate() {
        let x = |quarter: usize| {
            _mm256_set1_epi64x(i64::from_le_bytes(bytes_at(&run.codes, 8 * quarter)))
        };
        let times =
            |bytes, quarter| _mm256_maddubs_epi16(_mm256_and_si256(bytes, mask), x(quarter));
        for (group, sum) in sums.iter_mut().enumerate() {
            // SAFETY: `index` counts the runs.
            let block = |row: usize| unsafe { rows.block(4 * group + row, index) };
            let (a, b, c, d) = (block(0), block(1), block(2), block(3));
            let pair = |low, high| {
                _mm256_setr_m128i(cast(bytes_at::<16>(low, 2)), cast(bytes_at::<16>(high, 2)))
            };
            let (even, odd) = (pair(a, c), pair(b, d));
            let (front, back) = (
                _mm256_unpacklo_epi64(even, odd),
                _mm256_unpackhi_epi64(even, odd),
            );
            let low = _mm256_add_epi16(times(front, 0), times(back, 1));
            let high = _mm256_add_epi16(
                times(_mm256_srli_epi16::<4>(front), 2),
                times(_mm256_srli_epi16::<4>(back), 3),
            );
            let products = _mm256_madd_epi16(_mm256_add_epi16(low, high), _mm256_set1_epi16(1));
            // The bias of 8 is shared between a row's two lanes.
            let products = _mm256_sub_epi32(products, _mm256_set1_epi32(4 * run.total));
            let half = |block| i64::from(u16::from_le_bytes(bytes_at(block, 0)));
            let halves = _mm_cvtsi64_si128(half(a) | half(b) << 16 | half(c) << 32 | half(d) << 48);
            let scales = _mm256_mul_ps(
                _mm256_cvtph_ps(_mm_unpacklo_epi16(halves, halves)),
                _mm256_set1_ps(run.scale),
            );
            *sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), scales, *sum);
        }
    }
    cast(_mm256_permute4x64_pd::<0b11_01_10_00>(cast(
        _mm256_hadd_ps(sums[0], sums[1]),
    )))
}

/// Writes the words of a `Q4_0` row's runs, from run `first`.
fn spread(level: Level, row: &[u8], first: usize, out: &mut [f32]) {
    #[target_feature(enable = "avx2,f16c")]
    fn words(blocks: &[[u8; Q4_0]], out: &mut [[f32; WORDS]]) {
        for (block, out) in blocks.iter().zip(out) {
            out[..8].copy_from_slice(&cast::<_, [f32; 8]>(nibbles(bytes_at(block, 2))));
            out[8] = _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(i32::from_le_bytes(
                bytes_at(block, 0),
            ))));
        }
    }
    assert!(level.as_avx2().is_some());
    // SAFETY: the AVX2 level, just checked, includes F16C.
    unsafe { words(&row.as_chunks().0[first..], out.as_chunks_mut().0) }
}

/// Rows times a panel of `Q4_0`. A run's 16-bit sums reach at most 8 * 2 * 15 * 127, which fits.
#[target_feature(enable = "avx2,fma")]
fn tile(
    avx2: Avx2,
    rows: [&[Run]; ROWS],
    panel: &[f32],
    out: &mut Region<'_>,
    at: [usize; 2],
    add: bool,
) {
    let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
    // A count that the compiler cannot see keeps it from unrolling, reordering and spilling.
    let steps = std::hint::black_box(8);
    for (index, words) in bytemuck::cast_slice::<_, [[__m256i; 2]; WORDS]>(panel)
        .iter()
        .enumerate()
    {
        let x = [
            &rows[0][index],
            &rows[1][index],
            &rows[2][index],
            &rows[3][index],
        ];
        let mut pairs = [[_mm256_setzero_si256(); 2]; ROWS];

        #[allow(
            clippy::needless_range_loop,
            reason = "an iterator would show the count"
        )]
        for step in 0..steps {
            // SAFETY: `steps` is 8.
            unsafe { std::hint::assert_unchecked(step < 8) };
            let codes = &words[step];
            for (pairs, x) in pairs.iter_mut().zip(x) {
                let x = _mm256_set1_epi32(i32::from_le_bytes(bytes_at(&x.codes, 4 * step)));
                for (pairs, &codes) in pairs.iter_mut().zip(codes) {
                    *pairs = _mm256_add_epi16(*pairs, _mm256_maddubs_epi16(codes, x));
                }
            }
        }
        for ((sums, pairs), x) in sums.iter_mut().zip(pairs).zip(x) {
            for side in 0..2 {
                let products = _mm256_sub_epi32(
                    _mm256_madd_epi16(pairs[side], _mm256_set1_epi16(1)),
                    _mm256_set1_epi32(8 * x.total),
                );
                let scales = _mm256_mul_ps(cast(words[8][side]), _mm256_set1_ps(x.scale));
                sums[side] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), scales, sums[side]);
            }
        }
    }
    let mut vectors = [[f32x8::splat(avx2, 0.0); 2]; ROWS];
    for (vector, &sum) in vectors
        .as_flattened_mut()
        .iter_mut()
        .zip(sums.as_flattened())
    {
        *vector = f32x8::load_array(avx2, cast(sum));
    }
    out.put(avx2, at, vectors, add);
}
