//! The wgpu backend of tensorjack: Vulkan, Metal and DirectX 12.
//!
//! Linking this crate registers the backend as `wgpu`:
//!
//! ```
//! use tensorjack_wgpu as _;
//! ```
//!
//! It supports every dtype but `f64`, and `i64` only where the adapter has 64-bit integers.
//! A software adapter, such as Mesa's lavapipe, is used only when `wgpu` is asked for by name.

mod adapters;

use std::sync::Arc;

use cubecl_wgpu::{RuntimeOptions, WgpuRuntime, WgpuSetup};
use tensorjack::backend::{Backend, DeviceInfo, Provider};
use tensorjack::{CoreError, Result};
use tensorjack_cubecl::GpuBuilder;
use tensorjack_cubecl::cubecl::{self, Runtime};

/// Finds wgpu adapters. Pass it to [`tensorjack::register`] where linking does not register it.
#[derive(Debug, Clone, Copy)]
pub struct Wgpu;

tensorjack::register_backend!(Wgpu);

impl Provider for Wgpu {
    fn name(&self) -> &str {
        "wgpu"
    }

    fn priority(&self) -> u32 {
        200
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(adapters::found()?
            .adapters
            .iter()
            .enumerate()
            .map(adapters::describe)
            .collect())
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Backend>> {
        let found = adapters::found()?;
        let adapter = found.adapters.get(index).ok_or_else(|| {
            CoreError::device_not_available(format!(
                "wgpu:{index}: there are {} adapters",
                found.adapters.len()
            ))
        })?;
        let info = adapters::describe((index, adapter));
        let descriptor = wgpu::DeviceDescriptor {
            // CubeCL takes its features from the adapter, so the device must have those it may use.
            required_features: adapter.features() & adapters::USED_FEATURES,
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = cubecl::future::block_on(adapter.request_device(&descriptor))
            .map_err(|error| {
                CoreError::device_not_available(format!(
                    "{info} ({}) did not open: {error}",
                    info.description()
                ))
                .with_source(error)
            })?;

        let (instance, backend) = (found.instance.clone(), adapter.get_info().backend);
        let setup = WgpuSetup {
            instance,
            adapter: adapter.clone(),
            device: device.clone(),
            queue,
            backend,
        };
        let options = RuntimeOptions {
            tasks_max: LAUNCHES_IN_BATCH,
            memory_config: Default::default(),
        };
        let builder = GpuBuilder::new(
            WgpuRuntime::client(&cubecl_wgpu::init_device(setup, options)),
            info,
        );
        // wgpu's own handler panics, on a thread where CubeCL would discard the panic.
        let (errors, losses) = (builder.faults(), builder.faults());
        device.on_uncaptured_error(Arc::new(move |error| {
            errors.record(one_line(&error.to_string()))
        }));
        device.set_device_lost_callback(move |_, reason| losses.record(reason));
        builder.build()
    }
}

/// CubeCL stalls at a batch's 64th launch, to wait for the parameters it has written.
const LAUNCHES_IN_BATCH: usize = 32;

fn one_line(message: &str) -> String {
    message.split_whitespace().collect::<Vec<_>>().join(" ")
}
