//! The in-order command queue, its fences, and the faults that its commands raise.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tensorjack::{CoreError, Result};

use super::bug::Bug;

/// The commands that may wait before the host is held back.
const DEPTH: usize = 4096;
/// The longest that the driver lets the host sleep on a fence.
const TIMEOUT: Duration = Duration::from_secs(1);

/// A command's position in the queue, from 1.
pub type Fence = u64;
type Command = Box<dyn FnOnce() + Send>;

/// Locks through poison, since a kernel's panic is already reported as a fault.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
struct Progress {
    completed: Mutex<Fence>,
    advanced: Condvar,
    closing: AtomicBool,
}

impl Progress {
    fn wait(&self, fence: Fence) {
        drop(
            self.advanced
                .wait_while(lock(&self.completed), |it| *it < fence),
        );
    }
}

pub struct Queue {
    submitted: Mutex<(Fence, Option<SyncSender<Command>>)>,
    /// The fence that the latest drain waits for.
    awaited: Mutex<Fence>,
    progress: Arc<Progress>,
    worker: Option<JoinHandle<()>>,
}

impl Queue {
    pub fn new() -> Self {
        let (sender, commands) = sync_channel::<Command>(DEPTH);
        let progress = Arc::new(Progress::default());
        let shared = progress.clone();
        let worker = thread::spawn(move || {
            for command in commands {
                if !shared.closing.load(SeqCst) {
                    command();
                }
                *lock(&shared.completed) += 1;
                shared.advanced.notify_all();
            }
        });
        Self {
            submitted: Mutex::new((0, Some(sender))),
            awaited: Mutex::default(),
            progress,
            worker: Some(worker),
        }
    }

    pub fn submit(&self, command: impl FnOnce() + Send + 'static) -> Result<Fence> {
        let (last, sender) = &mut *lock(&self.submitted);
        let sent = sender
            .as_ref()
            .and_then(|it| it.send(Box::new(command)).ok());
        sent.ok_or_else(|| CoreError::kernel("the device is lost"))?;
        *last += 1;
        Ok(*last)
    }

    pub fn has_passed(&self, fence: Fence) -> bool {
        *lock(&self.progress.completed) >= fence
    }

    pub fn wait(&self, fence: Fence) {
        self.progress.wait(fence);
    }

    /// A wait for `fence` that another queue can run.
    pub fn event(&self, fence: Fence) -> impl FnOnce() + Send + use<> {
        let progress = self.progress.clone();
        move || progress.wait(fence)
    }

    /// Waits through the driver, which wakes the host at each timeout.
    pub fn sleep_until(&self, fence: Fence, bug: Option<Bug>) {
        let Progress {
            completed,
            advanced,
            ..
        } = &*self.progress;
        while !self.has_passed(fence) {
            drop(advanced.wait_timeout_while(lock(completed), TIMEOUT, |it| *it < fence));
            if bug == Some(Bug::FenceTimeoutIgnored) {
                break;
            }
        }
    }

    pub fn drain(&self, bug: Option<Bug>) {
        let last = lock(&self.submitted).0;
        let mut awaited = lock(&self.awaited);
        if bug != Some(Bug::SynchronizeJoinsEarlier) || self.has_passed(*awaited) {
            *awaited = last;
        }
        let fence = *awaited;
        drop(awaited);
        self.sleep_until(fence, bug);
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // Nobody is left to read the results of what is still queued.
        self.progress.closing.store(true, SeqCst);
        lock(&self.submitted).1 = None;
        drop(self.worker.take().map(JoinHandle::join));
    }
}

/// A kernel's failure, shared by every value that depends on it.
pub struct Fault {
    error: CoreError,
    reported: AtomicBool,
}

impl Fault {
    pub fn report(&self) -> CoreError {
        self.reported.store(true, SeqCst);
        self.error.clone()
    }
}

/// The faults since the last `synchronize`.
#[derive(Default)]
pub struct FaultLog(Mutex<Vec<Arc<Fault>>>);

impl FaultLog {
    pub fn raise(&self, error: CoreError) -> Arc<Fault> {
        let fault = Arc::new(Fault {
            error,
            reported: AtomicBool::new(false),
        });
        lock(&self.0).push(fault.clone());
        fault
    }

    /// Empties the log, and gives the first fault that no download has reported.
    pub fn take(&self) -> Result<()> {
        let faults = std::mem::take(&mut *lock(&self.0));
        let first = faults.iter().find(|fault| !fault.reported.load(SeqCst));
        first.map_or(Ok(()), |fault| Err(fault.report()))
    }
}
