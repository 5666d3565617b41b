//! Aligned host memory. Blocks are kept for reuse, because fresh pages cost more than most
//! kernels that fill them.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;
use tensorjack::{CoreError, Result};

const CACHE_LINE: usize = 64;
/// Blocks up to this size are kept by each thread, a few of each power of two, with no lock.
const SMALL: usize = 16 << 10;
const SMALL_KEPT: usize = 8;
const MOST_KEPT: usize = 512 << 20;

static KEPT: Mutex<Kept> = Mutex::new(Kept {
    allocations: VecDeque::new(),
    bytes: 0,
    lent: 0,
    most_lent: 0,
});

/// Free allocations, oldest first.
struct Kept {
    allocations: VecDeque<Allocation>,
    bytes: usize,
    /// The bytes of large blocks in use, and the most that has been.
    lent: usize,
    most_lent: usize,
}

impl Kept {
    /// Counts `capacity` as lent, and gives a free allocation of that size if there is one.
    fn lend(&mut self, capacity: usize) -> Option<Allocation> {
        self.lent = self.lent.saturating_add(capacity);
        let Some(position) = self
            .allocations
            .iter()
            .rposition(|kept| kept.capacity == capacity)
        else {
            // Blocks of other sizes stay, as long as they raise the peak by no more than a quarter.
            self.shrink_to(self.most_lent.saturating_sub(self.lent) + self.most_lent / 4);
            return None;
        };
        self.bytes -= capacity;
        self.allocations.remove(position)
    }

    fn take_back(&mut self, allocation: Allocation) {
        self.most_lent = self.most_lent.max(self.lent);
        self.lent = self.lent.saturating_sub(allocation.capacity);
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
        prefer_huge_pages(start.as_ptr(), capacity);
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
    let allocation = if len <= SMALL {
        let capacity = len.next_power_of_two();
        with_small(capacity, Vec::pop)
            .flatten()
            .or_else(|| Allocation::new(capacity))
    } else {
        // Eight sizes for each doubling, so that near sizes share blocks.
        len.checked_next_multiple_of(1 << (len.ilog2() - 3))
            .and_then(|capacity| {
                let reused = kept().lend(capacity);
                reused.or_else(|| Allocation::new(capacity)).or_else(|| {
                    let mut kept = kept();
                    kept.shrink_to(0);
                    let retried = Allocation::new(capacity);
                    if retried.is_none() {
                        kept.lent = kept.lent.saturating_sub(capacity);
                    }
                    retried
                })
            })
    };
    allocation.ok_or_else(|| out_of_memory(len))
}

/// Gives `vector` room for `len` values.
pub(crate) fn reserve<T>(vector: &mut Vec<T>, len: usize) -> Result<()> {
    let bytes = len.saturating_mul(size_of::<T>());
    vector
        .try_reserve(len.saturating_sub(vector.len()))
        .map_err(|_| out_of_memory(bytes))?;
    prefer_huge_pages(vector.as_mut_ptr().cast(), bytes);
    Ok(())
}

/// Huge pages fault in far faster, and take fewer address translations. It is only a hint.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn prefer_huge_pages(start: *mut u8, bytes: usize) {
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let skipped = start.align_offset(HUGE_PAGE);
        let len = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        if len > 0 {
            // SAFETY: the advice changes neither the contents nor the mapping of any range.
            unsafe { libc::madvise(start.wrapping_add(skipped).cast(), len, libc::MADV_HUGEPAGE) };
        }
    }
}

pub(crate) fn out_of_memory(bytes: usize) -> CoreError {
    CoreError::oom(format!("cannot allocate {bytes} bytes on the CPU"))
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        match self.allocation.take() {
            Some(large) if large.capacity > SMALL => kept().take_back(large),
            Some(small) => {
                with_small(small.capacity, |free| {
                    free.extend((free.len() < SMALL_KEPT).then_some(small))
                });
            }
            None => {}
        }
    }
}

/// Calls `work` on this thread's free allocations of `capacity`, unless the thread is ending.
fn with_small<T>(capacity: usize, work: impl FnOnce(&mut Vec<Allocation>) -> T) -> Option<T> {
    thread_local! {
        static FREE: RefCell<[Vec<Allocation>; SMALL.ilog2() as usize + 1]> = RefCell::default();
    }
    FREE.try_with(|free| work(&mut free.borrow_mut()[capacity.ilog2() as usize]))
        .ok()
}

pub(crate) fn installed_bytes() -> Option<u64> {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: `sysconf` only reads a setting.
        let read = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
        read(libc::_SC_PHYS_PAGES)?.checked_mul(read(libc::_SC_PAGESIZE)?)
    }
    #[cfg(not(target_os = "linux"))]
    None
}
