//! Worker threads that stay awake between ops and sleep when idle.
//!
//! A decode step is hundreds of ops of a few microseconds each, less than waking a thread costs.
//! Tasks are claimed from counters and the caller works too, so a worker that has lost its core
//! holds up only the task it is in.
//!
//! So that it scales, nothing is written by every thread. At most a few threads share a counter, each
//! worker has its own flags, and sleeping workers wake one another as a tree.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tensorjack::{CoreError, Result};

const MAX_THREADS: usize = 1024;
const STAY_AWAKE: Duration = Duration::from_micros(500);
/// Spins before each offer of the core to another thread.
const SPINS: usize = 1500;
/// Each thread starts on its own counter of tasks, up to this many.
const MOST_COUNTERS: usize = 16;
/// Workers that each thread wakes.
const FAN_OUT: usize = 4;

/// 0 until `set_threads` is called.
static THREADS: AtomicUsize = AtomicUsize::new(0);
/// How many workers there are. Held by the caller whose job they serve. Other callers work alone.
static STARTED: Mutex<usize> = Mutex::new(0);
static WORKERS: [OnceLock<Box<Worker>>; MAX_THREADS] = [const { OnceLock::new() }; MAX_THREADS];
static POSTED: Line<Posted> = Line(Posted {
    job: AtomicPtr::new(std::ptr::null_mut()),
    count: AtomicUsize::new(0),
    helpers: AtomicUsize::new(0),
});

/// Keeps a value off its neighbours' cache lines.
#[repr(align(128))]
struct Line<T>(T);

struct Posted {
    job: AtomicPtr<Job<'static>>,
    count: AtomicUsize,
    /// How many workers the last job wanted. The others keep out of it, and go to sleep.
    helpers: AtomicUsize,
}

struct Worker {
    thread: Thread,
    /// Whether it may be holding the posted job.
    inside: Line<AtomicBool>,
    asleep: Line<AtomicBool>,
}

struct Job<'a> {
    /// Each gives out a run of neighbouring tasks, so that a thread keeps to its own part of memory.
    counters: SmallVec<[Line<AtomicUsize>; 4]>,
    tasks: usize,
    work: &'a (dyn Fn(&mut Tasks<'_>) -> Result<()> + Sync),
    error: Mutex<Option<CoreError>>,
    failed: AtomicBool,
}

/// The tasks that one thread claims: those of its own counter, and then what is left of the others'.
pub(crate) struct Tasks<'a> {
    counters: &'a [Line<AtomicUsize>],
    count: usize,
    current: usize,
    exhausted: usize,
}

impl<'a> Tasks<'a> {
    fn new(counters: &'a [Line<AtomicUsize>], count: usize, thread: usize) -> Self {
        Self {
            counters,
            count,
            current: thread % counters.len(),
            exhausted: 0,
        }
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let runs = self.counters.len();
        while self.exhausted < runs {
            let counter = &self.counters[self.current].0;
            let end = run_start(self.current + 1, runs, self.count);
            // Looking at another's counter first spares it a write when nothing is left.
            if self.exhausted == 0 || counter.load(Relaxed) < end {
                let task = counter.fetch_add(1, Relaxed);
                if task < end {
                    return Some(task);
                }
            }
            (self.current, self.exhausted) = ((self.current + 1) % runs, self.exhausted + 1);
        }
        None
    }
}

fn run_start(run: usize, runs: usize, tasks: usize) -> usize {
    run * (tasks / runs) + run.min(tasks % runs)
}

fn counters(runs: usize, tasks: usize) -> impl Iterator<Item = Line<AtomicUsize>> {
    (0..runs).map(move |run| Line(AtomicUsize::new(run_start(run, runs, tasks))))
}

/// Runs a kernel, and gives the error that it unwinds with, if it does.
#[inline]
pub(crate) fn caught<T>(kernel: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(kernel)).unwrap_or_else(|payload| {
        let panicked = |_| CoreError::kernel("a CPU kernel panicked");
        Err(payload.downcast().map_or_else(panicked, |error| *error))
    })
}

impl Job<'_> {
    /// The caller is thread 0, and worker `i` is thread `i + 1`.
    fn serve(&self, thread: usize) {
        let tasks = &mut Tasks::new(&self.counters, self.tasks, thread);
        if let Err(error) = caught(|| (self.work)(tasks)) {
            self.error
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .get_or_insert(error);
            self.failed.store(true, SeqCst);
        }
    }
}

/// Sets how many threads the CPU backend computes on, the caller's included. The default is one
/// for each core that the process may use, by its affinity and its cgroup's quota. Results do not depend on it.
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
    let helpers = threads().min(tasks).saturating_sub(1);
    let Some(mut started) = (helpers > 0).then(|| STARTED.try_lock().ok()).flatten() else {
        return work(&mut Tasks::new(&[Line(AtomicUsize::new(0))], tasks, 0));
    };
    while *started < helpers {
        start(*started).map_err(|error| {
            CoreError::oom(format!("cannot start {} CPU threads", helpers + 1)).with_source(error)
        })?;
        *started += 1;
    }
    let job = Job {
        counters: counters((helpers + 1).min(MOST_COUNTERS), tasks).collect(),
        tasks,
        work,
        error: Mutex::new(None),
        failed: AtomicBool::new(false),
    };
    POSTED.0.helpers.store(helpers, Relaxed);
    POSTED
        .0
        .job
        .store((&raw const job).cast_mut().cast(), SeqCst);
    POSTED.0.count.fetch_add(1, SeqCst);
    wake_children(0, helpers);
    job.serve(0);
    POSTED.0.job.store(std::ptr::null_mut(), SeqCst);
    // A worker that an earlier job called late may be in this one, so every worker is checked.
    for worker in WORKERS[..*started].iter().filter_map(OnceLock::get) {
        while !spin_until(|| !worker.inside.0.load(SeqCst)) {
            thread::yield_now();
        }
    }
    let failed = job.failed.load(SeqCst);
    failed
        .then(|| job.error.lock().ok()?.take())
        .flatten()
        .map_or(Ok(()), Err)
}

fn start(index: usize) -> std::io::Result<()> {
    let handle = thread::Builder::new()
        .name(format!("tensorjack-{index}"))
        .spawn(move || work_forever(index))?;
    WORKERS[index].get_or_init(|| {
        Box::new(Worker {
            thread: handle.thread().clone(),
            inside: Line(AtomicBool::new(false)),
            asleep: Line(AtomicBool::new(false)),
        })
    });
    Ok(())
}

/// Wakes those of the first `helpers` workers that `thread` is the parent of.
fn wake_children(thread: usize, helpers: usize) {
    let children = WORKERS[..helpers]
        .iter()
        .skip(thread * FAN_OUT)
        .take(FAN_OUT);
    for worker in children.filter_map(OnceLock::get) {
        if worker.asleep.0.load(SeqCst) {
            worker.thread.unpark();
        }
    }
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
    let (worker, mut seen) = (WORKERS[index].wait(), 0);
    loop {
        let helpers = || POSTED.0.helpers.load(Relaxed);
        let posted = || POSTED.0.count.load(SeqCst) != seen && index < helpers();
        let mut idle_since = None;
        while !spin_until(posted) {
            if idle_since.get_or_insert_with(Instant::now).elapsed() < STAY_AWAKE {
                thread::yield_now();
                continue;
            }
            worker.asleep.0.store(true, SeqCst);
            if !posted() {
                thread::park();
            }
            worker.asleep.0.store(false, SeqCst);
        }
        seen = POSTED.0.count.load(SeqCst);
        wake_children(index + 1, helpers());
        worker.inside.0.store(true, SeqCst);
        // SAFETY: `run` clears the pointer and then waits for each `inside` to be false before its
        // job goes out of scope, and `serve` never unwinds. This thread set its flag first, so
        // either it reads null or the job outlives this call.
        if let Some(job) = unsafe { POSTED.0.job.load(SeqCst).as_ref() } {
            job.serve(index + 1);
        }
        worker.inside.0.store(false, SeqCst);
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

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    /// Waits for `done`, which fails the test rather than hanging it.
    fn wait(done: impl Fn() -> bool) -> Result<()> {
        let start = Instant::now();
        while !done() {
            assert!(start.elapsed() < Duration::from_secs(120));
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    #[test]
    fn every_counter_is_drained_from_any_thread() {
        for (tasks, thread) in [(0, 0), (3, 9), (64, 63), (101, 20)] {
            let counters: Vec<_> = counters(16, tasks).collect();
            let mut claimed: Vec<_> = Tasks::new(&counters, tasks, thread).collect();
            claimed.sort_unstable();
            assert_eq!(claimed, Vec::from_iter(0..tasks));
        }
    }

    #[test]
    fn two_callers_are_in_their_jobs_at_once() {
        let (arrived, ready) = ([const { AtomicBool::new(false) }; 2], Barrier::new(2));
        let call = |own: usize| {
            ready.wait();
            run(8, &|_| {
                arrived[own].store(true, SeqCst);
                wait(|| arrived[1 - own].load(SeqCst))
            })
        };
        thread::scope(|scope| {
            let other = scope.spawn(|| call(1));
            call(0).unwrap();
            other.join().unwrap().unwrap();
        });
    }

    #[test]
    fn sixty_four_threads_all_wake_and_join_in() {
        let (usual, mut rounds) = (threads(), 0);
        set_threads(64).unwrap();
        while rounds < 2 {
            thread::sleep(20 * STAY_AWAKE);
            let joined = AtomicUsize::new(0);
            let outcome = run(64, &|tasks| {
                // Another test has the workers if there is one counter.
                if tasks.counters.len() == 1 {
                    return Ok(());
                }
                joined.fetch_add(1, SeqCst);
                wait(|| joined.load(SeqCst) >= 64)
            });
            outcome.unwrap();
            rounds += usize::from(joined.load(SeqCst) > 0);
        }
        set_threads(usual).unwrap();
    }
}
