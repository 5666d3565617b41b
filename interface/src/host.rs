//! Data on the host, on its way to or from a device.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::ops::{Deref, Range};

use crate::{CoreError, DType, Result};

#[cfg(target_endian = "big")]
compile_error!("tensorjack passes host memory to backends as little-endian bytes");

/// A Rust type that matches a [`DType`].
///
/// Rust has no stable half types: [`cast`](crate::Tensor::cast) those, or move them as bytes.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The matching dtype.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: Sized {
        /// Reads one element from exactly its size in bytes.
        fn read(bytes: &[u8]) -> Self;
    }
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
        impl sealed::Sealed for $type {
            fn read(bytes: &[u8]) -> Self {
                let mut array = [0; size_of::<Self>()];
                array.copy_from_slice(bytes);
                Self::from_le_bytes(array)
            }
        }
    )*};
}
elements!(u8 => U8, u32 => U32, i32 => I32, i64 => I64, f32 => F32, f64 => F64);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Sealed for bool {
    fn read(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}

pub(crate) fn decode<T: Element>(bytes: &[u8]) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values
        .try_reserve_exact(bytes.len() / size_of::<T>())
        .map_err(|error| {
            CoreError::oom(alloc::format!(
                "cannot allocate {} bytes on the host",
                bytes.len()
            ))
            .with_source(error)
        })?;
    values.extend(bytes.chunks_exact(size_of::<T>()).map(T::read));
    Ok(values)
}

/// Shared, immutable, little-endian bytes: a vector, or part of a memory-mapped file.
///
/// A backend that computes in host memory may keep them instead of copying.
#[derive(Clone)]
pub struct HostBytes {
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

impl HostBytes {
    /// Shares the bytes of `owner`, which must give the same bytes every time.
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self {
            range: 0..owner.as_ref().len(),
            owner: Arc::new(owner),
        }
    }

    /// A part of these bytes that keeps their owner alive, or `None` if it is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.get(range.clone())?;
        let range = self.range.start + range.start..self.range.start + range.end;
        Some(Self {
            owner: self.owner.clone(),
            range,
        })
    }
}

impl<T: Element> From<Vec<T>> for HostBytes {
    fn from(values: Vec<T>) -> Self {
        struct Values<T>(Vec<T>);
        impl<T: Element> AsRef<[u8]> for Values<T> {
            fn as_ref(&self) -> &[u8] {
                // SAFETY: `Element` is sealed to types with no padding, so every byte is initialized.
                unsafe {
                    core::slice::from_raw_parts(self.0.as_ptr().cast(), size_of_val(&*self.0))
                }
            }
        }
        Self::new(Values(values))
    }
}

impl Deref for HostBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

impl fmt::Debug for HostBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBytes({} bytes)", self.range.len())
    }
}
