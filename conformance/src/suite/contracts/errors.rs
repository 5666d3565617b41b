//! Where a failure shows, and where it must not.

use std::sync::Barrier;
use std::thread;

use tensorjack::{CoreError, DType, Device, Result, Tensor};

use super::checks::{Breach, KERNELS, every_op, expect, needs_threads, vector};
use super::queue::SlowWork;
use crate::case::run::{Stop, attempt};

pub(super) fn expect_error<T>(
    what: &str,
    result: Result<T>,
    is_right: fn(&CoreError) -> bool,
) -> Result<(), Breach> {
    match result {
        Err(error) if is_right(&error) => Ok(()),
        Err(error) => Err(Breach::Broken(format!(
            "{what} gave the wrong kind of error: {error}"
        ))),
        Ok(_) => Err(Breach::Broken(format!("{what} gave no error"))),
    }
}

/// Takes the report of a failure that has been seen already, so that no later call meets it.
pub(super) fn settle(device: &Device) -> Result<()> {
    device.synchronize().or_else(|_| device.synchronize())
}

/// A lookup past the end of `table`. A backend may report it at once or later.
pub(super) fn bad_lookup(table: &Tensor) -> Result<Tensor> {
    table.index_select(
        0,
        &Tensor::from_vec(vec![1, table.numel() as u32], [2], table.device())?,
    )
}

pub(super) fn is_bad_index(error: &CoreError) -> bool {
    matches!(error, CoreError::IndexOutOfRange { .. })
}

pub(super) fn errors_reach_dependents(device: &Device) -> Result<(), Breach> {
    let table = vector(9, |i| i, device)?;
    let (before, bad, after) = (table.mul(2)?, bad_lookup(&table), table.mul(3)?);
    for (op, work) in KERNELS.iter().filter(|(op, _)| *op != "full") {
        let dependent = bad.clone().and_then(|bad| work(&bad)?.to_bytes());
        expect_error(
            &format!("reading {op} of a failed lookup"),
            dependent,
            is_bad_index,
        )?;
    }
    expect("a result from before a failure", &before, |i| 2 * i)?;
    expect("a result that does not depend on a failure", &after, |i| {
        3 * i
    })?;
    settle(device)?;
    let unread = bad_lookup(&table).and_then(|_held| device.synchronize());
    expect_error("synchronizing after a failed lookup", unread, is_bad_index)?;
    Ok(device.synchronize()?)
}

pub(super) fn is_too_large(error: &CoreError) -> bool {
    matches!(
        error,
        CoreError::OutOfMemory { .. } | CoreError::BufferTooLarge { .. }
    )
}

pub(super) fn usable_after_errors(device: &Device) -> Result<(), Breach> {
    let x = vector(9, |i| i, device)?;
    // No address space holds this, so no system can pretend to. With 32 bits it is only a gigabyte.
    let bytes = 4 * tensorjack::MAX_ELEMENTS as u64;
    if usize::BITS >= 64 || bytes > device.info().max_buffer_bytes() {
        let vast = Tensor::ones([tensorjack::MAX_ELEMENTS], DType::F32, device)
            .and_then(|vast| vast.cumsum(0)?.sum_all()?.to_bytes());
        expect_error("a tensor larger than any memory", vast, is_too_large)?;
    }
    expect("a sum, after running out of memory", &x.add(&x)?, |i| 2 * i)?;
    expect_error(
        "a lookup past the end",
        bad_lookup(&x).and_then(|bad| bad.to_bytes()),
        is_bad_index,
    )?;
    let good = x.index_select(0, &Tensor::from_vec(vec![1u32, 2], [2], device)?)?;
    expect("a lookup, after one that failed", &good, |i| i + 1)?;
    Ok(settle(device)?)
}

pub(super) fn eight_threads_one_failing(device: &Device) -> Result<(), Breach> {
    const SIDE: usize = 96;
    needs_threads()?;
    let shared = vector(SIDE * SIDE, |i| i % SIDE, device)?.reshape([SIDE, SIDE])?;
    let start = Barrier::new(8);
    let work = |thread: usize| {
        start.wait();
        let mut total = shared.clone();
        for round in 1..=10 {
            if thread == 0 {
                let bad = bad_lookup(&shared.flatten(0, 1)?).and_then(|bad| bad.to_bytes());
                expect_error("the failing thread's lookup", bad, is_bad_index)?;
                continue;
            }
            total.add_assign(
                &Tensor::eye(SIDE, DType::F32, device)?
                    .mul(thread)?
                    .matmul(&shared)?,
            )?;
            expect(&format!("thread {thread}'s total"), &total, |i| {
                i % SIDE * (1 + round * thread)
            })?;
        }
        // Handed to another thread before anything has read it.
        Ok(shared.add(thread)?)
    };
    let results: Vec<Result<Result<Tensor, Breach>, Stop>> = thread::scope(|scope| {
        let threads: Vec<_> = (0..8)
            .map(|thread| scope.spawn(move || attempt(|| Ok(work(thread)))))
            .collect();
        threads
            .into_iter()
            .flat_map(thread::ScopedJoinHandle::join)
            .collect()
    });
    for (thread, result) in results.into_iter().enumerate() {
        let handed = result.map_err(|panic| Breach::Broken(panic.to_string()))??;
        expect("a result from another thread", &handed, |i| {
            i % SIDE + thread
        })?;
    }
    Ok(settle(device)?)
}

/// `x`, by way of a lookup whose last index is past the end.
fn spoiled(x: &Tensor) -> Result<Tensor> {
    let length = x.numel() as u32;
    let index = (0..length)
        .map(|i| i + u32::from(i == length - 1))
        .collect();
    x.index_select(0, &Tensor::from_vec(index, [x.numel()], x.device())?)
}

pub(super) fn errors_pass_every_operand(device: &Device) -> Result<(), Breach> {
    for case in every_op("spoiled") {
        // The dtypes that the device lacks are refused with or without a failure.
        let read = |buffers: &[Tensor]| case.run(buffers, device, None);
        let Ok(buffers) = case.upload(device).and_then(|it| read(&it).map(|_| it)) else {
            continue;
        };
        // Each result depends on some operand, but not always on all.
        let mut never_failed = Vec::from_iter(0..case.outputs.len());
        for (place, name) in case.inputs.keys().enumerate() {
            let mut buffers = buffers.clone();
            let launched = spoiled(&buffers[place]).and_then(|bad| {
                buffers[place] = bad;
                case.launch(&buffers, device)
            });
            let reads =
                launched.map(|outputs| Vec::from_iter(outputs.iter().map(Tensor::to_bytes)));
            never_failed.retain(|&output| reads.as_ref().is_ok_and(|it| it[output].is_ok()));
            let result = reads.and_then(|reads| reads.into_iter().collect::<Result<Vec<_>>>());
            let what = format!("{}, with a failed lookup as {name},", case.name);
            expect_error(&what, result, is_bad_index)?;
            settle(device)?;
        }
        if let Some(&output) = never_failed.first().filter(|_| !buffers.is_empty()) {
            return Err(Breach::Broken(format!(
                "{}: {} reads well whichever operand has failed",
                case.name, case.outputs[output]
            )));
        }
    }
    type Update = fn(&mut Tensor, &Tensor) -> Result<()>;
    let updates: [(_, Update); 2] = [
        ("add_assign", |x, bad| x.add_assign(bad)),
        ("slice_assign", |x, bad| {
            x.slice_assign(&bad.narrow(0, 0, 2)?, 0, 1)
        }),
    ];
    for (op, update) in updates {
        let (mut x, good) = (vector(9, |i| i, device)?, vector(9, |i| i, device)?);
        let result = spoiled(&good)
            .and_then(|bad| update(&mut x, &bad))
            .and_then(|()| {
                // A later update leaves the failed part as it is.
                x.slice_assign(&good.narrow(0, 0, 1)?, 0, 0)?;
                x.to_bytes()
            });
        expect_error(
            &format!("reading after {op} of a failed lookup"),
            result,
            is_bad_index,
        )?;
        drop(x);
        settle(device)?;
        for _ in 0..4 {
            let fresh = [vector(9, |i| i, device)?, good.add(0)?, good.add(0)?];
            fresh
                .iter()
                .try_for_each(|x| expect("a tensor in the memory of a failed one", x, |i| i))?;
        }
    }
    Ok(())
}

/// Each size may have its own pool, and its own way of uploading.
pub(super) fn failures_end_with_their_tensors(device: &Device) -> Result<(), Breach> {
    type Make = fn(&Tensor) -> Result<Tensor>;
    let makers: [(_, Make); 3] = [
        ("an upload", |x| {
            Tensor::from_vec(vec![1_f32; x.numel()], x.shape(), x.device())
        }),
        ("a fill", |x| x.full_like(1)),
        ("a result", Tensor::abs),
    ];
    for length in [9, 1100, 40_000, 600_000] {
        let good = vector(length, |_| 1, device)?;
        for (what, make) in makers {
            let bad = spoiled(&good).and_then(|bad| Ok([bad.neg()?, bad.abs()?, bad]));
            let read = bad.and_then(|bad| bad[1].to_bytes());
            expect_error("reading a failed lookup", read, is_bad_index)?;
            settle(device)?;
            let what = format!("{what} of {length} in the memory of a failed tensor");
            let fresh: Result<Vec<_>> = (0..6).map(|_| make(&good)).collect();
            for x in fresh? {
                expect("it", &x, |_| 1).map_err(|breach| breach.within(&what))?;
            }
        }
    }
    Ok(())
}

pub(super) fn two_errors_pending(device: &Device) -> Result<(), Breach> {
    let table = vector(9, |i| i, device)?;
    let _busy = SlowWork::new(device)?.start()?;
    let (lookups, good) = ([bad_lookup(&table), spoiled(&table)], table.mul(2)?);
    if lookups.iter().any(Result::is_ok) {
        expect_error(
            "synchronizing with failures behind slow work",
            device.synchronize(),
            is_bad_index,
        )?;
    }
    // The other is reported here, or has been dropped.
    let _ = device.synchronize();
    let third = device.synchronize().map_err(|error| {
        Breach::Broken(format!(
            "two failures were reported more than twice: {error}"
        ))
    });
    third?;
    for lookup in lookups {
        let read = lookup.and_then(|bad| bad.to_bytes());
        expect_error(
            "reading a failed lookup after synchronizing",
            read,
            is_bad_index,
        )?;
    }
    expect("a result queued after two failures", &good, |i| 2 * i)?;
    Ok(settle(device)?)
}

/// A program that runs out of memory and goes on with less must not meet the failure again.
pub(super) fn recovers_from_memory_limit(device: &Device) -> Result<(), Breach> {
    let Some(in_use) = device.counters().bytes_in_use else {
        return Err(Breach::Unsupported("the backend does not count its memory"));
    };
    // So much that other users of the device still have room.
    let bytes = device.info().max_buffer_bytes().min(1 << 27) as usize;
    let (x, limit) = (vector(9, |i| i, device)?, device.memory_limit());
    device.set_memory_limit(Some(in_use + bytes / 2))?;
    let launched = attempt(|| Tensor::ones([bytes / 4], DType::F32, device)?.cumsum(0));
    let is_refused = launched.is_err();
    let read = launched.and_then(|y| attempt(|| y.narrow(0, 1, 1)?.to_bytes()));
    device.set_memory_limit(limit)?;
    match read {
        Err(Stop::Error(error)) if is_too_large(&error) => {}
        Err(stop) => {
            return Err(Breach::Broken(format!(
                "going over the memory limit: {stop}"
            )));
        }
        Ok(_) => {
            return Err(Breach::Broken(
                "going over the memory limit gave no error".into(),
            ));
        }
    }
    match device.synchronize() {
        Err(error) if is_refused => {
            return Err(Breach::Broken(format!(
                "a failure that its call gave came again: {error}"
            )));
        }
        _ => settle(device)?,
    }
    expect(
        "a sum, after going over the memory limit",
        &x.add(&x)?,
        |i| 2 * i,
    )
}
