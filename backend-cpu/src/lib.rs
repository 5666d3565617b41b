//! The CPU backend of tensorjack: vector instructions picked at run time, on all cores.
//!
//! Link it with `use tensorjack_cpu as _;`, and [`tensorjack::get_device`] finds it.
//!
//! ```
//! use tensorjack::Tensor;
//!
//! let device = tensorjack_cpu::device()?;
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
mod interop;
mod kernels;
mod memory;
mod parallel;
mod provider;
mod simd;
mod storage;
#[cfg(test)]
mod tests;
mod walk;

pub use candle_core;
pub use custom::{CpuKernel, HostSlice};
pub use interop::{from_candle, from_candle_shared, to_candle};
pub use parallel::{set_threads, threads};
pub use provider::provider;
use tensorjack::{Device, DeviceConfig, Result};

/// The CPU device: the same one that [`tensorjack::get_device`] gives.
pub fn device() -> Result<Device> {
    tensorjack::get_device(&DeviceConfig::new().with_force_cpu(true))
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/quantization.md")]
#[doc = include_str!("../../docs/migrating.md")]
struct Manual;
