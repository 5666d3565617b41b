//! `pow`, with the special cases of C's.

use super::exact::has_library;
use super::exponential::{LN_2_HIGH, LN_2_LOW, exp_of_sum, split_near_one};
use super::{infinity_bits, is_finite, is_nan, magnitude, nan_if, polynomial, sign_bit, unless};
use crate::ir::{U32, Value, uint};

/// The upper 12 bits of the significand and the rest. Products of such halves are exact.
fn halves(x: Value) -> (Value, Value) {
    let high = (x.bits() & 0xffff_f000).as_float();
    (high, (x - high).opaque())
}

/// The rounded product and its error. Drivers need not fuse `mul_add`, so this is Dekker's method.
fn product_and_error(a: Value, b: Value) -> (Value, Value) {
    let product = (a * b).opaque();
    let ((a_high, a_low), (b_high, b_low)) = (halves(a), halves(b));
    let terms = [
        (a_high, b_high),
        (a_high, b_low),
        (a_low, b_high),
        (a_low, b_low),
    ];
    (
        product,
        terms
            .into_iter()
            .fold(-product, |error, (x, y)| x.mul_add(y, error).opaque()),
    )
}

/// The rounded sum and its error, where `large` is zero or has the larger exponent.
fn sum_and_error(large: Value, small: Value) -> (Value, Value) {
    let sum = (large + small).opaque();
    (sum, ((large - sum).opaque() + small).opaque())
}

/// `ln |x|` as the sum of two floats, to about 30 bits.
fn long_log(x: Value) -> (Value, Value) {
    let (power, f) = split_near_one(x);
    // ln(1 + f) = 2 atanh s, where s = f / (2 + f).
    let (divisor, divisor_error) = sum_and_error(f.like(2.0), f);
    let s = (f / divisor).opaque();
    let (back, back_error) = product_and_error(s, divisor);
    let s_error = (((f - back).opaque() - back_error).opaque() - s * divisor_error) / divisor;
    let square = s * s;
    let series = polynomial(
        square,
        &[2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0],
    );
    let tail = (s * square).mul_add(series, s_error * square.mul_add(2.0, 2.0));

    let (head, head_error) = sum_and_error((power * LN_2_HIGH).opaque(), s * 2.0);
    sum_and_error(head, (tail + power.mul_add(LN_2_LOW, head_error)).opaque())
}

pub(crate) fn pow(x: Value, y: Value) -> Value {
    // The commonest exponent, which people expect to be exact.
    let square_or = |result: Value| unless(y.bits().eq(y.like(2.0).bits()), (x * x).bits(), result);
    if has_library(x) {
        return square_or(x.device_pow(y));
    }
    let (x_size, y_size, one) = (magnitude(x), magnitude(y), 1f32.to_bits());
    // From 2^40 on, every result is 0, 1 or infinite, and every exponent is even.
    let y_bounded = y_size.min(2f32.powi(40).to_bits()).as_float();
    let exponent = (y_bounded.bits() | sign_bit(y)).as_float();
    let (log, log_error) = long_log(x);
    let (high, error) = product_and_error(log, exponent);
    let size = exp_of_sum(high, Some(log_error.mul_add(exponent, error).opaque()));

    let grows = x_size.gt(one) ^ sign_bit(y).ne(0);
    let at_limit = grows.select(infinity_bits(x), 0);
    let size = unless(x_size.eq(0) | !is_finite(x), at_limit, size);

    let is_integer = y_bounded.trunc().bits().eq(y_bounded.bits());
    let is_odd = is_integer & (y_bounded.min(16_777_216.0).to(U32) & 1).eq(1);
    let result = (size.bits() | is_odd.select(sign_bit(x), 0)).as_float();
    let has_no_root = sign_bit(x).ne(0) & x_size.ne(0) & is_finite(x) & !is_integer;
    let result = nan_if(has_no_root | is_nan(x) | is_nan(y), result);
    let result = unless(y.bits().eq(one), x.bits(), result);
    square_or(unless(y_size.eq(0) | x.bits().eq(one), uint(one), result))
}
