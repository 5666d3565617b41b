//! Exponentials and logarithms, and the functions built on them. Each is within 4 ULP.

use std::f64::consts::{LN_2, LOG2_E};

use super::exact::{Unpacked, has_library, unpack};
use super::{
    infinity_bits, is_finite, is_nan, magnitude, nan_if, polynomial, sign_bit, top_bit, unless,
};
use crate::ir::{F32, F64, I32, Value, float, uint};

/// ln 2 to 15 bits, so that its product with an exponent is exact.
pub(super) const LN_2_HIGH: f64 = 22713.0 / 32768.0;
pub(super) const LN_2_LOW: f64 = LN_2 - LN_2_HIGH;

/// Whether `|x| < bound`. False for NaN.
fn is_within(x: Value, bound: f64) -> Value {
    magnitude(x).lt(magnitude(x.like(bound)))
}

fn with_sign_of(x: Value, positive: Value) -> Value {
    (positive.bits() | sign_bit(x)).as_float()
}

/// `e^(high + low)` as `2^power * (1 + fraction)`, for `|high|` up to 110 and a small `low`.
fn reduce(high: Value, low: Option<Value>) -> (Value, Value) {
    const TAYLOR: [f64; 6] = [
        0.5,
        1.0 / 6.0,
        1.0 / 24.0,
        1.0 / 120.0,
        1.0 / 720.0,
        1.0 / 5040.0,
    ];
    let power = (high * LOG2_E).round();
    let exact_part = power.mul_add(-LN_2_HIGH, high).opaque();
    let r = (exact_part + power.mul_add(-LN_2_LOW, low.unwrap_or(float(0.0))).opaque()).opaque();
    (
        power.to(I32),
        (r * r).mul_add(polynomial(r, &TAYLOR), r).opaque(),
    )
}

/// `e^(high + low)`, where `high` is not NaN.
pub(super) fn exp_of_sum(high: Value, low: Option<Value>) -> Value {
    let in_range = is_within(high, 110.0);
    let high = in_range.select(high, with_sign_of(high, float(110.0)));
    let (power, fraction) = reduce(high, low.map(|low| in_range.select(low, 0.0)));
    // Scaling the bits keeps subnormal results on drivers that flush them.
    let bits = (fraction + 1.0).bits();
    let biased = (bits >> 23).signed() + power;
    let normal = biased
        .ge(255)
        .select(infinity_bits(high), bits + (power.bits() << 23));
    let significand = (bits & 0x7f_ffff) | 0x80_0000;
    let subnormal = ((significand >> (-biased).max(0).min(31).bits()) + 1) >> 1;
    biased.gt(0).select(normal, subnormal).as_float()
}

pub(crate) fn exp(x: Value) -> Value {
    if has_library(x) {
        x.device_exp()
    } else {
        nan_if(is_nan(x), exp_of_sum(x, None))
    }
}

/// CubeCL has no instruction for this, so it is ours on every device.
pub(crate) fn expm1(x: Value) -> Value {
    let large = exp(x) - 1.0;
    if x.ty() == F64 {
        // Kahan's method: the error in the exponential cancels against that in its logarithm.
        let power = x.device_exp();
        let small = power
            .eq(1.0)
            .select(x, (power - 1.0) * (x / power.device_log()));
        return is_within(x, 1.0).select(small, large);
    }
    let is_small = is_within(x, 16.0);
    let (power, fraction) = reduce(is_small.select(x, 0.0), None);
    let scale = ((power + 127).bits() << 23).as_float();
    let small = scale.mul_add(fraction, (scale - 1.0).opaque());
    unless(
        is_within(x, 1e-8),
        x.bits(),
        unless(is_small, small.bits(), large),
    )
}

/// A positive `x` as `2^power * (1 + fraction)`, with `1 + fraction` between √½ and √2.
pub(super) fn split_near_one(x: Value) -> (Value, Value) {
    let Unpacked {
        significand,
        exponent,
    } = unpack(x);
    let above_root_two = significand.gt(0xb5_04f3).select(uint(1), 0);
    let near_one = (significand + ((uint(126) - above_root_two) << 23)).as_float();
    (
        (exponent + above_root_two.signed()).to(F32),
        (near_one - 1.0).opaque(),
    )
}

/// `ln x + correction`, for a correction far smaller than the result.
fn corrected_log(x: Value, correction: Value) -> Value {
    let (power, f) = split_near_one(x);
    // ln(1 + f) = 2 atanh s, rearranged so that the error in `s` reaches only small terms.
    let s = f / (f + 2.0);
    let series = s * s * polynomial(s * s, &[2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let half_square = f * f * 0.5;
    let small = s.mul_add(half_square + series, power.mul_add(LN_2_LOW, correction));
    let result = power.mul_add(LN_2_HIGH, (f + (small - half_square).opaque()).opaque());

    let is_zero = magnitude(x).eq(0);
    let result = unless(is_zero, infinity_bits(x) | top_bit(x), result);
    nan_if(
        sign_bit(x).ne(0) & !is_zero,
        unless(!is_finite(x), x.bits(), result),
    )
}

pub(crate) fn log(x: Value) -> Value {
    if has_library(x) {
        x.device_log()
    } else {
        corrected_log(x, float(0.0))
    }
}

pub(crate) fn log1p(x: Value) -> Value {
    if has_library(x) {
        return x.device_log1p();
    }
    let sum = (x + 1.0).opaque();
    let lost = (x - (sum - 1.0).opaque()) / sum;
    let result = corrected_log(sum, is_within(x, 1e7).select(lost, 0.0));
    unless(is_within(x, 1e-8), x.bits(), result)
}

pub(crate) fn tanh(x: Value) -> Value {
    /// A minimax fit of `(tanh x / x - 1) / x²` in `x²`, below 0.625.
    const NEAR_ZERO: [f64; 5] = [
        -0.33333284,
        0.13331491,
        -0.053743497,
        0.020650586,
        -0.0057170447,
    ];
    if has_library(x) {
        return x.device_tanh();
    }
    let size = magnitude(x).min(10f32.to_bits()).as_float();
    let square = size * size;
    let small = (size * square).mul_add(polynomial(square, &NEAR_ZERO), size);
    let large = float(1.0) - float(2.0) / (exp_of_sum(size * 2.0, None) + 1.0);
    let result = with_sign_of(x, size.lt(0.625).select(small, large));
    unless(is_nan(x) | is_within(x, 1e-8), x.bits(), result)
}

pub(crate) fn erf(x: Value) -> Value {
    /// A minimax fit of `erf x / x - 1` in `x²`, below 1.
    const NEAR_ZERO: [f64; 7] = [
        0.12837917,
        -0.37612626,
        0.112836,
        -0.026854444,
        0.0051895357,
        -0.0008020842,
        7.889123e-5,
    ];
    /// A minimax fit of `ln erfc x` in `x - 1`, from 1 to 4.
    const TAIL: [f64; 8] = [
        -1.8496056,
        -2.6389673,
        -0.84311146,
        -0.041542068,
        0.010000763,
        -0.0019658373,
        0.00026813723,
        -1.8048797e-5,
    ];
    if has_library(x) {
        return x.device_erf();
    }
    let size = magnitude(x).min(4f32.to_bits()).as_float();
    let small = size.mul_add(polynomial(size * size, &NEAR_ZERO).opaque(), size);
    let large = float(1.0) - exp_of_sum(polynomial((size - 1.0).opaque(), &TAIL), None);
    nan_if(
        is_nan(x),
        with_sign_of(x, size.lt(1.0).select(small, large)),
    )
}
