//! One open GPU: its memory, its compiled kernels and its deferred errors.

mod cache;
mod checks;
mod client;
mod launch;
mod memory;
mod self_test;
mod trials;
mod tuning;
mod usage;
mod variants;

use std::collections::HashSet;
use std::hash::Hash;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use cache::cache_folder;
pub(crate) use checks::{Checks, IndexFlag, PendingChecks, Waiting};
pub use client::Faults;
pub(crate) use client::{CAN_BLOCK, Client, Guarded};
use cubecl::ir::DeviceProperties;
pub(crate) use launch::{Arguments, Kernel, Kernels};
pub(crate) use memory::{Array, MAX_ELEMENTS, Memory, Pool, check_countable};
use tensorjack::backend::Meter;
pub(crate) use tuning::Choices;
pub(crate) use usage::{Usage, lasting};
pub(crate) use variants::{TENSOR_CORES, Target, Variant, Variants};

/// A panic elsewhere leaves none of our locked state half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A copy of `value` that lasts for good, made once for all that equal it.
pub(crate) fn intern<T>(known: &Mutex<HashSet<&'static T>>, value: &T) -> &'static T
where
    T: Eq + Hash + ?Sized,
    for<'a> Box<T>: From<&'a T>,
{
    let mut known = lock(known);
    known.get(value).copied().unwrap_or_else(|| {
        let copy = &*Box::leak(Box::from(value));
        known.insert(copy);
        copy
    })
}

pub(crate) struct Hardware {
    pub(crate) client: Arc<dyn Client>,
    pub(crate) blas: Option<Box<dyn crate::Blas>>,
    pub(crate) properties: DeviceProperties,
    pub(crate) variants: Variants,
    pub(crate) usage: Usage,
    pub(crate) choices: Choices,
    pub(crate) pool: Arc<Pool>,
    pub(crate) kernels: Kernels,
    pub(crate) checks: Checks,
    pub(crate) cache_folder: Option<PathBuf>,
}

impl Hardware {
    /// About how many workgroups keep the device busy.
    pub(crate) fn busy_groups(&self) -> usize {
        4 * self.multiprocessors()
    }

    /// The most buffers that a kernel can have. CubeCL's figure leaves out the one for parameters.
    pub(crate) fn max_buffers(&self) -> usize {
        (self.properties.hardware.max_bindings as usize).saturating_sub(1)
    }

    pub(crate) fn multiprocessors(&self) -> usize {
        let unknown = if self.variants.offered().is_software {
            1
        } else {
            64
        };
        self.properties
            .hardware
            .num_streaming_multiprocessors
            .unwrap_or(unknown) as usize
    }
}

/// The device as kernels use it.
#[derive(Clone)]
pub(crate) struct Gpu {
    hardware: Arc<Hardware>,
    pub(crate) meter: Arc<Meter>,
    /// Whether launches count toward their variants.
    is_counted: bool,
    /// Set while a variant is on trial: kernels are written for exactly this target.
    trial: Option<Target>,
}

impl Gpu {
    pub(crate) fn new(hardware: Hardware) -> Self {
        Self {
            hardware: Arc::new(hardware),
            meter: Meter::new(),
            is_counted: true,
            trial: None,
        }
    }
}

impl Deref for Gpu {
    type Target = Hardware;

    fn deref(&self) -> &Hardware {
        &self.hardware
    }
}
