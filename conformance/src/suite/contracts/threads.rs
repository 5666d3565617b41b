//! Several threads on one device.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use tensorjack::{DType, Device, Result, Tensor};
use web_time::Instant;

use super::checks::{
    Breach, KERNELS, Work, every_op, expect, expect_right, needs_threads, resident, vector,
};
use super::errors::{bad_lookup, expect_error, is_bad_index, settle};
use super::queue::SlowWork;
use crate::case::run::attempt;

/// A `synchronize` that begins during another's must wait for what was queued in between.
pub(super) fn threads_wait_for_their_work(device: &Device) -> Result<(), Breach> {
    needs_threads()?;
    let (slow, table) = (SlowWork::new(device)?, vector(9, |i| i, device)?);
    for _ in 0..4 {
        let _first = [slow.start()?, slow.start()?];
        let (reports, _held) = thread::scope(|scope| {
            let other = scope.spawn(|| attempt(|| Ok(device.synchronize())));
            thread::sleep(SlowWork::TIME / 4);
            let held = slow.one().and_then(|one| bad_lookup(&table.mul(&one)?));
            let own = held.clone().and_then(|_| device.synchronize());
            // The failure goes to whichever thread asks first.
            (
                other.join().map(|other| other.map(|other| own.and(other))),
                held,
            )
        });
        let Ok(Ok(report)) = reports else {
            return Err(Breach::Broken("a thread panicked".into()));
        };
        expect_error(
            "synchronizing after a failed lookup, beside another thread,",
            report,
            is_bad_index,
        )?;
        settle(device)?;
    }
    Ok(())
}

pub(super) fn joined(
    thread: thread::ScopedJoinHandle<'_, Result<(), Breach>>,
) -> Result<(), Breach> {
    let panicked = |_| Err(Breach::Broken("a thread panicked".into()));
    thread.join().unwrap_or_else(panicked)
}

/// Threads run the same op at the same time, each on values of its own.
pub(super) fn threads_run_every_op(device: &Device) -> Result<(), Breach> {
    const THREADS: usize = 4;
    needs_threads()?;
    let turn = std::sync::Barrier::new(THREADS);
    let work = |thread: usize| {
        let mut outcome = Ok(());
        // Even after a failure, since the others wait for this thread.
        for case in every_op(&format!("thread-{thread}")) {
            turn.wait();
            let outputs = attempt(|| case.launch(&case.upload(device)?, device));
            outcome = outcome.and(expect_right(&case, outputs, device));
        }
        turn.wait();
        outcome?;
        // Long transfers overlap even on one core.
        for round in 0..12 {
            let length = 200_003 + thread;
            let values = (0..length).map(|i| (i % 1009 + round + 16 * thread) as f32);
            let x = Tensor::from_vec(values.collect(), [length], device)?;
            expect("a transfer beside others", &x.add(1)?, |i| {
                i % 1009 + round + 16 * thread + 1
            })?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|i| scope.spawn(move || work(i))).collect();
        let outcomes: Vec<_> = threads.into_iter().map(joined).collect();
        outcomes.into_iter().collect()
    })
}

/// An attribute that passes through a slot of the device is exposed for nanoseconds, so threads do
/// little but launch.
pub(super) fn threads_keep_their_attributes(device: &Device) -> Result<(), Breach> {
    const THREADS: usize = 4;
    /// It decides only how many are launched, and no verdict.
    const TIME: Duration = Duration::from_millis(200);
    type Launch = fn(&Tensor, usize) -> Result<Tensor>;
    let launches: [(_, Launch); 6] = [
        ("full", |x, n| x.full_like(n + 1)),
        ("an upload", |x, n| {
            Tensor::from_vec(vec![n as f32; 8], [8], x.device())
        }),
        ("mul", |x, n| x.mul(n + 2)),
        ("rand", |x, n| {
            Tensor::rand([8], n as u64, DType::F32, x.device())
        }),
        ("slice_scatter", |x, n| {
            x.slice_scatter(&x.narrow(0, n + 1, 2)?, 0, n)
        }),
        ("rms_norm", |x, n| x.rms_norm(None, n as f64)),
    ];
    needs_threads()?;
    let x = &vector(8, |i| i + 1, device)?;
    for (op, launch) in launches {
        let alone = (0..THREADS).map(|n| launch(x, n)?.to_bytes());
        let (alone, end) = (alone.collect::<Result<Vec<_>>>()?, Instant::now() + TIME);
        let work = |n: usize| loop {
            let results = (0..256).map(|_| launch(x, n)).collect::<Result<Vec<_>>>()?;
            for result in results {
                if result.to_bytes()? != alone[n] {
                    return Err(Breach::Broken(format!(
                        "{op} gave another result beside other threads"
                    )));
                }
            }
            if Instant::now() > end {
                return Ok(());
            }
        };
        let outcomes: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = (0..THREADS).map(|n| scope.spawn(move || work(n))).collect();
            threads.into_iter().map(joined).collect()
        });
        outcomes.into_iter().collect::<Result<(), _>>()?;
    }
    Ok(())
}

/// As from a loader: the thread that made a tensor calls nothing more before another reads it.
pub(super) fn tensors_pass_between_threads(device: &Device) -> Result<(), Breach> {
    needs_threads()?;
    for length in [3, 1031, 40_009] {
        let ones = vector(length, |_| 1, device)?;
        let upload: (_, Work) = ("an upload", |x| {
            Tensor::from_vec(vec![1_f32; x.numel()], x.shape(), x.device())
        });
        let makers = [upload].into_iter().chain(KERNELS.iter().copied());
        for (what, make) in makers.take(if length < 2000 { usize::MAX } else { 3 }) {
            for is_used in [false, true] {
                drop(resident(2, length, 7.0, device)?);
                let made = make(&ones)?;
                let read = || {
                    let x = if is_used {
                        made.maximum(&made)?
                    } else {
                        made.clone()
                    };
                    expect(&format!("{what} from another thread"), &x, |_| 1)
                };
                thread::scope(|scope| joined(scope.spawn(read)))?;
            }
        }
    }
    Ok(())
}

/// Long operands need scratch memory, which other threads must not be given while it is in use.
pub(super) fn scratch_is_not_shared(device: &Device) -> Result<(), Breach> {
    const LENGTH: usize = 8209;
    // These decide only how many are launched, and no verdict. A busy host fits few in the least time.
    const LEAST_TIME: Duration = Duration::from_millis(60);
    const LEAST_LAUNCHES: usize = 16;
    const MOST_TIME: Duration = Duration::from_secs(1);
    needs_threads()?;
    let (ones, is_over) = (vector(LENGTH, |_| 1, device)?, AtomicBool::new(false));
    let allocate = |value: usize| {
        while !is_over.load(Relaxed) {
            let made = [1, 2, 4, 1, 2, 4]
                .map(|times| Tensor::full([times * LENGTH], value, DType::F32, device));
            for x in made {
                expect("a tensor made beside another thread's ops", &x?, |_| value)?;
            }
        }
        Ok(())
    };
    let launch = || {
        for (op, work) in KERNELS {
            let start = Instant::now();
            let has_time = |&done: &usize| {
                let spent = start.elapsed();
                spent < LEAST_TIME || (done < LEAST_LAUNCHES && spent < MOST_TIME)
            };
            for _ in (0..).take_while(has_time) {
                expect(&format!("{op} beside other threads"), &work(&ones)?, |_| 1)?;
            }
        }
        Ok(())
    };
    thread::scope(|scope| {
        let others = [5, 6, 7].map(|value| scope.spawn(move || allocate(value)));
        let launched = joined(scope.spawn(launch));
        is_over.store(true, Relaxed);
        others.map(joined).into_iter().chain([launched]).collect()
    })
}
