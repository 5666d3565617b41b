//! The wgpu backend of tensorjack: Vulkan, Metal, DirectX 12 and, in a browser, WebGPU.
//!
//! Linking this crate registers the backend as `wgpu`:
//!
//! ```
//! use tensorjack_wgpu as _;
//! ```
//!
//! It supports every dtype but `f64`, and `i64` only where the adapter has 64-bit integers.
//! A software adapter, such as Mesa's lavapipe, is used only when `wgpu` is asked for by name.
//! In a browser, open it with [`tensorjack::get_device_async`].

#[cfg(not(target_family = "wasm"))]
mod adapters;
#[cfg(target_family = "wasm")]
mod browser;
mod open;

use std::sync::Arc;

use tensorjack::Result;
use tensorjack::backend::{Backend, DeviceInfo, Provider};

/// Finds wgpu adapters. Pass it to [`tensorjack::register`] where linking does not register it.
pub fn provider() -> &'static dyn Provider {
    &Wgpu
}

struct Wgpu;

tensorjack::register_backend!(Wgpu);

impl Provider for Wgpu {
    fn name(&self) -> &str {
        "wgpu"
    }

    fn priority(&self) -> u32 {
        200
    }

    #[cfg(not(target_family = "wasm"))]
    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let adapters = adapters::found()?.adapters.iter();
        Ok(adapters.enumerate().map(open::describe).collect())
    }

    #[cfg(not(target_family = "wasm"))]
    fn open(&self, index: usize) -> Result<Arc<dyn Backend>> {
        let adapters::Found { instance, adapters } = adapters::found()?;
        let adapter = adapters.get(index).ok_or_else(|| {
            let message = format!("wgpu:{index}: there are {} adapters", adapters.len());
            tensorjack::CoreError::device_not_available(message)
        })?;
        let info = open::describe((index, adapter));
        let builder = open::builder(instance, adapter, adapter.limits(), info);
        tensorjack_cubecl::cubecl::future::block_on(builder)?.build()
    }

    #[cfg(target_family = "wasm")]
    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![browser::opened()?.info()])
    }

    #[cfg(target_family = "wasm")]
    fn open(&self, _: usize) -> Result<Arc<dyn Backend>> {
        browser::opened()
    }

    #[cfg(target_family = "wasm")]
    fn prepare(&self) -> tensorjack::backend::Pending<'_, ()> {
        Box::pin(browser::prepare())
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/gpu.md")]
struct GpuPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/platforms.md")]
struct PlatformsPage;
