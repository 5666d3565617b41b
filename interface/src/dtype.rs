//! Element types and their facts.

use alloc::format;
use core::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{CoreError, Scalar};

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    /// An unsigned 8-bit integer.
    U8,
    /// An unsigned 32-bit integer: the dtype of the indices that ops return.
    U32,
    /// A signed 32-bit integer.
    I32,
    /// A signed 64-bit integer.
    I64,
    /// IEEE 754 half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// IEEE 754 single precision.
    F32,
    /// IEEE 754 double precision.
    F64,
}

impl DType {
    /// Every dtype of this release.
    pub const ALL: &[Self] = &[
        Self::Bool,
        Self::U8,
        Self::U32,
        Self::I32,
        Self::I64,
        Self::F16,
        Self::BF16,
        Self::F32,
        Self::F64,
    ];

    /// The lower-case name, as in `"bf16"`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "u8",
            Self::U32 => "u32",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
        }
    }

    /// The bytes that one element takes on the host.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is an integer type. `Bool` is not.
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::U8 | Self::U32 | Self::I32 | Self::I64)
    }

    /// Whether it holds negative values.
    pub const fn is_signed(self) -> bool {
        !matches!(self, Self::Bool | Self::U8 | Self::U32)
    }

    /// The gap between 1 and the next larger value, for a float type.
    pub const fn epsilon(self) -> Option<f64> {
        match self {
            Self::F16 => Some(1.0 / 1024.0),
            Self::BF16 => Some(1.0 / 128.0),
            Self::F32 => Some(f32::EPSILON as f64),
            Self::F64 => Some(f64::EPSILON),
            _ => None,
        }
    }

    /// The lowest and the highest finite value.
    pub const fn range(self) -> (Scalar, Scalar) {
        const fn symmetric(max: f64) -> (Scalar, Scalar) {
            (Scalar::Float(-max), Scalar::Float(max))
        }
        match self {
            Self::Bool => (Scalar::Bool(false), Scalar::Bool(true)),
            Self::U8 => (Scalar::Int(0), Scalar::Int(u8::MAX as i64)),
            Self::U32 => (Scalar::Int(0), Scalar::Int(u32::MAX as i64)),
            Self::I32 => (Scalar::Int(i32::MIN as i64), Scalar::Int(i32::MAX as i64)),
            Self::I64 => (Scalar::Int(i64::MIN), Scalar::Int(i64::MAX)),
            Self::F16 => symmetric(65504.0),
            Self::BF16 => symmetric(f32::from_bits(0x7f7f_0000) as f64),
            Self::F32 => symmetric(f32::MAX as f64),
            Self::F64 => symmetric(f64::MAX),
        }
    }

    /// The dtype that ops compute and sum in: `F32` for the half types, otherwise this one.
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            other => other,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = CoreError;

    fn from_str(name: &str) -> Result<Self, CoreError> {
        let known = Self::ALL.iter().find(|dtype| dtype.name() == name);
        known
            .copied()
            .ok_or_else(|| CoreError::invalid_config(format!("unknown dtype `{name}`")))
    }
}
