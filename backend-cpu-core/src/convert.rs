//! The three types that kernels compute in, and conversion between them and every dtype.
//!
//! Half types compute in `f32`, and all integers and bools in `i64`, which wraps to the same bits.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use tensorjack::{DType, Scalar};

use crate::simd::{Level, dispatch};

/// A type that kernels compute in.
pub(crate) trait Wide: Pod + Default + PartialOrd + Send + Sync + From<bool> {
    /// The dtype that is stored as this type.
    const DTYPE: DType;

    fn from_scalar(value: Scalar) -> Self;

    /// Converts elements of a dtype that computes in this type.
    fn load(level: Level, dtype: DType, bytes: &[u8], values: &mut [Self]);

    /// Converts to any dtype, as `cast` does.
    fn store(level: Level, dtype: DType, values: &[Self], bytes: &mut [u8]);

    #[inline(always)]
    #[allow(clippy::eq_op, reason = "this is the test for NaN")]
    fn is_nan(self) -> bool {
        self != self
    }
}

/// Evaluates `$body` with `$wide` naming the type that `$dtype` computes in.
macro_rules! with_wide {
    ($dtype:expr, $wide:ident => $body:expr) => {
        match $dtype {
            tensorjack::DType::F64 => {
                type $wide = f64;
                $body
            }
            dtype if dtype.is_float() => {
                type $wide = f32;
                $body
            }
            _ => {
                type $wide = i64;
                $body
            }
        }
    };
}

/// Evaluates `$body` with `$bits` naming an unsigned type of `$dtype`'s size, for moving elements.
macro_rules! with_bits {
    ($dtype:expr, $bits:ident => $body:expr) => {
        match $dtype.size() {
            1 => {
                type $bits = u8;
                $body
            }
            2 => {
                type $bits = u16;
                $body
            }
            4 => {
                type $bits = u32;
                $body
            }
            _ => {
                type $bits = u64;
                $body
            }
        }
    };
}
pub(crate) use {with_bits, with_wide};

/// `to[i] = convert(from[i])`, vectorized.
#[inline(always)]
pub(crate) fn each<A: Copy, B>(level: Level, from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    dispatch!(level, _ => to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from)));
}

#[inline(always)]
pub(crate) fn bf16_to_f32(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
fn f32_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if value.is_nan() {
        bits | 0x40_0000
    } else {
        rounded
    } >> 16) as u16
}

/// The odd one of the two `f32` values around an inexact value, given the nearest and how its
/// magnitude compares. Rounding that to a half type gives what rounding the value itself would.
fn round_to_odd(nearest: f32, magnitude: Option<std::cmp::Ordering>) -> f32 {
    match magnitude {
        Some(std::cmp::Ordering::Greater) => f32::from_bits((nearest.to_bits() - 1) | 1),
        Some(std::cmp::Ordering::Less) => f32::from_bits(nearest.to_bits() | 1),
        _ => nearest,
    }
}

fn store_half(dtype: DType, values: impl Iterator<Item = f32>, bytes: &mut [u8]) {
    for (bits, value) in cast_slice_mut::<u8, u16>(bytes).iter_mut().zip(values) {
        *bits = if dtype == DType::F16 {
            f16::from_f32(value).to_bits()
        } else {
            f32_to_bf16(value)
        };
    }
}

/// Stores as any dtype but a half type. Rust's `as` has the contract's truncation, saturation and wrapping.
macro_rules! store_with_as {
    ($level:expr, $dtype:expr, $values:expr, $bytes:expr) => {
        match $dtype {
            DType::Bool => each($level, $values, $bytes, |x| u8::from(x != Self::default())),
            DType::U8 => each($level, $values, $bytes, |x| x as u8),
            DType::U32 => each($level, $values, cast_slice_mut($bytes), |x| x as u32),
            DType::I32 => each($level, $values, cast_slice_mut($bytes), |x| x as i32),
            DType::I64 => each($level, $values, cast_slice_mut($bytes), |x| x as i64),
            DType::F32 => each($level, $values, cast_slice_mut($bytes), |x| x as f32),
            _ => each($level, $values, cast_slice_mut($bytes), |x| x as f64),
        }
    };
}

impl Wide for f32 {
    const DTYPE: DType = DType::F32;

    fn from_scalar(value: Scalar) -> Self {
        value.to_f64() as f32
    }

    fn load(level: Level, dtype: DType, bytes: &[u8], values: &mut [Self]) {
        match dtype {
            DType::F16 => cast_slice::<u8, f16>(bytes).convert_to_f32_slice(values),
            DType::BF16 => each(level, cast_slice(bytes), values, bf16_to_f32),
            _ => values.copy_from_slice(cast_slice(bytes)),
        }
    }

    fn store(level: Level, dtype: DType, values: &[Self], bytes: &mut [u8]) {
        match dtype {
            DType::F16 => cast_slice_mut::<u8, f16>(bytes).convert_from_f32_slice(values),
            DType::BF16 => each(level, values, cast_slice_mut(bytes), f32_to_bf16),
            _ => store_with_as!(level, dtype, values, bytes),
        }
    }
}

impl Wide for f64 {
    const DTYPE: DType = DType::F64;

    fn from_scalar(value: Scalar) -> Self {
        value.to_f64()
    }

    fn load(_: Level, _: DType, bytes: &[u8], values: &mut [Self]) {
        values.copy_from_slice(cast_slice(bytes));
    }

    fn store(level: Level, dtype: DType, values: &[Self], bytes: &mut [u8]) {
        let narrow =
            |&x: &f64| round_to_odd(x as f32, f64::from(x as f32).abs().partial_cmp(&x.abs()));
        match dtype {
            DType::F16 | DType::BF16 => store_half(dtype, values.iter().map(narrow), bytes),
            _ => store_with_as!(level, dtype, values, bytes),
        }
    }
}

impl Wide for i64 {
    const DTYPE: DType = DType::I64;

    fn from_scalar(value: Scalar) -> Self {
        value.to_i64()
    }

    fn load(level: Level, dtype: DType, bytes: &[u8], values: &mut [Self]) {
        match dtype {
            DType::Bool | DType::U8 => each(level, bytes, values, i64::from),
            DType::U32 => each(level, cast_slice::<u8, u32>(bytes), values, i64::from),
            DType::I32 => each(level, cast_slice::<u8, i32>(bytes), values, i64::from),
            _ => values.copy_from_slice(cast_slice(bytes)),
        }
    }

    fn store(level: Level, dtype: DType, values: &[Self], bytes: &mut [u8]) {
        let narrow = |&x: &i64| {
            round_to_odd(
                x as f32,
                ((x as f32).abs() as u64).partial_cmp(&x.unsigned_abs()),
            )
        };
        match dtype {
            DType::F16 | DType::BF16 => store_half(dtype, values.iter().map(narrow), bytes),
            _ => store_with_as!(level, dtype, values, bytes),
        }
    }
}
