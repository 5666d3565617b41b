//! What a run of the suite found, and the forms that it is shown in.

mod failure;
mod html;
mod json;
mod junit;
mod lack;
pub(crate) mod suspects;
mod table;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::path::Path;
use std::time::Duration;

use tensorjack::DType;
use tensorjack::backend::DeviceInfo;

pub use self::failure::Failure;
use self::lack::Lack;
use crate::Error;
use crate::case::invariants::Route;
use crate::files::write_atomically;

/// The results of the suite on one device.
///
/// It prints as a table followed by the failures, and serializes as a summary of the same.
#[derive(Debug)]
pub struct Report {
    device: DeviceInfo,
    records: Vec<Record>,
}

#[derive(Debug)]
pub(crate) struct Record {
    pub name: String,
    pub op: &'static str,
    pub dtype: Option<DType>,
    pub verdict: Verdict,
    /// Whether the backend did something wrong. A known failure that passes fails without that.
    pub faulted: bool,
    /// The primitives and native ops that it ran.
    pub kernels: Vec<String>,
    pub time: Duration,
}

#[derive(Debug)]
pub(crate) enum Verdict {
    /// `share` is the worst error as a share of its bound.
    Passed {
        share: f64,
        route: Option<Route>,
    },
    Failed(Box<Failure>),
    /// It failed, as the backend's author said it would.
    Known {
        failure: Box<Failure>,
        reason: String,
    },
    Unsupported(Lack),
}

impl Verdict {
    /// Passed, with no error to measure.
    pub fn passed() -> Self {
        Self::Passed {
            share: 0.0,
            route: None,
        }
    }
}

impl Report {
    pub(crate) fn new(device: DeviceInfo, records: Vec<Record>) -> Self {
        Self { device, records }
    }

    /// Whether a case passed, and none failed.
    pub fn passed(&self) -> bool {
        let tally = Tally::of(&self.records);
        tally.passed > 0 && tally.failed == 0
    }

    /// How many cases passed.
    pub fn passed_count(&self) -> usize {
        Tally::of(&self.records).passed
    }

    /// How many cases need an optional dtype or feature that the device does not have, or more
    /// memory than it must have.
    pub fn unsupported_count(&self) -> usize {
        Tally::of(&self.records).unsupported
    }

    /// The cases that failed.
    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        self.records
            .iter()
            .filter_map(|record| match &record.verdict {
                Verdict::Failed(failure) => Some(&**failure),
                _ => None,
            })
    }

    /// The cases that failed [as expected](crate::Suite::with_known_failures), each with its reason.
    pub fn known_failures(&self) -> impl Iterator<Item = (&Failure, &str)> {
        self.records
            .iter()
            .filter_map(|record| match &record.verdict {
                Verdict::Known { failure, reason } => Some((&**failure, &reason[..])),
                _ => None,
            })
    }

    /// Writes one self-contained page with a matrix of op, dtype and device.
    pub fn save_html(reports: &[Self], path: impl AsRef<Path>) -> Result<(), Error> {
        write_atomically(path.as_ref(), |file| {
            write!(file, "{}", html::Page(reports))
        })
    }

    /// The page that [`save_html`](Self::save_html) writes.
    pub fn to_html(reports: &[Self]) -> String {
        html::Page(reports).to_string()
    }

    /// Writes JUnit XML, with a test suite for each device.
    pub fn save_junit(reports: &[Self], path: impl AsRef<Path>) -> Result<(), Error> {
        write_atomically(path.as_ref(), |file| {
            write!(file, "{}", junit::Suites(reports))
        })
    }

    /// The records of each op, from all families.
    fn ops(&self) -> Vec<Vec<&Record>> {
        grouped(&self.records, |record| record.op)
    }

    fn seconds(&self) -> f64 {
        self.records
            .iter()
            .map(|record| record.time.as_secs_f64())
            .sum()
    }
}

impl Record {
    fn family(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }

    fn lack(&self) -> Option<&Lack> {
        match &self.verdict {
            Verdict::Unsupported(lack) => Some(lack),
            _ => None,
        }
    }
}

/// The records that share each key, in the order in which the keys first come.
fn grouped<'a, K: Eq + Hash>(
    records: impl IntoIterator<Item = &'a Record>,
    key: impl Fn(&'a Record) -> K,
) -> Vec<Vec<&'a Record>> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<_>>::new());
    for record in records {
        let place = *places.entry(key(record)).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(record);
    }
    groups
}

/// Counts over some records.
#[derive(Clone, Copy, Default)]
struct Tally {
    passed: usize,
    failed: usize,
    known: usize,
    unsupported: usize,
    native: usize,
    decomposed: usize,
    worst_share: f64,
}

impl Tally {
    fn of<'a>(records: impl IntoIterator<Item = &'a Record>) -> Self {
        let mut tally = Self::default();
        for record in records {
            match record.verdict {
                Verdict::Passed { share, route } => {
                    tally.passed += 1;
                    tally.native += usize::from(route == Some(Route::Native));
                    tally.decomposed += usize::from(route == Some(Route::Decomposed));
                    tally.worst_share = tally.worst_share.max(share);
                }
                Verdict::Failed(_) => tally.failed += 1,
                Verdict::Known { .. } => tally.known += 1,
                Verdict::Unsupported(_) => tally.unsupported += 1,
            }
        }
        tally
    }

    fn of_dtype(records: &[&Record], dtype: Option<DType>) -> Self {
        Self::of(
            records
                .iter()
                .copied()
                .filter(|record| record.dtype == dtype),
        )
    }

    fn total(self) -> usize {
        self.passed + self.failed + self.known + self.unsupported
    }

    /// How the backend ran these cases, if that is known.
    fn route(self) -> Option<&'static str> {
        match (self.native, self.decomposed) {
            (0, 0) => None,
            (_, 0) => Some("native"),
            (0, _) => Some("decomposed"),
            _ => Some("mixed"),
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} passed, {} failed, {} unsupported",
            self.passed, self.failed, self.unsupported
        )?;
        match self.known {
            0 => Ok(()),
            known => write!(f, ", {known} known to fail"),
        }
    }
}
