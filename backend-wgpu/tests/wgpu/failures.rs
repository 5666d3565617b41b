//! Failures that the device finds late, or that come from its limits.

use cubecl_wgpu::{WgpuDevice, WgpuRuntime};
use tensorjack::{CoreError, DType, Device, Result, Spec, Tensor};
use tensorjack_cubecl::GpuBuilder;
use tensorjack_cubecl::cubecl::Runtime;

use crate::own_device;

fn pick(index: i32, device: &Device) -> Tensor {
    let table = Tensor::from_vec(vec![10.0f32, 20.0, 30.0], [3], device).unwrap();
    table
        .index_select(0, &Tensor::from_vec(vec![index], [1], device).unwrap())
        .unwrap()
}

#[track_caller]
fn assert_bad_index<T: std::fmt::Debug>(result: Result<T>) {
    let error = result.unwrap_err();
    assert!(
        matches!(error, CoreError::IndexOutOfRange { .. })
            && error.to_string().contains("index_select"),
        "{error}"
    );
}

#[test]
fn a_bad_index_spoils_the_values_that_depend_on_it_and_no_others() {
    let Some(device) = own_device() else { return };
    let (bad, good) = (pick(-1, &device), pick(2, &device));
    let fused = good.add(&bad).unwrap().exp().unwrap();
    let written = good.slice_scatter(&bad, 0, 0).unwrap();
    assert_eq!(good.item::<f32>().unwrap(), 30.0);
    for spoiled in [
        &fused,
        &written,
        &bad.sum_all().unwrap(),
        &bad.bitcast(DType::U8).unwrap(),
        &bad,
    ] {
        assert_bad_index(spoiled.to_bytes());
    }
    device.synchronize().unwrap();
}

#[test]
fn synchronize_reports_a_bad_index_once_and_only_to_its_own_thread() {
    let Some(device) = own_device() else { return };
    drop(pick(3, &device));
    std::thread::scope(|scope| scope.spawn(|| device.synchronize()).join().unwrap()).unwrap();
    assert_bad_index(device.synchronize());
    device.synchronize().unwrap();

    let elsewhere = device.clone();
    let _left_behind = std::thread::spawn(move || pick(3, &elsewhere))
        .join()
        .unwrap();
    assert_bad_index(device.synchronize());
}

#[test]
fn thousands_of_unread_lookups_keep_their_own_outcomes() {
    let Some(device) = own_device() else { return };
    let (table, index) = (
        pick(1, &device),
        Tensor::zeros([1], DType::U32, &device).unwrap(),
    );
    let bad = pick(7, &device);
    let good: Vec<_> = (0..2100)
        .map(|_| table.index_select(0, &index).unwrap())
        .collect();
    assert_eq!(
        Tensor::cat(&good, 0).unwrap().to_vec::<f32>().unwrap(),
        [20.0; 2100]
    );
    assert_bad_index(bad.to_bytes());
}

#[test]
fn a_tensor_over_the_buffer_limit_names_both_sizes() {
    let Some(device) = own_device() else { return };
    let limit = device.info().max_buffer_bytes() as usize;
    let error = Tensor::zeros([limit / 4 + 1], DType::F32, &device).unwrap_err();
    let message = error.to_string();
    assert!(
        matches!(error, CoreError::BufferTooLarge { .. }),
        "{message}"
    );
    assert!(
        message.contains(&limit.to_string()) && message.contains(&(limit + 4).to_string()),
        "{message}"
    );
}

#[test]
fn an_op_that_waits_meets_the_memory_limit_when_it_runs_and_can_be_retried() {
    let Some(device) = own_device() else { return };
    device.set_memory_limit(Some(1000)).unwrap();
    let x = Tensor::full([300], 2.0, DType::F32, &device).unwrap();
    assert!(matches!(
        device.synchronize(),
        Err(CoreError::OutOfMemory { .. })
    ));
    assert!(matches!(x.to_bytes(), Err(CoreError::OutOfMemory { .. })));
    device.set_memory_limit(None).unwrap();
    assert_eq!(x.to_vec::<f32>().unwrap(), [2.0; 300]);
}

#[test]
fn a_layout_that_passes_the_end_of_its_buffer_is_refused() {
    let Some(device) = own_device() else { return };
    let short = Tensor::ones([4], DType::F32, &device)
        .unwrap()
        .operand()
        .buffer()
        .clone();
    let overlong = Tensor::from_buffer(short, &Spec::new([5], DType::F32), &device).unwrap();
    assert!(
        overlong
            .sum_all()
            .unwrap_err()
            .to_string()
            .contains("buffer of 4")
    );
}

#[test]
fn after_a_fault_that_no_call_owns_nothing_is_read() {
    let Some(other) = own_device() else { return };
    let builder = GpuBuilder::new(
        WgpuRuntime::client(&WgpuDevice::DefaultDevice),
        other.info().clone(),
    );
    let (faults, device) = (builder.faults(), Device::new(builder.build().unwrap()));
    let x = pick(0, &device);
    faults.record("the GPU fell off the bus");
    for result in [
        x.to_bytes().map(drop),
        x.to_bytes().map(drop),
        device.synchronize(),
    ] {
        assert!(result.unwrap_err().to_string().contains("fell off the bus"));
    }
}
