//! Making batches ahead on threads, and handing them over in order.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use tensorjack::{CoreError, Result};

const JOBS_A_THREAD: usize = 2;

pub struct Job {
    pub indices: Vec<usize>,
    pub seed: u64,
}

pub type Make<B> = Arc<dyn Fn(Job) -> Result<B> + Send + Sync>;
type Jobs = Box<dyn Iterator<Item = Job> + Send>;

struct Worker<B> {
    jobs: Sender<Job>,
    results: Receiver<thread::Result<Result<B>>>,
    thread: JoinHandle<()>,
}

pub struct Prefetch<B> {
    jobs: Jobs,
    make: Make<B>,
    workers: Vec<Worker<B>>,
    /// The worker of each job that is under way, oldest first.
    turns: VecDeque<usize>,
}

impl<B: Send + 'static> Prefetch<B> {
    pub fn start(jobs: Jobs, make: Make<B>, threads: usize) -> Result<Self> {
        let mut this = Self {
            jobs,
            make,
            workers: Vec::new(),
            turns: VecDeque::new(),
        };
        for _ in 0..threads {
            let ((jobs, inbox), (outbox, results), make) =
                (channel(), channel(), this.make.clone());
            let work = move || {
                let mut made = inbox
                    .iter()
                    .map(|job| catch_unwind(AssertUnwindSafe(|| make(job))));
                // Sending fails only when nobody wants the rest.
                let _ = made.try_for_each(|batch| outbox.send(batch));
            };
            let thread = thread::Builder::new()
                .name("tensorjack-loader".into())
                .spawn(work);
            let thread = thread.map_err(|error| {
                CoreError::io(format!("cannot start a loader's thread: {error}"))
            })?;
            this.workers.push(Worker {
                jobs,
                results,
                thread,
            });
        }
        (0..threads * JOBS_A_THREAD).for_each(|job| this.assign(job % threads));
        Ok(this)
    }
}

impl<B> Prefetch<B> {
    fn assign(&mut self, worker: usize) {
        if let Some(job) = self.jobs.next() {
            self.workers[worker]
                .jobs
                .send(job)
                .expect("a worker outlives its channels");
            self.turns.push_back(worker);
        }
    }

    pub fn next(&mut self) -> Option<Result<B>> {
        if self.workers.is_empty() {
            return self.jobs.next().map(&*self.make);
        }
        let worker = self.turns.pop_front()?;
        let batch = self.workers[worker]
            .results
            .recv()
            .expect("a worker outlives its channels");
        self.assign(worker);
        // The caller's own panic reaches it as it would with no threads.
        Some(batch.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

impl<B> Drop for Prefetch<B> {
    fn drop(&mut self) {
        let threads: Vec<_> = self.workers.drain(..).map(|worker| worker.thread).collect();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}
