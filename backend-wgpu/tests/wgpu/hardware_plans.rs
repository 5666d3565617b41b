//! A hardware GPU gets more threads for a row, more splits and unrolled tiles than a software
//! driver does. This runs those plans on whatever adapter there is.

use cubecl_wgpu::{WgpuDevice, WgpuRuntime};
use tensorjack::Device;
use tensorjack::backend::{DeviceInfo, DeviceKind};
use tensorjack_conformance::Suite;
use tensorjack_cubecl::GpuBuilder;
use tensorjack_cubecl::cubecl::Runtime;

#[test]
fn the_plans_for_a_hardware_gpu_give_right_values() {
    if crate::own_device().is_none() {
        return;
    }
    let client = WgpuRuntime::client(&WgpuDevice::DefaultDevice);
    let builder = GpuBuilder::new(client, DeviceInfo::new("wgpu", 0, DeviceKind::Gpu));
    let device = Device::new(builder.build().unwrap());
    let whole_ops = [
        "sum",
        "argmax",
        "softmax",
        "layer_norm",
        "matmul",
        "linear",
        "attention",
        "layer_norm_backward",
        "cross_entropy",
        "max_pool2d",
    ]
    .map(|op| format!("/{op}/f32/contiguous/"));
    // Its unrolled kernels take long to compile, so one case that is split stands for the rest.
    let split = "/attention_backward/f32/contiguous/causal-tiles".to_owned();
    for filter in whole_ops.into_iter().chain([split]) {
        let report = crate::without_large(Suite::new())
            .with_filter(filter)
            .run(&device);
        assert!(report.passed(), "{report}");
    }
}
