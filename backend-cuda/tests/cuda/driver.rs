//! What the backend asks of the driver, on a simulated one.

use std::sync::atomic::Ordering::Relaxed;

use tensorjack::{CoreError, Tensor};

use crate::simulated::{self, REFUSES_KERNELS};

#[test]
fn a_device_that_runs_no_kernel_does_not_open() {
    let error = simulated::device(REFUSES_KERNELS).unwrap_err();
    assert!(matches!(error, CoreError::DeviceNotAvailable { .. }));
    assert!(error.to_string().contains("unsupported PTX"), "{error}");
}

#[test]
fn large_transfers_hold_little_host_memory() {
    let (device, recorded) = simulated::device(201).unwrap();
    let upload = |bytes: usize| Tensor::from_vec(vec![0_u8; bytes], [bytes], &device).unwrap();
    let mut most_held = 0;
    for _ in 0..16 {
        upload(10 << 20);
        device.synchronize().unwrap();
        most_held = most_held.max(recorded.unflushed_bytes.load(Relaxed));
    }
    assert!((10 << 20..=64 << 20).contains(&most_held), "{most_held}");

    assert_eq!(upload(70 << 20).to_bytes().unwrap().len(), 70 << 20);
    assert_eq!(recorded.largest_read.load(Relaxed), 32 << 20);
}
