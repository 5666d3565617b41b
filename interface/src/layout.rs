//! Where a tensor's elements lie in its buffer.

use crate::shape::Dims;

/// Shape, strides and offset, all counted in elements.
///
/// The element at `[i, j]` lies at `offset + i * strides[0] + j * strides[1]`. Strides are never
/// negative, and are 0 along a broadcast dim. The stride of a dim of size 1 means nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Layout {
    pub(crate) shape: Dims,
    pub(crate) strides: Dims,
    pub(crate) offset: usize,
}

impl Layout {
    /// Row-major order from the start of the buffer.
    #[inline]
    pub fn dense(shape: &[usize]) -> Self {
        let shape = Dims::from_slice(shape);
        let mut strides = shape.clone();
        let mut stride = 1_usize;
        for size in strides.iter_mut().rev() {
            stride = stride.saturating_mul(core::mem::replace(size, stride).max(1));
        }
        Self {
            shape,
            strides,
            offset: 0,
        }
    }

    /// Any layout, from a `(size, stride)` pair for each dim.
    pub fn strided(dims: impl IntoIterator<Item = (usize, usize)>, offset: usize) -> Self {
        let (shape, strides) = dims.into_iter().unzip();
        Self {
            shape,
            strides,
            offset,
        }
    }

    /// The size of each dim.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The distance between neighbours along each dim.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// The position of the first element.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The `(size, stride)` of each dim.
    #[inline]
    pub fn dims(
        &self,
    ) -> impl DoubleEndedIterator<Item = (usize, usize)> + ExactSizeIterator + Clone {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.shape
            .iter()
            .fold(1, |count, &size| count.saturating_mul(size))
    }

    /// One past the last position that the layout reaches, or 0 if it has no elements.
    #[inline]
    pub fn end(&self) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        let first = self.offset.saturating_add(1);
        self.dims().fold(first, |end, (size, stride)| {
            end.saturating_add((size - 1).saturating_mul(stride))
        })
    }

    /// Whether the elements lie in row-major order with no gaps, from any offset.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1_usize;
        for (size, stride) in self.dims().rev() {
            if size != 1 && stride != expected {
                return self.shape.contains(&0);
            }
            expected = expected.saturating_mul(size);
        }
        true
    }

    /// Whether it is contiguous and starts at offset 0.
    #[inline]
    pub fn is_dense(&self) -> bool {
        self.offset == 0 && self.is_contiguous()
    }

    /// Broadcasts to `shape`, which the caller has checked.
    pub(crate) fn expanded(&self, shape: &[usize]) -> Self {
        let mut strides: Dims = shape.iter().map(|_| 0).collect();
        for (stride, (size, old)) in strides.iter_mut().rev().zip(self.dims().rev()) {
            *stride = if size == 1 { 0 } else { old };
        }
        Self {
            shape: Dims::from_slice(shape),
            strides,
            offset: self.offset,
        }
    }

    /// The same elements in the same order under `shape`, if strides can express that.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut result = Self {
            offset: self.offset,
            ..Self::dense(shape)
        };
        if self.is_contiguous() {
            return Some(result);
        }
        let mut old = self.dims().rev().filter(|&(size, _)| size != 1);
        // What is left of the evenly spaced run of elements that new dims are being cut from.
        let (mut left, mut step) = (1, 1);
        for (&size, stride) in shape.iter().zip(&mut *result.strides).rev() {
            while left % size != 0 {
                let (old_size, old_stride) = old.next()?;
                if left == 1 {
                    step = old_stride;
                } else if old_stride != step * left {
                    return None;
                }
                left *= old_size;
            }
            *stride = step;
            left /= size;
            step *= size;
        }
        Some(result)
    }
}
