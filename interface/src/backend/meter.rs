//! Counting a device's memory and work.

use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::variant::{KernelVariant, VariantList};
use crate::{CoreError, Result};

/// A device's running counts. The backend counts memory, launches and compilations on it, and the
/// interface counts transfers and syncs.
#[derive(Debug)]
pub struct Meter {
    limit: AtomicUsize,
    bytes_in_use: AtomicUsize,
    peak_bytes: AtomicUsize,
    bytes_allocated: AtomicUsize,
    launches: AtomicUsize,
    compilations: AtomicUsize,
    uploads: AtomicUsize,
    bytes_uploaded: AtomicUsize,
    downloads: AtomicUsize,
    bytes_downloaded: AtomicUsize,
    syncs: AtomicUsize,
}

impl Meter {
    /// A meter at zero, with no memory limit.
    pub fn new() -> Arc<Self> {
        let zero = AtomicUsize::default;
        Arc::new(Self {
            limit: AtomicUsize::new(usize::MAX),
            bytes_in_use: zero(),
            peak_bytes: zero(),
            bytes_allocated: zero(),
            launches: zero(),
            compilations: zero(),
            uploads: zero(),
            bytes_uploaded: zero(),
            downloads: zero(),
            bytes_downloaded: zero(),
            syncs: zero(),
        })
    }

    /// Counts `bytes` as in use until the reservation is dropped. Call it before allocating.
    ///
    /// Fails with an `oom` error if that would pass the device's memory limit.
    #[inline]
    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Reservation> {
        let limit = self.limit.load(Relaxed);
        let grow = |used: usize| used.checked_add(bytes).filter(|&total| total <= limit);
        let used = self
            .bytes_in_use
            .fetch_update(Relaxed, Relaxed, grow)
            .map_err(|used| {
                CoreError::oom(format!(
                    "{bytes} bytes on top of the {used} in use is over the limit of {limit}"
                ))
            })?;
        if used + bytes > self.peak_bytes.load(Relaxed) {
            self.peak_bytes.fetch_max(used + bytes, Relaxed);
        }
        self.bytes_allocated.fetch_add(bytes, Relaxed);
        Ok(Reservation {
            meter: self.clone(),
            bytes,
        })
    }

    /// Counts one kernel launch.
    #[inline]
    pub fn count_launch(&self) {
        self.launches.fetch_add(1, Relaxed);
    }

    /// Counts one kernel compiled.
    pub fn count_compilation(&self) {
        self.compilations.fetch_add(1, Relaxed);
    }

    pub(crate) fn count_upload(&self, bytes: usize) {
        self.uploads.fetch_add(1, Relaxed);
        self.bytes_uploaded.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn count_download(&self, bytes: usize) {
        self.downloads.fetch_add(1, Relaxed);
        self.bytes_downloaded.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn count_sync(&self) {
        self.syncs.fetch_add(1, Relaxed);
    }

    pub(crate) fn limit(&self) -> Option<usize> {
        Some(self.limit.load(Relaxed)).filter(|&limit| limit != usize::MAX)
    }

    pub(crate) fn set_limit(&self, limit: Option<usize>) {
        self.limit.store(limit.unwrap_or(usize::MAX), Relaxed);
    }

    pub(crate) fn reset_peak(&self) {
        self.peak_bytes
            .store(self.bytes_in_use.load(Relaxed), Relaxed);
    }

    pub(crate) fn read(&self, counts_memory: bool, variants: &[KernelVariant]) -> Counters {
        let memory = |count: &AtomicUsize| counts_memory.then(|| count.load(Relaxed));
        Counters {
            bytes_in_use: memory(&self.bytes_in_use),
            peak_bytes: memory(&self.peak_bytes),
            bytes_allocated: memory(&self.bytes_allocated),
            launches: self.launches.load(Relaxed),
            compilations: self.compilations.load(Relaxed),
            uploads: self.uploads.load(Relaxed),
            bytes_uploaded: self.bytes_uploaded.load(Relaxed),
            downloads: self.downloads.load(Relaxed),
            bytes_downloaded: self.bytes_downloaded.load(Relaxed),
            syncs: self.syncs.load(Relaxed),
            variants: VariantList::new(variants),
        }
    }
}

/// Bytes counted as in use. Keep it beside the allocation that it stands for.
#[derive(Debug)]
pub struct Reservation {
    meter: Arc<Meter>,
    bytes: usize,
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        self.meter.bytes_in_use.fetch_sub(self.bytes, Relaxed);
    }
}

/// A device's counts since it was opened, from all threads.
///
/// The memory counts are `None` on a backend that keeps no [`Meter`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes that live tensors hold.
    pub bytes_in_use: Option<usize>,
    /// The most that `bytes_in_use` has been since [`Device::reset_peak`](crate::Device::reset_peak).
    pub peak_bytes: Option<usize>,
    /// The bytes of every allocation so far, freed or not.
    pub bytes_allocated: Option<usize>,
    /// Kernels run.
    pub launches: usize,
    /// Kernels compiled.
    pub compilations: usize,
    /// Transfers from the host.
    pub uploads: usize,
    /// Bytes from the host.
    pub bytes_uploaded: usize,
    /// Transfers to the host.
    pub downloads: usize,
    /// Bytes to the host.
    pub bytes_downloaded: usize,
    /// Calls of [`Device::synchronize`](crate::Device::synchronize).
    pub syncs: usize,
    variants: VariantList,
}

impl Counters {
    /// The backend's kernel variants that have run, and those that it dropped.
    pub fn variants(&self) -> &[KernelVariant] {
        self.variants.as_slice()
    }

    /// The variants that have run since `earlier` was read, with the counts of that time alone, and
    /// all that have been dropped.
    pub fn variants_since(&self, earlier: &Self) -> Vec<KernelVariant> {
        let since = |&now: &KernelVariant| {
            let before = earlier.variants().iter().find(|it| it.name == now.name);
            before.map_or(now, |before| KernelVariant {
                launches: now.launches.saturating_sub(before.launches),
                multiply_adds: now.multiply_adds.saturating_sub(before.multiply_adds),
                ..now
            })
        };
        let variants = self.variants().iter().map(since);
        variants
            .filter(|it| it.launches > 0 || it.dropped.is_some())
            .collect()
    }
}
