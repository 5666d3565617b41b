#![doc = include_str!("../README.md")]

#[cfg(feature = "ndarray")]
mod arrays;
mod dlpack;
mod ffi;

#[cfg(feature = "ndarray")]
pub use arrays::{from_ndarray, to_ndarray};
pub use dlpack::{Managed, from_dlpack, to_dlpack};
/// The version of `ndarray` that the conversions use.
#[cfg(feature = "ndarray")]
pub use ndarray;
