//! The CPU backend of tensorjack: vector instructions picked at run time, on all cores.
//!
//! Link it with `use tensorjack_cpu_core as _;`, and [`tensorjack::get_device`] finds it.
//! `tensorjack-cpu` is this crate with conversions to and from candle.
//!
//! ```
//! use tensorjack::Tensor;
//!
//! let device = tensorjack_cpu_core::device()?;
//! let x = Tensor::from_vec(vec![1.0_f32, 2.0, 3.0, 4.0], [2, 2], &device)?;
//! assert_eq!(x.matmul(&x)?.to_vec::<f32>()?, [7.0, 10.0, 15.0, 22.0]);
//! # Ok::<(), tensorjack::CoreError>(())
//! ```

mod backend;
mod composites;
mod convert;
mod cpu;
mod custom;
mod input;
mod kernels;
mod memory;
mod parallel;
mod provider;
mod simd;
mod storage;
#[cfg(test)]
mod tests;
mod walk;

pub use custom::{CpuKernel, HostSlice};
pub use parallel::{set_threads, threads};
pub use provider::provider;
#[doc(hidden)]
pub use storage::{Locked, share_locked};
use tensorjack::{Device, DeviceConfig, Result};

/// The CPU device: the same one that [`tensorjack::get_device`] gives.
pub fn device() -> Result<Device> {
    tensorjack::get_device(&DeviceConfig::new().with_force_cpu(true))
}
