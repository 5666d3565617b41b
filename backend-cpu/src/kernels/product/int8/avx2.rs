//! Dot products of the commonest formats on AVX2, which multiplies 32 bytes at once. The portable
//! vectors have no such instruction, and decoding speed rests on it.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::{cast, pod_read_unaligned};
use fearless_simd::Level;
use tensorjack::quant::QuantFormat;

use super::Rounded;
use crate::kernels::product::dot::PREFETCH_BYTES;
use crate::kernels::product::unpack::Format;
use crate::kernels::vector::prefetch;

const Q8_0: usize = QuantFormat::Q8_0.block_bytes();
const Q4_0: usize = QuantFormat::Q4_0.block_bytes();
const Q5_0: usize = QuantFormat::Q5_0.block_bytes();

/// 32 rounded activations.
struct Run {
    codes: __m256i,
    /// What the pairs' products are too large by, because the weights are stored with a bias.
    excess: __m256i,
    scale: __m256,
}

/// Activations, ready for one format. One exists only if the processor has the AVX2 level.
pub(super) struct Dots {
    runs: Vec<Run>,
    kernel: unsafe fn(&[Run], &[u8], &mut [f32]),
}

impl Dots {
    pub(super) fn new<F: Format>(level: Level, rounded: &[Rounded]) -> Option<Self> {
        level.as_avx2()?;
        let (kernel, bias): (unsafe fn(&_, &_, &mut _), _) = match F::FORMAT {
            QuantFormat::Q8_0 => (dots::<Q8_0>, 0),
            QuantFormat::Q4_0 => (dots::<Q4_0>, 8),
            QuantFormat::Q5_0 => (dots::<Q5_0>, 16),
            _ => return None,
        };
        // SAFETY: the level has AVX2.
        Some(Self {
            runs: unsafe { narrow(rounded, bias) },
            kernel,
        })
    }

    /// `out[i]` is the dot product of a range of the runs with row `i` of `weights`.
    pub(super) fn dots(&self, runs: Range<usize>, weights: &[u8], out: &mut [f32]) {
        // SAFETY: `new` checked for the AVX2 level, which includes FMA and F16C.
        unsafe { (self.kernel)(&self.runs[runs], weights, out) }
    }
}

#[target_feature(enable = "avx2")]
fn narrow(rounded: &[Rounded], bias: i8) -> Vec<Run> {
    let narrow = |run: &Rounded| {
        let [low, high]: [__m256i; 2] = cast(run.codes);
        let codes = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi16(low, high));
        Run {
            codes,
            excess: _mm256_maddubs_epi16(_mm256_set1_epi8(bias), codes),
            scale: _mm256_set1_ps(run.scale),
        }
    };
    rounded.iter().map(narrow).collect()
}

#[target_feature(enable = "avx2,fma,f16c")]
fn dots<const BYTES: usize>(x: &[Run], weights: &[u8], out: &mut [f32]) {
    let (blocks, last) = (weights.as_chunks::<BYTES>().0, out.len() - 1);
    // Four rows share each load of the activations, and hide one another's latency.
    for (group, out) in out.chunks_mut(4).enumerate() {
        let rows: [_; 4] =
            std::array::from_fn(|row| &blocks[last.min(4 * group + row) * x.len()..][..x.len()]);
        let mut sums = [_mm256_setzero_ps(); 4];
        let mut ahead = rows[3].as_ptr().wrapping_byte_add(PREFETCH_BYTES);
        for (index, x) in x.iter().enumerate() {
            for line in 0..(4 * BYTES).div_ceil(64) {
                prefetch(ahead.wrapping_byte_add(64 * line));
            }
            ahead = ahead.wrapping_add(4);
            for (sum, row) in sums.iter_mut().zip(rows) {
                let block = &row[index];
                let scale =
                    _mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes([block[0], block[1]])));
                let products = _mm256_madd_epi16(pair_products(block, x), _mm256_set1_epi16(1));
                *sum = _mm256_fmadd_ps(
                    _mm256_cvtepi32_ps(products),
                    _mm256_mul_ps(scale, x.scale),
                    *sum,
                );
            }
        }
        let halves = _mm256_hadd_ps(
            _mm256_hadd_ps(sums[0], sums[1]),
            _mm256_hadd_ps(sums[2], sums[3]),
        );
        let totals: [f32; 4] = cast(_mm_add_ps(
            _mm256_castps256_ps128(halves),
            _mm256_extractf128_ps::<1>(halves),
        ));
        out.iter_mut()
            .zip(totals)
            .for_each(|(out, total)| *out = total);
    }
}

/// The 16-bit sums of neighbouring products. None overflows, since activations stay within ±127.
#[inline]
#[target_feature(enable = "avx2")]
fn pair_products<const BYTES: usize>(block: &[u8; BYTES], x: &Run) -> __m256i {
    if BYTES == Q8_0 {
        // One side must be unsigned, so the weights' signs move to the activations.
        let codes: __m256i = pod_read_unaligned(&block[2..]);
        return _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x.codes, codes));
    }
    let twice = _mm256_broadcastsi128_si256(pod_read_unaligned(&block[BYTES - 16..]));
    let mut codes = _mm256_and_si256(
        _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)),
        _mm256_set1_epi8(15),
    );
    if BYTES == Q5_0 {
        let byte_of_lane = _mm256_setr_epi64x(
            0,
            0x0101_0101_0101_0101,
            0x0202_0202_0202_0202,
            0x0303_0303_0303_0303,
        );
        let bytes = _mm256_shuffle_epi8(
            _mm256_set1_epi32(pod_read_unaligned(&block[2..6])),
            byte_of_lane,
        );
        let bit_of_lane = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
        let set = _mm256_cmpeq_epi8(_mm256_and_si256(bytes, bit_of_lane), bit_of_lane);
        codes = _mm256_or_si256(codes, _mm256_and_si256(set, _mm256_set1_epi8(16)));
    }
    _mm256_sub_epi16(_mm256_maddubs_epi16(codes, x.codes), x.excess)
}
