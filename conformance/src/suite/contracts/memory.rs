//! Updates in place, stray writes, reused memory and leaks.

use tensorjack::op::BackwardOp;
use tensorjack::{Device, Result, Tensor};

use super::checks::{Breach, KERNELS, every_op, expect, expect_right, resident, vector};
use super::errors::{bad_lookup, expect_error, is_bad_index, is_too_large, settle};
use crate::case::run::attempt;

pub(super) fn updates_leave_other_handles(device: &Device) -> Result<(), Breach> {
    let mut x = vector(67, |i| i, device)?;
    let (clone, view, unread) = (x.clone(), x.narrow(0, 3, 5)?, x.add(&x)?);
    x.add_assign(1)?;
    expect("a clone, after add_assign", &clone, |i| i)?;
    expect("a view, after add_assign", &view, |i| i + 3)?;
    drop((clone, view));
    // Only results that a lazy backend has yet to compute hold the buffer now.
    let later = x.mul(3)?;
    x.slice_assign(&vector(2, |_| 0, device)?, 0, 0)?;
    x.mul_assign(&vector(67, |_| 2, device)?)?;
    expect(
        "an updated tensor",
        &x,
        |i| if i < 2 { 0 } else { 2 * (i + 1) },
    )?;
    expect("a result from before an update", &unread, |i| 2 * i)?;
    expect("a result from between updates", &later, |i| 3 * (i + 1))
}

pub(super) fn updates_read_overlapping_views(device: &Device) -> Result<(), Breach> {
    const SIDE: usize = 67;
    let mut x = vector(SIDE * SIDE, |i| i, device)?.reshape([SIDE, SIDE])?;
    x.add_assign(&x.transpose(0, 1)?)?;
    expect("x += transpose(x)", &x, |i| i + i % SIDE * SIDE + i / SIDE)?;
    let mut x = vector(5000, |i| i, device)?;
    x.slice_assign(&x.narrow(0, 0, 4999)?, 0, 1)?;
    expect("x[1:] = x[:-1]", &x, |i| i.saturating_sub(1))
}

const ODD_LENGTHS: [usize; 4] = [1, 7, 67, 1031];

/// Outputs land in the holes between guards, if the backend pools its memory.
pub(super) fn writes_stay_in_outputs(device: &Device) -> Result<(), Breach> {
    for length in ODD_LENGTHS {
        let guards: Vec<_> = resident(24, length, 7.0, device)?
            .into_iter()
            .step_by(2)
            .collect();
        let ones = vector(length, |_| 1, device)?;
        let mut held = Vec::new();
        for (op, work) in KERNELS {
            held.truncate(held.len() % 6);
            held.push(work(&ones)?);
            expect(op, &held[held.len() - 1], |_| 1)?;
            expect(
                &format!("an unrelated tensor, after {op}"),
                &Tensor::cat(&guards, 0)?,
                |_| 7,
            )?;
        }
    }
    Ok(())
}

/// Outputs land in memory that held NaN, if the backend pools it.
pub(super) fn reused_memory_is_invisible(device: &Device) -> Result<(), Breach> {
    for length in ODD_LENGTHS {
        let ones = vector(length, |_| 1, device)?;
        for (op, work) in KERNELS {
            drop(resident(4, length, f32::NAN, device)?);
            expect(&format!("{op}, in reused memory"), &work(&ones)?, |_| 1)?;
        }
    }
    Ok(())
}

fn bytes_in_use(device: &Device) -> Result<usize, Breach> {
    settle(device)?;
    device
        .counters()
        .bytes_in_use
        .ok_or(Breach::Unsupported("the backend does not count its memory"))
}

pub(super) fn memory_is_returned(device: &Device) -> Result<(), Breach> {
    const LENGTH: usize = 1 << 15;
    let (cases, mut growth) = (every_op("leak"), 0);
    // A first round may fill caches, and other tests may be using the device. A leak shows in all.
    for _ in 0..5 {
        let before = bytes_in_use(device)?;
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
        drop(ones);
        growth = bytes_in_use(device)?.saturating_sub(before);
        if growth == 0 {
            return Ok(());
        }
    }
    Err(Breach::Broken(format!(
        "{growth} more bytes stay in use after each round of ops"
    )))
}

/// Each op has several results, and the limit leaves room for only the first.
pub(super) fn refusals_return_their_memory(device: &Device) -> Result<(), Breach> {
    // So much that other users of the device still have room.
    const LENGTH: usize = 1 << 22;
    type Work = fn(&Tensor) -> Result<Vec<Tensor>>;
    let ops: [(_, Work); 3] = [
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
        let mut growth = 0;
        // As in `memory_is_returned`, a leak shows in every round.
        for _ in 0..3 {
            let before = bytes_in_use(device)?;
            device.set_memory_limit(Some(before + 7 * LENGTH))?;
            let outcome = attempt(|| {
                Ok(work(&x)
                    .and_then(|results| results.iter().try_for_each(|it| it.to_bytes().map(drop))))
            });
            device.set_memory_limit(limit)?;
            match outcome.map_err(|panic| Breach::Broken(format!("{op}: {panic}")))? {
                Err(error) if !is_too_large(&error) => return Err(error.into()),
                _ => growth = bytes_in_use(device)?.saturating_sub(before),
            }
            if growth == 0 {
                break;
            }
        }
        if growth > 0 {
            return Err(Breach::Broken(format!(
                "{growth} more bytes stay in use each time {op} runs out of memory"
            )));
        }
    }
    Ok(())
}
