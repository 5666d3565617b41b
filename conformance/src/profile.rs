//! Where a workload's time goes, op by op.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::{Serialize, Serializer};
use tensorjack::intercept::{Call, Interceptor};
use tensorjack::{Result, Tensor};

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
}

impl Profile {
    /// A profile of nothing yet. Put it on a device or a tensor with `with_interceptor`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hands over what has been measured, and starts afresh.
    pub fn take(&self) -> ProfileReport {
        let mut ops: Vec<_> = std::mem::take(&mut *self.ops()).into_values().collect();
        ops.sort_by_key(|op| Reverse(op.time));
        ProfileReport { ops }
    }

    fn ops(&self) -> MutexGuard<'_, BTreeMap<String, ProfiledOp>> {
        self.ops.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Interceptor for Profile {
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
        if !reaches_backend(&call) {
            return call.run();
        }
        let (name, device, decomposed) = (call.op().name(), call.device(), call.is_declined());
        device.synchronize()?;
        let (launches, start) = (device.counters().launches, Instant::now());
        let results = call.run()?;
        device.synchronize()?;
        let time = start.elapsed();

        let mut ops = self.ops();
        let op = ops.entry(name.into()).or_insert_with(|| ProfiledOp {
            name: name.into(),
            calls: 0,
            decomposed: 0,
            launches: 0,
            time: Duration::ZERO,
        });
        op.calls += 1;
        op.decomposed += usize::from(decomposed);
        op.launches += device.counters().launches - launches;
        op.time += time;
        Ok(results)
    }
}

/// What a [`Profile`] measured. It displays as a table.
#[derive(Clone, Debug, Serialize)]
pub struct ProfileReport {
    ops: Vec<ProfiledOp>,
}

impl ProfileReport {
    /// The totals for each op, the slowest first.
    pub fn ops(&self) -> &[ProfiledOp] {
        &self.ops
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
