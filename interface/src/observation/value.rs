//! One observed value, on the host.

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::{ObservationError, float};
use crate::{CoreError, DType, Element, Result, Tensor};

/// A tensor's elements in row-major order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "dtype", content = "values", rename_all = "snake_case")]
#[non_exhaustive]
pub enum TensorObservationData {
    /// From any float dtype.
    F32(#[serde(with = "float::singles")] Vec<f32>),
    /// From a signed integer dtype.
    I64(Vec<i64>),
    /// From an unsigned integer dtype.
    U64(Vec<u64>),
    /// From `bool`.
    Bool(Vec<bool>),
}

impl TensorObservationData {
    /// The number of elements.
    pub fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::I64(values) => values.len(),
            Self::U64(values) => values.len(),
            Self::Bool(values) => values.len(),
        }
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes that an element of `dtype` takes once it is observed.
    pub(super) fn element_bytes(dtype: DType) -> usize {
        match dtype {
            DType::Bool => size_of::<bool>(),
            _ if dtype.is_float() => size_of::<f32>(),
            _ => size_of::<i64>(),
        }
    }
}

/// A shape, and exactly the elements that fill it. `try_from` reads one from a [`Tensor`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct TensorObservation {
    shape: Vec<usize>,
    data: TensorObservationData,
}

impl TensorObservation {
    /// Checks that `data` fills `shape`.
    pub fn new(shape: Vec<usize>, data: TensorObservationData) -> Result<Self, ObservationError> {
        let product = shape
            .iter()
            .try_fold(1_usize, |count, &size| count.checked_mul(size));
        let (expected, actual) = (product.ok_or(ObservationError::ShapeOverflow)?, data.len());
        if expected != actual {
            return Err(ObservationError::ElementCount {
                shape,
                expected,
                actual,
            });
        }
        Ok(Self { shape, data })
    }

    /// The size of each dim.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements.
    pub fn data(&self) -> &TensorObservationData {
        &self.data
    }

    /// The shape and the elements.
    pub fn into_parts(self) -> (Vec<usize>, TensorObservationData) {
        (self.shape, self.data)
    }
}

/// Waits for the device. No interceptor sees the read.
impl TryFrom<&Tensor> for TensorObservation {
    type Error = CoreError;

    fn try_from(tensor: &Tensor) -> Result<Self> {
        // On the host, since a device need not have 64-bit integers.
        fn widened<T: Element + Into<Wide>, Wide>(tensor: &Tensor) -> Result<Vec<Wide>> {
            Ok(tensor.to_vec::<T>()?.into_iter().map(Into::into).collect())
        }
        let tensor = &tensor.without_interceptors();
        let data = match tensor.dtype() {
            DType::Bool => TensorObservationData::Bool(tensor.to_vec()?),
            DType::U8 => TensorObservationData::U64(widened::<u8, _>(tensor)?),
            DType::U32 => TensorObservationData::U64(widened::<u32, _>(tensor)?),
            DType::I32 => TensorObservationData::I64(widened::<i32, _>(tensor)?),
            DType::I64 => TensorObservationData::I64(tensor.to_vec()?),
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 => {
                TensorObservationData::F32(tensor.cast(DType::F32)?.to_vec()?)
            }
        };
        Ok(Self::new(tensor.shape().into(), data)?)
    }
}

#[derive(Deserialize)]
#[serde(rename = "TensorObservation")]
struct Unchecked {
    shape: Vec<usize>,
    data: TensorObservationData,
}

impl TryFrom<Unchecked> for TensorObservation {
    type Error = ObservationError;

    fn try_from(Unchecked { shape, data }: Unchecked) -> Result<Self, ObservationError> {
        Self::new(shape, data)
    }
}

/// What a path holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", content = "value", rename_all = "snake_case")]
#[non_exhaustive]
pub enum ObservationValue {
    /// A tensor.
    Tensor(TensorObservation),
    /// A number.
    Float(#[serde(with = "float::wide")] f64),
    /// A whole number.
    Integer(i64),
    /// A count.
    Unsigned(u64),
    /// A flag.
    Boolean(bool),
    /// Text.
    Text(String),
}
