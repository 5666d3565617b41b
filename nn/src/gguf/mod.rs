//! GGUF, the file format of llama.cpp.
//!
//! [`Decoder::load`](crate::Decoder::load) and [`save_gguf`](crate::Decoder::save_gguf) handle the
//! tensors. This module gives the metadata, which also holds the tokenizer.

mod read;
mod split;
mod write;

use std::collections::BTreeMap;
use std::path::Path;

pub use split::part_paths;
pub(crate) use split::read;
use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Result};
pub(crate) use write::{Entry, write};

use crate::checkpoint::Encoding;

const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: usize = 32;

/// The tensor types that we read, by their number in the file.
const TYPES: [(u32, Encoding); 16] = [
    (0, Encoding::Dense(DType::F32)),
    (1, Encoding::Dense(DType::F16)),
    (2, Encoding::Quantized(QuantFormat::Q4_0)),
    (3, Encoding::Quantized(QuantFormat::Q4_1)),
    (6, Encoding::Quantized(QuantFormat::Q5_0)),
    (7, Encoding::Quantized(QuantFormat::Q5_1)),
    (8, Encoding::Quantized(QuantFormat::Q8_0)),
    (10, Encoding::Quantized(QuantFormat::Q2_K)),
    (11, Encoding::Quantized(QuantFormat::Q3_K)),
    (12, Encoding::Quantized(QuantFormat::Q4_K)),
    (13, Encoding::Quantized(QuantFormat::Q5_K)),
    (14, Encoding::Quantized(QuantFormat::Q6_K)),
    (20, Encoding::Quantized(QuantFormat::IQ4_NL)),
    (23, Encoding::Quantized(QuantFormat::IQ4_XS)),
    (30, Encoding::Dense(DType::BF16)),
    (39, Encoding::Quantized(QuantFormat::MXFP4)),
];

/// A file's keys, such as `general.architecture`, and their values.
pub type Metadata = BTreeMap<String, Value>;

/// Reads the metadata of a GGUF file of version 2 or 3, and checks that its tensors are all there.
///
/// Any one of a model's [parts](part_paths) stands for them all.
pub fn read_metadata(path: impl AsRef<Path>) -> Result<Metadata> {
    Ok(read(path.as_ref())?.metadata)
}

/// A value in the metadata. Readers are strict about types, so each width is kept.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant is the type that it holds")]
pub enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    String(String),
    /// Values that are all of one type.
    Array(Vec<Value>),
    U64(u64),
    I64(i64),
    F64(f64),
}

impl Value {
    /// An integer of any width that is not negative.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::U8(value) => Some(value.into()),
            Self::U16(value) => Some(value.into()),
            Self::U32(value) => Some(value.into()),
            Self::U64(value) => Some(value),
            Self::I8(value) => value.try_into().ok(),
            Self::I16(value) => value.try_into().ok(),
            Self::I32(value) => value.try_into().ok(),
            Self::I64(value) => value.try_into().ok(),
            _ => None,
        }
    }

    /// A float of either width, or an integer that is not negative.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::F32(value) => Some(value.into()),
            Self::F64(value) => Some(value),
            _ => self.as_u64().map(|value| value as f64),
        }
    }

    /// A bool.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = self {
            Some(*value)
        } else {
            None
        }
    }

    /// A string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self {
            Some(text)
        } else {
            None
        }
    }

    /// An array.
    pub fn as_array(&self) -> Option<&[Self]> {
        if let Self::Array(values) = self {
            Some(values)
        } else {
            None
        }
    }
}
