//! The GPU kernels of tensorjack, for any CubeCL runtime.
//!
//! Applications link `tensorjack-wgpu` or `tensorjack-cuda` and never name this crate. Use it to
//! add a kernel of your own ([`custom`]), to turn fusion off ([`unfused`]), or to make a backend
//! from another CubeCL runtime ([`GpuBuilder`]).

pub mod custom;

mod backend;
mod blas;
mod call;
mod composites;
mod device;
mod fusion;
mod ir;
mod kernels;
mod loans;
mod numeric;
mod peers;
mod primitives;
mod state;
mod upload;

pub use backend::{GpuBuilder, unfused};
pub use blas::{Blas, Gemm, Matrices};
/// The version of CubeCL that the kernels use. `#[cube]` needs this name in scope.
pub use cubecl;
pub use device::{Faults, cache_folder};
pub use peers::{Channel, Peers};
