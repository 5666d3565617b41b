//! A backend's storage, and a view of it.

use alloc::sync::Arc;
use core::any::{Any, type_name};
use core::fmt;

use crate::{CoreError, DType, Layout, Result, Spec};

/// Shared storage, of whatever type the backend chose. Cloning shares it.
#[derive(Clone)]
pub struct Buffer(Option<Arc<dyn Any + Send + Sync>>);

impl Buffer {
    /// What an empty tensor holds. No backend sees it.
    pub(crate) const NONE: Self = Self(None);

    /// Wraps a backend's storage.
    pub fn new<T: Any + Send + Sync>(storage: T) -> Self {
        Self(Some(Arc::new(storage)))
    }

    /// The storage, or an error if it is not a `T`.
    #[inline]
    pub fn get<T: Any>(&self) -> Result<&T> {
        let storage = self.0.as_deref().and_then(|storage| storage.downcast_ref());
        storage.ok_or_else(|| {
            CoreError::kernel(alloc::format!("the buffer is not a {}", type_name::<T>()))
        })
    }

    /// A number that no other storage has while this one lives.
    pub fn id(&self) -> usize {
        self.0
            .as_ref()
            .map_or(0, |storage| Arc::as_ptr(storage).addr())
    }

    /// Whether another handle holds the same storage.
    pub fn is_shared(&self) -> bool {
        self.0
            .as_ref()
            .is_some_and(|storage| Arc::strong_count(storage) > 1)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Buffer")
    }
}

/// A tensor as a backend sees it: a buffer, a layout and a dtype.
#[derive(Debug, Clone)]
pub struct Operand {
    pub(crate) buffer: Buffer,
    pub(crate) layout: Layout,
    pub(crate) dtype: DType,
}

impl Operand {
    /// Views `buffer` through `layout`.
    #[inline]
    pub fn new(buffer: Buffer, layout: Layout, dtype: DType) -> Self {
        Self {
            buffer,
            layout,
            dtype,
        }
    }

    /// The storage.
    #[inline]
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Where the elements lie in the buffer.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The size of each dim.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The storage, to write a result into, if the layout is dense and no other handle can see it.
    ///
    /// Return a clone of [`buffer`](Self::buffer) as the result afterwards.
    #[inline]
    pub fn reusable<T: Any>(&mut self) -> Option<&mut T> {
        let storage = self
            .buffer
            .0
            .as_mut()
            .filter(|storage| Arc::strong_count(storage) == 1)?;
        self.layout
            .is_dense()
            .then(|| Arc::get_mut(storage)?.downcast_mut())?
    }

    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.shape().len()
    }

    #[inline]
    pub(crate) fn numel(&self) -> usize {
        self.layout.numel()
    }

    #[inline]
    pub(crate) fn spec(&self) -> Spec {
        Spec::of(&self.layout, self.dtype)
    }

    /// Moves the buffer into a new operand, so that it is not shared with this one.
    #[inline]
    pub(crate) fn take(&mut self) -> Self {
        let buffer = core::mem::replace(&mut self.buffer, Buffer::NONE);
        Self {
            buffer,
            layout: self.layout.clone(),
            dtype: self.dtype,
        }
    }
}
