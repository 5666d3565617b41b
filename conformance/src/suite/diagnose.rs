//! From failures to files that show them: each shrunk, or with the earlier cases that it needs.

use std::collections::BTreeSet;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use web_time::Instant;

use super::judge::{self, Fault, judge, with_answers};
use super::plan::Plan;
use super::probe::Probe;
use super::shrink::shrink;
use crate::case::Script;
use crate::case::file::write_lines;
use crate::case::run::attempt;
use crate::report::{Failure, Record, Verdict, suspects};

/// A badly broken backend has thousands of failures.
const MOST_FAILURES: usize = 25;
/// No trial starts after this long, for one failure and for all.
const TIME_FOR_ONE: Duration = Duration::from_secs(10);
const TIME_FOR_ALL: Duration = Duration::from_secs(60);
/// How far back a failure's history is looked for.
const MOST_EARLIER: usize = 256;

type Replay = dyn Fn(&Path) -> Option<bool> + Send + Sync;

/// See [`Suite::with_fresh_replay`](super::Suite::with_fresh_replay).
#[derive(Clone)]
pub(super) struct FreshReplay(pub Arc<AssertUnwindSafe<Box<Replay>>>);

impl fmt::Debug for FreshReplay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FreshReplay")
    }
}

/// Looks into the first failure of each op, those that best show a suspect kernel first.
///
/// This follows the run, so that its trials are no part of any case's history. `records` has one
/// for each of `plans`.
pub(super) fn diagnose(
    plans: &[Plan],
    records: &mut [Record],
    probe: &Probe,
    fresh: Option<&FreshReplay>,
) {
    let (end, mut ops) = (Instant::now() + TIME_FOR_ALL, BTreeSet::new());
    for index in suspects::ranked_failures(records) {
        if ops.len() == MOST_FAILURES || Instant::now() > end {
            break;
        }
        let (before, [record, ..]) = records.split_at_mut(index) else {
            continue;
        };
        // A case that failed only by passing has nothing to shrink.
        let (Verdict::Failed(failure), true) = (&mut record.verdict, record.faulted) else {
            continue;
        };
        let plan = &plans[index];
        if ops.contains(plan.op) {
            continue;
        }
        let Some(case) = plan.script(&probe.device) else {
            continue;
        };
        ops.insert(plan.op);
        let _limit = probe.start(plan.vast);
        let inquiry = Inquiry {
            probe,
            fresh,
            end: end.min(Instant::now() + TIME_FOR_ONE),
        };
        if let Some(case) = inquiry.show_alone(case, failure) {
            let candidates = earlier_cases(before, &record.kernels).map(|indices| {
                let scripts = indices
                    .into_iter()
                    .filter_map(|i| plans[i].script(&probe.device));
                scripts.filter(judge::is_modest).collect()
            });
            inquiry.show_history(case, candidates, failure);
        }
    }
}

/// The runs of earlier cases that may have left what a case with these `kernels` met: the latest
/// few, the latest many, and the latest that ran the rarest of its kernels.
fn earlier_cases(before: &[Record], kernels: &[String]) -> impl Iterator<Item = Vec<usize>> {
    let running = |kernel: &String| -> Vec<usize> {
        let indices = 0..before.len();
        indices
            .filter(|&i| before[i].kernels.contains(kernel))
            .collect()
    };
    let all: Vec<_> = (0..before.len()).collect();
    let related = kernels.iter().map(running).min_by_key(Vec::len);
    let latest = |of: &[usize], count| of[of.len().saturating_sub(count)..].to_vec();
    [
        latest(&all, 8),
        latest(&all, MOST_EARLIER),
        latest(&related.unwrap_or_default(), MOST_EARLIER),
    ]
    .into_iter()
}

struct Inquiry<'a> {
    probe: &'a Probe,
    fresh: Option<&'a FreshReplay>,
    end: Instant,
}

impl Inquiry<'_> {
    /// Attaches a case that fails by itself, or gives `case` back if it does not.
    fn show_alone(&self, case: Script, failure: &mut Failure) -> Option<Script> {
        let again = judge(&case, self.probe).err();
        if let Some(fault) = again.clone() {
            let (shrunk, Fault { message, .. }) = shrink(case.clone(), fault, self.probe, self.end);
            if !judge::can_be_saved(&shrunk) {
                return None;
            }
            // On the device in use, only a second run in a row has no other case before it.
            let fails_twice = || (0..2).all(|_| judge(&shrunk, self.probe).is_err());
            if self.fails_afresh(&[], &shrunk).unwrap_or_else(fails_twice) {
                failure.attach(with_answers(shrunk), &message);
                return None;
            }
        }
        if !judge::can_be_saved(&case) {
            failure.note(match again {
                Some(_) => "a smaller case that fails here passes when replayed alone",
                None => "it passes when replayed alone",
            });
            return None;
        }
        if self.fails_afresh(&[], &case) == Some(true) {
            if again.is_none() {
                failure.note("it does not fail every time");
            }
            failure.attach_history(Vec::new(), with_answers(case));
            return None;
        }
        Some(case)
    }

    /// Attaches `case` with the fewest earlier ones after which it fails.
    fn show_history(
        &self,
        case: Script,
        candidates: impl Iterator<Item = Vec<Script>>,
        failure: &mut Failure,
    ) {
        let in_time = candidates.take_while(|_| Instant::now() < self.end);
        let mut found = in_time.filter(|earlier| !earlier.is_empty());
        let Some(mut earlier) = found.find(|earlier| self.fails_after(earlier, &case)) else {
            failure.note(
                "it passes when replayed alone, and after the cases before it: suspect a race, \
                 or memory that is read before it is written",
            );
            return failure.attach_history(Vec::new(), with_answers(case));
        };
        let mut run = earlier.len();
        while run > 1 {
            run = run.div_ceil(2);
            let mut start = 0;
            while start < earlier.len() && run < earlier.len() && Instant::now() < self.end {
                let mut fewer = earlier.clone();
                fewer.drain(start..earlier.len().min(start + run));
                match self.fails_after(&fewer, &case) {
                    true => earlier = fewer,
                    false => start += run,
                }
            }
        }
        failure.note("it passes when replayed alone: an earlier case leaves something behind");
        failure.attach_history(earlier, with_answers(case));
    }

    /// With no fresh device to ask, the one in use must do, whatever it remembers.
    fn fails_after(&self, earlier: &[Script], case: &Script) -> bool {
        self.fails_afresh(earlier, case).unwrap_or_else(|| {
            let device = &self.probe.device;
            for case in earlier {
                let _ = attempt(|| case.run(&case.upload(device)?, device, None));
            }
            judge(case, self.probe).is_err()
        })
    }

    fn fails_afresh(&self, earlier: &[Script], case: &Script) -> Option<bool> {
        let (replay, folder) = (self.fresh?, tempfile::tempdir().ok()?);
        let (path, last) = (
            folder.path().join("cases.jsonl"),
            with_answers(case.clone()),
        );
        write_lines(&path, earlier.iter().chain([&last])).ok()?;
        (replay.0)(&path).map(|passed| !passed)
    }
}
