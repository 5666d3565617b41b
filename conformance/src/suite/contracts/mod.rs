//! Promises about memory, errors and threads, which no single op can show.
//!
//! Values here are small whole numbers, so that results are exact, or else the oracle judges them.

mod aliasing;
mod checks;
mod errors;
mod leaks;
mod memory;
mod queue;
mod state;
mod threads;

use tensorjack::{CoreError, DType, Device, Result};

use self::aliasing::*;
pub(super) use self::checks::Breach;
use self::errors::*;
use self::leaks::*;
use self::memory::*;
use self::queue::*;
use self::state::*;
use self::threads::*;
use super::judge::lacks_dtype;
use super::probe::Probe;
use crate::case::run::attempt;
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
    ("refusals_return_their_memory", refusals_return_their_memory),
    ("threads_wait_for_their_work", threads_wait_for_their_work),
    ("new_sizes_keep_no_memory", new_sizes_keep_no_memory),
    ("tensors_pass_between_threads", tensors_pass_between_threads),
    ("scratch_is_not_shared", scratch_is_not_shared),
    ("results_own_their_memory", results_own_their_memory),
    ("each_update_is_seen", each_update_is_seen),
    ("precision_ends_with_its_call", precision_ends_with_its_call),
    ("uploads_may_be_unaligned", uploads_may_be_unaligned),
    ("uploads_behind_slow_work", uploads_behind_slow_work),
    ("updates_behind_slow_work", updates_behind_slow_work),
    (VAST, frees_behind_slow_work),
    ("long_waits_end_with_the_work", long_waits_end_with_the_work),
    ("reads_wait_for_results", reads_wait_for_results),
    ("ops_behind_slow_work", ops_behind_slow_work),
    ("threads_run_every_op", threads_run_every_op),
    (
        "threads_keep_their_attributes",
        threads_keep_their_attributes,
    ),
    ("long_queues_keep_order", long_queues_keep_order),
    (
        "decoding_reads_a_growing_cache",
        decoding_reads_a_growing_cache,
    ),
];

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
            return Ok(Verdict::Unsupported((&error).into()));
        }
        Err(Breach::Error(error)) => error.to_string(),
        Err(Breach::Broken(message)) => message,
    };
    Err(Box::new(Failure::new(name, &message)))
}
