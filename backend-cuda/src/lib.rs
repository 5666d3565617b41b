//! The CUDA backend of tensorjack.
//!
//! Linking this crate registers the backend as `cuda`:
//!
//! ```
//! use tensorjack_cuda as _;
//! ```
//!
//! It builds with no CUDA toolkit. Kernels are compiled as they are needed, so running takes
//! NVIDIA's driver, the NVRTC library and the CUDA headers. The headers are looked for under
//! `CUDA_PATH` and in the usual places.

mod probe;

use std::sync::Arc;

use cubecl_cuda::{CudaDevice, CudaRuntime};
use tensorjack::backend::{Backend, DeviceInfo, Provider};
use tensorjack::{CoreError, Result};
use tensorjack_cubecl::GpuBuilder;
use tensorjack_cubecl::cubecl::Runtime;

/// Finds CUDA GPUs. Pass it to [`tensorjack::register`] where linking does not register it.
pub fn provider() -> &'static dyn Provider {
    &Cuda
}

struct Cuda;

tensorjack::register_backend!(Cuda);

impl Provider for Cuda {
    fn name(&self) -> &str {
        "cuda"
    }

    fn priority(&self) -> u32 {
        300
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        probe::devices()
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Backend>> {
        let devices = probe::devices()?;
        let info = devices.get(index).ok_or_else(|| {
            CoreError::device_not_available(format!(
                "cuda:{index}: there are {} GPUs",
                devices.len()
            ))
        })?;
        // CubeCL panics if it cannot get the context, as on a GPU that is full or taken.
        let _context = cudarc::driver::CudaContext::new(index).map_err(|error| {
            CoreError::device_not_available(format!("{info} did not open: {error}"))
        })?;
        let client = CudaRuntime::client(&CudaDevice { index });
        GpuBuilder::new(client, info.clone())
            .with_math_library()
            .with_tensor_cores()
            .build()
    }
}
