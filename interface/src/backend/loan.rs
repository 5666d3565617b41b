//! Memory that is shared with another library.

use alloc::boxed::Box;
use core::any::Any;
use core::fmt;

/// Where an address means something.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum AddressSpace {
    /// The process's own memory.
    Host,
    /// The primary context of the CUDA device with this index.
    Cuda(usize),
}

/// Bytes that can be read for as long as this lives.
pub struct Loan {
    space: AddressSpace,
    start: *const u8,
    bytes: usize,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the memory is only read, and its owner may go to any thread.
unsafe impl Send for Loan {}
// SAFETY: as above.
unsafe impl Sync for Loan {}

impl Loan {
    /// Lends `bytes` from `start`.
    ///
    /// # Safety
    ///
    /// They must be readable in `space`, and unchanged, until `owner` is dropped.
    pub unsafe fn new(
        space: AddressSpace,
        start: *const u8,
        bytes: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self {
            space,
            start,
            bytes,
            _owner: Box::new(owner),
        }
    }

    /// Where the bytes are.
    pub fn space(&self) -> AddressSpace {
        self.space
    }

    /// The first of them.
    pub fn start(&self) -> *const u8 {
        self.start
    }

    /// How many there are.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Loan({} bytes at {:?} in {:?})",
            self.bytes, self.start, self.space
        )
    }
}
