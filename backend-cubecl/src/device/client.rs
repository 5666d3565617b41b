//! A CubeCL client with its runtime type erased and its hidden failures made into errors.
//!
//! CubeCL runs calls on a thread of its own. It drops panics there, keeps launch errors until a
//! flush, and lets reads succeed regardless. So whatever can fail for a reason of its own (an
//! allocation, or a kernel's first launch) runs with the device held and is checked at once.
//! A flush, a read and a wait each report a kept error only once, so none of them may drop one.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;

use cubecl::bytes::Bytes;
use cubecl::future::block_on;
use cubecl::prelude::{ComputeClient, CubeCount, KernelTask, Runtime};
use cubecl::server::{Handle, KernelArguments, ServerError};
use cubecl::stream_id::StreamId;
use cubecl::{MemoryAllocationMode, MemoryUsage};
use tensorjack::backend::Pending;
use tensorjack::{CoreError, Result};

use super::launch::Task;
use super::lock;

/// CubeCL keeps a host copy of each upload until a flush, which loading a model would never cause.
const MOST_UNFLUSHED: usize = 64 << 20;
/// From this size a buffer gets an allocation of its own. CubeCL's pages can be gigabytes, mostly unused.
const SMALLEST_UNPAGED: usize = 4 << 20;
/// CubeCL keeps freed memory until it is told not to. It may keep this much, or as much as is in use.
const SPARE_ALLOWANCE: usize = 256 << 20;

/// A browser's thread must return to its event loop before any result can arrive.
pub(crate) const CAN_BLOCK: bool = cfg!(not(target_family = "wasm"));

/// Where a driver's error callback leaves what it is told, for the backend to report.
#[derive(Debug, Clone, Default)]
pub struct Faults(Arc<Mutex<Option<String>>>);

impl Faults {
    /// Records a failure. Of several, the first is reported.
    pub fn record(&self, message: impl Into<String>) {
        lock(&self.0).get_or_insert_with(|| message.into());
    }

    fn take(&self) -> Option<String> {
        lock(&self.0).take()
    }
}

/// One kernel launch.
pub(crate) struct Dispatch {
    pub(crate) task: Task,
    pub(crate) count: CubeCount,
    pub(crate) arguments: KernelArguments,
}

pub(crate) trait Client: Send + Sync {
    fn allocate(&self, bytes: usize) -> Result<Handle>;
    fn upload(&self, bytes: &[u8]) -> Result<Handle>;
    /// Compiles a kernel and launches it.
    fn launch_first(&self, dispatch: Dispatch) -> Result<()>;
    /// Launches a kernel that has run before, without waiting.
    fn launch_again(&self, dispatch: Dispatch);
    fn read(&self, handles: Vec<Handle>) -> Result<Vec<Bytes>>;
    fn wait(&self) -> Result<()>;
    fn read_async(&self, handles: Vec<Handle>) -> Pending<'_, Result<Vec<Bytes>>>;
    fn wait_async(&self) -> Pending<'_, Result<()>>;
    /// Gives unused memory back to the driver.
    fn trim(&self);
}

pub(crate) struct Guarded<R: Runtime> {
    client: ComputeClient<R>,
    faults: Faults,
    /// A failure that belongs to no one call, after which no data can be trusted.
    lost: OnceLock<String>,
    /// Held from a read's start until its failure is in `lost`, or another read could overtake it.
    finishing: Mutex<()>,
    unflushed_bytes: AtomicUsize,
    /// Allocated since spare memory was last counted.
    uncounted_bytes: AtomicUsize,
}

impl<R: Runtime> Guarded<R> {
    pub(crate) fn new(mut client: ComputeClient<R>, faults: Faults) -> Self {
        // SAFETY: every thread then submits to one stream, in the order of its calls, which is
        // stricter than the stream for each thread that CubeCL would otherwise keep in step.
        unsafe { client.set_stream(StreamId { value: 0 }) };
        Self {
            client,
            faults,
            lost: OnceLock::new(),
            finishing: Mutex::default(),
            unflushed_bytes: AtomicUsize::new(0),
            uncounted_bytes: AtomicUsize::new(0),
        }
    }

    pub(crate) fn inner(&self) -> &ComputeClient<R> {
        &self.client
    }

    fn lose(&self, cause: String) -> CoreError {
        let cause = self.lost.get_or_init(|| cause);
        CoreError::kernel(format!("the device failed, and its data is lost: {cause}"))
    }

    /// Only for the device's thread, where no call can be between a fault and its `take`.
    fn check_health(&self) -> Result<()> {
        match self.faults.take().or_else(|| self.lost.get().cloned()) {
            Some(cause) => Err(self.lose(cause)),
            None => Ok(()),
        }
    }

    /// Flushes on behalf of earlier calls, whose results are spoiled if it fails.
    fn settle(&self) -> Result<()> {
        contained(|| self.client.flush()).map_err(|cause| self.lose(cause))
    }

    /// Runs `call` with the device held and healthy.
    fn held<T: Send + 'static>(&self, call: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let held = self
            .client
            .exclusive(|| self.check_health().and_then(|()| call()));
        held.map_err(|error| self.lose(describe(&error)))?
    }

    /// Only for a held device. Blames `call` for what goes wrong, unless the device itself has failed.
    fn attempt<T>(
        &self,
        call: impl FnOnce() -> Result<T, ServerError>,
        to_error: impl FnOnce(String) -> CoreError,
    ) -> Result<T> {
        let result = contained(call);
        let cause = match (self.faults.take(), result) {
            (None, Ok(value)) => return Ok(value),
            (Some(cause), _) | (None, Err(cause)) => cause,
        };
        // CubeCL keeps a page that the driver refused, and would hand it out again.
        let health = contained(|| {
            self.client.memory_cleanup();
            match CAN_BLOCK {
                true => block_on(self.client.sync()),
                false => self.client.flush(),
            }
        });
        self.faults.take();
        Err(health.map_or_else(|cause| self.lose(cause), |()| to_error(cause)))
    }

    /// Runs `call`, which launches and flushes, so that whatever that reports is its doing.
    pub(crate) fn alone<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> Result<T, ServerError> + Send,
        to_error: impl FnOnce(String) -> CoreError + Send,
    ) -> Result<T> {
        self.held(|| self.settle().and_then(|()| self.attempt(call, to_error)))
    }

    fn finish<T>(&self, call: impl FnOnce() -> Result<T, ServerError>) -> Result<T> {
        if !CAN_BLOCK {
            return Err(CoreError::not_implemented(
                "waiting for a GPU in a browser; await `to_vec_async`, `to_bytes_async` or `synchronize_async`",
            ));
        }
        let _finishing = lock(&self.finishing);
        let value = contained(call).map_err(|cause| self.lose(cause))?;
        self.vouch_for(value)
    }

    /// No lock can be held while a future waits, so a flush takes the kept errors first.
    async fn finish_async<T, F>(&self, call: impl FnOnce() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, ServerError>>,
    {
        let mut work = pin!({
            let _finishing = lock(&self.finishing);
            self.settle()?;
            contained(|| Ok(call())).map_err(|cause| self.lose(cause))?
        });
        let outcome = poll_fn(
            |context| match contained(|| Ok(work.as_mut().poll(context))) {
                Ok(progress) => progress.map_err(|error| describe(&error)),
                Err(panic) => Poll::Ready(Err(panic)),
            },
        );
        self.vouch_for(outcome.await.map_err(|cause| self.lose(cause))?)
    }

    fn vouch_for<T>(&self, value: T) -> Result<T> {
        if self.lost.get().is_some() || lock(&self.faults.0).is_some() {
            self.held(|| Ok(()))?;
        }
        Ok(value)
    }

    /// Only for a held device. Runs `create`, which makes a buffer of `bytes`.
    fn reserve(&self, bytes: usize, create: impl FnOnce() -> Handle) -> Result<Handle> {
        let set_mode = |mode| {
            if bytes >= SMALLEST_UNPAGED {
                // SAFETY: the mode leaks memory unless it is cleaned up, as `release_spare` does.
                unsafe { self.client.allocation_mode(mode) }
            }
        };
        let reserve = || {
            if passes(&self.uncounted_bytes, bytes, SPARE_ALLOWANCE) {
                self.release_spare();
            }
            set_mode(MemoryAllocationMode::Persistent);
            let handle = catch_unwind(AssertUnwindSafe(create));
            set_mode(MemoryAllocationMode::Auto);
            let handle = handle.unwrap_or_else(|panic| resume_unwind(panic));
            self.client.get_resource(handle.clone()).map(|_| handle)
        };
        self.attempt(reserve, |cause| refused(bytes, &cause))
    }

    fn release_spare(&self) {
        let is_too_much = |usage: MemoryUsage| {
            usage.bytes_reserved
                > usage.bytes_in_use + usage.bytes_in_use.max(SPARE_ALLOWANCE as u64)
        };
        if self.client.memory_usage().is_ok_and(is_too_much) {
            self.client.memory_cleanup();
        }
    }
}

/// Adds to a count that only the device's thread changes, and restarts it if it reaches `limit`.
fn passes(count: &AtomicUsize, bytes: usize, limit: usize) -> bool {
    let sum = count.load(Relaxed).saturating_add(bytes);
    count.store(if sum < limit { sum } else { 0 }, Relaxed);
    sum >= limit
}

impl<R: Runtime> Client for Guarded<R> {
    fn allocate(&self, bytes: usize) -> Result<Handle> {
        self.held(|| self.reserve(bytes, || self.client.empty(bytes)))
    }

    fn upload(&self, bytes: &[u8]) -> Result<Handle> {
        self.held(|| {
            let handle = self.reserve(bytes.len(), || self.client.create_from_slice(bytes))?;
            if passes(&self.unflushed_bytes, bytes.len(), MOST_UNFLUSHED) {
                self.settle()?;
            }
            Ok(handle)
        })
    }

    fn launch_first(&self, dispatch: Dispatch) -> Result<()> {
        let name = dispatch.task.label();
        let launch = || {
            self.launch_again(dispatch);
            self.client.flush()
        };
        self.alone(launch, |cause| {
            CoreError::kernel(format!("{name} did not compile or launch: {cause}"))
        })
    }

    fn launch_again(
        &self,
        Dispatch {
            task,
            count,
            arguments,
        }: Dispatch,
    ) {
        let checks_bounds = task.checks_bounds();
        let kernel = Box::new(KernelTask::<R::Compiler, Task>::new(task));
        if checks_bounds {
            self.client.launch(kernel, count, arguments);
        } else {
            // SAFETY: only this crate's kernels go unchecked. They stay inside their operands'
            // layouts, which `View::new` checks against the buffers, and test each index they load.
            unsafe { self.client.launch_unchecked(kernel, count, arguments) };
        }
    }

    fn read(&self, handles: Vec<Handle>) -> Result<Vec<Bytes>> {
        self.finish(|| block_on(self.client.read_async(handles)))
    }

    fn wait(&self) -> Result<()> {
        self.finish(|| block_on(self.client.sync()))
    }

    fn read_async(&self, handles: Vec<Handle>) -> Pending<'_, Result<Vec<Bytes>>> {
        Box::pin(self.finish_async(|| self.client.read_async(handles)))
    }

    fn wait_async(&self) -> Pending<'_, Result<()>> {
        Box::pin(self.finish_async(|| self.client.sync()))
    }

    fn trim(&self) {
        self.client.memory_cleanup();
    }
}

fn refused(bytes: usize, cause: &str) -> CoreError {
    let message = format!("the device refused {bytes} bytes");
    // When memory is full some runtimes panic twice, and the message that reaches us says nothing of memory.
    CoreError::oom(if cause.contains("submitting a task") {
        message
    } else {
        format!("{message}: {cause}")
    })
}

fn contained<T>(call: impl FnOnce() -> Result<T, ServerError>) -> Result<T, String> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|error| describe(&error)),
        Err(panic) => Err(panic_message(&*panic)),
    }
}

pub(crate) fn panic_message(panic: &(dyn Any + Send)) -> String {
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("a panic with no message").to_owned()
}

/// CubeCL's message, without the backtrace and the kernel's source that it appends.
fn describe(error: &ServerError) -> String {
    if let ServerError::ServerUnhealthy { errors, .. } = error
        && let Some(first) = errors.first()
    {
        return describe(first);
    }
    let text = error.to_string();
    let lines = text.lines().map(str::trim);
    let message =
        lines.take_while(|line| !line.starts_with("Backtrace") && !line.starts_with("[Source]"));
    let cause: Vec<_> = message.collect();
    let start = cause
        .iter()
        .rposition(|&line| line == "Caused by:")
        .map_or(0, |at| at + 1);
    cause[start..].join(" ").trim().to_owned()
}
