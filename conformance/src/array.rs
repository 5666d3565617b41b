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

    /// A result's NaNs are all alike, whatever their bits.
    pub fn with_plain_nans(mut self) -> Self {
        if let Values::Float(values) = &mut self.values {
            values
                .iter_mut()
                .filter(|it| it.is_nan())
                .for_each(|it| *it = f64::NAN);
        }
        self
    }

    pub fn reshaped(mut self, shape: &[usize]) -> Self {
        self.shape = shape.to_vec();
        self
    }

    /// The little-endian bytes of the values, which must be ones that the dtype can hold.
    pub fn to_bytes(&self) -> Vec<u8> {
        fn encode<T: Copy, const N: usize>(values: &[T], bytes: impl Fn(T) -> [u8; N]) -> Vec<u8> {
            Vec::from_iter(values.iter().map(|&value| bytes(value))).into_flattened()
        }
        match (&self.values, self.dtype) {
            (Values::Float(all), DType::F16) => {
                encode(all, |x| f16::from_f32(x as f32).to_le_bytes())
            }
            (Values::Float(all), DType::BF16) => {
                encode(all, |x| bf16::from_f32(x as f32).to_le_bytes())
            }
            (Values::Float(all), DType::F32) => encode(all, |x| (x as f32).to_le_bytes()),
            (Values::Float(all), _) => encode(all, f64::to_le_bytes),
            (Values::Int(all), DType::Bool | DType::U8) => encode(all, |x| [x as u8]),
            (Values::Int(all), DType::I32 | DType::U32) => {
                encode(all, |x| (x as u32).to_le_bytes())
            }
            (Values::Int(all), _) => encode(all, i64::to_le_bytes),
        }
    }

    /// `bytes` must hold exactly the elements of `shape`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Self {
        Self::try_from_bytes(dtype, shape, bytes).expect("the host has room for the values")
    }

    /// As [`from_bytes`](Self::from_bytes), for a size that a file has chosen.
    pub fn try_from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, CoreError> {
        fn decode<T, const N: usize>(
            bytes: &[u8],
            value: impl Fn([u8; N]) -> T,
        ) -> Result<Vec<T>, CoreError> {
            try_collect(bytes.as_chunks().0.iter().map(|&element| value(element)))
        }
        let values = match dtype {
            DType::F16 => Values::Float(decode(bytes, |it| f16::from_le_bytes(it).into())?),
            DType::BF16 => Values::Float(decode(bytes, |it| bf16::from_le_bytes(it).into())?),
            DType::F32 => Values::Float(decode(bytes, |it| f32::from_le_bytes(it).into())?),
            DType::F64 => Values::Float(decode(bytes, f64::from_le_bytes)?),
            DType::Bool | DType::U8 => Values::Int(decode(bytes, |[byte]| byte.into())?),
            DType::I32 => Values::Int(decode(bytes, |it| i32::from_le_bytes(it).into())?),
            DType::U32 => Values::Int(decode(bytes, |it| u32::from_le_bytes(it).into())?),
            _ => Values::Int(decode(bytes, i64::from_le_bytes)?),
        };
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            values,
        })
    }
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
