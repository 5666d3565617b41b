//! Division, square root and remainder, correctly rounded, in integer arithmetic.

use super::{
    fraction_width, infinity_bits, is_finite, is_nan, magnitude, nan_if, sign_bit, unless,
};
use crate::device::Variant;
use crate::ir::{F32, F64, I32, U32, U64, Value, Var, target, uint, uses, while_true};

/// Whether the device's own math library computes functions of `x`. Only such devices have `f64`.
pub(super) fn has_library(x: Value) -> bool {
    x.ty() == F64 || uses(Variant::MathLibrary)
}

/// The high word of the product of two words.
pub(crate) fn multiply_high(a: Value, b: Value) -> Value {
    if target().has_64_bit_integers {
        return ((a.to(U64) * b.to(U64)) >> 32).to(U32);
    }
    let (a_low, a_high, b_low, b_high) = (a & 0xffff, a >> 16, b & 0xffff, b >> 16);
    let first = a_high * b_low + ((a_low * b_low) >> 16);
    let second = a_low * b_high + (first & 0xffff);
    a_high * b_high + (first >> 16) + (second >> 16)
}

/// A finite, nonzero `f32` as `significand * 2^(exponent - 23)`, with bit 23 of the significand
/// set even for a subnormal. Any other input gives some such pair.
pub(super) struct Unpacked {
    pub(super) significand: Value,
    pub(super) exponent: Value,
}

pub(super) fn unpack(x: Value) -> Unpacked {
    let (significand, biased) = fields(magnitude(x).max(1));
    let shift = significand.leading_zeros() - 8;
    Unpacked {
        significand: significand << shift,
        exponent: (biased - shift).signed() - 127,
    }
}

/// The significand and the biased exponent of a magnitude. Subnormals have exponent 1.
fn fields(magnitude: Value) -> (Value, Value) {
    let width = fraction_width(magnitude);
    let biased = (magnitude >> width).max(1);
    (magnitude - ((biased - 1) << width), biased.to(U32))
}

/// Rounds `significand * 2^(exponent - 24)` to the bits of an `f32`. The significand has 25 bits,
/// and `inexact` tells whether more followed.
fn pack(significand: Value, exponent: Value, inexact: Value) -> Value {
    let biased = exponent + 127;
    let dropped = (biased.like(2) - biased).max(1).min(26).bits();
    let kept = significand >> dropped;
    let twice_rest = ((significand - (kept << dropped)) << 1) | inexact.select(uint(1), 0);
    let rounds_up = (twice_rest + (kept & 1)).gt(uint(1) << dropped);
    let field = (biased.max(1).min(255) - 1).bits() << 23;
    (field + kept + rounds_up.select(uint(1), 0)).min(f32::INFINITY.to_bits())
}

pub(crate) fn divide(a: Value, b: Value) -> Value {
    if has_library(a) {
        return a / b;
    }
    let (top, bottom) = (unpack(a), unpack(b));
    let divisor = bottom.significand;
    let is_less = top.significand.lt(divisor).select(uint(1), 0);
    let dividend = top.significand << is_less;
    // The device's quotient is a few units off, so the remainder fits a word although the terms wrap.
    let remainder = |quotient: Value| ((dividend << 24) - quotient * divisor).signed();
    let rough = (dividend.to(F32) / divisor.to(F32) * 16_777_216.0).to(U32);
    let near = rough
        + (remainder(rough).to(F32) / divisor.to(F32))
            .round()
            .to(I32)
            .bits();
    let rest = remainder(near);
    let quotient = near - rest.lt(0).select(uint(1), 0);
    let bits = pack(
        quotient,
        top.exponent - bottom.exponent - is_less.signed(),
        rest.ne(0),
    );

    let (a_size, b_size, infinity) = (magnitude(a), magnitude(b), infinity_bits(a));
    let is_zero = a_size.eq(0) | b_size.eq(infinity);
    let is_infinite = a_size.eq(infinity) | b_size.eq(0);
    let bits = is_zero.select(uint(0), is_infinite.select(infinity, bits));
    let result = (bits | (sign_bit(a) ^ sign_bit(b))).as_float();
    nan_if((is_zero & is_infinite) | is_nan(a) | is_nan(b), result)
}

pub(crate) fn sqrt(x: Value) -> Value {
    if has_library(x) {
        return x.device_sqrt();
    }
    let Unpacked {
        significand,
        exponent,
    } = unpack(x);
    let square = significand << (exponent.bits() & 1);
    // As in `divide`: the root of `square * 2^25`, estimated and then corrected.
    let remainder = |root: Value| ((square << 25) - root * root).signed();
    let rough = ((square.to(F32) * 2.0).device_sqrt() * 4096.0).to(U32);
    let near = rough
        + (remainder(rough).to(F32) / (rough.to(F32) * 2.0))
            .round()
            .to(I32)
            .bits();
    let rest = remainder(near);
    let root = pack(
        near - rest.lt(0).select(uint(1), 0),
        exponent >> 1,
        rest.ne(0),
    )
    .as_float();

    let is_zero = magnitude(x).eq(0);
    nan_if(
        sign_bit(x).ne(0) & !is_zero,
        unless(is_zero | !is_finite(x), x.bits(), root),
    )
}

/// The remainder with the sign of `a`, by long division of the significands.
pub(crate) fn fmod(a: Value, b: Value) -> Value {
    let (a_size, b_size) = (magnitude(a), magnitude(b));
    let width = fraction_width(a);
    let (dividend, a_exponent) = fields(a_size);
    let (divisor, b_exponent) = fields(b_size.max(1));

    let rest = Var::new(dividend % divisor);
    let gap = Var::new(a_exponent.max(b_exponent) - b_exponent);
    while_true(
        || gap.get().gt(0),
        || {
            let shift = gap.get().min(a.width() - width - 1);
            rest.set((rest.get() << shift) % divisor);
            gap.set(gap.get() - shift);
        },
    );

    // The remainder converts exactly, which finds its leading bit.
    let rest = rest.get();
    let bias = (infinity_bits(a) >> (width + 1)).to(U32);
    let leading = (rest.max(1).to(a.ty()).bits() >> width).to(U32) - bias;
    let shift = (uint(width) - leading).min(b_exponent - 1);
    let bits = ((b_exponent - 1 - shift).to(rest.ty()) << width) + (rest << shift);
    let result = (rest.eq(0).select(rest, bits) | sign_bit(a)).as_float();
    nan_if(
        !is_finite(a) | is_nan(b) | b_size.eq(0),
        unless(a_size.lt(b_size), a.bits(), result),
    )
}

/// The `f32` remainder with the sign of `b`. A driver may read a subnormal term as zero, so where
/// one could count, the sum is taken at a larger scale.
pub(crate) fn remainder(a: Value, b: Value) -> Value {
    const SCALE: i32 = 48;
    let rest = fmod(a, b).opaque();
    let enlarged = |x: Value| {
        let (significand, biased) = fields(magnitude(x));
        let unit = ((biased.min(100) + (SCALE as u32 - 23)) << 23).as_float();
        (significand.to(F32) * unit).opaque()
    };
    let small_sum = (enlarged(b) - enlarged(rest)).opaque() * 2_f64.powi(-SCALE);
    let is_small = magnitude(b).lt(2_f32.powi(-100).to_bits());
    let sum = unless(is_small, small_sum.bits() | sign_bit(b), rest + b);
    let opposes = magnitude(rest).ne(0) & !is_nan(rest) & sign_bit(rest).ne(sign_bit(b));
    unless(opposes, sum.bits(), rest)
}
