//! Where a workload's time goes, op by op.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Serialize, Serializer};
use tensorjack::backend::KernelVariant;
use tensorjack::intercept::{Call, Interceptor};
use tensorjack::{Result, Tensor};
use web_time::Instant;

use crate::shadow::reaches_backend;

/// Counts and times the ops on the tensors that carry it. Views that copy nothing are left out.
///
/// It waits for the device around each op. So ops do not overlap or fuse, and on a GPU their sum is
/// more than the workload takes alone. Run the workload once beforehand, to compile its kernels.
///
/// ```
/// use std::sync::Arc;
/// use tensorjack::{DType, Tensor};
/// use tensorjack_conformance::Profile;
///
/// let profile = Arc::new(Profile::new());
/// let x = Tensor::ones([64, 64], DType::F32, &tensorjack_cpu::device()?)?;
/// x.with_interceptor(profile.clone()).matmul(&x)?.matmul(&x)?;
///
/// let report = profile.take();
/// assert_eq!((report.ops()[0].name(), report.ops()[0].calls()), ("matmul", 2));
/// # Ok::<(), tensorjack::CoreError>(())
/// ```
#[derive(Debug, Default)]
pub struct Profile {
    ops: Mutex<BTreeMap<String, ProfiledOp>>,
    dropped: Mutex<Vec<KernelVariant>>,
}

impl Profile {
    /// A profile of nothing yet. Put it on a device or a tensor with `with_interceptor`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hands over what has been measured, and starts afresh.
    pub fn take(&self) -> ProfileReport {
        let mut ops: Vec<_> = std::mem::take(&mut *lock(&self.ops))
            .into_values()
            .collect();
        ops.sort_by_key(|op| Reverse(op.time));
        let mut variants = std::mem::take(&mut *lock(&self.dropped));
        add_variants(&mut variants, ops.iter().flat_map(|op| op.variants.clone()));
        variants.sort_by_key(|it| (Reverse(it.multiply_adds), it.name));
        ProfileReport { ops, variants }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn add_variants(totals: &mut Vec<KernelVariant>, more: impl Iterator<Item = KernelVariant>) {
    for variant in more {
        match totals.iter_mut().find(|total| total.name == variant.name) {
            Some(total) => {
                total.launches += variant.launches;
                total.multiply_adds += variant.multiply_adds;
            }
            None => totals.push(variant),
        }
    }
}

impl Interceptor for Profile {
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
        if !reaches_backend(&call) {
            return call.run();
        }
        let (name, device, decomposed) = (call.op().name(), call.device(), call.is_declined());
        device.synchronize()?;
        let (before, start) = (device.counters(), Instant::now());
        let results = call.run()?;
        device.synchronize()?;
        let (time, after) = (start.elapsed(), device.counters());

        let mut ops = lock(&self.ops);
        let op = ops.entry(name.into()).or_insert_with(|| ProfiledOp {
            name: name.into(),
            calls: 0,
            decomposed: 0,
            launches: 0,
            time: Duration::ZERO,
            variants: Vec::new(),
        });
        op.calls += 1;
        op.decomposed += usize::from(decomposed);
        op.launches += after.launches - before.launches;
        op.time += time;
        let ran = after.variants_since(&before).into_iter();
        add_variants(&mut op.variants, ran.filter(|it| it.launches > 0));
        let dropped = after.variants().iter().filter(|it| it.dropped.is_some());
        *lock(&self.dropped) = dropped.copied().collect();
        Ok(results)
    }
}

/// What a [`Profile`] measured. It displays as a table.
#[derive(Clone, Debug, Serialize)]
pub struct ProfileReport {
    ops: Vec<ProfiledOp>,
    variants: Vec<KernelVariant>,
}

impl ProfileReport {
    /// The totals for each op, the slowest first.
    pub fn ops(&self) -> &[ProfiledOp] {
        &self.ops
    }

    /// The totals for each kernel variant that ran, and those that the device has dropped.
    pub fn variants(&self) -> &[KernelVariant] {
        &self.variants
    }
}

impl fmt::Display for ProfileReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: Duration = self.ops.iter().map(ProfiledOp::time).sum();
        write!(
            f,
            "{:<20} {:>7} {:>10} {:>8} {:>10} {:>6}",
            "op", "calls", "decomposed", "launches", "ms", "share"
        )?;
        for op in &self.ops {
            write!(
                f,
                "\n{:<20} {:>7} {:>10} {:>8} {:>10.3} {:>5.1}%",
                op.name,
                op.calls,
                op.decomposed,
                op.launches,
                1e3 * op.time.as_secs_f64(),
                100.0 * op.time.div_duration_f64(total.max(Duration::from_nanos(1)))
            )?;
        }
        if !self.variants.is_empty() {
            write!(
                f,
                "\n\n{:<36} {:>8} {:>14}  ops",
                "variant", "launches", "multiply-adds"
            )?;
        }
        for KernelVariant {
            name,
            launches,
            multiply_adds,
            dropped,
            ..
        } in &self.variants
        {
            let ran = |op: &&ProfiledOp| op.variants.iter().any(|it| it.name == *name);
            let ops: Vec<_> = self.ops.iter().filter(ran).map(ProfiledOp::name).collect();
            let note = dropped.map_or(ops.join(", "), |reason| format!("dropped: {reason}"));
            write!(f, "\n{name:<36} {launches:>8} {multiply_adds:>14}  {note}")?;
        }
        Ok(())
    }
}

/// The totals over all calls of one op.
#[derive(Clone, Debug, Serialize)]
pub struct ProfiledOp {
    name: String,
    calls: usize,
    decomposed: usize,
    launches: usize,
    #[serde(rename = "seconds", serialize_with = "seconds")]
    time: Duration,
    variants: Vec<KernelVariant>,
}

impl ProfiledOp {
    /// The op's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How often it was called.
    pub fn calls(&self) -> usize {
        self.calls
    }

    /// How many of the calls the backend left to the op's decomposition.
    pub fn decomposed(&self) -> usize {
        self.decomposed
    }

    /// The kernels that the device launched meanwhile.
    pub fn launches(&self) -> usize {
        self.launches
    }

    /// The time from each call until the device had finished it.
    pub fn time(&self) -> Duration {
        self.time
    }
}

fn seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}
