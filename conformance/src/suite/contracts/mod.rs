//! Promises about memory, errors and threads, which no single op can show.
//!
//! Values here are small whole numbers, so every result is exact.

use std::sync::Barrier;
use std::thread;

use tensorjack::{CoreError, DType, Device, Result, Tensor};

use crate::case::invariants::copy;
use crate::case::run::{Stop, attempt, read};
use crate::report::{Failure, Verdict};

pub(super) type Contract = fn(&Device) -> Result<(), Breach>;

pub(super) const ALL: &[(&str, Contract)] = &[
    ("updates_leave_other_handles", updates_leave_other_handles),
    (
        "updates_read_overlapping_views",
        updates_read_overlapping_views,
    ),
    ("writes_stay_in_outputs", writes_stay_in_outputs),
    ("reused_memory_is_invisible", reused_memory_is_invisible),
    ("errors_reach_dependents", errors_reach_dependents),
    ("usable_after_errors", usable_after_errors),
    ("eight_threads_one_failing", eight_threads_one_failing),
    ("memory_is_returned", memory_is_returned),
];

pub(super) enum Breach {
    Broken(String),
    Unsupported(&'static str),
}

impl From<CoreError> for Breach {
    fn from(error: CoreError) -> Self {
        Self::Broken(error.to_string())
    }
}

pub(super) fn judge(name: &str, contract: Contract, device: &Device) -> Verdict {
    let outcome = attempt(|| Ok(contract(device)))
        .unwrap_or_else(|panic| Err(Breach::Broken(panic.to_string())));
    match outcome {
        Ok(()) => Verdict::Passed {
            share: 0.0,
            route: None,
        },
        Err(Breach::Unsupported(reason)) => Verdict::Unsupported(reason.into()),
        Err(Breach::Broken(message)) => Verdict::Failed(Box::new(Failure::new(name, &message))),
    }
}

/// A vector in a buffer that the backend made, since it may never write to an upload.
fn vector(length: usize, element: impl Fn(usize) -> usize, device: &Device) -> Result<Tensor> {
    copy(&Tensor::from_vec(
        (0..length).map(|i| element(i) as f32).collect(),
        [length],
        device,
    )?)
}

fn expect(what: &str, tensor: &Tensor, element: impl Fn(usize) -> usize) -> Result<(), Breach> {
    match read(tensor)?
        .iter()
        .enumerate()
        .find(|&(i, value)| value.float() != element(i) as f64)
    {
        Some((i, value)) => Err(Breach::Broken(format!(
            "{what}: element {i} is {value}, expected {}",
            element(i)
        ))),
        None => Ok(()),
    }
}

fn expect_error<T>(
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
fn settle(device: &Device) -> Result<()> {
    device.synchronize().or_else(|_| device.synchronize())
}

fn updates_leave_other_handles(device: &Device) -> Result<(), Breach> {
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

fn updates_read_overlapping_views(device: &Device) -> Result<(), Breach> {
    const SIDE: usize = 67;
    let mut x = vector(SIDE * SIDE, |i| i, device)?.reshape([SIDE, SIDE])?;
    x.add_assign(&x.transpose(0, 1)?)?;
    expect("x += transpose(x)", &x, |i| i + i % SIDE * SIDE + i / SIDE)?;
    let mut x = vector(5000, |i| i, device)?;
    x.slice_assign(&x.narrow(0, 0, 4999)?, 0, 1)?;
    expect("x[1:] = x[:-1]", &x, |i| i.saturating_sub(1))
}

type Work = fn(&Tensor) -> Result<Tensor>;

/// One op for each kind of kernel. Each turns a vector of ones into ones.
const KERNELS: &[(&str, Work)] = &[
    ("full", |x| x.full_like(1)),
    ("contiguous", |x| {
        x.narrow(0, 0, 1)?.expand(x.shape())?.contiguous()
    }),
    ("abs", Tensor::abs),
    ("mul", |x| x.mul(x)),
    ("eq", |x| x.eq(x)),
    ("where", |x| x.eq(x)?.where_cond(x, &x.zeros_like()?)),
    ("cast", |x| x.cast(DType::I32)),
    ("sum", |x| {
        x.unsqueeze(1)?.pad([[0, 0], [0, 2]], 0)?.sum([1], false)
    }),
    ("argmax", |x| {
        x.unsqueeze(1)?.pad([[0, 0], [1, 1]], 0)?.argmax(1, false)
    }),
    ("cumsum", |x| {
        x.narrow(0, 0, 1)?.pad([[0, x.numel() - 1]], 0)?.cumsum(0)
    }),
    ("sort", |x| Ok(x.sort(0, false)?.0)),
    ("gather", |x| {
        x.gather(0, &x.zeros_like()?.cast(DType::U32)?)
    }),
    ("scatter_add", |x| {
        x.scatter_add(0, &x.zeros_like()?.cast(DType::U32)?, &x.zeros_like()?)
    }),
    ("slice_scatter", |x| {
        x.slice_scatter(&x.narrow(0, 0, 1)?, 0, -1)
    }),
    ("matmul", |x| {
        x.unsqueeze(1)?.matmul(&x.narrow(0, 0, 1)?.unsqueeze(0)?)
    }),
    ("linear", |x| {
        x.narrow(0, 0, 1)?.linear(&x.unsqueeze(1)?, None)
    }),
];

const ODD_LENGTHS: [usize; 4] = [1, 7, 67, 1031];

/// Tensors of one value, each read once so that a lazy backend has given it memory.
fn resident(count: usize, length: usize, value: f32, device: &Device) -> Result<Vec<Tensor>> {
    let tensors: Vec<_> = (0..count)
        .map(|_| Tensor::full([length], value, DType::F32, device))
        .collect::<Result<_>>()?;
    tensors
        .iter()
        .try_for_each(|tensor| tensor.to_bytes().map(drop))?;
    Ok(tensors)
}

/// Outputs land in the holes between guards, if the backend pools its memory.
fn writes_stay_in_outputs(device: &Device) -> Result<(), Breach> {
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
fn reused_memory_is_invisible(device: &Device) -> Result<(), Breach> {
    for length in ODD_LENGTHS {
        let ones = vector(length, |_| 1, device)?;
        for (op, work) in KERNELS {
            drop(resident(4, length, f32::NAN, device)?);
            expect(&format!("{op}, in reused memory"), &work(&ones)?, |_| 1)?;
        }
    }
    Ok(())
}

/// A lookup past the end of `table`. A backend may report it at once or later.
fn bad_lookup(table: &Tensor) -> Result<Tensor> {
    table.index_select(
        0,
        &Tensor::from_vec(vec![1, table.numel() as u32], [2], table.device())?,
    )
}

fn is_bad_index(error: &CoreError) -> bool {
    matches!(error, CoreError::IndexOutOfRange { .. })
}

fn errors_reach_dependents(device: &Device) -> Result<(), Breach> {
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

fn is_too_large(error: &CoreError) -> bool {
    matches!(
        error,
        CoreError::OutOfMemory { .. } | CoreError::BufferTooLarge { .. }
    )
}

fn usable_after_errors(device: &Device) -> Result<(), Breach> {
    let x = vector(9, |i| i, device)?;
    // No address space holds this, so no system can pretend to.
    let vast = Tensor::ones([tensorjack::MAX_ELEMENTS], DType::F32, device)
        .and_then(|vast| vast.cumsum(0)?.sum_all()?.to_bytes());
    expect_error("a tensor larger than any memory", vast, is_too_large)?;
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

fn eight_threads_one_failing(device: &Device) -> Result<(), Breach> {
    const SIDE: usize = 96;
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

fn bytes_in_use(device: &Device) -> Result<usize, Breach> {
    settle(device)?;
    device
        .counters()
        .bytes_in_use
        .ok_or(Breach::Unsupported("the backend does not count its memory"))
}

fn memory_is_returned(device: &Device) -> Result<(), Breach> {
    const LENGTH: usize = 1 << 15;
    let mut growth = 0;
    // A first round may fill caches, and other tests may be using the device. A leak shows in all.
    for _ in 0..5 {
        let before = bytes_in_use(device)?;
        let ones = vector(LENGTH, |_| 1, device)?;
        KERNELS
            .iter()
            .try_for_each(|(op, work)| expect(op, &work(&ones)?, |_| 1))?;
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
