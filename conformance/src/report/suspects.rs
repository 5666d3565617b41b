//! Which kernel the failures have in common.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::{Record, Verdict};

const MOST_SUSPECTS: usize = 5;

/// A kernel, with the failures that ran it and no likelier suspect.
#[derive(Serialize)]
pub(crate) struct Suspect<'a> {
    kernel: &'a str,
    #[serde(skip)]
    failures: Vec<usize>,
    failed: usize,
    /// The cases that ran it and passed.
    passed: usize,
}

impl fmt::Display for Suspect<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kernel,
            failed,
            passed,
            ..
        } = self;
        write!(
            f,
            "{kernel}: {failed} failed and {passed} passed that ran it"
        )
    }
}

fn failed(records: &[Record]) -> Vec<usize> {
    let indices = 0..records.len();
    indices
        .filter(|&i| matches!(records[i].verdict, Verdict::Failed(_)))
        .collect()
}

/// The likeliest first. A kernel that every failure ran leads; otherwise Ochiai's coefficient
/// decides, which discounts the kernels that most cases run.
pub(crate) fn suspects(records: &[Record]) -> Vec<Suspect<'_>> {
    let mut passed = BTreeMap::<&str, usize>::new();
    for record in records
        .iter()
        .filter(|it| matches!(it.verdict, Verdict::Passed { .. }))
    {
        record
            .kernels
            .iter()
            .for_each(|kernel| *passed.entry(kernel).or_default() += 1);
    }
    let (mut left, mut suspects) = (failed(records), Vec::new());
    left.retain(|&i| records[i].faulted && !records[i].kernels.is_empty());
    while suspects.len() < MOST_SUSPECTS {
        let mut running = BTreeMap::<&str, Vec<usize>>::new();
        for &i in &left {
            records[i]
                .kernels
                .iter()
                .for_each(|kernel| running.entry(kernel).or_default().push(i));
        }
        let candidates = running.into_iter().map(|(kernel, failures)| Suspect {
            kernel,
            failed: failures.len(),
            failures,
            passed: passed.get(kernel).copied().unwrap_or(0),
        });
        let score = |it: &Suspect<'_>| {
            let ochiai = it.failed as f64 / ((left.len() * (it.failed + it.passed)) as f64).sqrt();
            ochiai + f64::from(it.failed == left.len())
        };
        let Some(mut best) = candidates.max_by(|a, b| score(a).total_cmp(&score(b))) else {
            break;
        };
        left.retain(|i| best.failures.binary_search(i).is_err());
        best.failures.sort_by_key(|&i| records[i].kernels.len());
        suspects.push(best);
    }
    suspects
}

/// The positions of all the failures: by suspect, and for each, those that ran least else first.
pub(crate) fn ranked_failures(records: &[Record]) -> Vec<usize> {
    let ranked = suspects(records)
        .into_iter()
        .flat_map(|suspect| suspect.failures);
    let ranks: BTreeMap<_, _> = ranked.zip(0..).collect();
    let mut failures = failed(records);
    failures.sort_by_key(|i| ranks.get(i).copied().unwrap_or(usize::MAX));
    failures
}
