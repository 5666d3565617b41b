//! Vectors for any processor: four lanes from `fearless_simd`, and one lane in a plain `u32`.

use std::ops::Range;

use bytemuck::cast;
use fearless_simd::prelude::*;
use fearless_simd::{f32x4, i16x8, i32x4, u8x16, u32x4};

use super::Vector;
use super::vector::step_by_step;

#[derive(Clone, Copy)]
pub(crate) struct Portable<S>(pub(crate) S);

#[derive(Clone, Copy)]
pub(crate) struct Quad<S: Simd>(pub(super) u32x4<S>);

impl<S: Simd> Quad<S> {
    #[inline(always)]
    fn floats(self) -> f32x4<S> {
        self.0.bitcast()
    }

    /// The even and the odd signed bytes, each widened to 16 bits.
    #[inline(always)]
    fn widened(self) -> [i16x8<S>; 2] {
        let pairs: i16x8<S> = self.0.bitcast();
        [pairs << 8 >> 8, pairs >> 8]
    }
}

impl<S: Simd> super::Isa for Portable<S> {
    type Vector = Quad<S>;
    const MANY_REGISTERS: bool = cfg!(target_arch = "aarch64");

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        self.0.vectorize(body)
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> Quad<S> {
        Quad(u32x4::splat(self.0, bits))
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Quad<S> {
        Quad(f32x4::from_slice(self.0, &values[..4]).bitcast())
    }

    #[inline(always)]
    fn products<const ROWS: usize, const N: usize>(
        self,
        _: u8,
        steps: Range<usize>,
        starts: [Quad<S>; ROWS],
        rows: [&[u32; 8]; ROWS],
        codes: impl Fn(usize, usize) -> Quad<S>,
    ) -> [[Quad<S>; N]; ROWS] {
        step_by_step(
            steps,
            starts,
            rows,
            codes,
            #[inline(always)]
            |sum, codes, x| {
                let ([a, b], [c, d]) = (codes.widened(), x.widened());
                let products: i32x4<S> = a.pairwise_dot_product(c) + b.pairwise_dot_product(d);
                Quad(sum.0 + products.bitcast::<u32x4<S>>())
            },
        )
    }
}

impl<S: Simd> Vector for Quad<S> {
    const LANES: usize = 4;

    #[inline(always)]
    fn like(self, bits: u32) -> Self {
        Self(u32x4::splat(self.0.simd, bits))
    }

    #[inline(always)]
    unsafe fn gather(self, first: *const u8, stride: usize) -> [Self; 4] {
        let [a, b, c, d] = super::array(
            #[inline(always)]
            |lane| {
                // SAFETY: the caller vouches for every lane's bytes.
                u32x4::load_array(self.0.simd, unsafe {
                    0.gather(first.add(lane * stride), 0)
                })
            },
        );
        let ((low, high), (next_low, next_high)) = (a.interleave(c), b.interleave(d));
        let ((a, b), (c, d)) = (low.interleave(next_low), high.interleave(next_high));
        [Self(a), Self(b), Self(c), Self(d)]
    }

    #[inline(always)]
    fn and(self, mask: u32) -> Self {
        Self(self.0 & mask)
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline(always)]
    fn xor(self, bits: u32) -> Self {
        Self(self.0 ^ bits)
    }

    #[inline(always)]
    fn shl(self, count: usize) -> Self {
        Self(self.0 << count as u32)
    }

    #[inline(always)]
    fn shr(self, count: usize) -> Self {
        Self(self.0 >> count as u32)
    }

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    #[inline(always)]
    fn times(self, factor: u32) -> Self {
        Self(self.0 * factor)
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16]) -> Self {
        let table = u8x16::load_array(self.0.simd, cast(table));
        Self(table.swizzle_dyn(self.0.bitcast::<u8x16<S>>()).bitcast())
    }

    #[inline(always)]
    fn to_float(self) -> Self {
        Self(
            self.0
                .bitcast::<i32x4<S>>()
                .to_float::<f32x4<S>>()
                .bitcast(),
        )
    }

    #[inline(always)]
    fn half_to_float(self) -> Self {
        let halves = self.0.to_array();
        #[cfg(target_arch = "aarch64")]
        return Self(u32x4::load_array(
            self.0.simd,
            super::arm::halves_to_floats(halves),
        ));
        #[cfg(not(target_arch = "aarch64"))]
        Self(u32x4::from_fn(
            self.0.simd,
            #[inline(always)]
            |lane| halves[lane].half_to_float(),
        ))
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self((self.floats() + other.floats()).bitcast())
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self((self.floats() * other.floats()).bitcast())
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(
            self.floats()
                .mul_add(factor.floats(), addend.floats())
                .bitcast(),
        )
    }

    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        self.floats().store_slice(&mut out[..4]);
    }
}

impl<S: Simd> super::Floats for Quad<S> {
    #[inline(always)]
    fn load_f16(self, bits: &[u16]) -> Self {
        self.load_u16(bits).half_to_float()
    }

    #[inline(always)]
    fn load_u16(self, values: &[u16]) -> Self {
        let values = &values[..4];
        Self(u32x4::from_fn(
            self.0.simd,
            #[inline(always)]
            |lane| values[lane].into(),
        ))
    }

    #[inline(always)]
    fn add_neighbours(self, other: Self) -> Self {
        let (even, odd) = self.floats().deinterleave(other.floats());
        Self((even + odd).bitcast())
    }

    #[inline(always)]
    fn rectified(self) -> Self {
        let (x, zero) = (self.floats(), self.like(0).floats());
        Self(x.simd_lt(zero).select(zero, x).bitcast())
    }
}

/// One lane, for reading a single row. The compiler makes vectors of its neighbouring words.
impl Vector for u32 {
    const LANES: usize = 1;

    #[inline(always)]
    fn like(self, bits: u32) -> Self {
        bits
    }

    #[inline(always)]
    unsafe fn gather(self, first: *const u8, _: usize) -> [Self; 4] {
        // SAFETY: the caller vouches for these 16 bytes.
        unsafe { first.cast::<[Self; 4]>().read_unaligned() }
    }

    #[inline(always)]
    fn and(self, mask: u32) -> Self {
        self & mask
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        self | other
    }

    #[inline(always)]
    fn xor(self, bits: u32) -> Self {
        self ^ bits
    }

    #[inline(always)]
    fn shl(self, count: usize) -> Self {
        self << count
    }

    #[inline(always)]
    fn shr(self, count: usize) -> Self {
        self >> count
    }

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    #[inline(always)]
    fn times(self, factor: u32) -> Self {
        self.wrapping_mul(factor)
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16]) -> Self {
        cast(self.to_ne_bytes().map(|code| table[usize::from(code % 16)]))
    }

    #[inline(always)]
    fn to_float(self) -> Self {
        cast(self as i32 as f32)
    }

    /// It is done with integers, so that it inlines on any processor.
    #[inline(always)]
    fn half_to_float(self) -> Self {
        let size = self & 0x7fff;
        let magnitude = match size {
            0..0x400 => cast(size as f32 * (1.0 / 16_777_216.0)),
            0x400..0x7c00 => (size << 13) + (112 << 23),
            _ => size << 13 | 0x7f80_0000,
        };
        magnitude | (self & 0x8000) << 16
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        cast(f32::from_bits(self) + f32::from_bits(other))
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        cast(f32::from_bits(self) * f32::from_bits(other))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.mul(factor).add(addend)
    }

    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        out[0] = f32::from_bits(self);
    }
}
