//! The one adapter that a browser offers, which can only be awaited.

use std::sync::{Arc, OnceLock};

use tensorjack::backend::Backend;
use tensorjack::{CoreError, Result};
use wgpu::{Backends, Instance, InstanceDescriptor, PowerPreference, RequestAdapterOptions};

use crate::open;

static OPENED: OnceLock<Result<Arc<dyn Backend>, String>> = OnceLock::new();

pub(crate) fn opened() -> Result<Arc<dyn Backend>> {
    let early = || Err("in a browser, WebGPU opens only through `get_device_async`".into());
    let opened = OPENED.get().cloned().unwrap_or_else(early);
    opened.map_err(CoreError::device_not_available)
}

pub(crate) async fn prepare() {
    if OPENED.get().is_none() {
        let opened = open_adapter().await.map_err(|error| match error {
            CoreError::DeviceNotAvailable { message, .. } => message,
            other => other.to_string(),
        });
        // Of two calls at once, the first to finish counts.
        let _ = OPENED.set(opened);
    }
}

async fn open_adapter() -> Result<Arc<dyn Backend>> {
    let instance = Instance::new(InstanceDescriptor {
        backends: Backends::BROWSER_WEBGPU,
        ..InstanceDescriptor::new_without_display_handle()
    });
    let options = RequestAdapterOptions {
        power_preference: PowerPreference::HighPerformance,
        ..Default::default()
    };
    let adapter = instance.request_adapter(&options).await.map_err(|_| {
        CoreError::device_not_available(
            "this browser offers no WebGPU adapter; it needs one that has WebGPU, and a page from HTTPS or localhost",
        )
    })?;
    let info = open::describe((0, &adapter));
    let builder = open::builder(&instance, &adapter, adapter.limits(), info).await?;
    builder.build_async().await
}
