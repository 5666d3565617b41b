//! Device memory, and reusing it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cubecl::server::Handle;
use tensorjack::backend::Reservation;
use tensorjack::{CoreError, DType, Layout, Result};

use super::{Gpu, lock};

/// Kernels count in `u32`, with room to round up.
pub(crate) const MAX_ELEMENTS: usize = 1 << 31;
/// Buffers are padded to this many bytes, so that a vector load or store may pass the last element.
const PADDING: usize = 32;
/// Idle buffers may always take this many bytes, and otherwise as many as those in use.
const IDLE_ALLOWANCE: usize = 256 << 20;

pub(crate) fn check_countable(count: usize) -> Result<()> {
    if count > MAX_ELEMENTS {
        return Err(CoreError::oom(format!(
            "{count} elements would have to be stored or gone through at once, which is over the GPU limit of {MAX_ELEMENTS}"
        )));
    }
    Ok(())
}

/// Freed buffers, by size. A new buffer costs a wait for the device's thread, to learn whether the
/// driver granted it. Reuse needs no wait, as all work runs in order on one stream.
#[derive(Default)]
pub(crate) struct Pool(Mutex<Shelves>);

#[derive(Default)]
struct Shelves {
    by_size: HashMap<usize, Vec<Handle>>,
    idle_bytes: usize,
    lent_bytes: usize,
}

impl Shelves {
    fn clear(&mut self) {
        self.by_size.clear();
        self.idle_bytes = 0;
    }

    fn take(&mut self, size: usize) -> Option<Handle> {
        let handle = self.by_size.get_mut(&size).and_then(Vec::pop);
        if handle.is_some() {
            self.idle_bytes -= size;
        } else if self.idle_bytes > self.lent_bytes.max(IDLE_ALLOWANCE) {
            self.clear();
        }
        handle
    }
}

/// One allocation on the device.
pub(crate) struct Memory {
    handle: Handle,
    bytes: usize,
    pool: Option<Arc<Pool>>,
    /// Set if the memory is another library's.
    lender: Option<Box<dyn Send + Sync>>,
    _counted: Reservation,
}

impl Memory {
    pub(crate) fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// A handle to the whole words that hold `len` bytes from `start`.
    pub(crate) fn part(&self, start: usize, len: usize) -> Handle {
        let end = (start + len).next_multiple_of(4) as u64;
        self.handle()
            .offset_end(self.handle.size_in_used() - end)
            .offset_start(start as u64)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.lender.is_none()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Some(pool) = &self.pool else { return };
        let (size, mut shelves) = (self.handle.size_in_used() as usize, lock(&pool.0));
        shelves.by_size.entry(size).or_default().push(self.handle());
        shelves.idle_bytes += size;
        shelves.lent_bytes -= size;
    }
}

/// Elements in device memory.
#[derive(Clone)]
pub(crate) struct Array {
    pub(crate) memory: Arc<Memory>,
    pub(crate) layout: Layout,
    pub(crate) dtype: DType,
}

impl Array {
    pub(crate) fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    pub(crate) fn viewed(&self, layout: Layout) -> Array {
        Array {
            memory: self.memory.clone(),
            layout,
            dtype: self.dtype,
        }
    }
}

impl Gpu {
    pub(crate) fn max_buffer_bytes(&self) -> usize {
        let limit = usize::try_from(self.properties.memory.max_page_size).unwrap_or(usize::MAX);
        limit - limit % (self.properties.memory.alignment as usize).max(PADDING)
    }

    /// The bytes of a dense array, if the device can hold one.
    pub(crate) fn bytes_for(&self, count: usize, dtype: DType) -> Result<usize> {
        let (bytes, limit) = (count.saturating_mul(dtype.size()), self.max_buffer_bytes());
        if bytes > limit {
            return Err(CoreError::oom(format!(
                "a buffer of {bytes} bytes is over the device's limit of {limit}"
            )));
        }
        check_countable(count).map(|()| bytes)
    }

    /// A dense array with any contents.
    pub(crate) fn empty(&self, shape: &[usize], dtype: DType) -> Result<Array> {
        let layout = Layout::dense(shape);
        let bytes = self.bytes_for(layout.numel(), dtype)?;
        let counted = self.meter.reserve(bytes)?;
        // Tensors of similar sizes share buffers. Large ones, which fill the device, waste at most 3%.
        let sizes_to_a_doubling = if bytes < 1 << 20 { 8 } else { 32 };
        let step = (bytes.next_power_of_two() / (2 * sizes_to_a_doubling)).max(256);
        let size = bytes.next_multiple_of(step).min(self.max_buffer_bytes());
        let reused = lock(&self.pool.0).take(size);
        let handle =
            reused.map_or_else(|| self.freeing_if_needed(|| self.client.allocate(size)), Ok)?;
        lock(&self.pool.0).lent_bytes += size;
        let memory = Memory {
            handle,
            bytes,
            pool: Some(self.pool.clone()),
            lender: None,
            _counted: counted,
        };
        Ok(Array {
            memory: Arc::new(memory),
            layout,
            dtype,
        })
    }

    /// An array of rank 1 that holds `bytes`, which are few enough to copy on the host.
    pub(crate) fn upload(&self, bytes: &[u8], dtype: DType) -> Result<Array> {
        self.exactly(bytes.len() / dtype.size(), dtype, |size| {
            let mut padded = std::borrow::Cow::Borrowed(bytes);
            if size > bytes.len() {
                padded.to_mut().resize(size, 0);
            }
            self.client.upload(&padded)
        })
    }

    /// An array of rank 1 with any contents, in a buffer that is not rounded up for reuse.
    pub(crate) fn unpooled(&self, count: usize, dtype: DType) -> Result<Array> {
        self.exactly(count, dtype, |size| self.client.allocate(size))
    }

    /// `create` makes a buffer of the size that it is given.
    fn exactly(
        &self,
        count: usize,
        dtype: DType,
        create: impl Fn(usize) -> Result<Handle>,
    ) -> Result<Array> {
        let bytes = self.bytes_for(count, dtype)?;
        let counted = self.meter.reserve(bytes)?;
        let handle = self.freeing_if_needed(|| create(bytes.next_multiple_of(PADDING)))?;
        let memory = Memory {
            handle,
            bytes,
            pool: None,
            lender: None,
            _counted: counted,
        };
        Ok(Array {
            memory: Arc::new(memory),
            layout: Layout::dense(&[count]),
            dtype,
        })
    }

    pub(crate) fn borrowed(
        &self,
        handle: Handle,
        bytes: usize,
        lender: impl Send + Sync + 'static,
    ) -> Result<Arc<Memory>> {
        Ok(Arc::new(Memory {
            handle,
            bytes,
            pool: None,
            lender: Some(Box::new(lender)),
            _counted: self.meter.reserve(bytes)?,
        }))
    }

    fn freeing_if_needed(&self, allocate: impl Fn() -> Result<Handle>) -> Result<Handle> {
        allocate().or_else(|error| {
            if !matches!(error, CoreError::OutOfMemory { .. }) {
                return Err(error);
            }
            lock(&self.pool.0).clear();
            self.client.trim();
            allocate()
        })
    }
}
