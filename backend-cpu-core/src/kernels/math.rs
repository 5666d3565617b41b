//! Elementary functions on vectors of `f32`. A test holds the primitives to the bounds stated here.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use fearless_simd::prelude::*;

use super::vector::splat;

/// ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];

/// Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits.
const ROUNDING_SHIFT: f32 = 12_582_912.0;

/// Horner's rule, highest power first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::f32s, coefficients: [f32; N]) -> S::f32s {
    let mut total = splat(simd, coefficients[0]);
    for &coefficient in &coefficients[1..] {
        total = total.mul_add(x, splat(simd, coefficient));
    }
    total
}

/// Limits `x` to a range, and keeps NaN.
#[inline(always)]
fn limit<S: Simd>(simd: S, x: S::f32s, low: f32, high: f32) -> S::f32s {
    let (low, high) = (splat(simd, low), splat(simd, high));
    x.simd_lt(low).select(low, x.simd_gt(high).select(high, x))
}

/// Splits `x` into `n ln 2 + r`, and gives `n` and `exp(r) - 1`.
#[inline(always)]
fn reduce<S: Simd>(simd: S, x: S::f32s) -> (S::i32s, S::f32s) {
    let shift = splat(simd, ROUNDING_SHIFT);
    let shifted = x.mul_add(splat(simd, LOG2_E), shift);
    let n = shifted - shift;
    let r = n.mul_add(splat(simd, -LN_2[1]), n.mul_add(splat(simd, -LN_2[0]), x));
    let taylor = [
        1.0 / 5040.0,
        1.0 / 720.0,
        1.0 / 120.0,
        1.0 / 24.0,
        1.0 / 6.0,
        0.5,
    ];
    (
        shifted.bitcast::<S::i32s>() - shift.bitcast::<S::i32s>(),
        (r * r).mul_add(polynomial(simd, r, taylor), r),
    )
}

#[inline(always)]
fn power_of_two<S: Simd>(n: S::i32s) -> S::f32s {
    ((n + 127) << 23).bitcast()
}

/// Within 2 ULP.
#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let (n, rest) = reduce(simd, limit(simd, x, -105.0, 89.0));
    // Two steps reach the subnormals and infinity.
    let half = n >> 1;
    (rest + 1.0) * power_of_two::<S>(half) * power_of_two::<S>(n - half)
}

/// `exp` for `x <= 0`, with 0 for results that would be subnormal. Within 2 ULP.
#[inline(always)]
pub(crate) fn exp_of_negative<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let (n, rest) = reduce(simd, x);
    let scale = power_of_two::<S>(n);
    x.simd_lt(splat(simd, -87.34))
        .select(splat(simd, 0.0), rest.mul_add(scale, scale))
}

/// Within 3 ULP.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let (n, rest) = reduce(simd, limit(simd, x.abs() * 2.0, 0.0, 20.0));
    let scale = power_of_two::<S>(n);
    let grown = rest.mul_add(scale, scale - 1.0);
    (grown / (grown + 2.0)).copysign(x)
}

/// Within 2 ULP.
#[inline(always)]
pub(crate) fn log<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let zero = splat(simd, 0.0);
    let subnormal = x.simd_lt(splat(simd, f32::MIN_POSITIVE));
    let bits: S::i32s = subnormal.select(x * 16_777_216.0, x).bitcast();
    // x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2.
    let n = (bits - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let f = (bits - (n << 23)).bitcast::<S::f32s>() - 1.0;
    let n = n.to_float::<S::f32s>() - subnormal.select(splat(simd, 24.0), zero);
    // log(1 + f) = 2 atanh(s), arranged so that the exact f leads.
    let s = f / (f + 2.0);
    let series = s * s * polynomial(simd, s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
    let small = n.mul_add(splat(simd, LN_2[1]), s * (series - f));
    let regular = n.mul_add(splat(simd, LN_2[0]), f + small);
    let special = x.simd_eq(zero).select(
        splat(simd, f32::NEG_INFINITY),
        x.simd_lt(zero).select(splat(simd, f32::NAN), x),
    );
    (x.simd_gt(zero) & x.simd_lt(splat(simd, f32::INFINITY))).select(regular, special)
}

/// Within 2 ULP.
#[inline(always)]
pub(crate) fn erf<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Least-squares fits: of erf(x) / x - 1 in x^2 below 1, and of log(erfc(x)) in x - 1 up to 4.
    const NEAR: [f32; 7] = [
        7.882376e-5,
        -8.0188183e-4,
        5.189308e-3,
        -2.6854327e-2,
        1.1283597e-1,
        -3.7612626e-1,
        1.2837917e-1,
    ];
    const FAR: [f32; 7] = [
        1.679019e-4,
        -1.765064e-3,
        9.81661e-3,
        -4.1461952e-2,
        -8.431268e-1,
        -2.6389663e0,
        -1.8496056e0,
    ];
    let size = limit(simd, x.abs(), 0.0, 4.0);
    let near = size.mul_add(polynomial(simd, size * size, NEAR), size);
    let far = splat(simd, 1.0) - exp_of_negative(simd, polynomial(simd, size - 1.0, FAR));
    size.simd_lt(splat(simd, 1.0)).select(near, far).copysign(x)
}

/// `numerator / (1 + exp(-x))`, within 4 ULP while `exp(-x)` is finite.
#[inline(always)]
pub(crate) fn times_sigmoid<S: Simd>(simd: S, numerator: S::f32s, x: S::f32s) -> S::f32s {
    numerator / (exp(simd, -x) + 1.0)
}

#[inline(always)]
pub(crate) fn gelu<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Least-squares fits: of log2 of the normal distribution's tail up to 6, and of 2^r about 0.
    const TAIL: [f32; 8] = [
        1.707551e-6,
        9.050265e-6,
        -6.405433e-4,
        7.749537e-3,
        -5.2979305e-2,
        -4.5904934e-1,
        -1.1511241e0,
        -9.9999964e-1,
    ];
    #[allow(clippy::approx_constant, reason = "it is a fitted value")]
    const POWER: [f32; 6] = [
        1.3266975e-3,
        9.675465e-3,
        5.5507425e-2,
        2.4022122e-1,
        6.9314694e-1,
        1.0000001e0,
    ];
    let (zero, shift) = (splat(simd, 0.0), splat(simd, ROUNDING_SHIFT));
    let exponent = polynomial(simd, x.abs(), TAIL);
    let shifted = exponent + shift;
    let power = polynomial(simd, exponent - (shifted - shift), POWER).bitcast::<S::i32s>();
    let tail = (power + (shifted.bitcast::<S::i32s>() << 23)).bitcast::<S::f32s>();
    let tail = x.abs().simd_lt(splat(simd, 6.0)).select(tail, zero);
    x * x.simd_lt(zero).select(tail, splat(simd, 1.0) - tail)
}

#[inline(always)]
pub(crate) fn gelu_tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let cubic = (x * x).mul_add(splat(simd, 0.044715), splat(simd, 1.0)) * x;
    times_sigmoid(simd, x, cubic * (2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2))
}

/// The largest angle that [`sine`] takes.
pub(crate) const MAX_ANGLE: f32 = 1e6;

/// `sin(x + quarters * pi / 2)`, within 2 ULP. It has no branch, so that a loop over it vectorizes.
#[inline(always)]
pub(crate) fn sine(x: f32, quarters: u32) -> f32 {
    // pi / 2 in two parts; the first has 33 bits, so its product with the count is exact in f64.
    const QUARTER: [f64; 2] = [1.570_796_326_734_125_6, 6.077_100_506_506_192e-11];

    let shifted = x * std::f32::consts::FRAC_2_PI + ROUNDING_SHIFT;
    let count = f64::from(shifted - ROUNDING_SHIFT);
    let r = (f64::from(x) - count * QUARTER[0] - count * QUARTER[1]) as f32;
    let z = r * r;
    let sin =
        r + r * z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z * (1.0 / 362_880.0))));
    let cos = 1.0
        + z * (-0.5
            + z * (1.0 / 24.0
                + z * (-1.0 / 720.0 + z * (1.0 / 40320.0 + z * (-1.0 / 3_628_800.0)))));
    let quadrant = shifted.to_bits().wrapping_add(quarters);
    let value = if quadrant & 1 == 0 {
        sin.copysign(r)
    } else {
        cos
    };
    f32::from_bits(value.to_bits() ^ (quadrant & 2) << 30)
}
