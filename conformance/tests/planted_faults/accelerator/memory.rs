//! Device memory: a caching allocator whose blocks are reused in queue order, uncleared.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use tensorjack::backend::{Meter, Operand, Reservation};
use tensorjack::{CoreError, Result};

use super::bug::Bug;
use super::queue::{Fault, lock};
use super::replay::Recording;

const SMALLEST_CLASS: usize = 256;
/// Size classes double up to here, and then grow by this much.
const PAGE: usize = 1 << 20;
const MAX_CACHED_BYTES: usize = 256 << 20;

pub struct Contents {
    /// Words, so that every element type is aligned.
    words: Vec<u64>,
    /// Why the bytes are not a value, if they are not.
    pub fault: Option<Arc<Fault>>,
}

impl Contents {
    pub fn bytes(&self, len: usize) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..len]
    }

    pub fn bytes_mut(&mut self, len: usize) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..len]
    }

    pub fn store(&mut self, bytes: &[u8]) {
        self.bytes_mut(bytes.len()).copy_from_slice(bytes);
        self.fault = None;
    }
}

pub struct Block {
    pub contents: RwLock<Contents>,
    capacity: usize,
    /// The fence of the last command that writes it.
    pub last_write: AtomicU64,
    /// The fence of the last command that reads it.
    pub last_read: AtomicU64,
    /// The leading bytes that are zero once the queued commands have run.
    pub zeroed: AtomicUsize,
}

impl Block {
    fn new(capacity: usize) -> Self {
        Self {
            contents: RwLock::new(Contents {
                words: vec![0; capacity / 8],
                fault: None,
            }),
            capacity,
            last_write: AtomicU64::new(0),
            last_read: AtomicU64::new(0),
            zeroed: AtomicUsize::new(capacity),
        }
    }

    /// Takes the pages away, unless a kernel is using them now. Unmapped pages read as zero.
    fn unmap(&self) {
        if let Ok(mut contents) = self.contents.try_write() {
            contents.words = vec![0; self.capacity / 8];
        }
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Contents> {
        self.contents.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, Contents> {
        self.contents
            .write()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
struct FreeLists {
    by_class: HashMap<usize, Vec<Arc<Block>>>,
    bytes: usize,
}

pub struct Pool {
    bug: Option<Bug>,
    pub meter: Arc<Meter>,
    free: Mutex<FreeLists>,
    versions: AtomicU64,
}

impl Pool {
    pub fn new(bug: Option<Bug>) -> Arc<Self> {
        Arc::new(Self {
            bug,
            meter: Meter::new(),
            free: Mutex::default(),
            versions: AtomicU64::new(0),
        })
    }

    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Storage> {
        let reservation = Some(self.meter.reserve(len)?);
        let class = match len {
            ..PAGE => len.next_power_of_two().max(SMALLEST_CLASS),
            _ => len.next_multiple_of(PAGE),
        };
        let mut free = lock(&self.free);
        let recycled = free.by_class.get_mut(&class).and_then(Vec::pop);
        free.bytes -= recycled.as_ref().map_or(0, |block| block.capacity);
        drop(free);
        Ok(Storage {
            block: recycled.unwrap_or_else(|| Arc::new(Block::new(class))),
            len,
            version: self.next_version(),
            reservation,
            recording: Recording::default(),
            pool: self.clone(),
        })
    }

    pub fn next_version(&self) -> u64 {
        self.versions.fetch_add(1, SeqCst)
    }

    /// An operand's storage, and the bytes of it that the layout reaches.
    pub fn resolve<'a>(self: &Arc<Self>, operand: &'a Operand) -> Result<(&'a Storage, usize)> {
        let storage = operand.buffer().get::<Storage>()?;
        let reach = operand
            .layout()
            .end()
            .saturating_mul(operand.dtype().size());
        if !Arc::ptr_eq(self, &storage.pool) || reach > storage.len {
            return Err(CoreError::kernel(
                "the buffer is too short, or is another device's",
            ));
        }
        Ok((storage, reach))
    }
}

/// A tensor's lease on a block. Commands hold only the block, so that they never keep a tensor
/// from being updated in place.
pub struct Storage {
    pub block: Arc<Block>,
    pub len: usize,
    /// Names the contents, for caches of what is derived from them.
    pub version: u64,
    pub reservation: Option<Reservation>,
    pub recording: Recording,
    pool: Arc<Pool>,
}

impl Drop for Storage {
    fn drop(&mut self) {
        let capacity = self.block.capacity;
        if capacity > MAX_CACHED_BYTES {
            return;
        }
        let mut free = lock(&self.pool.free);
        if free.bytes + capacity > MAX_CACHED_BYTES {
            // Queued commands keep their blocks alive, so each is freed after its last use.
            let trimmed = std::mem::take(&mut *free).by_class;
            if self.pool.bug == Some(Bug::TrimFreesBusyBlocks) {
                trimmed.values().flatten().for_each(|block| block.unmap());
            }
        }
        free.bytes += capacity;
        free.by_class
            .entry(capacity)
            .or_default()
            .push(self.block.clone());
    }
}
