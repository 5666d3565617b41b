//! Uploads and downloads. Small ones are staged, and large ones map the block.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use tensorjack::{HostBytes, Result};

use super::bug::Bug;
use super::memory::Block;
use super::queue::{Fence, Queue, lock};

const SLOTS: usize = 128;
const SLOT_BYTES: usize = 64 << 10;
/// A larger upload waits for its block, so that the queue never pins much host memory.
const MAX_PINNED_BYTES: usize = 8 << 20;
/// The small uploads that are sent together.
const BATCH: usize = 32;

type HostBuffer = Arc<Mutex<Vec<u8>>>;
type Batch = Vec<(HostBytes, Arc<Block>)>;

/// Copies to the front, and never shrinks the buffer.
fn stage(buffer: &HostBuffer, bytes: &[u8]) {
    let mut buffer = lock(buffer);
    let len = buffer.len().max(bytes.len());
    buffer.resize(len, 0);
    buffer[..bytes.len()].copy_from_slice(bytes);
}

struct Ring {
    slots: Vec<(HostBuffer, Fence)>,
    next: usize,
}

pub struct Transfers {
    bug: Option<Bug>,
    ring: Mutex<Ring>,
    readback: Mutex<HostBuffer>,
    batches: Mutex<HashMap<ThreadId, Batch>>,
}

impl Transfers {
    pub fn new(bug: Option<Bug>) -> Self {
        let slots = (0..SLOTS).map(|_| Default::default()).collect();
        Self {
            bug,
            ring: Mutex::new(Ring { slots, next: 0 }),
            readback: Mutex::default(),
            batches: Mutex::default(),
        }
    }

    pub fn upload(&self, queue: &Queue, bytes: HostBytes, block: &Arc<Block>) -> Result<()> {
        block.zeroed.store(0, SeqCst);
        if bytes.len() <= SLOT_BYTES && self.bug == Some(Bug::UploadsHeldPerThread) {
            let mut batches = lock(&self.batches);
            let batch = batches.entry(thread::current().id()).or_default();
            batch.push((bytes, block.clone()));
            let is_full = batch.len() == BATCH;
            drop(batches);
            return if is_full { self.flush(queue) } else { Ok(()) };
        }
        self.flush(queue)?;
        if bytes.len() <= SLOT_BYTES {
            return self.upload_staged(queue, &bytes, block);
        }
        let mut idle = block.last_write.load(SeqCst);
        if self.bug != Some(Bug::UploadOvertakesReader) {
            idle = idle.max(block.last_read.load(SeqCst));
        }
        if bytes.len() > MAX_PINNED_BYTES {
            queue.wait(idle);
        }
        if queue.has_passed(idle)
            && let Ok(mut contents) = block.contents.try_write()
        {
            let stale = contents.fault.take();
            contents.store(&bytes);
            contents.fault = stale.filter(|_| self.bug == Some(Bug::UploadKeepsFault));
            return Ok(());
        }
        let target = block.clone();
        let fence = queue.submit(move || target.write().store(&bytes))?;
        block.last_write.store(fence, SeqCst);
        Ok(())
    }

    /// Sends the uploads that this thread has batched.
    pub fn flush(&self, queue: &Queue) -> Result<()> {
        let batch = lock(&self.batches).remove(&thread::current().id());
        (batch.iter().flatten())
            .try_for_each(|(bytes, block)| self.upload_staged(queue, bytes, block))
    }

    fn upload_staged(&self, queue: &Queue, bytes: &[u8], block: &Arc<Block>) -> Result<()> {
        let Ring { slots, next } = &mut *lock(&self.ring);
        let (slot, fence) = &mut slots[*next];
        *next = (*next + 1) % SLOTS;
        if self.bug != Some(Bug::StagingRingOverrun) {
            queue.wait(*fence);
        }
        stage(slot, bytes);
        let (slot, target, len) = (slot.clone(), block.clone(), bytes.len());
        *fence = queue.submit(move || target.write().store(&lock(&slot)[..len]))?;
        block.last_write.store(*fence, SeqCst);
        Ok(())
    }

    pub fn download(&self, queue: &Queue, block: &Arc<Block>, len: usize) -> Result<Vec<u8>> {
        self.flush(queue)?;
        let bytes = if len <= SLOT_BYTES {
            let guard = lock(&self.readback);
            let (readback, target, source) = (guard.clone(), guard.clone(), block.clone());
            let fence = queue.submit(move || stage(&target, source.read().bytes(len)))?;
            let _held = (self.bug != Some(Bug::SharedReadback)).then_some(guard);
            queue.wait(fence);
            lock(&readback)[..len].to_vec()
        } else {
            queue.sleep_until(block.last_write.load(SeqCst), self.bug);
            block.read().bytes(len).to_vec()
        };
        block
            .read()
            .fault
            .as_ref()
            .map_or(Ok(bytes), |fault| Err(fault.report()))
    }
}
