//! Tensors on the host, as plain numbers.

use half::{bf16, f16};
use tensorjack::{CoreError, DType};

use crate::number::{FloatFormat, Number};

/// Row-major values, widened to f64 or i64.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    values: Values,
}

#[derive(Clone, Debug, PartialEq)]
enum Values {
    Float(Vec<f64>),
    Int(Vec<i64>),
}

impl Array {
    /// Keeps `values` as they are: floats are not rounded to `dtype`.
    pub fn new(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = Number>) -> Self {
        let values = values.into_iter();
        let values = match FloatFormat::of(dtype) {
            Some(_) => Values::Float(values.map(Number::float).collect()),
            None => Values::Int(values.map(Number::int).collect()),
        };
        Self {
            dtype,
            shape: shape.to_vec(),
            values,
        }
    }

    pub fn from_fn(
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(&[usize]) -> Number,
    ) -> Self {
        let mut index = vec![0; shape.len()];
        let values = (0..count(shape)).map(|_| {
            let value = element(&index);
            advance(&mut index, shape);
            value
        });
        Self::new(dtype, shape, values)
    }

    pub fn len(&self) -> usize {
        count(&self.shape)
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn is_float(&self) -> bool {
        matches!(self.values, Values::Float(_))
    }

    /// The element at a row-major position.
    pub fn get(&self, position: usize) -> Number {
        match &self.values {
            Values::Float(values) => Number::Float(values[position]),
            Values::Int(values) => Number::Int(values[position]),
        }
    }

    pub fn set(&mut self, position: usize, value: Number) {
        match &mut self.values {
            Values::Float(values) => values[position] = value.float(),
            Values::Int(values) => values[position] = value.int(),
        }
    }

    /// The row-major position of `index`, under broadcasting: leading coordinates that this
    /// array lacks are ignored, and so are those of its dims of size one.
    pub fn position(&self, index: &[usize]) -> usize {
        let index = &index[index.len() - self.rank()..];
        let step = |position, (&size, &i)| position * size + if size == 1 { 0 } else { i };
        self.shape.iter().zip(index).fold(0, step)
    }

    /// The element at `index`, under broadcasting.
    pub fn at(&self, index: &[usize]) -> Number {
        self.get(self.position(index))
    }

    pub fn iter(&self) -> impl Iterator<Item = Number> + '_ {
        (0..self.len()).map(|position| self.get(position))
    }

    pub fn cast(&self, dtype: DType) -> Self {
        Self::new(
            dtype,
            &self.shape,
            self.iter().map(|value| value.cast(dtype)),
        )
    }

    /// `length` elements along `dim`, from `start` on, `step` apart.
    pub fn take(&self, dim: usize, start: usize, length: usize, step: usize) -> Self {
        let source = |index: &[usize]| self.at(&with(index, dim, start + index[dim] * step));
        Self::from_fn(self.dtype, &with(&self.shape, dim, length), source)
    }

    pub fn reshaped(mut self, shape: &[usize]) -> Self {
        self.shape = shape.to_vec();
        self
    }

    /// The little-endian bytes of the values, which must be ones that the dtype can hold.
    pub fn to_bytes(&self) -> Vec<u8> {
        let width = self.dtype.size();
        let mut bytes = Vec::with_capacity(self.len() * width);
        for value in self.iter() {
            let bits: u64 = match self.dtype {
                DType::F16 => f16::from_f32(value.float() as f32).to_bits().into(),
                DType::BF16 => bf16::from_f32(value.float() as f32).to_bits().into(),
                DType::F32 => (value.float() as f32).to_bits().into(),
                DType::F64 => value.float().to_bits(),
                _ => value.int() as u64,
            };
            bytes.extend_from_slice(&bits.to_le_bytes()[..width]);
        }
        bytes
    }

    /// `bytes` must hold exactly the elements of `shape`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Self {
        Self::new(dtype, shape, decode(dtype, bytes))
    }

    /// As [`from_bytes`](Self::from_bytes), for a size that a file has chosen.
    pub fn try_from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, CoreError> {
        let numbers = decode(dtype, bytes);
        let values = match FloatFormat::of(dtype) {
            Some(_) => Values::Float(try_collect(numbers.map(Number::float))?),
            None => Values::Int(try_collect(numbers.map(Number::int))?),
        };
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            values,
        })
    }
}

fn decode(dtype: DType, bytes: &[u8]) -> impl ExactSizeIterator<Item = Number> {
    bytes.chunks_exact(dtype.size()).map(move |element| {
        let bits = element
            .iter()
            .rev()
            .fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match dtype {
            DType::F16 => Number::Float(f16::from_bits(bits as u16).into()),
            DType::BF16 => Number::Float(bf16::from_bits(bits as u16).into()),
            DType::F32 => Number::Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Number::Float(f64::from_bits(bits)),
            DType::I32 => Number::Int((bits as i32).into()),
            _ => Number::Int(bits as i64),
        }
    })
}

/// Like `collect`, except that a failed allocation is an error and not an abort.
pub(crate) fn try_collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>, CoreError> {
    let mut collected = Vec::new();
    collected.try_reserve_exact(items.len()).map_err(|_| {
        let bytes = items.len().saturating_mul(size_of::<T>());
        CoreError::oom(format!("the host refused {bytes} bytes"))
    })?;
    collected.extend(items);
    Ok(collected)
}

/// The number of elements in `shape`.
pub(crate) fn count(shape: &[usize]) -> usize {
    if shape.contains(&0) {
        0
    } else {
        shape.iter().product()
    }
}

/// Calls `visit` with each index of `shape`, in row-major order.
pub(crate) fn for_each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..count(shape) {
        visit(&index);
        advance(&mut index, shape);
    }
}

/// The index of a row-major position.
pub(crate) fn index_of(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (i, &size) in index.iter_mut().zip(shape).rev() {
        (position, *i) = (position / size, position % size);
    }
    index
}

/// A copy of an index or a shape with one entry replaced.
pub(crate) fn with(index: &[usize], dim: usize, value: usize) -> Vec<usize> {
    let mut index = index.to_vec();
    index[dim] = value;
    index
}

fn advance(index: &mut [usize], shape: &[usize]) {
    for (i, &size) in index.iter_mut().zip(shape).rev() {
        *i += 1;
        if *i < size {
            return;
        }
        *i = 0;
    }
}
