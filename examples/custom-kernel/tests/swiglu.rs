//! The op on the CPU, and on wgpu where there is an adapter.

use std::sync::Arc;

use custom_kernel::{SwiGlu, swiglu};
use tensorjack::{DType, Device, DeviceConfig, GpuDispatchable, Tensor, get_device};
use tensorjack_conformance::{Profile, Tolerance, check_custom_op};
use tensorjack_wgpu as _;

fn devices() -> Vec<Device> {
    let mut devices = vec![tensorjack_cpu::device().unwrap()];
    match get_device(&DeviceConfig::new().with_backend("wgpu")) {
        Ok(device) => devices.push(device),
        Err(error) if std::env::var_os("TENSORJACK_REQUIRE_BACKENDS").is_some() => {
            panic!("{error}")
        }
        Err(error) => eprintln!("skipped wgpu: {error}"),
    }
    devices
}

// One test, since the devices and their counters are shared by the whole process.
#[test]
fn swiglu_on_each_device() {
    for device in devices() {
        the_kernel_matches_the_portable_version(&device);
        it_is_one_launch_that_interceptors_see(&device);
        other_dtypes_take_the_portable_version(&device);
        candle_tensors_go_there_and_back(&device);
    }
}

fn inputs(device: &Device) -> [Tensor; 2] {
    [1, 2].map(|seed| {
        Tensor::randn([7, 301], seed, DType::F32, device)
            .unwrap()
            .mul(4)
            .unwrap()
    })
}

fn the_kernel_matches_the_portable_version(device: &Device) {
    let [gate, up] = inputs(device);
    check_custom_op(SwiGlu, &[&gate, &up], Tolerance::new(1e-5, 1e-7)).unwrap();
}

fn it_is_one_launch_that_interceptors_see(device: &Device) {
    let [gate, up] = inputs(device);
    device.synchronize().unwrap();
    let before = device.counters();
    swiglu(&gate, &up).unwrap();
    let after = device.counters();
    assert_eq!(
        (after.launches, after.uploads, after.downloads),
        (before.launches + 1, before.uploads, before.downloads)
    );

    let profile = Arc::new(Profile::new());
    swiglu(&gate.with_interceptor(profile.clone()), &up).unwrap();
    assert!(
        profile
            .take()
            .ops()
            .iter()
            .any(|op| op.name() == "custom_kernel.swiglu")
    );
}

fn other_dtypes_take_the_portable_version(device: &Device) {
    let x = Tensor::full([1], 2, DType::BF16, device).unwrap();
    let result = swiglu(&x, &x)
        .unwrap()
        .cast(DType::F32)
        .unwrap()
        .item::<f32>()
        .unwrap();
    assert!((result - 3.523).abs() < 0.02, "{result}");
}

fn candle_tensors_go_there_and_back(device: &Device) {
    let host = candle_core::Device::Cpu;
    let theirs = candle_core::Tensor::new(&[-100f32, -1.0, 0.0, 2.0, 100.0], &host).unwrap();
    let ours = tensorjack_cpu::from_candle(&theirs, device).unwrap();
    let result = SwiGlu.dispatch(&(ours.clone(), ours), device).unwrap();
    let actual = tensorjack_cpu::to_candle(&result, &host)
        .unwrap()
        .to_vec1::<f32>()
        .unwrap();
    let expected = (theirs.silu().unwrap() * &theirs)
        .unwrap()
        .to_vec1::<f32>()
        .unwrap();
    assert!(
        actual
            .iter()
            .zip(&expected)
            .all(|(a, e)| (a - e).abs() < 1e-5),
        "{actual:?}, not {expected:?}"
    );
}
