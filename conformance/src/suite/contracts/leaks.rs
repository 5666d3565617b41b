//! Memory that stays in use after its tensors are gone.

use tensorjack::op::BackwardOp;
use tensorjack::{AttentionOptions, ConvOptions, Device, Result, Tensor};

use super::checks::{Breach, KERNELS, Work, every_op, expect, expect_right, vector};
use super::errors::{bad_lookup, expect_error, is_bad_index, is_too_large, settle};
use crate::case::run::attempt;

fn bytes_in_use(device: &Device) -> Result<usize, Breach> {
    settle(device)?;
    device
        .counters()
        .bytes_in_use
        .ok_or(Breach::Unsupported("the backend does not count its memory"))
}

/// The first rounds may fill caches, and other tests may be using the device. A leak shows in all.
fn expect_no_leak(
    what: &str,
    rounds: usize,
    device: &Device,
    mut round: impl FnMut() -> Result<(), Breach>,
) -> Result<(), Breach> {
    let mut growth = 0;
    for _ in 0..rounds {
        let before = bytes_in_use(device)?;
        round()?;
        growth = bytes_in_use(device)?.saturating_sub(before);
        if growth == 0 {
            return Ok(());
        }
    }
    Err(Breach::Broken(format!(
        "{growth} more bytes stay in use after {what}"
    )))
}

pub(super) fn memory_is_returned(device: &Device) -> Result<(), Breach> {
    const LENGTH: usize = 1 << 15;
    let cases = every_op("leak");
    expect_no_leak("each round of ops", 5, device, || {
        let ones = vector(LENGTH, |_| 1, device)?;
        KERNELS
            .iter()
            .try_for_each(|(op, work)| expect(op, &work(&ones)?, |_| 1))?;
        for case in &cases {
            expect_right(
                case,
                attempt(|| case.launch(&case.upload(device)?, device)),
                device,
            )?;
        }
        expect_error(
            "a lookup past the end",
            bad_lookup(&ones).and_then(|bad| bad.to_bytes()),
            is_bad_index,
        )?;
        let was_counted = bytes_in_use(device)? >= 4 * LENGTH;
        if !was_counted {
            return Err(Breach::Broken(
                "a live tensor is not counted among the bytes in use".into(),
            ));
        }
        Ok(())
    })
}

/// Each op has several results, and the limit leaves room for only the first.
pub(super) fn refusals_return_their_memory(device: &Device) -> Result<(), Breach> {
    // So much that other users of the device still have room.
    const LENGTH: usize = 1 << 22;
    type Several = fn(&Tensor) -> Result<Vec<Tensor>>;
    let ops: [(_, Several); 3] = [
        ("sort", |x| {
            x.sort(0, false)
                .map(|(values, positions)| vec![values, positions])
        }),
        ("topk", |x| {
            x.topk(LENGTH - 1, 0, true)
                .map(|(values, positions)| vec![values, positions])
        }),
        ("attention_backward", |x| {
            let op = BackwardOp::Attention {
                causal: false,
                scale: 1.0,
            };
            Tensor::apply(&op.into(), &[&x.reshape([-1, 1, 4, 64])?; 4], x.device())
        }),
    ];
    let (x, limit) = (
        Tensor::from_vec(vec![1_f32; LENGTH], [LENGTH], device)?,
        device.memory_limit(),
    );
    for (op, work) in ops {
        expect_no_leak(
            &format!("each {op} that runs out of memory"),
            3,
            device,
            || {
                device.set_memory_limit(Some(bytes_in_use(device)? + 7 * LENGTH))?;
                let read = |results: Vec<Tensor>| {
                    results.iter().try_for_each(|it| it.to_bytes().map(drop))
                };
                let outcome = attempt(|| Ok(work(&x).and_then(read)));
                device.set_memory_limit(limit)?;
                match outcome.map_err(|panic| Breach::Broken(format!("{op}: {panic}")))? {
                    Err(error) if !is_too_large(&error) => Err(error.into()),
                    _ => Ok(()),
                }
            },
        )?;
    }
    Ok(())
}

/// What a backend keeps for each size must have a limit, since a decoder's cache has a new one at each step.
pub(super) fn new_sizes_keep_no_memory(device: &Device) -> Result<(), Breach> {
    const SIZES: usize = 128;
    const ROUNDS: usize = 16;
    const FIRST: usize = 70;
    let ops: [(_, Work); 6] = [
        ("attention", |x| {
            x.narrow(2, 0, 1)?.attention(x, x, AttentionOptions::new())
        }),
        ("matmul", |x| x.narrow(2, 0, 1)?.matmul(&x.transpose(2, 3)?)),
        ("linear", |x| {
            x.narrow(2, 0, 8)?.linear(&x.flatten(0, 2)?, None)
        }),
        ("conv2d", |x| {
            x.conv2d(&x.narrow(2, 0, 3)?, None, ConvOptions::new())
        }),
        ("softmax", |x| x.transpose(2, 3)?.softmax(3)),
        ("sum", |x| x.sum([2], false)),
    ];
    let cache = vector(8 * (FIRST + ROUNDS * SIZES), |i| i % 3, device)?.reshape([1, 1, -1, 8])?;
    for (op, work) in ops {
        let mut sizes = FIRST..;
        expect_no_leak(
            &format!("{op} at each {SIZES} new sizes"),
            ROUNDS,
            device,
            || {
                for size in (&mut sizes).take(SIZES) {
                    work(&cache.narrow(2, 0, size)?)?.to_bytes()?;
                }
                Ok(())
            },
        )?;
    }
    Ok(())
}
