//! Shapes, their limits, and dims as callers write them.

pub(crate) use crate::dims::Dims;
use crate::error::require;
use crate::{DType, Layout, Result};

/// The most dims that a tensor can have.
pub const MAX_RANK: usize = 16;

/// The most elements that a tensor can have. Dims of size 0 count as 1, so strides cannot overflow.
pub const MAX_ELEMENTS: usize = if usize::BITS >= 64 {
    (1_u64 << 48) as usize
} else {
    usize::MAX / 16
};

/// An integer that names a dim, a position or a size: `usize`, `isize`, `i32` or `i64`.
///
/// Negative dims and positions count from the end.
pub trait Dim: sealed::Sealed + Copy {}

/// Sizes of several integer types as one array, so that a `usize` can stand beside a -1.
///
/// ```
/// # use tensorjack::{Result, Tensor, shape};
/// fn split_heads(x: &Tensor) -> Result<Tensor> {
///     let [batch, positions, _] = x.sizes()?;
///     x.reshape(shape![batch, positions, 12, -1])
/// }
/// assert_eq!(shape![2_usize, -1], [2, -1]);
/// ```
#[macro_export]
macro_rules! shape {
    ($($size:expr),+ $(,)?) => {
        [$($crate::__private::signed($size)),+]
    };
}

pub(crate) mod sealed {
    pub trait Sealed {
        fn signed(self) -> i64;
    }
}

macro_rules! dims {
    ($($type:ty),*) => {$(
        impl Dim for $type {}
        impl sealed::Sealed for $type {
            #[inline]
            fn signed(self) -> i64 {
                (self as i128).min(i64::MAX.into()) as i64
            }
        }
    )*};
}
dims!(usize, isize, i32, i64);

/// Turns a dim that may be negative into one in `0..rank`.
pub(crate) fn resolve_dim(op: &str, dim: impl Dim, rank: usize) -> Result<usize> {
    let dim = dim.signed();
    let resolved = if dim < 0 { dim + rank as i64 } else { dim };
    require!(
        (0..rank as i64).contains(&resolved),
        op,
        "dim {dim} is out of range for rank {rank}"
    );
    Ok(resolved as usize)
}

#[inline]
pub(crate) fn numel(shape: &[usize]) -> usize {
    shape
        .iter()
        .fold(1, |count, &size| count.saturating_mul(size))
}

/// Quicker than `==`, which calls `memcmp`.
#[inline]
pub(crate) fn same_shape(a: &[usize], b: &[usize]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b)
}

/// The number of elements, if the shape is within the limits.
#[inline]
pub(crate) fn checked_numel(op: &str, shape: &[usize]) -> Result<usize> {
    require!(
        shape.len() <= MAX_RANK,
        op,
        "rank {} is over the limit of {MAX_RANK}",
        shape.len()
    );
    let bound = shape
        .iter()
        .fold(1_usize, |count, &size| count.saturating_mul(size.max(1)));
    require!(
        bound <= MAX_ELEMENTS,
        op,
        "shape {shape:?} is over the limit of {MAX_ELEMENTS} elements"
    );
    Ok(if shape.contains(&0) { 0 } else { bound })
}

/// The shape that both broadcast to.
#[inline]
pub(crate) fn broadcast(op: &str, a: &[usize], b: &[usize]) -> Result<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Dims::from_slice(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        require!(
            *size == other || *size == 1 || other == 1,
            op,
            "shapes {a:?} and {b:?} do not broadcast"
        );
        if *size == 1 {
            *size = other;
        }
    }
    Ok(shape)
}

pub(crate) fn broadcasts_to(shape: &[usize], target: &[usize]) -> bool {
    shape.len() <= target.len()
        && shape
            .iter()
            .rev()
            .zip(target.iter().rev())
            .all(|(&size, &goal)| size == goal || size == 1)
}

/// `shape` with one size replaced.
pub(crate) fn with_size(shape: &[usize], dim: usize, size: usize) -> Dims {
    let mut shape = Dims::from_slice(shape);
    shape[dim] = size;
    shape
}

/// The shape and dtype of a tensor: what shape inference takes and gives.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Spec {
    shape: Dims,
    dtype: DType,
}

impl Spec {
    /// A spec. Limits are checked where it is used.
    #[inline]
    pub fn new(shape: impl AsRef<[usize]>, dtype: DType) -> Self {
        Self {
            shape: Dims::from_slice(shape.as_ref()),
            dtype,
        }
    }

    #[inline]
    pub(crate) fn of(layout: &Layout, dtype: DType) -> Self {
        Self {
            shape: layout.sizes().clone(),
            dtype,
        }
    }

    /// The size of each dim.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        numel(&self.shape)
    }

    /// The bytes that the elements take when dense.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.numel().saturating_mul(self.dtype.size())
    }
}
