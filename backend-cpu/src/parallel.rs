//! Worker threads that stay awake between ops and sleep when idle.
//!
//! A decode step is hundreds of ops of a few microseconds each, less than waking a thread costs.
//! Tasks are claimed from a counter and the caller works too, so a worker that has lost its core
//! holds up only the task it is in.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tensorjack::{CoreError, Result};

const MAX_THREADS: usize = 1024;
const STAY_AWAKE: Duration = Duration::from_micros(500);
/// Spins before each offer of the core to another thread.
const SPINS: usize = 1500;

/// 0 until `set_threads` is called.
static THREADS: AtomicUsize = AtomicUsize::new(0);
/// Held by the caller whose job the workers serve. Other callers work alone.
static WORKERS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
static POSTED: Line<Posted> = Line(Posted {
    job: AtomicPtr::new(std::ptr::null_mut()),
    count: AtomicUsize::new(0),
});
/// Workers that may be holding the posted job.
static INSIDE: Line<AtomicUsize> = Line(AtomicUsize::new(0));
static ASLEEP: Line<AtomicUsize> = Line(AtomicUsize::new(0));

/// Keeps a value off its neighbours' cache lines.
#[repr(align(128))]
struct Line<T>(T);

struct Posted {
    job: AtomicPtr<Job<'static>>,
    count: AtomicUsize,
}

struct Job<'a> {
    next: AtomicUsize,
    tasks: usize,
    work: &'a (dyn Fn(&mut Tasks<'_>) -> Result<()> + Sync),
    error: Mutex<Option<CoreError>>,
    failed: AtomicBool,
}

/// The tasks that one thread claims.
pub(crate) struct Tasks<'a> {
    next: &'a AtomicUsize,
    count: usize,
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        Some(self.next.fetch_add(1, Relaxed)).filter(|&task| task < self.count)
    }
}

impl Job<'_> {
    fn serve(&self) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            (self.work)(&mut Tasks {
                next: &self.next,
                count: self.tasks,
            })
        }));
        if let Err(error) =
            outcome.unwrap_or_else(|_| Err(CoreError::kernel("a CPU kernel panicked")))
        {
            self.error
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .get_or_insert(error);
            self.failed.store(true, SeqCst);
        }
    }
}

/// Sets how many threads the CPU backend computes on, the caller's included. The default is one
/// for each core that the process may use. Results do not depend on it.
pub fn set_threads(count: usize) -> Result<()> {
    if !(1..=MAX_THREADS).contains(&count) {
        return Err(CoreError::invalid_config(format!(
            "threads must be from 1 to {MAX_THREADS}, got {count}"
        )));
    }
    THREADS.store(count, Relaxed);
    Ok(())
}

/// How many threads the CPU backend computes on. See [`set_threads`].
pub fn threads() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    match THREADS.load(Relaxed) {
        0 => *CORES.get_or_init(|| thread::available_parallelism().map_or(1, usize::from)),
        count => count,
    }
}

/// Calls `work` once on each thread that joins in. Together they claim each of `0..tasks` once.
pub(crate) fn run(
    tasks: usize,
    work: &(dyn Fn(&mut Tasks<'_>) -> Result<()> + Sync),
) -> Result<()> {
    let helpers = if tasks > 1 { threads() - 1 } else { 0 };
    let Some(mut workers) = (helpers > 0).then(|| WORKERS.try_lock().ok()).flatten() else {
        return work(&mut Tasks {
            next: &AtomicUsize::new(0),
            count: tasks,
        });
    };
    while workers.len() < helpers {
        let index = workers.len();
        let spawned = thread::Builder::new()
            .name(format!("tensorjack-{index}"))
            .spawn(move || work_forever(index));
        let cannot_start = |error| {
            CoreError::oom(format!("cannot start {} CPU threads", helpers + 1)).with_source(error)
        };
        workers.push(spawned.map_err(cannot_start)?.thread().clone());
    }
    let job = Job {
        next: AtomicUsize::new(0),
        tasks,
        work,
        error: Mutex::new(None),
        failed: AtomicBool::new(false),
    };
    POSTED
        .0
        .job
        .store((&raw const job).cast_mut().cast(), SeqCst);
    POSTED.0.count.fetch_add(1, SeqCst);
    if ASLEEP.0.load(SeqCst) > 0 {
        workers
            .iter()
            .take(helpers.min(tasks - 1))
            .for_each(Thread::unpark);
    }
    job.serve();
    POSTED.0.job.store(std::ptr::null_mut(), SeqCst);
    while !spin_until(|| INSIDE.0.load(SeqCst) == 0) {
        thread::yield_now();
    }
    let failed = job.failed.load(SeqCst);
    failed
        .then(|| job.error.lock().ok()?.take())
        .flatten()
        .map_or(Ok(()), Err)
}

fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        done() || {
            std::hint::spin_loop();
            false
        }
    })
}

fn work_forever(index: usize) {
    let mut seen = 0;
    loop {
        let wanted = || index + 1 < threads();
        let posted = || POSTED.0.count.load(SeqCst) != seen && wanted();
        let mut idle_since = None;
        while !spin_until(posted) {
            if idle_since.get_or_insert_with(Instant::now).elapsed() < STAY_AWAKE {
                thread::yield_now();
                continue;
            }
            ASLEEP.0.fetch_add(1, SeqCst);
            if !posted() {
                thread::park();
            }
            ASLEEP.0.fetch_sub(1, SeqCst);
        }
        seen = POSTED.0.count.load(SeqCst);
        INSIDE.0.fetch_add(1, SeqCst);
        // SAFETY: `run` clears the pointer and then waits for `INSIDE` to reach 0 before its job
        // goes out of scope, and `serve` never unwinds. This thread counted itself in first, so
        // either it reads null or the job outlives this call.
        if let Some(job) = unsafe { POSTED.0.job.load(SeqCst).as_ref() } {
            job.serve();
        }
        INSIDE.0.fetch_sub(1, SeqCst);
    }
}

/// Calls `work` with each chunk of `out` and its start. `state` is made once a thread, for scratch.
#[inline]
pub(crate) fn chunks<T: Send, State: Default>(
    out: &mut [T],
    chunk_len: usize,
    work: impl Fn(&mut State, usize, &mut [T]) -> Result<()> + Sync,
) -> Result<()> {
    let len = out.len();
    if len <= chunk_len {
        return work(&mut State::default(), 0, out);
    }
    let shared = Disjoint::new(out);
    run(len.div_ceil(chunk_len), &|tasks| {
        let mut state = State::default();
        for start in tasks.map(|task| task * chunk_len) {
            // SAFETY: each task is claimed once, and the chunks of two tasks do not overlap.
            work(&mut state, start, unsafe {
                shared.slice(start, chunk_len.min(len - start))
            })?;
        }
        Ok(())
    })
}

/// A slice of which several threads write different parts.
#[derive(Clone, Copy)]
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for a `&mut [T]`, and `slice` makes callers keep threads apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self {
            start: slice.as_mut_ptr(),
            len: slice.len(),
            borrow: PhantomData,
        }
    }

    /// # Safety
    /// No other reference to this range may be in use while the result is.
    #[inline(always)]
    pub(crate) unsafe fn slice(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range is in bounds, and the caller vouches that it is not aliased.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
