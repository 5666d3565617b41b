//! What the page's worker calls.

mod blocking;
mod similarity;
mod suite;

use tensorjack::{Device, DeviceConfig, backends, get_device_async};
use wasm_bindgen::prelude::*;

#[wasm_bindgen(start)]
fn start() {
    console_error_panic_hook::set_once();
    // Linking a backend may not register it here. If it has, this fails and does no harm.
    for provider in [tensorjack_cpu_core::provider(), tensorjack_wgpu::provider()] {
        let _ = tensorjack::register(provider);
    }
}

/// An open device.
#[wasm_bindgen]
pub struct Compute(Device);

#[wasm_bindgen]
impl Compute {
    /// `backend` is `auto`, `wgpu` or `cpu`.
    pub async fn open(backend: String) -> Result<Compute, JsError> {
        let config = DeviceConfig::new().with_backend(backend);
        Ok(Self(get_device_async(&config).await?))
    }

    #[wasm_bindgen(getter)]
    pub fn description(&self) -> String {
        let kind = if self.0.is_cpu() { "the CPU" } else { "WebGPU" };
        format!("{kind} ({})", self.0.info().description())
    }

    /// Why `auto` did not choose WebGPU, if it did not.
    #[wasm_bindgen(getter)]
    pub fn fallback(&self) -> Option<String> {
        let gpu = backends().into_iter().find(|it| it.name() == "wgpu")?;
        let reason = gpu
            .devices()
            .err()
            .unwrap_or("its adapter is software, and slower than the CPU");
        self.0.is_cpu().then(|| reason.into())
    }
}
