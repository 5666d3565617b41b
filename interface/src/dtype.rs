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

#[derive(Clone, Copy)]
enum Kind {
    Bool,
    Integer {
        min: i64,
        max: i64,
    },
    /// `digits` counts the bits of the significand, with the implied one.
    Float {
        digits: u32,
        max: f64,
    },
}

struct Facts {
    name: &'static str,
    size: usize,
    kind: Kind,
}

impl DType {
    /// The table that every method below reads.
    #[inline]
    const fn facts(self) -> Facts {
        const fn integer(min: i64, max: i64) -> Kind {
            Kind::Integer { min, max }
        }
        const fn float(digits: u32, max: f64) -> Kind {
            Kind::Float { digits, max }
        }
        let (name, size, kind) = match self {
            Self::Bool => ("bool", 1, Kind::Bool),
            Self::U8 => ("u8", 1, integer(0, u8::MAX as i64)),
            Self::U32 => ("u32", 4, integer(0, u32::MAX as i64)),
            Self::I32 => ("i32", 4, integer(i32::MIN as i64, i32::MAX as i64)),
            Self::I64 => ("i64", 8, integer(i64::MIN, i64::MAX)),
            Self::F16 => ("f16", 2, float(11, 65504.0)),
            Self::BF16 => ("bf16", 2, float(8, f32::from_bits(0x7f7f_0000) as f64)),
            Self::F32 => ("f32", 4, float(24, f32::MAX as f64)),
            Self::F64 => ("f64", 8, float(53, f64::MAX)),
        };
        Facts { name, size, kind }
    }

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
        self.facts().name
    }

    /// The bytes that one element takes on the host.
    #[inline]
    pub const fn size(self) -> usize {
        self.facts().size
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self.facts().kind, Kind::Float { .. })
    }

    /// Whether this is a 16-bit floating-point type.
    #[inline]
    pub const fn is_half(self) -> bool {
        self.is_float() && self.size() == 2
    }

    /// Whether this is an integer type. `Bool` is not.
    #[inline]
    pub const fn is_integer(self) -> bool {
        matches!(self.facts().kind, Kind::Integer { .. })
    }

    /// Whether it holds negative values.
    #[inline]
    pub const fn is_signed(self) -> bool {
        matches!(
            self.facts().kind,
            Kind::Float { .. } | Kind::Integer { min: ..0, .. }
        )
    }

    /// The bits of a float type's significand.
    pub(crate) const fn digits(self) -> Option<u32> {
        match self.facts().kind {
            Kind::Float { digits, .. } => Some(digits),
            Kind::Bool | Kind::Integer { .. } => None,
        }
    }

    /// The gap between 1 and the next larger value, for a float type.
    pub const fn epsilon(self) -> Option<f64> {
        match self.digits() {
            Some(digits) => Some(2.0 / (1_u64 << digits) as f64),
            None => None,
        }
    }

    /// The lowest and the highest finite value.
    pub const fn range(self) -> (Scalar, Scalar) {
        match self.facts().kind {
            Kind::Bool => (Scalar::Bool(false), Scalar::Bool(true)),
            Kind::Integer { min, max } => (Scalar::Int(min), Scalar::Int(max)),
            Kind::Float { max, .. } => (Scalar::Float(-max), Scalar::Float(max)),
        }
    }

    /// The dtype that ops compute and sum in: `F32` for the half types, otherwise this one.
    #[inline]
    pub const fn accumulator(self) -> Self {
        if self.is_half() { Self::F32 } else { self }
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
