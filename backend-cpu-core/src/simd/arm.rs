//! NEON with its 8-bit dot product, and with its 8-bit matrix product.
//!
//! Stable Rust has no function for either instruction, so they are inline assembly.

use std::arch::aarch64::uint32x4_t;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;
use std::ops::Range;

use fearless_simd::aarch64::Neon;
use fearless_simd::prelude::*;
use fearless_simd::{Level, u32x4, u64x2};

use super::portable::{Portable, Quad};
use super::vector::step_by_step;
use super::{Isa, array};

type Vector = Quad<Neon>;

/// The `f16` in the low half of each word, as an `f32`.
#[inline(always)]
pub(super) fn halves_to_floats(words: [u32; 4]) -> [u32; 4] {
    // SAFETY: every 64-bit Arm processor has these instructions, which touch only this register,
    // and a vector is four plain words.
    unsafe {
        let mut vector = transmute::<[u32; 4], uint32x4_t>(words);
        asm!(
            "xtn {0:v}.4h, {0:v}.4s",
            "fcvtl {0:v}.4s, {0:v}.4h",
            inout(vreg) vector,
            options(pure, nomem, nostack),
        );
        transmute::<uint32x4_t, [u32; 4]>(vector)
    }
}

/// A proof that the processor has one instruction, which adds products of signed bytes to a sum.
macro_rules! isa {
    ($name:ident, $instruction:literal, $($feature:tt),*) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $name(Neon);

        impl $name {
            pub(super) fn detect() -> Option<Self> {
                let found = $(is_aarch64_feature_detected!($feature))&&*;
                Level::new().as_neon().filter(|_| found).map(Self)
            }

            #[inline(always)]
            fn add_products(self, sum: Vector, a: Vector, b: Vector) -> Vector {
                #[inline]
                $(#[target_feature(enable = $feature)])*
                fn run(mut sum: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
                    // SAFETY: it touches only these registers.
                    unsafe {
                        asm!(
                            concat!($instruction, " {:v}.4s, {:v}.16b, {:v}.16b"),
                            inout(vreg) sum, in(vreg) a, in(vreg) b,
                            options(pure, nomem, nostack, preserves_flags),
                        );
                    }
                    sum
                }
                // SAFETY: `detect` found the instruction.
                Quad(unsafe { run(sum.0.into(), a.0.into(), b.0.into()) }.simd_into(self.0))
            }
        }

        impl Isa for $name {
            type Vector = Vector;
            const MANY_REGISTERS: bool = true;

            #[inline(always)]
            fn enable<T>(self, body: impl FnOnce() -> T) -> T {
                $(#[target_feature(enable = $feature)])*
                fn enabled<T>(body: impl FnOnce() -> T) -> T {
                    body()
                }
                // SAFETY: `detect` found the instructions.
                unsafe { enabled(body) }
            }

            #[inline(always)]
            fn splat(self, bits: u32) -> Vector {
                Portable(self.0).splat(bits)
            }

            #[inline(always)]
            fn load(self, values: &[f32]) -> Vector {
                Portable(self.0).load(values)
            }

            #[inline(always)]
            fn products<const ROWS: usize, const N: usize>(
                self,
                _: u8,
                steps: Range<usize>,
                starts: [Vector; ROWS],
                rows: [&[u32; 8]; ROWS],
                codes: impl Fn(usize, usize) -> Vector,
            ) -> [[Vector; N]; ROWS] {
                self.multiply(steps, starts, rows, codes)
            }
        }
    };
}

isa!(Dotprod, "sdot", "dotprod");
isa!(I8mm, "smmla", "dotprod", "i8mm");

impl Dotprod {
    #[inline(always)]
    fn multiply<const ROWS: usize, const N: usize>(
        self,
        steps: Range<usize>,
        starts: [Vector; ROWS],
        rows: [&[u32; 8]; ROWS],
        codes: impl Fn(usize, usize) -> Vector,
    ) -> [[Vector; N]; ROWS] {
        step_by_step(
            steps,
            starts,
            rows,
            codes,
            #[inline(always)]
            |sum, codes, x| self.add_products(sum, codes, x),
        )
    }
}

/// The low halves of two vectors, and their high halves.
#[inline(always)]
fn halves(a: Vector, b: Vector) -> [Vector; 2] {
    let (low, high) =
        a.0.bitcast::<u64x2<Neon>>()
            .interleave(b.0.bitcast::<u64x2<Neon>>());
    [Quad(low.bitcast()), Quad(high.bitcast())]
}

impl I8mm {
    /// The instruction takes two steps of two rows and of two lanes, and gives their four sums.
    #[inline(always)]
    fn multiply<const ROWS: usize, const N: usize>(
        self,
        steps: Range<usize>,
        starts: [Vector; ROWS],
        rows: [&[u32; 8]; ROWS],
        codes: impl Fn(usize, usize) -> Vector,
    ) -> [[Vector; N]; ROWS] {
        if ROWS % 2 == 1 {
            return Dotprod(self.0).multiply(steps, starts, rows, codes);
        }
        // Until the end, an even row holds the first two lanes of a pair of rows, and an odd row the rest.
        let mut sums = array(
            #[inline(always)]
            |row| [halves(starts[row & !1], starts[row | 1])[0]; N],
        );
        for step in steps.step_by(2) {
            let lanes: [_; N] = array(
                #[inline(always)]
                |vector| codes(step, vector).0.interleave(codes(step + 1, vector).0),
            );
            for ([even, odd], [a, b]) in sums.as_chunks_mut().0.iter_mut().zip(rows.as_chunks().0) {
                let x = Quad(u32x4::load_array(
                    self.0,
                    [a[step], a[step + 1], b[step], b[step + 1]],
                ));
                for (vector, (low, high)) in lanes.into_iter().enumerate() {
                    even[vector] = self.add_products(even[vector], x, Quad(low));
                    odd[vector] = self.add_products(odd[vector], x, Quad(high));
                }
            }
        }
        for [even, odd] in sums.as_chunks_mut().0 {
            for (even, odd) in even.iter_mut().zip(odd) {
                [*even, *odd] = halves(*even, *odd);
            }
        }
        sums
    }
}
