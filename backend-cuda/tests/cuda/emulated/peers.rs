//! Two devices.

use std::time::Duration;

use tensorjack::{CoreError, DType, Device, Result, Tensor};
use tensorjack_collective::{Communicator, check, run_threads};

use super::emulated;

const TWO: &[(&str, &str)] = &[("EMULATOR_DEVICES", "2")];

fn open(index: usize) -> Device {
    Device::new(tensorjack_cuda::provider().open(index).unwrap())
}

fn on_ranks(devices: [Device; 2], work: impl Fn(&Communicator, &Device) -> Result<()> + Sync) {
    let run = |ranks: Communicator| {
        work(
            &ranks.on_device(&devices[ranks.rank()])?,
            &devices[ranks.rank()],
        )
    };
    run_threads(2, Duration::from_secs(600), run).unwrap();
}

#[test]
fn nccl_passes_the_group_suite() {
    emulated(TWO, || {
        on_ranks([open(0), open(1)], |ranks, device| {
            check(ranks, device)?;
            // Without the link, a rank takes the other route.
            let elsewhere = if ranks.rank() == 0 {
                device.clone()
            } else {
                open(1)
            };
            let mixed = ranks.all_reduce(&Tensor::ones([1], DType::F32, &elsewhere)?);
            assert!(mixed.unwrap_err().to_string().contains("on the device"));
            Ok(())
        });
    });
}

#[test]
fn two_ranks_on_one_device_go_on_without_nccl() {
    emulated(TWO, || {
        on_ranks([open(1), open(1)], |ranks, device| {
            assert_eq!(
                ranks
                    .all_reduce(&Tensor::ones([], DType::F32, device)?)?
                    .item::<f32>()?,
                2.0
            );
            Ok(())
        });
    });
}

#[test]
fn a_copy_between_devices_skips_the_host_and_keeps_its_errors() {
    emulated(TWO, || {
        let (first, second) = (open(0), open(1));
        let x = Tensor::from_vec(vec![1_u8, 2, 3, 4, 5, 6], [2, 3], &first).unwrap();
        let uploads = second.counters().uploads;
        let copy = x.transpose(0, 1).unwrap().to_device(&second).unwrap();
        assert_eq!(
            (copy.to_vec::<u8>().unwrap(), second.counters().uploads),
            (vec![1, 4, 2, 5, 3, 6], uploads)
        );
        let past = Tensor::from_vec(vec![1_u32], [1], &first)
            .unwrap()
            .add(7)
            .unwrap();
        let spoiled = x
            .index_select(0, &past)
            .and_then(|it| it.to_device(&second));
        assert!(matches!(spoiled, Err(CoreError::IndexOutOfRange { .. })));
    });
}
