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

mod cache;
mod cublas;
mod kernels;
mod nccl;
mod nvrtc;
mod peers;
mod probe;
mod runtime;
mod server;
mod storage;

use std::sync::Arc;

use tensorjack::backend::{Backend, DeviceInfo, Provider};
use tensorjack::{CoreError, Result};
use tensorjack_cubecl::{GpuBuilder, cache_folder};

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
        Ok(probe::gpus()?.iter().map(probe::Gpu::info).collect())
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Backend>> {
        let (gpus, nvrtc) = (probe::gpus()?, probe::nvrtc()?);
        let gpu = gpus.get(index).ok_or_else(|| {
            CoreError::device_not_available(format!("cuda:{index}: there are {} GPUs", gpus.len()))
        })?;
        let info = gpu.info();
        let nvrtc_version = nvrtc.version().map_err(CoreError::device_not_available)?;
        let folder = cache_folder(&gpu.identity(&nvrtc_version));
        let stream = runtime::stream(gpu, nvrtc, folder.clone()).map_err(|error| {
            CoreError::device_not_available(format!("{info} did not open: {error}"))
        })?;
        let mut builder = GpuBuilder::new(stream.client.clone(), info);
        if cublas::is_wanted()? {
            builder = builder.with_blas(stream.cublas.clone());
        }
        builder
            .with_peers(stream)
            .with_cache_folder(folder)
            .with_math_library()
            .with_tensor_cores()
            .build()
    }
}
