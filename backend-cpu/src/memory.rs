//! Aligned host memory. Large blocks are kept for reuse, because fresh pages cost more than most
//! kernels that fill them.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;
use tensorjack::{CoreError, Result};

const CACHE_LINE: usize = 64;
/// Smaller blocks are cheap to get from the allocator.
const SMALLEST_KEPT: usize = 16 << 10;
const MOST_KEPT: usize = 256 << 20;
/// What stays kept when a request finds no block of its size, so that stale sizes do not raise the peak.
const KEPT_AFTER_MISS: usize = 48 << 20;

static KEPT: Mutex<Kept> = Mutex::new(Kept {
    allocations: VecDeque::new(),
    bytes: 0,
});

/// Free allocations, oldest first.
struct Kept {
    allocations: VecDeque<Allocation>,
    bytes: usize,
}

impl Kept {
    fn take(&mut self, capacity: usize) -> Option<Allocation> {
        let Some(position) = self
            .allocations
            .iter()
            .rposition(|kept| kept.capacity == capacity)
        else {
            self.shrink_to(KEPT_AFTER_MISS.max(self.bytes.saturating_sub(capacity)));
            return None;
        };
        self.bytes -= capacity;
        self.allocations.remove(position)
    }

    fn put(&mut self, allocation: Allocation) {
        if allocation.capacity <= MOST_KEPT {
            self.bytes += allocation.capacity;
            self.allocations.push_back(allocation);
            self.shrink_to(MOST_KEPT);
        }
    }

    fn shrink_to(&mut self, bytes: usize) {
        while self.bytes > bytes
            && let Some(oldest) = self.allocations.pop_front()
        {
            self.bytes -= oldest.capacity;
        }
    }
}

fn kept() -> std::sync::MutexGuard<'static, Kept> {
    KEPT.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Allocation {
    start: NonNull<u8>,
    capacity: usize,
}

// SAFETY: an allocation is the only owner of its plain bytes, as a `Box<[u8]>` is.
unsafe impl Send for Allocation {}
// SAFETY: as above; writing needs `&mut`.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Aligning by hand lets the allocator hand out fresh zero pages without touching them.
    fn layout(capacity: usize) -> Option<Layout> {
        Layout::from_size_align(capacity.checked_add(CACHE_LINE)?, 1).ok()
    }

    fn new(capacity: usize) -> Option<Self> {
        // SAFETY: the layout's size is at least a cache line, so it is not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(Self::layout(capacity)?) })?;
        Some(Self { start, capacity })
    }

    fn aligned(&self) -> *mut u8 {
        self.start
            .as_ptr()
            .map_addr(|address| address.next_multiple_of(CACHE_LINE))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(layout) = Self::layout(self.capacity) {
            // SAFETY: `new` allocated `start` with this layout.
            unsafe { dealloc(self.start.as_ptr(), layout) }
        }
    }
}

/// Writable bytes, aligned for any dtype, that start out with arbitrary values.
pub(crate) struct Block {
    len: usize,
    /// Holds the bytes when they fit, so that a scalar costs no allocation.
    inline: [u64; 2],
    allocation: Option<Allocation>,
}

impl Block {
    #[inline]
    pub(crate) fn new(len: usize) -> Result<Self> {
        let allocation = if len <= size_of::<[u64; 2]>() {
            None
        } else {
            Some(allocate(len)?)
        };
        Ok(Self {
            len,
            inline: [0; 2],
            allocation,
        })
    }

    /// Room for `count` values of `T`.
    pub(crate) fn of<T>(count: usize) -> Result<Self> {
        Self::new(count.saturating_mul(size_of::<T>()))
    }

    #[inline]
    pub(crate) fn get<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(match &self.allocation {
            // SAFETY: `len` bytes from the aligned start lie in the allocation, which began zeroed.
            Some(allocation) => unsafe {
                std::slice::from_raw_parts(allocation.aligned(), self.len)
            },
            None => &bytemuck::bytes_of(&self.inline)[..self.len],
        })
    }

    #[inline]
    pub(crate) fn get_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(match &mut self.allocation {
            // SAFETY: as in `get`, and `&mut self` makes this the only reference.
            Some(allocation) => unsafe {
                std::slice::from_raw_parts_mut(allocation.aligned(), self.len)
            },
            None => &mut bytemuck::bytes_of_mut(&mut self.inline)[..self.len],
        })
    }
}

fn allocate(len: usize) -> Result<Allocation> {
    let allocation = if len < SMALLEST_KEPT {
        Allocation::new(len)
    } else {
        // Eight sizes for each doubling, so that near sizes share blocks.
        len.checked_next_multiple_of(1 << (len.ilog2() - 3))
            .and_then(|capacity| {
                let reused = kept().take(capacity);
                reused.or_else(|| Allocation::new(capacity)).or_else(|| {
                    kept().shrink_to(0);
                    Allocation::new(capacity)
                })
            })
    };
    allocation.ok_or_else(|| out_of_memory(len))
}

pub(crate) fn out_of_memory(bytes: usize) -> CoreError {
    CoreError::oom(format!("cannot allocate {bytes} bytes on the CPU"))
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        if let Some(allocation) = self
            .allocation
            .take_if(|allocation| allocation.capacity >= SMALLEST_KEPT)
        {
            kept().put(allocation);
        }
    }
}
