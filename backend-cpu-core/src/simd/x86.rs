//! AVX2 and AVX-512, each with and without VNNI.

#![allow(
    clippy::missing_transmute_annotations,
    reason = "each is between plain vectors of one size"
)]

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::Range;

use super::vector::step_by_step;
use super::{Floats, Isa, SIGNED, Vector, array};

/// Methods of a type whose values prove the instructions that the bodies use.
macro_rules! proven {
    ($($(#[$doc:meta])* $vis:vis fn $name:ident($($argument:tt)*) $(-> $result:ty)? { $($body:tt)* })*) => {$(
        $(#[$doc])*
        #[inline(always)]
        $vis fn $name($($argument)*) $(-> $result)? {
            // SAFETY: `self` proves the instructions, and each pointer is to a slice of the right length.
            unsafe { $($body)* }
        }
    )*};
}

#[derive(Clone, Copy)]
pub(crate) struct Ymm(__m256i);

#[derive(Clone, Copy)]
pub(crate) struct Zmm(__m512i);

/// Dot products of bytes through 16-bit sums, for processors without VNNI.
trait Pairs: Vector {
    /// The sums of neighbouring products of unsigned bytes with the signed ones of `x`.
    fn pairs(self, x: Self) -> Self;
    /// The same, of signed bytes.
    fn signed_pairs(self, x: Self) -> Self;
    fn plus_pairs(self, other: Self) -> Self;
    /// Adds each two neighbouring 16-bit sums.
    fn widen_pairs(self) -> Self;
    /// The same value, which keeps the compiler from reordering sums until they spill.
    fn pinned(self) -> Self;
}

/// What the two widths share, given the name of each instruction.
macro_rules! vector {
    (
        $vector:ident($raw:ty), $lanes:literal, $feature:literal, $register:ident,
        $set1:ident, $and:ident, $or:ident, $xor:ident, $sllv:ident, $srlv:ident, $add:ident, $mullo:ident,
        $shuffle:ident, $cvt:ident, $addps:ident, $mulps:ident, $fmadd:ident, $storeu:ident,
        $low32:ident, $high32:ident, $low64:ident, $high64:ident, $maddubs:ident, $add16:ident, $madd:ident
    ) => {
        impl Vector for $vector {
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn gather(self, first: *const u8, stride: usize) -> [Self; 4] {
                // SAFETY: `self` proves the instructions, and the caller vouches for the bytes.
                // Joining lanes while loading leaves only shuffles within 128 bits, the cheap ones.
                unsafe {
                    let [a, b, c, d] = array(#[inline(always)] |lane| self.every_fourth(first.add(lane * stride), 4 * stride));
                    let (low, high) = ([$low32(a, b), $low32(c, d)], [$high32(a, b), $high32(c, d)]);
                    [
                        Self($low64(low[0], low[1])),
                        Self($high64(low[0], low[1])),
                        Self($low64(high[0], high[1])),
                        Self($high64(high[0], high[1])),
                    ]
                }
            }

            #[inline(always)]
            fn half_to_float(self) -> Self {
                self.widen_halves()
            }

            proven! {
                fn like(self, bits: u32) -> Self { Self($set1(bits as i32)) }
                fn and(self, mask: u32) -> Self { Self($and(self.0, self.like(mask).0)) }
                fn or(self, other: Self) -> Self { Self($or(self.0, other.0)) }
                fn xor(self, bits: u32) -> Self { Self($xor(self.0, self.like(bits).0)) }
                fn shl(self, count: usize) -> Self { Self($sllv(self.0, self.like(count as u32).0)) }
                fn shr(self, count: usize) -> Self { Self($srlv(self.0, self.like(count as u32).0)) }
                fn plus(self, other: Self) -> Self { Self($add(self.0, other.0)) }
                fn times(self, factor: u32) -> Self { Self($mullo(self.0, self.like(factor).0)) }
                fn look_up(self, table: [i8; 16]) -> Self { Self($shuffle(transmute([table; $lanes / 4]), self.0)) }
                fn to_float(self) -> Self { Self(transmute($cvt(self.0))) }
                fn add(self, other: Self) -> Self { Self(transmute($addps(transmute(self.0), transmute(other.0)))) }
                fn mul(self, other: Self) -> Self { Self(transmute($mulps(transmute(self.0), transmute(other.0)))) }
                fn mul_add(self, factor: Self, addend: Self) -> Self {
                    Self(transmute($fmadd(transmute(self.0), transmute(factor.0), transmute(addend.0))))
                }
                fn store(self, out: &mut [f32]) { $storeu(out[..$lanes].as_mut_ptr(), transmute(self.0)) }
            }
        }

        impl Pairs for $vector {
            #[inline(always)]
            fn signed_pairs(self, x: Self) -> Self {
                let [magnitudes, x] = self.move_signs_to(x);
                magnitudes.pairs(x)
            }

            proven! {
                fn pairs(self, x: Self) -> Self { Self($maddubs(self.0, x.0)) }
                fn plus_pairs(self, other: Self) -> Self { Self($add16(self.0, other.0)) }
                fn widen_pairs(self) -> Self { Self($madd(self.0, self.like(0x0001_0001).0)) }
                fn pinned(self) -> Self { Self($vector::pin(self.0)) }
            }
        }

        impl $vector {
            #[inline]
            #[target_feature(enable = $feature)]
            fn pin(mut value: $raw) -> $raw {
                // SAFETY: it is a comment.
                unsafe { asm!("/* {} */", inout($register) value, options(nomem, nostack, preserves_flags)) };
                value
            }
        }
    };
}

vector! {
    Ymm(__m256i), 8, "avx2", ymm_reg,
    _mm256_set1_epi32, _mm256_and_si256, _mm256_or_si256, _mm256_xor_si256, _mm256_sllv_epi32,
    _mm256_srlv_epi32, _mm256_add_epi32, _mm256_mullo_epi32, _mm256_shuffle_epi8, _mm256_cvtepi32_ps,
    _mm256_add_ps, _mm256_mul_ps, _mm256_fmadd_ps, _mm256_storeu_ps,
    _mm256_unpacklo_epi32, _mm256_unpackhi_epi32, _mm256_unpacklo_epi64, _mm256_unpackhi_epi64,
    _mm256_maddubs_epi16, _mm256_add_epi16, _mm256_madd_epi16
}

vector! {
    Zmm(__m512i), 16, "avx512f", zmm_reg,
    _mm512_set1_epi32, _mm512_and_si512, _mm512_or_si512, _mm512_xor_si512, _mm512_sllv_epi32,
    _mm512_srlv_epi32, _mm512_add_epi32, _mm512_mullo_epi32, _mm512_shuffle_epi8, _mm512_cvtepi32_ps,
    _mm512_add_ps, _mm512_mul_ps, _mm512_fmadd_ps, _mm512_storeu_ps,
    _mm512_unpacklo_epi32, _mm512_unpackhi_epi32, _mm512_unpacklo_epi64, _mm512_unpackhi_epi64,
    _mm512_maddubs_epi16, _mm512_add_epi16, _mm512_madd_epi16
}

impl Ymm {
    /// # Safety
    /// 16 bytes must be readable at `first`, and `apart` bytes after it.
    #[inline(always)]
    unsafe fn every_fourth(self, first: *const u8, apart: usize) -> __m256i {
        // SAFETY: `self` proves the instructions, and the caller vouches for the bytes.
        unsafe { _mm256_loadu2_m128i(first.add(apart).cast(), first.cast()) }
    }

    proven! {
        fn widen_halves(self) -> Self {
            let halves = self.and(0xffff).0;
            let packed = _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            Self(transmute(_mm256_cvtph_ps(packed)))
        }

        fn move_signs_to(self, x: Self) -> [Self; 2] {
            [Self(_mm256_abs_epi8(self.0)), Self(_mm256_sign_epi8(x.0, self.0))]
        }
    }
}

impl Zmm {
    /// # Safety
    /// 16 bytes must be readable at `first`, and at the next three places `apart` bytes on.
    #[inline(always)]
    unsafe fn every_fourth(self, first: *const u8, apart: usize) -> __m512i {
        // SAFETY: `self` proves the instructions, and the caller vouches for the bytes.
        unsafe {
            let [a, b, c, d] = array(
                #[inline(always)]
                |part| _mm_loadu_si128(first.add(part * apart).cast()),
            );
            let low = _mm512_inserti32x4::<1>(_mm512_castsi128_si512(a), b);
            _mm512_inserti32x4::<3>(_mm512_inserti32x4::<2>(low, c), d)
        }
    }

    proven! {
        fn widen_halves(self) -> Self { Self(transmute(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.0)))) }

        fn move_signs_to(self, x: Self) -> [Self; 2] {
            let flipped = _mm512_mask_sub_epi8(x.0, _mm512_movepi8_mask(self.0), self.like(0).0, x.0);
            [Self(_mm512_abs_epi8(self.0)), Self(flipped)]
        }
    }
}

impl Floats for Ymm {
    proven! {
        fn load_f16(self, bits: &[u16]) -> Self {
            Self(transmute(_mm256_cvtph_ps(_mm_loadu_si128(bits[..8].as_ptr().cast()))))
        }

        fn load_u16(self, values: &[u16]) -> Self {
            Self(_mm256_cvtepu16_epi32(_mm_loadu_si128(values[..8].as_ptr().cast())))
        }

        fn add_neighbours(self, other: Self) -> Self {
            let sums = _mm256_hadd_ps(transmute(self.0), transmute(other.0));
            Self(_mm256_permute4x64_epi64::<0b11_01_10_00>(transmute(sums)))
        }

        fn rectified(self) -> Self {
            Self(transmute(_mm256_max_ps(_mm256_setzero_ps(), transmute(self.0))))
        }
    }
}

impl Floats for Zmm {
    proven! {
        fn load_f16(self, bits: &[u16]) -> Self {
            Self(transmute(_mm512_cvtph_ps(_mm256_loadu_si256(bits[..16].as_ptr().cast()))))
        }

        fn load_u16(self, values: &[u16]) -> Self {
            Self(_mm512_cvtepu16_epi32(_mm256_loadu_si256(values[..16].as_ptr().cast())))
        }

        fn add_neighbours(self, other: Self) -> Self {
            let even = Self(_mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30));
            let odd = Self(_mm512_permutex2var_epi32(self.0, even.xor(1).0, other.0));
            Self(_mm512_permutex2var_epi32(self.0, even.0, other.0)).add(odd)
        }

        fn rectified(self) -> Self {
            Self(transmute(_mm512_max_ps(_mm512_setzero_ps(), transmute(self.0))))
        }
    }
}

/// [`Isa::products`] without VNNI. Sums stay in 16 bits for as many steps as cannot overflow.
#[inline(always)]
#[expect(
    clippy::redundant_closure,
    reason = "a call through a reference may not be inlined"
)]
fn through_pairs<V: Pairs, const ROWS: usize, const N: usize>(
    most: u8,
    steps: Range<usize>,
    starts: [V; ROWS],
    rows: [&[u32; 8]; ROWS],
    codes: impl Fn(usize, usize) -> V,
) -> [[V; N]; ROWS] {
    if most == SIGNED {
        return step_by_step(
            steps,
            starts,
            rows,
            codes,
            #[inline(always)]
            |sum, codes, x| sum.plus(codes.signed_pairs(x).widen_pairs()).pinned(),
        );
    }
    let fitting = i16::MAX as usize / (2 * 127 * usize::from(most));
    let together = steps.len().min(1 << fitting.ilog2());
    let mut sums = array(
        #[inline(always)]
        |row| [starts[row]; N],
    );
    for part in 0..steps.len() / together {
        let first = steps.start + part * together;
        let pairs: [[V; N]; ROWS] = step_by_step(
            first..first + together,
            [starts[0].like(0); ROWS],
            rows,
            #[inline(always)]
            |step, vector| codes(step, vector),
            #[inline(always)]
            |sum, codes, x| sum.plus_pairs(codes.pairs(x)).pinned(),
        );
        for (sum, pairs) in sums.as_flattened_mut().iter_mut().zip(pairs.as_flattened()) {
            *sum = sum.plus(pairs.widen_pairs());
        }
    }
    sums
}

/// A proof that the processor has some extensions, and a way to compile with them.
macro_rules! proof {
    ($name:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $name(());

        impl $name {
            pub(super) fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }

            /// Compiles `body`, which must be inlined, with these extensions.
            #[inline(always)]
            pub(crate) fn run<T>(self, body: impl FnOnce() -> T) -> T {
                $(#[target_feature(enable = $feature)])*
                fn enabled<T>(body: impl FnOnce() -> T) -> T {
                    body()
                }
                // SAFETY: `detect` found every one of them.
                unsafe { enabled(body) }
            }
        }
    };
}

proof!(Avx2: "avx2", "fma", "f16c");
proof!(AvxVnni: "avx2", "fma", "f16c", "avxvnni");
proof!(Avx512: "avx512f", "avx512bw", "avx512dq", "avx512vl");
proof!(Avx512Vnni: "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni");
proof!(Avx512Bf16: "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "avx512bf16");

macro_rules! isa {
    ($name:ident, $vector:ident, $set1:ident, $loadu:ident $(, $dot:ident)?) => {
        impl Isa for $name {
            type Vector = $vector;
            const MANY_REGISTERS: bool = $vector::LANES == 16;

            #[inline(always)]
            fn enable<T>(self, body: impl FnOnce() -> T) -> T {
                self.run(body)
            }

            proven! {
                fn splat(self, bits: u32) -> $vector { $vector($set1(bits as i32)) }
                fn load(self, values: &[f32]) -> $vector { $vector(transmute($loadu(values[..$vector::LANES].as_ptr()))) }
            }

            isa!(@products $vector $($dot)?);
        }
    };
    (@products $vector:ident) => {
        #[inline(always)]
        fn products<const ROWS: usize, const N: usize>(
            self,
            most: u8,
            steps: Range<usize>,
            starts: [$vector; ROWS],
            rows: [&[u32; 8]; ROWS],
            codes: impl Fn(usize, usize) -> $vector,
        ) -> [[$vector; N]; ROWS] {
            through_pairs(most, steps, starts, rows, codes)
        }
    };
    (@products $vector:ident $dot:ident) => {
        const UNSIGNED_ONLY: bool = true;

        #[inline(always)]
        fn products<const ROWS: usize, const N: usize>(
            self,
            _: u8,
            steps: Range<usize>,
            starts: [$vector; ROWS],
            rows: [&[u32; 8]; ROWS],
            codes: impl Fn(usize, usize) -> $vector,
        ) -> [[$vector; N]; ROWS] {
            // SAFETY: `self` proves the instruction.
            step_by_step(steps, starts, rows, codes, #[inline(always)] |sum, codes, x| unsafe {
                $vector($dot(sum.0, codes.0, x.0))
            })
        }
    };
}

isa!(Avx2, Ymm, _mm256_set1_epi32, _mm256_loadu_ps);
isa!(
    AvxVnni,
    Ymm,
    _mm256_set1_epi32,
    _mm256_loadu_ps,
    _mm256_dpbusd_avx_epi32
);
isa!(Avx512, Zmm, _mm512_set1_epi32, _mm512_loadu_ps);
isa!(
    Avx512Vnni,
    Zmm,
    _mm512_set1_epi32,
    _mm512_loadu_ps,
    _mm512_dpbusd_epi32
);

impl AvxVnni {
    pub(super) fn avx2(self) -> Avx2 {
        Avx2(())
    }
}

impl Avx512Vnni {
    pub(super) fn avx512(self) -> Avx512 {
        Avx512(())
    }
}

impl Avx512Bf16 {
    pub(crate) fn vnni(self) -> Avx512Vnni {
        Avx512Vnni(())
    }

    proven! {
        /// `sum` plus, in each lane, the two products of the `bf16` pairs of `a` and `b`.
        pub(crate) fn add_pair_products(self, a: Zmm, b: Zmm, sum: Zmm) -> Zmm {
            let [a, b] = transmute::<[__m512i; 2], [__m512bh; 2]>([a.0, b.0]);
            Zmm(transmute(_mm512_dpbf16_ps(transmute(sum.0), a, b)))
        }
    }
}
