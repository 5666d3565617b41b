//! A small interface to tensor compute: what `log` is to logging.
//!
//! A library depends on this crate alone. Its code runs, unchanged, on whichever backend the
//! application links and [`get_device`] picks at run time.
//!
//! ```
//! use tensorjack::{Result, Tensor};
//!
//! /// A gated feed-forward block. It names no backend.
//! pub fn feed_forward(x: &Tensor, gate: &Tensor, up: &Tensor, down: &Tensor) -> Result<Tensor> {
//!     let hidden = x.linear(gate, None)?.silu()?.mul(&x.linear(up, None)?)?;
//!     x + &hidden.linear(down, None)?
//! }
//! ```
//!
//! | You write | Start at |
//! |---|---|
//! | A library | [`Tensor`], [`CoreError`], [`quant`], [`op::CustomOp`] |
//! | An application | [`get_device`], [`DeviceConfig`] |
//! | A backend | [`backend`], [`op::Primitive`] |
//! | A tool that watches ops | [`intercept`], [`observation`] |
//!
//! Without the default `std` feature the crate needs only `alloc`. It then reads no environment
//! variables, and warns through `tracing` alone.
#![no_std]

extern crate alloc;
#[cfg(any(feature = "std", test))]
extern crate std;

pub mod backend;
pub mod intercept;
pub mod observation;
pub mod op;
pub mod quant;

mod config;
mod device;
mod dims;
mod dispatch;
mod dtype;
mod error;
mod host;
mod layout;
mod one_or_more;
mod scalar;
mod select;
mod shape;
mod tensor;

pub use config::ValidatableConfig;
pub use device::{Device, GpuDispatchable};
pub use dtype::DType;
pub use error::{Cause, CoreError, Result};
pub use host::{Element, HostBytes};
pub use layout::Layout;
pub use op::product::Weight;
pub use op::resample::{GridPadding, InterpolateOptions, Interpolation};
pub use op::transformer::AttentionOptions;
pub use op::vision::{ConvOptions, Pool1dOptions, PoolOptions};
pub use quant::{Dequantize, Quantize};
pub use scalar::Scalar;
pub use select::{
    BackendStatus, DeviceConfig, backends, get_device, get_device_async, register, warn_if_cpu,
};
pub use shape::{Dim, MAX_ELEMENTS, MAX_RANK, Spec};
pub use tensor::{Argument, LossReduction, PadMode, Tensor};

/// For the macros alone.
#[doc(hidden)]
pub mod __private {
    pub use inventory;

    pub fn signed(size: impl crate::Dim) -> i64 {
        size.signed()
    }

    pub struct Linked(pub &'static dyn crate::backend::Provider);
    inventory::collect!(Linked);
}
