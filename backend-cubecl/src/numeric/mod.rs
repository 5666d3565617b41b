//! Arithmetic inside kernels that gives IEEE results on any driver.
//!
//! WGSL lets a driver assume that no value is NaN or infinite, and bounds its functions loosely
//! or not at all. So special values are found by their bits, and the `f32` functions are our own
//! unless the device has a C math library.

mod convert;
mod exact;
mod exponential;
mod power;
mod trigonometric;

use tensorjack::DType;

use crate::ir::{BOOL, F32, F64, Ty, U32, U64, Value};
pub(crate) use convert::{cast, decode, encode, split, to_native_bf16, to_tf32};
pub(crate) use exact::{divide, fmod, multiply_high, remainder, sqrt};
pub(crate) use exponential::{erf, exp, expm1, log, log1p, tanh};
pub(crate) use power::pow;
pub(crate) use trigonometric::{cos, sin};

/// The bytes in one element.
pub(crate) fn size(dtype: DType) -> u32 {
    dtype.size() as u32
}

/// The type that sums and products of `dtype` are computed in. Integers are unsigned, as signed
/// overflow is undefined in CUDA C++.
pub(crate) fn working_type(dtype: DType) -> Ty {
    match dtype {
        DType::F64 => F64,
        DType::I64 => U64,
        _ if dtype.is_float() => F32,
        _ => U32,
    }
}

/// The bits that hold the fraction, in a float as wide as `like`.
fn fraction_width(like: Value) -> u32 {
    if like.width() == 64 { 52 } else { 23 }
}

fn top_bit(like: Value) -> Value {
    Value::constant(
        if like.width() == 64 { U64 } else { U32 },
        1 << (like.width() - 1),
    )
}

fn infinity_bits(like: Value) -> Value {
    match like.width() {
        64 => Value::constant(U64, f64::INFINITY.to_bits()),
        _ => Value::constant(U32, f32::INFINITY.to_bits().into()),
    }
}

fn nan_bits(like: Value) -> Value {
    infinity_bits(like) | (infinity_bits(like) >> 1)
}

/// The bits without the sign. They order as the absolute values do.
pub(crate) fn magnitude(x: Value) -> Value {
    x.bits() & !top_bit(x)
}

pub(crate) fn sign_bit(x: Value) -> Value {
    x.bits() & top_bit(x)
}

pub(crate) fn is_nan(x: Value) -> Value {
    magnitude(x).gt(infinity_bits(x))
}

pub(crate) fn is_finite(x: Value) -> Value {
    magnitude(x).lt(infinity_bits(x))
}

/// `result`, except for the float with the bits `special` where `condition` holds. The choice is
/// made among integers, as a driver need not keep a NaN or an infinity that it can see.
pub(crate) fn unless(condition: Value, special: Value, result: Value) -> Value {
    condition.select(special, result.bits()).as_float()
}

/// `result`, or NaN where `condition` holds.
pub(crate) fn nan_if(condition: Value, result: Value) -> Value {
    unless(condition, nan_bits(result), result)
}

/// The polynomial with these coefficients, constant term first.
fn polynomial(x: Value, coefficients: &[f64]) -> Value {
    let mut from_highest = coefficients.iter().rev();
    let highest = x.like(*from_highest.next().expect("at least one coefficient"));
    from_highest.fold(highest, |sum, &coefficient| sum.mul_add(x, coefficient))
}

/// An element as an unsigned integer with the same order.
pub(crate) struct Ordered {
    /// The two zeros share one key. NaNs share the largest.
    pub(crate) key: Value,
    pub(crate) is_nan: Value,
}

pub(crate) fn ordered(dtype: DType, bits: Value) -> Ordered {
    if !dtype.is_float() {
        let is_signed = matches!(dtype, DType::I32 | DType::I64);
        let key = if is_signed {
            bits ^ top_bit(bits)
        } else {
            bits
        };
        return Ordered {
            key,
            is_nan: Value::constant(BOOL, 0),
        };
    }
    let x = decode(dtype, bits);
    let (middle, distance, is_nan) = (top_bit(x), magnitude(x), is_nan(x));
    let key = sign_bit(x)
        .eq(0)
        .select(middle + distance, middle - distance);
    Ordered {
        key: is_nan.select(!key.like(0), key),
        is_nan,
    }
}
