//! Bad indices, which a kernel finds long after its op has returned.
//!
//! A launch that loads indices gets a slot in one small buffer, and writes its ticket there if it
//! meets a bad one. Each value carries the checks that it depends on, and the buffer is read along
//! with the value. So an error reaches exactly the values that it spoiled, at no extra wait.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use cubecl::future::block_on;
use cubecl::server::Handle;
use tensorjack::{CoreError, DType, Result};

use super::{Arguments, CAN_BLOCK, Gpu, Memory, lock};

/// Running out makes a launch wait, which a browser cannot.
const SLOTS: usize = if CAN_BLOCK { 1 << 10 } else { 1 << 16 };
/// Bytes in one read. For a larger one, CubeCL would keep a staging buffer as large.
const MOST_READ: usize = 32 << 20;

/// How a call waits for the device. One that blocks gives a future that is ready at once.
#[derive(Clone, Copy)]
pub(crate) enum Waiting {
    Blocks,
    Yields,
}

thread_local! {
    /// Identifies a thread, and tells whether it still runs.
    static THREAD: Arc<()> = Arc::new(());
}

fn this_thread() -> Weak<()> {
    THREAD.try_with(Arc::downgrade).unwrap_or_default()
}

struct Check {
    slot: usize,
    ticket: u32,
    op: Cow<'static, str>,
    bound: usize,
    launcher: Weak<()>,
    failed: OnceLock<bool>,
    reported: AtomicBool,
}

impl Check {
    fn report(&self) -> CoreError {
        self.reported.store(true, Relaxed);
        CoreError::index_out_of_range(&*self.op, None, self.bound)
    }
}

/// The checks that a value depends on and that are not known to have passed.
#[derive(Clone, Default)]
pub(crate) struct PendingChecks(Vec<Arc<Check>>);

impl PendingChecks {
    pub(crate) fn of<'a>(sources: impl IntoIterator<Item = &'a PendingChecks>) -> PendingChecks {
        let all = sources.into_iter().flat_map(|checks| &checks.0);
        let mut open: Vec<_> = all
            .filter(|check| check.failed.get() != Some(&false))
            .cloned()
            .collect();
        open.sort_by_key(|check| check.ticket);
        open.dedup_by_key(|check| check.ticket);
        // One failure settles the matter, and keeps the list from growing.
        if let Some(first) = open
            .iter()
            .position(|check| check.failed.get() == Some(&true))
        {
            open.truncate(first + 1);
        }
        PendingChecks(open)
    }
}

/// Where a launch records a bad index.
pub(crate) struct IndexFlag<'a> {
    flags: &'a Memory,
    check: &'a Check,
}

impl<'a> IndexFlag<'a> {
    pub(crate) fn add_to(&self, arguments: &mut Arguments<'a>) {
        arguments.buffer(self.flags);
        arguments.words([
            self.check.slot as u32,
            self.check.ticket,
            self.check.bound as u32,
        ]);
    }
}

#[derive(Default)]
pub(crate) struct Checks {
    flags: OnceLock<Arc<Memory>>,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    free_slots: Vec<usize>,
    last_ticket: u32,
    /// Launched, and not yet read back.
    open: Vec<Arc<Check>>,
    /// Failed, for `synchronize` to report if no read does.
    failed: Vec<Arc<Check>>,
}

impl Default for Ledger {
    fn default() -> Self {
        Self {
            free_slots: (0..SLOTS).rev().collect(),
            last_ticket: 0,
            open: Vec::new(),
            failed: Vec::new(),
        }
    }
}

impl Gpu {
    fn flags(&self) -> Result<&Memory> {
        if let Some(flags) = self.checks.flags.get() {
            return Ok(flags);
        }
        // No tensor holds this buffer, so it does not count as memory in use.
        let zeros = self.uncounted().upload(&[0; 4 * SLOTS], DType::U32)?;
        Ok(self.checks.flags.get_or_init(|| zeros.memory))
    }

    /// Runs `launch`, whose indices must be below `bound`, and gives the check on its result.
    pub(crate) fn checking_indices<T>(
        &self,
        op: Cow<'static, str>,
        bound: usize,
        launch: impl FnOnce(IndexFlag<'_>) -> Result<T>,
    ) -> Result<(T, PendingChecks)> {
        let flags = self.flags()?;
        let (slot, ticket) = loop {
            let mut ledger = lock(&self.checks.ledger);
            if let Some(slot) = ledger.free_slots.pop() {
                ledger.last_ticket = ledger.last_ticket.checked_add(1).unwrap_or(1);
                break (slot, ledger.last_ticket);
            }
            drop(ledger);
            block_on(self.read_and_settle(None, Waiting::Blocks))?;
        };
        let (failed, reported) = Default::default();
        let check = Arc::new(Check {
            slot,
            ticket,
            op,
            bound,
            launcher: this_thread(),
            failed,
            reported,
        });
        let result = launch(IndexFlag {
            flags,
            check: &check,
        });
        // Only now, or a read on another thread could pass the check before the kernel had run.
        lock(&self.checks.ledger).open.push(check.clone());
        Ok((result?, PendingChecks(vec![check])))
    }

    /// Reads `data` and, in the same transfer, the outcome of every open check.
    async fn read_and_settle(
        &self,
        data: Option<Handle>,
        waiting: Waiting,
    ) -> Result<Option<cubecl::bytes::Bytes>> {
        let open = lock(&self.checks.ledger).open.clone();
        let slots = open.iter().map(|check| check.slot + 1).max();
        let flags = self.checks.flags.get().zip(slots);
        let flags = flags.map(|(flags, slots)| flags.part(0, 4 * slots));
        let handles: Vec<_> = data.into_iter().chain(flags).collect();
        if handles.is_empty() {
            return Ok(None);
        }
        let mut read = match waiting {
            Waiting::Blocks => self.client.read(handles)?,
            Waiting::Yields => self.client.read_async(handles).await?,
        };
        if let Some(flags) = read.pop_if(|_| !open.is_empty()) {
            let mut ledger = lock(&self.checks.ledger);
            for check in open {
                let failed = flags[4 * check.slot..][..4] == check.ticket.to_le_bytes();
                if check.failed.set(failed).is_ok() {
                    ledger.free_slots.push(check.slot);
                    ledger.failed.extend(failed.then_some(check));
                }
            }
            ledger.open.retain(|check| check.failed.get().is_none());
            ledger.failed.retain(|check| !check.reported.load(Relaxed));
            ledger.failed.truncate(SLOTS);
        }
        Ok(read.pop())
    }

    /// The first `bytes` of `memory`, unless a bad index spoiled them.
    pub(crate) fn download(
        &self,
        memory: &Memory,
        bytes: usize,
        checks: &PendingChecks,
    ) -> Result<Vec<u8>> {
        block_on(self.download_by(memory, bytes, checks, Waiting::Blocks))
    }

    pub(crate) async fn download_by(
        &self,
        memory: &Memory,
        bytes: usize,
        checks: &PendingChecks,
        waiting: Waiting,
    ) -> Result<Vec<u8>> {
        let mut data = Vec::new();
        data.try_reserve_exact(bytes).map_err(|error| {
            CoreError::oom(format!("cannot allocate {bytes} bytes on the host")).with_source(error)
        })?;
        for start in (0..bytes).step_by(MOST_READ) {
            let len = MOST_READ.min(bytes - start);
            let piece = self
                .read_and_settle(Some(memory.part(start, len)), waiting)
                .await?;
            let piece = piece.as_ref().and_then(|piece| piece.get(..len));
            data.extend_from_slice(
                piece.ok_or_else(|| CoreError::kernel("the device returned too few bytes"))?,
            );
        }
        let spoiled = checks
            .0
            .iter()
            .find(|check| check.failed.get() == Some(&true));
        spoiled.map_or(Ok(data), |check| Err(check.report()))
    }

    /// Waits for the device, and reports a bad index that no read has reported.
    ///
    /// One thread's mistake must not fail another's work, so a thread hears only of its own ops,
    /// and of values that a finished thread left behind.
    pub(crate) async fn wait(&self, waiting: Waiting) -> Result<()> {
        let me = this_thread();
        match waiting {
            Waiting::Blocks => self.client.wait()?,
            Waiting::Yields => self.client.wait_async().await?,
        }
        self.read_and_settle(None, waiting).await?;
        let mut ledger = lock(&self.checks.ledger);
        let is_abandoned = |check: &Arc<Check>| check.launcher.strong_count() == 0;
        ledger.failed.retain(|check| {
            let has_no_value = Arc::strong_count(check) == 1;
            !(check.reported.load(Relaxed) || is_abandoned(check) && has_no_value)
        });
        let mine = ledger.failed.extract_if(.., |check| {
            check.launcher.ptr_eq(&me) || is_abandoned(check)
        });
        mine.collect::<Vec<_>>()
            .first()
            .map_or(Ok(()), |check| Err(check.report()))
    }
}
