//! The ROCm backend of tensorjack, for AMD GPUs.
//!
//! Linking this crate registers the backend as `rocm`:
//!
//! ```
//! use tensorjack_rocm as _;
//! ```
//!
//! It builds with no ROCm installed. Kernels are compiled as they are needed, so running takes
//! AMD's driver, the HIP libraries, and `hipconfig` on the `PATH` to find the headers.

mod probe;

use std::panic::catch_unwind;
use std::sync::Arc;

use cubecl_hip::{AmdDevice, HipRuntime};
use tensorjack::backend::{Backend, DeviceInfo, Provider};
use tensorjack::{CoreError, Result};
use tensorjack_cubecl::cubecl::Runtime;
use tensorjack_cubecl::{GpuBuilder, cache_folder};

/// Finds AMD GPUs. Pass it to [`tensorjack::register`] where linking does not register it.
pub fn provider() -> &'static dyn Provider {
    &Rocm
}

struct Rocm;

tensorjack::register_backend!(Rocm);

impl Provider for Rocm {
    fn name(&self) -> &str {
        "rocm"
    }

    fn priority(&self) -> u32 {
        250
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(probe::gpus()?.iter().map(probe::Gpu::info).collect())
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Backend>> {
        let gpus = probe::gpus()?;
        let gpu = gpus.get(index).ok_or_else(|| {
            CoreError::device_not_available(format!("rocm:{index}: there are {} GPUs", gpus.len()))
        })?;
        gpu.check_architecture()?;
        let info = gpu.info();
        // CubeCL asserts that each of its calls to the driver succeeds.
        let client = catch_unwind(|| HipRuntime::client(&AmdDevice::new(index))).map_err(|_| {
            CoreError::device_not_available(format!("AMD's driver did not open {info}"))
        })?;
        let folder = cache_folder(&format!("rocm {}", info.description()));
        GpuBuilder::new(client, info)
            .with_cache_folder(folder)
            .with_math_library()
            .build()
    }
}
