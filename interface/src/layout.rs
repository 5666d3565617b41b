//! Where a tensor's elements lie in its buffer.

use alloc::sync::Arc;
use core::fmt;

use crate::shape::{Dims, numel};

/// Shape, strides and offset, all counted in elements.
///
/// The element at `[i, j]` lies at `offset + i * strides[0] + j * strides[1]`. Strides are never
/// negative, and are 0 along a broadcast dim. The stride of a dim of size 1 means nothing.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Layout(Arc<Parts>);

/// Shared, since every op clones its operands' layouts and most results repeat one of them.
#[derive(PartialEq, Eq, Hash)]
struct Parts {
    shape: Dims,
    strides: Dims,
    offset: usize,
    numel: usize,
    contiguous: bool,
}

impl Layout {
    /// Row-major order from the start of the buffer.
    pub fn dense(shape: &[usize]) -> Self {
        Self::contiguous(shape, 0)
    }

    /// Any layout, from a `(size, stride)` pair for each dim.
    pub fn strided(dims: impl IntoIterator<Item = (usize, usize)>, offset: usize) -> Self {
        let (shape, strides) = dims.into_iter().unzip();
        Self::new(shape, strides, offset)
    }

    fn contiguous(shape: &[usize], offset: usize) -> Self {
        Self(Arc::new(Parts {
            shape: Dims::from_slice(shape),
            strides: dense_strides(shape),
            offset,
            numel: numel(shape),
            contiguous: true,
        }))
    }

    pub(crate) fn new(shape: Dims, strides: Dims, offset: usize) -> Self {
        let (numel, mut expected) = (numel(&shape), 1_usize);
        let contiguous = shape.iter().zip(&*strides).rev().all(|(&size, &stride)| {
            let follows = size == 1 || stride == expected;
            expected = expected.saturating_mul(size);
            follows
        });
        Self(Arc::new(Parts {
            shape,
            strides,
            offset,
            numel,
            contiguous: contiguous || numel == 0,
        }))
    }

    /// The size of each dim.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    #[inline]
    pub(crate) fn sizes(&self) -> &Dims {
        &self.0.shape
    }

    /// The distance between neighbours along each dim.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.0.strides
    }

    /// The position of the first element.
    #[inline]
    pub fn offset(&self) -> usize {
        self.0.offset
    }

    /// The `(size, stride)` of each dim.
    #[inline]
    pub fn dims(
        &self,
    ) -> impl DoubleEndedIterator<Item = (usize, usize)> + ExactSizeIterator + Clone {
        self.shape()
            .iter()
            .copied()
            .zip(self.strides().iter().copied())
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.0.numel
    }

    /// One past the last position that the layout reaches, or 0 if it has no elements.
    #[inline]
    pub fn end(&self) -> usize {
        if self.numel() == 0 {
            return 0;
        }
        if self.is_contiguous() {
            return self.offset().saturating_add(self.numel());
        }
        let first = self.offset().saturating_add(1);
        self.dims().fold(first, |end, (size, stride)| {
            end.saturating_add((size - 1).saturating_mul(stride))
        })
    }

    /// Whether the elements lie in row-major order with no gaps, from any offset.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.0.contiguous
    }

    /// Whether it is contiguous and starts at offset 0.
    #[inline]
    pub fn is_dense(&self) -> bool {
        self.offset() == 0 && self.is_contiguous()
    }

    /// Broadcasts to `shape`, which the caller has checked.
    pub(crate) fn expanded(&self, shape: &[usize]) -> Self {
        let mut strides: Dims = shape.iter().map(|_| 0).collect();
        for (stride, (size, old)) in strides.iter_mut().rev().zip(self.dims().rev()) {
            *stride = if size == 1 { 0 } else { old };
        }
        Self::new(Dims::from_slice(shape), strides, self.offset())
    }

    /// The same elements in the same order under `shape`, if strides can express that.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        if self.is_contiguous() {
            return Some(Self::contiguous(shape, self.offset()));
        }
        let mut strides = Dims::from_slice(shape);
        let mut old = self.dims().rev().filter(|&(size, _)| size != 1);
        // What is left of the evenly spaced run of elements that new dims are being cut from.
        let (mut left, mut step) = (1, 1);
        for (&size, stride) in shape.iter().zip(&mut *strides).rev() {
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
        Some(Self::new(Dims::from_slice(shape), strides, self.offset()))
    }
}

fn dense_strides(shape: &[usize]) -> Dims {
    let (mut strides, mut stride) = (Dims::from_slice(shape), 1_usize);
    for size in strides.iter_mut().rev() {
        stride = stride.saturating_mul(core::mem::replace(size, stride).max(1));
    }
    strides
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layout")
            .field("shape", &self.shape())
            .field("strides", &self.strides())
            .field("offset", &self.offset())
            .finish()
    }
}
