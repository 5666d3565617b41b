//! Promises about memory, errors and threads, which no single op can show.
//!
//! Values here are small whole numbers, so that results are exact, or else the oracle judges them.

mod aliasing;
mod errors;
mod memory;
mod queue;

use tensorjack::{CoreError, DType, Device, Result, Tensor};

use self::aliasing::*;
use self::errors::*;
use self::memory::*;
use self::queue::*;
use super::judge::{judge_outputs, lacks_dtype};
use super::probe::Probe;
use super::{Layout, catalog};
use crate::case::Script;
use crate::case::invariants::copy;
use crate::case::run::{Stop, attempt, read};
use crate::report::{Failure, Verdict};

type Contract = fn(&Device) -> Result<(), Breach>;

/// The one contract that needs more memory than a device must have.
pub(super) const VAST: &str = "frees_behind_slow_work";

pub(super) const ALL: &[(&str, Contract)] = &[
    ("updates_leave_other_handles", updates_leave_other_handles),
    (
        "updates_read_overlapping_views",
        updates_read_overlapping_views,
    ),
    ("writes_stay_in_outputs", writes_stay_in_outputs),
    ("reused_memory_is_invisible", reused_memory_is_invisible),
    ("errors_reach_dependents", errors_reach_dependents),
    ("usable_after_errors", usable_after_errors),
    ("eight_threads_one_failing", eight_threads_one_failing),
    ("memory_is_returned", memory_is_returned),
    ("errors_pass_every_operand", errors_pass_every_operand),
    ("two_errors_pending", two_errors_pending),
    (
        "failures_end_with_their_tensors",
        failures_end_with_their_tensors,
    ),
    ("recovers_from_memory_limit", recovers_from_memory_limit),
    ("results_own_their_memory", results_own_their_memory),
    ("uploads_may_be_unaligned", uploads_may_be_unaligned),
    ("uploads_behind_slow_work", uploads_behind_slow_work),
    ("updates_behind_slow_work", updates_behind_slow_work),
    (VAST, frees_behind_slow_work),
    ("long_waits_end_with_the_work", long_waits_end_with_the_work),
    ("reads_wait_for_results", reads_wait_for_results),
    ("ops_behind_slow_work", ops_behind_slow_work),
    ("threads_run_every_op", threads_run_every_op),
    ("long_queues_keep_order", long_queues_keep_order),
    (
        "decoding_reads_a_growing_cache",
        decoding_reads_a_growing_cache,
    ),
];

pub(super) enum Breach {
    Broken(String),
    Error(CoreError),
    Unsupported(&'static str),
}

impl From<CoreError> for Breach {
    fn from(error: CoreError) -> Self {
        Self::Error(error)
    }
}

impl Breach {
    pub fn within(self, context: &str) -> Self {
        match self {
            Self::Broken(message) => Self::Broken(format!("{context}, {message}")),
            other => other,
        }
    }
}

/// `dtypes` are the optional ones that `program` is meant to use.
pub(super) fn judge(
    name: &str,
    program: &dyn Fn(&Device) -> Result<(), Breach>,
    dtypes: &[DType],
    probe: &Probe,
) -> Result<Verdict, Box<Failure>> {
    let outcome = attempt(|| Ok(program(&probe.device)))
        .unwrap_or_else(|panic| Err(Breach::Broken(panic.to_string())));
    let is_excused = |error: &CoreError| {
        let lacking = lacks_dtype(error, &probe.device);
        lacking.is_some_and(|dtype| dtypes.contains(&dtype)) || probe.is_over_limit(error)
    };
    let message = match outcome {
        Ok(()) => return Ok(Verdict::passed()),
        Err(Breach::Unsupported(reason)) => return Ok(Verdict::Unsupported(reason.into())),
        Err(Breach::Error(error)) if is_excused(&error) => {
            return Ok(Verdict::Unsupported(error.to_string()));
        }
        Err(Breach::Error(error)) => error.to_string(),
        Err(Breach::Broken(message)) => message,
    };
    Err(Box::new(Failure::new(name, &message)))
}

/// The first case of each op, with values that `seed` decides.
fn every_op(seed: &str) -> Vec<Script> {
    let entries = catalog::families().into_iter().flat_map(|family| family.1);
    let case = |catalog::Entry { op, dtypes, forms }| {
        forms[0].case(&format!("{op} ({seed})"), op, dtypes[0], Layout::Contiguous)
    };
    entries.map(case).collect()
}

/// Has the oracle judge the outputs of a case, unless the device lacks one of its dtypes.
fn expect_right(
    case: &Script,
    outputs: Result<Vec<Tensor>, Stop>,
    device: &Device,
) -> Result<(), Breach> {
    let judged = judge_outputs(case, outputs, None, &Probe::new(device));
    judged
        .map(drop)
        .map_err(|fault| Breach::Broken(format!("{}: {}", case.name, fault.message)))
}

/// A vector in a buffer that the backend made, since it may never write to an upload.
fn vector(length: usize, element: impl Fn(usize) -> usize, device: &Device) -> Result<Tensor> {
    copy(&Tensor::from_vec(
        (0..length).map(|i| element(i) as f32).collect(),
        [length],
        device,
    )?)
}

fn expect(what: &str, tensor: &Tensor, element: impl Fn(usize) -> usize) -> Result<(), Breach> {
    match read(tensor)?
        .iter()
        .enumerate()
        .find(|&(i, value)| value.float() != element(i) as f64)
    {
        Some((i, value)) => Err(Breach::Broken(format!(
            "{what}: element {i} is {value}, expected {}",
            element(i)
        ))),
        None => Ok(()),
    }
}

type Work = fn(&Tensor) -> Result<Tensor>;

/// One op for each kind of kernel. Each turns a vector of ones into ones.
const KERNELS: &[(&str, Work)] = &[
    ("full", |x| x.full_like(1)),
    ("contiguous", |x| {
        x.narrow(0, 0, 1)?.expand(x.shape())?.contiguous()
    }),
    ("abs", Tensor::abs),
    ("mul", |x| x.mul(x)),
    ("eq", |x| x.eq(x)),
    ("where", |x| x.eq(x)?.where_cond(x, &x.zeros_like()?)),
    ("cast", |x| x.cast(DType::I32)),
    ("sum", |x| {
        x.unsqueeze(1)?.pad([[0, 0], [0, 2]], 0)?.sum([1], false)
    }),
    ("argmax", |x| {
        x.unsqueeze(1)?.pad([[0, 0], [1, 1]], 0)?.argmax(1, false)
    }),
    ("cumsum", |x| {
        x.narrow(0, 0, 1)?.pad([[0, x.numel() - 1]], 0)?.cumsum(0)
    }),
    ("sort", |x| Ok(x.sort(0, false)?.0)),
    ("gather", |x| {
        x.gather(0, &x.zeros_like()?.cast(DType::U32)?)
    }),
    ("scatter_add", |x| {
        x.scatter_add(0, &x.zeros_like()?.cast(DType::U32)?, &x.zeros_like()?)
    }),
    ("slice_scatter", |x| {
        x.slice_scatter(&x.narrow(0, 0, 1)?, 0, -1)
    }),
    ("matmul", |x| {
        x.unsqueeze(1)?.matmul(&x.narrow(0, 0, 1)?.unsqueeze(0)?)
    }),
    ("linear", |x| {
        x.narrow(0, 0, 1)?.linear(&x.unsqueeze(1)?, None)
    }),
];

/// Tensors of one value, each read once so that a lazy backend has given it memory.
fn resident(count: usize, length: usize, value: f32, device: &Device) -> Result<Vec<Tensor>> {
    let tensors: Vec<_> = (0..count)
        .map(|_| Tensor::full([length], value, DType::F32, device))
        .collect::<Result<_>>()?;
    tensors
        .iter()
        .try_for_each(|tensor| tensor.to_bytes().map(drop))?;
    Ok(tensors)
}
