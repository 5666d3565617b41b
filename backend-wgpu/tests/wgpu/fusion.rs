//! What fuses, counted in launches, and that fusing changes no bit.

use tensorjack::{DType, Device, Result, Tensor};
use tensorjack_conformance::Suite;
use tensorjack_cubecl::unfused;

use crate::own_device;

fn random(shape: &[usize], seed: u64, dtype: DType, device: &Device) -> Tensor {
    let x = Tensor::randn(shape, seed, dtype, device).unwrap();
    device.synchronize().unwrap();
    x
}

fn launches(device: &Device, work: impl FnOnce() -> Result<Tensor>) -> (usize, Vec<u8>) {
    let before = device.counters().launches;
    let result = work().unwrap();
    device.synchronize().unwrap();
    let bytes = result.to_bytes().unwrap();
    (device.counters().launches - before, bytes)
}

#[test]
fn the_suites_random_chains_pass_unfused_too() {
    let Some(device) = own_device() else { return };
    let report = Suite::new()
        .with_filter("fusion/")
        .run(&unfused(&device).unwrap());
    assert!(report.passed(), "{report}");
}

#[test]
fn a_chain_is_one_launch_with_the_bits_of_many() {
    let Some(device) = own_device() else { return };
    // Sizes on both sides of where kernels start to fit their layouts.
    for (dtype, rows) in [
        (DType::F32, 3),
        (DType::F32, 301),
        (DType::F16, 301),
        (DType::BF16, 3),
    ] {
        let [fused, separate] = [device.clone(), unfused(&device).unwrap()].map(|device| {
            let [a, b, c] = [[rows, 68], [1, 68], [68, rows]]
                .map(|shape| random(&shape, shape[0] as u64, dtype, &device));
            launches(&device, || {
                let sum = a.mul(&b)?.add(&c.transpose(0, 1)?)?;
                let result = sum.tanh()?.mul(0.5)?.exp()?.sub(&sum)?;
                result.narrow(0, 1, rows - 1)?.transpose(0, 1)?.neg()
            })
        });
        assert!(
            fused.0 == 1 && separate.0 >= 7,
            "{dtype}: {} and {} launches",
            fused.0,
            separate.0
        );
        assert!(fused.1 == separate.1, "{dtype}, {rows} rows");
    }
}

#[test]
fn intermediates_that_are_still_held_cost_nothing_until_they_are_read() {
    let Some(device) = own_device() else { return };
    let x = Tensor::from_vec(vec![1.0f32, 2.0], [2], &device).unwrap();
    let doubled = x.add(&x).unwrap();
    assert_eq!(launches(&device, || doubled.mul(&doubled)).0, 1);
    // Wanted a second time, it is stored.
    assert_eq!(launches(&device, || doubled.neg()).0, 2);
    assert_eq!(launches(&device, || doubled.abs()).0, 1);
    assert_eq!(doubled.to_vec::<f32>().unwrap(), [2.0, 4.0]);
}

#[test]
fn chains_longer_and_wider_than_a_kernel_can_be_are_cut() {
    let Some(device) = own_device() else { return };
    let mut total = Tensor::zeros([2], DType::I32, &device).unwrap();
    for i in 0..200 {
        total = total
            .add(&Tensor::from_vec(vec![i, 1], [2], &device).unwrap())
            .unwrap();
    }
    for _ in 0..20_000 {
        total = total.add(1).unwrap();
    }
    assert_eq!(total.to_vec::<i32>().unwrap(), [39_900, 20_200]);
    assert!(
        device.counters().launches < 1000 && device.counters().compilations < 10,
        "{:?}",
        device.counters()
    );
}

#[test]
fn a_write_in_place_does_not_reach_an_op_that_waits() {
    let Some(device) = own_device() else { return };
    let mut x = Tensor::from_vec(vec![1u8, 2, 3, 4, 5], [5], &device).unwrap();
    let patch = Tensor::from_vec(vec![9u8, 8], [2], &device).unwrap();
    let waiting = x.add(10).unwrap();
    x.slice_assign(&patch, 0, 1).unwrap();
    assert_eq!(waiting.to_vec::<u8>().unwrap(), [11, 12, 13, 14, 15]);

    let allocated = device.counters().bytes_allocated;
    x.slice_assign(&patch.add(1).unwrap(), 0, 3).unwrap();
    assert_eq!(x.to_vec::<u8>().unwrap(), [1, 9, 8, 10, 9]);
    assert_eq!(device.counters().bytes_allocated, allocated);
}

#[test]
fn new_sizes_and_constants_need_no_new_kernel() {
    let Some(device) = own_device() else { return };
    let compilations = [17, 19, 45, 61].map(|side| {
        let x = random(&[side, side + 2], 1, DType::F32, &device);
        launches(&device, || {
            x.mul(side)?
                .matmul(&x.transpose(0, 1)?)?
                .softmax(1)?
                .sum([0], false)
        });
        device.counters().compilations
    });
    assert_eq!(compilations, [compilations[0]; 4]);
}
