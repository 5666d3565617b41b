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
//!
//! This crate adds conversions to and from candle to `tensorjack-cpu-core`, which has the rest and
//! is much lighter. A program may link either or both.

mod interop;

pub use candle_core;
pub use interop::{from_candle, from_candle_shared, to_candle};
pub use tensorjack_cpu_core::{CpuKernel, HostSlice, device, provider, set_threads, threads};

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/quantization.md")]
#[doc = include_str!("../../docs/migrating.md")]
struct Manual;
