//! The conformance suite on wgpu, and the behaviour that the GPU backends add to it.

mod accuracy;
mod asynchronous;
mod custom;
mod decode;
mod failures;
mod fusion;
mod hardware_plans;
mod producers;
mod training;
mod tuning;

use tensorjack::backend::DeviceKind;
use tensorjack::{Device, DeviceConfig, get_device};
use tensorjack_conformance::Suite;
use tensorjack_wgpu::provider;

/// A software driver takes many minutes over the larger families. `.ci/run large` has them.
fn suite() -> Suite {
    let device = get_device(&DeviceConfig::new().with_backend("wgpu"));
    match device.is_ok_and(|device| device.info().kind() == DeviceKind::SoftwareGpu) {
        true => without_large(Suite::new()),
        false => Suite::new(),
    }
}

fn without_large(suite: Suite) -> Suite {
    ["extended/", "grown/", "models/", "limits/", "history/"]
        .into_iter()
        .fold(suite, Suite::with_skip)
}

tensorjack_conformance::conformance_tests!(
    get_device(&DeviceConfig::new().with_backend("wgpu")),
    suite = suite()
);

/// A device with counters of its own. With no adapter, the conformance tests say why, and fail
/// if one is required.
fn own_device() -> Option<Device> {
    provider().devices().ok()?;
    Some(Device::new(provider().open(0).unwrap()))
}
