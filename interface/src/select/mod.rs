//! Choosing a device at run time, and saying so.

mod config;
mod registry;
#[cfg(test)]
mod tests;

pub use config::DeviceConfig;
pub use registry::BackendStatus;

use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering};

use crate::backend::Provider;
use crate::{Device, Result};
use registry::Registry;

static REGISTRY: Registry = Registry::new(true);
static WARNED: AtomicBool = AtomicBool::new(false);

/// Opens the device that `config` asks for, or else the best one: CUDA, ROCm, hardware wgpu, the CPU.
///
/// Backends are probed in that order only until one has a device. Falling back to the CPU warns
/// once, with the reason that each better backend was passed over. A backend that is asked for by
/// name and is missing is an error. Opening a device twice gives the same device.
pub fn get_device(config: &DeviceConfig) -> Result<Device> {
    let (device, passed_over) = REGISTRY.select(config)?;
    tracing::info!(%device, description = device.info().description(), "selected a device");
    if let Some(reasons) = passed_over.filter(|_| device.is_cpu()) {
        warn_once(
            config.crate_name(),
            format_args!("falling back to the CPU ({reasons})"),
        );
    }
    Ok(device)
}

/// [`get_device`], for where a thread cannot wait. In a browser, only this finds WebGPU.
pub async fn get_device_async(config: &DeviceConfig) -> Result<Device> {
    for provider in REGISTRY.candidates(config) {
        provider.prepare().await;
    }
    get_device(config)
}

/// Warns, on behalf of `crate_name`, if `device` is the CPU. A process warns about that once.
pub fn warn_if_cpu(device: &Device, crate_name: &str) {
    if device.is_cpu() {
        warn_once(
            crate_name,
            format_args!("running on the CPU, which is slower than a GPU"),
        );
    }
}

/// Probes every backend, best first, without opening a device.
pub fn backends() -> Vec<BackendStatus> {
    REGISTRY.statuses()
}

/// Adds a backend by hand, where [`register_backend!`](crate::register_backend) does not suit.
///
/// Fails if a backend of that name is registered already.
pub fn register(provider: &'static dyn Provider) -> Result<()> {
    REGISTRY.add(provider)
}

fn warn_once(crate_name: &str, message: core::fmt::Arguments<'_>) {
    if WARNED.swap(true, Ordering::Relaxed) {
        return;
    }
    #[cfg(feature = "std")]
    if !tracing::event_enabled!(tracing::Level::WARN) {
        use std::io::Write;
        // A closed stderr must not fail the selection.
        let _ = writeln!(std::io::stderr(), "warning: {crate_name}: {message}");
        return;
    }
    tracing::warn!("{crate_name}: {message}");
}
