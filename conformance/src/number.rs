//! One element of a tensor, and how each dtype rounds it.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, Visitor};
use serde::{Serialize, Serializer};
use tensorjack::{DType, Scalar};

/// A NaN with its sign and all the payload of an `f32` set, which a file spells `"-NaN"`. Code that
/// orders or rounds a float by its bits takes it for something else.
pub(crate) const NEGATIVE_NAN: f64 = f64::from_bits(0xffff_ffff_e000_0000);

/// An element of any dtype. Bools are the integers 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    Int(i64),
    Float(f64),
}

impl From<Number> for Scalar {
    fn from(number: Number) -> Self {
        match number {
            Number::Int(value) => value.into(),
            Number::Float(value) => value.into(),
        }
    }
}

impl Number {
    pub fn float(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    pub fn int(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    pub fn is_nan(self) -> bool {
        self.float().is_nan()
    }

    pub fn is_true(self) -> bool {
        self.float() != 0.0
    }

    /// What a cast to `dtype` gives: floats round, integers wrap, and float to integer saturates.
    pub fn cast(self, dtype: DType) -> Self {
        match (self, FloatFormat::of(dtype)) {
            (Self::Float(value), Some(format)) => Self::Float(format.round(value)),
            (Self::Int(value), Some(format)) => Self::Float(format.round_integer(value)),
            (_, None) if dtype == DType::Bool => self.is_true().into(),
            (Self::Int(value), None) => Self::Int(wrap(value, dtype)),
            (Self::Float(value), None) => {
                let (low, high) = integer_range(dtype);
                Self::Int((value as i64).clamp(low, high))
            }
        }
    }
}

impl From<bool> for Number {
    fn from(value: bool) -> Self {
        Self::Int(value.into())
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) if f64::from(value as f32) == value => {
                write!(f, "{:?}", value as f32)
            }
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Int(value) => serializer.serialize_i64(value),
            Self::Float(value) if value.is_nan() => serializer.serialize_str("NaN"),
            Self::Float(f64::INFINITY) => serializer.serialize_str("Infinity"),
            Self::Float(f64::NEG_INFINITY) => serializer.serialize_str("-Infinity"),
            Self::Float(value) => serializer.serialize_f64(value),
        }
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberVisitor)
    }
}

struct NumberVisitor;

impl Visitor<'_> for NumberVisitor {
    type Value = Number;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a number, true, false, "NaN", "Infinity" or "-Infinity""#)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Number, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Number, E> {
        Ok(Number::Int(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Number, E> {
        Ok(i64::try_from(value).map_or(Number::Float(value as f64), Number::Int))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Number, E> {
        Ok(Number::Float(value))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Number, E> {
        match text {
            "NaN" => Ok(Number::Float(f64::NAN)),
            "-NaN" => Ok(Number::Float(NEGATIVE_NAN)),
            "Infinity" => Ok(Number::Float(f64::INFINITY)),
            "-Infinity" => Ok(Number::Float(f64::NEG_INFINITY)),
            _ => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
        }
    }
}

/// The least and the greatest value of an integer dtype or bool.
pub(crate) fn integer_range(dtype: DType) -> (i64, i64) {
    match dtype {
        DType::Bool => (0, 1),
        DType::U8 => (0, u8::MAX.into()),
        DType::U32 => (0, u32::MAX.into()),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        _ => (i64::MIN, i64::MAX),
    }
}

/// Keeps the low bits that `dtype` has room for.
pub(crate) fn wrap(value: i64, dtype: DType) -> i64 {
    match dtype {
        DType::Bool => value & 1,
        DType::U8 => (value as u8).into(),
        DType::U32 => (value as u32).into(),
        DType::I32 => (value as i32).into(),
        _ => value,
    }
}

/// A binary floating-point format, described here so that the oracle rounds by its own rules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FloatFormat {
    /// Significant bits, the implied one included.
    pub digits: i32,
    max_exponent: i32,
}

impl FloatFormat {
    pub const F16: Self = Self {
        digits: 11,
        max_exponent: 15,
    };
    pub const BF16: Self = Self {
        digits: 8,
        max_exponent: 127,
    };
    pub const F32: Self = Self {
        digits: 24,
        max_exponent: 127,
    };
    pub const F64: Self = Self {
        digits: 53,
        max_exponent: 1023,
    };

    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            DType::F32 => Some(Self::F32),
            DType::F64 => Some(Self::F64),
            _ => None,
        }
    }

    pub fn epsilon(self) -> f64 {
        power_of_two(1 - self.digits)
    }

    pub fn min_normal(self) -> f64 {
        power_of_two(1 - self.max_exponent)
    }

    pub fn max(self) -> f64 {
        (2.0 - self.epsilon()) * power_of_two(self.max_exponent)
    }

    /// The distance from `value` to the next value of greater magnitude.
    pub fn ulp(self, value: f64) -> f64 {
        const EXPONENT_BITS: u64 = 0x7ff << 52;
        let binade = f64::from_bits(value.to_bits() & EXPONENT_BITS);
        binade.max(self.min_normal()) * self.epsilon()
    }

    /// The nearest value, ties to even.
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::F64 => return value,
            Self::F32 => return (value as f32).into(),
            _ if !value.is_finite() => return value,
            _ => {}
        }
        let ulp = self.ulp(value);
        let rounded = (value / ulp).round_ties_even() * ulp;
        if rounded.abs() > self.max() {
            f64::INFINITY.copysign(value)
        } else {
            rounded
        }
    }

    fn round_integer(self, value: i64) -> f64 {
        // Going through f64 would round a wide integer twice.
        if self == Self::F32 {
            (value as f32).into()
        } else {
            self.round(value as f64)
        }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn half_rounding_agrees_with_the_half_crate() {
        // The stride reaches ties, subnormals and overflow in both formats.
        for value in (0..=u32::MAX)
            .step_by(0x1000)
            .map(f32::from_bits)
            .filter(|v| !v.is_nan())
        {
            assert_eq!(
                FloatFormat::F16.round(value.into()),
                f16::from_f32(value).to_f64()
            );
            assert_eq!(
                FloatFormat::BF16.round(value.into()),
                bf16::from_f32(value).to_f64()
            );
        }
    }
}
