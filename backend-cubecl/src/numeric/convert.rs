//! Between the bits of an element and the number that it stands for.

use cubecl::ir::{FloatKind, UIntKind};
use tensorjack::DType;

use super::{is_finite, is_nan, magnitude, sign_bit, top_bit, unless};
use crate::device::Variant;
use crate::ir::{F32, F64, I32, I64, Ty, U32, U64, Value, uint, uses};

const U16: Ty = Ty::UInt(UIntKind::U16);
const F16: Ty = Ty::Float(FloatKind::F16);
/// The difference between the exponent biases of `f32` and `f16`, in place in an `f32`.
const REBIAS: u32 = (127 - 15) << 23;

/// The element as a value of its working type.
pub(crate) fn decode(dtype: DType, bits: Value) -> Value {
    match dtype {
        DType::F16 => from_f16(bits),
        DType::BF16 => (bits << 16).as_float(),
        DType::F32 | DType::F64 => bits.as_float(),
        _ => bits,
    }
}

/// Rounds or wraps a value of the working type to an element.
pub(crate) fn encode(dtype: DType, value: Value) -> Value {
    match dtype {
        DType::F16 => to_f16(value),
        DType::BF16 => is_nan(value).select(uint(0x7fc0), round_off(value.bits(), 16)),
        DType::U8 => value & 0xff,
        DType::Bool => value.min(1),
        _ => value.bits(),
    }
}

/// The bits of `parts` numbers of a half type that add up to `x`, as nearly as so many can.
///
/// No part of a number is zero or has the other sign, so an infinity times each adds up to an infinity.
pub(crate) fn split(x: Value, dtype: DType, parts: u32) -> Vec<Value> {
    let kept: u32 = if dtype == DType::F16 {
        !0x1fff
    } else {
        !0xffff
    };
    let (sign, least) = (sign_bit(x) >> 16, magnitude(x).min(1));
    let mut rest = is_nan(x).select(uint(0x7fc0_0000), magnitude(x)).as_float();
    let part = |_| {
        let part = (rest.bits() & kept).as_float();
        rest = is_finite(rest).select(rest - part, 0.0);
        let bits = if dtype == DType::F16 {
            to_f16(part)
        } else {
            part.bits() >> 16
        };
        bits.max(least) | sign
    };
    (0..parts).map(part).collect()
}

/// The bits of the nearest `bf16`, in one instruction. Only for a device with `bf16` tensor cores.
pub(crate) fn to_native_bf16(x: Value) -> Value {
    x.to(FloatKind::BF16.into()).reinterpret(U16).to(U32)
}

/// The bits of the nearest TF32, which tensor cores would otherwise get by truncating.
pub(crate) fn to_tf32(x: Value) -> Value {
    let rounded = round_off(x.bits(), 13) << 13;
    let truncated = is_nan(x).select(uint(0x7fc0_0000), x.bits());
    (is_finite(x) & is_finite(rounded)).select(rounded, truncated)
}

/// Drops the low `count` bits, rounding to nearest and ties to even.
fn round_off(bits: Value, count: u32) -> Value {
    (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count
}

fn from_f16(bits: Value) -> Value {
    if uses(Variant::NarrowTypes) {
        return bits.to(U16).reinterpret(F16).to(F32);
    }
    let unsigned = bits & 0x7fff;
    let normal = (unsigned << 13) + unsigned.ge(0x7c00).select(uint(2 * REBIAS), REBIAS);
    let subnormal = (unsigned.to(F32) * 2f64.powi(-24)).bits();
    (unsigned.lt(0x400).select(subnormal, normal) | ((bits & 0x8000) << 16)).as_float()
}

fn to_f16(x: Value) -> Value {
    if uses(Variant::NarrowTypes) {
        return x.to(F16).reinterpret(U16).to(U32);
    }
    let unsigned = magnitude(x);
    let normal = round_off(unsigned - REBIAS, 13).min(0x7c00);
    // Floats just above one half are spaced as the subnormals of f16 are.
    let subnormal = (unsigned.as_float() + 0.5).bits() - 0.5f32.to_bits();
    let finite = unsigned.lt(REBIAS + (1 << 23)).select(subnormal, normal);
    is_nan(x).select(uint(0x7e00), finite) | (sign_bit(x) >> 16)
}

/// Converts an element, with at most one rounding.
pub(crate) fn cast(from: DType, to: DType, bits: Value) -> Value {
    let value = decode(from, bits);
    let is_signed = matches!(from, DType::I32 | DType::I64);
    let number = if is_signed { value.signed() } else { value };
    match to {
        DType::Bool if from.is_float() => magnitude(value).ne(0).select(uint(1), 0),
        DType::Bool => value.ne(0).select(uint(1), 0),
        DType::F64 => number.to(F64).bits(),
        // WGSL lets a conversion round either way, and SwiftShader's rounds twice. These halves are exact.
        DType::F32 if from == DType::U32 => {
            (((number >> 16).to(F32) * 65536.0).opaque() + (number & 0xffff).to(F32)).bits()
        }
        DType::F32 => number.to(F32).bits(),
        DType::F16 | DType::BF16 => encode(to, to_f32_rounding_to_odd(number)),
        _ if from.is_float() => saturate(value, to),
        DType::I64 => number.to(if is_signed { I64 } else { U64 }).bits(),
        _ => encode(to, value.to(U32)),
    }
}

/// An `f32` whose last bit is set if it is inexact, so that rounding it again to a half type gives
/// what rounding `number` directly would.
fn to_f32_rounding_to_odd(number: Value) -> Value {
    let nearest = number.to(F32);
    if number.ty() == F32 {
        return nearest;
    }
    if number.ty() == F64 {
        let (exact, rounded) = (magnitude(number), magnitude(nearest.to(F64)));
        let truncated = nearest.bits() - rounded.gt(exact).select(uint(1), 0);
        return unless(rounded.ne(exact) & !is_nan(number), truncated | 1, nearest);
    }
    let is_negative = number.lt(0);
    let size = is_negative.select(-number.bits(), number.bits());
    // Keeps the 23 or 24 leading bits; the estimate may have rounded up to a power of two.
    let dropped = (magnitude(nearest) >> 23).max(127 + 23) - (127 + 23);
    let kept = size >> dropped;
    let odd = (kept | (kept << dropped).ne(size).select(size.like(1), 0)) << dropped;
    is_negative.select(-odd.to(F32), odd.to(F32))
}

/// Truncates a float to an integer element, clamping to its range. NaN gives 0.
fn saturate(x: Value, to: DType) -> Value {
    let (ty, value_bits) = match to {
        DType::U8 => (U32, 8),
        DType::I32 => (I32, 31),
        DType::I64 => (I64, 63),
        _ => (U32, 32),
    };
    let too_large = magnitude(x).ge(magnitude(x.like(2f64.powi(value_bits))));
    let is_negative = sign_bit(x).ne(0);
    let out_of_range = if ty == U32 {
        too_large | is_negative
    } else {
        too_large
    };
    let truncated = out_of_range.select(x.like(0.0), x).to(ty).bits();
    let highest = Value::constant(truncated.ty(), (1 << value_bits) - 1);
    let lowest = if ty == U32 {
        uint(0)
    } else {
        top_bit(truncated)
    };
    let clamped = out_of_range.select(is_negative.select(lowest, highest), truncated);
    is_nan(x).select(clamped.like(0), clamped)
}
