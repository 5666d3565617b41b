//! The suite: seeded cases, judged by the oracle, and contracts.

mod ahead;
mod catalog;
mod chains;
mod contracts;
mod diagnose;
mod history;
mod judge;
mod known;
mod layout;
mod plan;
mod positions;
mod probe;
mod random;
mod shrink;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod values;

use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use tensorjack::Device;
use web_time::Instant;

use self::ahead::prepare_ahead;
use self::diagnose::{FreshReplay, diagnose};
use self::known::KnownFailures;
pub(crate) use self::layout::Layout;
use self::plan::{Plan, Trial};
use self::probe::Probe;
use crate::Error;
use crate::case::run::attempt;
use crate::report::{Failure, Record, Report, Verdict};

/// More than the cases that end in an error.
const MOST_PENDING: usize = 1000;

/// Contracts watch a device's counters and errors, so no case may run beside one.
static QUIET: RwLock<()> = RwLock::new(());

/// A choice of cases to run on a device.
///
/// A case's name is `family/op/dtype/layout/detail`, and stands for the same values on every
/// machine. A later release may add cases.
#[derive(Clone, Debug, Default)]
pub struct Suite {
    filter: String,
    skipped: Vec<String>,
    thorough: bool,
    /// A seed, and how long to go on.
    random: Option<(u64, Duration)>,
    known: KnownFailures,
    fresh_replay: Option<FreshReplay>,
    fail_fast: bool,
    failure_folder: Option<PathBuf>,
}

impl Suite {
    /// The cases of a default run.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only the cases whose names contain `text`, such as `/matmul/` or `/bf16/offset/`.
    #[must_use]
    pub fn with_filter(self, text: impl Into<String>) -> Self {
        Self {
            filter: text.into(),
            ..self
        }
    }

    /// Without the cases whose names contain `text`, as well as those skipped already.
    #[must_use]
    pub fn with_skip(mut self, text: impl Into<String>) -> Self {
        self.skipped.push(text.into());
        self
    }

    /// Whether to add the cases that take minutes and gigabytes. One that the device or the host
    /// has no memory for is unsupported.
    #[must_use]
    pub fn with_thorough(self, thorough: bool) -> Self {
        Self { thorough, ..self }
    }

    /// Random cases for `time`, in place of the fixed ones. A seed gives the same cases in the
    /// same order within one release.
    #[must_use]
    pub fn with_random(self, seed: u64, time: Duration) -> Self {
        Self {
            random: Some((seed, time)),
            ..self
        }
    }

    /// Expects some cases to fail. Each line of `list` has part of their names, a space, and the
    /// reason. Blank lines and those that start with `#` are ignored.
    ///
    /// Such a case is reported, never counts as passed, and fails once it passes. A line that
    /// matches no case, or has no reason, is an error.
    pub fn with_known_failures(self, list: &str) -> Result<Self, Error> {
        let known = KnownFailures::parse(list)?;
        Ok(Self { known, ..self })
    }

    /// Tells the failures that need earlier cases from those that do not.
    ///
    /// `replay` runs a case file where no case has run yet, in a new process or on a new backend,
    /// and says whether it passed; `None` if it could not run. Without this, failures are replayed
    /// on the device in use, where a stale cache may stay stale.
    #[must_use]
    pub fn with_fresh_replay(
        self,
        replay: impl Fn(&Path) -> Option<bool> + Send + Sync + 'static,
    ) -> Self {
        Self {
            fresh_replay: Some(FreshReplay(Arc::new(AssertUnwindSafe(Box::new(replay))))),
            ..self
        }
    }

    /// Whether to stop at the first failure.
    #[must_use]
    pub fn with_fail_fast(self, fail_fast: bool) -> Self {
        Self { fail_fast, ..self }
    }

    /// Saves each shrunk failure as a case file in `folder`, which is made when first needed.
    #[must_use]
    pub fn with_failure_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self {
            failure_folder: Some(folder.into()),
            ..self
        }
    }

    /// The names of the chosen cases, in the order in which they run. Of random cases, it gives
    /// those that are drawn in their time.
    pub fn names(&self) -> Vec<String> {
        self.plans(&AtomicBool::new(false))
            .map(|plan| plan.name)
            .collect()
    }

    /// Runs and judges the cases. A backend's error or panic fails one case, and the run goes on.
    ///
    /// Each kernel variant that the device has dropped is one more failure, named `variants/NAME`.
    pub fn run(&self, device: &Device) -> Report {
        self.run_with_progress(device, &mut |_| {})
    }

    /// As [`run`](Self::run), calling `starting` with each case's name before it runs.
    pub fn run_with_progress(&self, device: &Device, starting: &mut dyn FnMut(&str)) -> Report {
        let (probe, mut plans, mut records) = (Probe::new(device), Vec::new(), Vec::new());
        let stopped = &AtomicBool::new(false);
        let prepare = |plan: Plan| (plan.prepare(device), plan);
        prepare_ahead(self.plans(stopped), prepare, |cases| {
            let mut start = Instant::now();
            for (trial, plan) in cases {
                starting(&plan.name);
                let mut record = self.record(&plan, trial, &probe);
                record.time = std::mem::replace(&mut start, Instant::now()).elapsed();
                let is_last = plan.name == self.filter && self.random.is_some()
                    || self.fail_fast && matches!(record.verdict, Verdict::Failed(_));
                records.push(record);
                plans.push(plan);
                if is_last {
                    stopped.store(true, Relaxed);
                    break;
                }
            }
        });
        if records.iter().any(|record| record.faulted) {
            let _alone = QUIET.write().unwrap_or_else(PoisonError::into_inner);
            diagnose(&plans, &mut records, &probe, self.fresh_replay.as_ref());
        }
        for record in &mut records {
            if let (Verdict::Failed(failure), Some(folder)) =
                (&mut record.verdict, &self.failure_folder)
            {
                failure.save(folder, device.info());
            }
        }
        records.extend(dropped_variants(device));
        Report::new(device.info().clone(), records)
    }

    fn record(&self, plan: &Plan, trial: Trial, probe: &Probe) -> Record {
        let alone = plan.runs_alone();
        let _alone = alone.then(|| QUIET.write().unwrap_or_else(PoisonError::into_inner));
        let _among_cases = (!alone).then(|| QUIET.read().unwrap_or_else(PoisonError::into_inner));
        let name = &plan.name;
        let _limit = probe.start(plan.vast);
        if alone {
            // Earlier cases' failures may still wait to be reported, one to a call.
            let _ = (0..MOST_PENDING).find(|_| attempt(|| probe.device.synchronize()).is_ok());
        }
        // A backend that ends the process leaves no report, so the log must tell where it was.
        tracing::debug!("running {name}");
        let judged = trial(name, probe);
        if let Err(failure) = &judged {
            tracing::info!("{name} failed: {}", failure.message());
        }
        let kernels = probe.kernels();
        let faulted = judged.is_err();
        let verdict =
            judged.unwrap_or_else(|failure| Verdict::Failed(failure.having_run(&kernels)));
        Record {
            name: name.clone(),
            op: plan.op,
            dtype: plan.dtype,
            verdict: self.known.apply(plan, verdict),
            faulted,
            kernels,
            time: Duration::ZERO,
        }
    }

    /// Runs the ops of each case once and judges nothing, for a device that only records or
    /// compiles what it is asked to launch. Gives the cases that end in an unexpected error.
    pub fn launch(&self, device: &Device) -> Vec<Failure> {
        let probe = Probe::new(device);
        let failure = |plan: Plan| {
            let case = plan.script(device)?;
            let stop = attempt(|| {
                let outputs = case.launch(&case.upload(device)?, device)?;
                outputs.iter().try_for_each(|y| y.to_bytes().map(drop))
            });
            let is_expected =
                |stop: &_| case.expect_error.is_some() || judge::is_excused(&case, stop, &probe);
            let stop = stop.err().filter(|stop| !is_expected(stop))?;
            Some(Failure::new(&plan.name, &stop.to_string()))
        };
        self.plans(&AtomicBool::new(false))
            .filter_map(failure)
            .collect()
    }

    /// `stopped` ends the search for a random case that the filter lets through.
    fn plans<'a>(&'a self, stopped: &'a AtomicBool) -> impl Iterator<Item = Plan> + Send {
        let plans: Box<dyn Iterator<Item = Plan> + Send> = match self.random {
            Some((seed, time)) => {
                let start = Instant::now();
                Box::new(
                    random::plans(seed)
                        .take_while(move |_| start.elapsed() < time && !stopped.load(Relaxed)),
                )
            }
            None => Box::new(plan::all().into_iter()),
        };
        plans.filter(|Plan { name, thorough, .. }| {
            // A whole name asks for its case, however long that takes.
            (self.thorough || !thorough || *name == self.filter)
                && name.contains(&self.filter)
                && !self.skipped.iter().any(|text| name.contains(text))
        })
    }
}

/// The cases pass on whatever took a dropped variant's place, so they cannot show it.
fn dropped_variants(device: &Device) -> Vec<Record> {
    let counters = device.counters();
    let failures = counters.variants().iter().filter_map(|variant| {
        let name = format!("variants/{}", variant.name);
        let failure = Failure::new(&name, &format!("it was dropped: {}", variant.dropped?));
        Some(Record {
            name,
            op: "variants",
            dtype: None,
            verdict: Verdict::Failed(Box::new(failure)),
            faulted: false,
            kernels: Vec::new(),
            time: Duration::ZERO,
        })
    });
    failures.collect()
}
