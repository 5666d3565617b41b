//! What a diff found, as text and as JSON.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use tensorjack::observation::ObservationValue;

use super::Comparison;
use super::html::Page;
use super::measure::first_nan;
use crate::Error;
use crate::files::write_atomically;

/// What a [`Diff`](super::Diff) found. It displays as a summary, and serializes in full.
#[derive(Clone, Debug)]
pub struct DiffReport {
    /// What to call the expected side and the actual one.
    pub(super) names: [String; 2],
    pub(super) in_execution_order: bool,
    pub(super) comparisons: Vec<Comparison>,
    pub(super) only_expected: Vec<String>,
    pub(super) only_actual: Vec<String>,
    pub(super) first_nan: Option<Nan>,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Nan {
    path: String,
    side: &'static str,
    index: Vec<usize>,
}

impl Nan {
    pub fn find(path: &str, values: [Option<&ObservationValue>; 2]) -> Option<Self> {
        let (side, index) = match values.map(|value| first_nan(value?)) {
            [None, None] => return None,
            [Some(expected), Some(actual)] => ("both", expected.min(actual)),
            [Some(index), None] => ("expected", index),
            [None, Some(index)] => ("actual", index),
        };
        let path = path.into();
        Some(Self { path, side, index })
    }
}

impl DiffReport {
    pub(super) fn new([expected, actual]: [Option<String>; 2], in_execution_order: bool) -> Self {
        Self {
            names: [
                expected.unwrap_or_else(|| "the expected set".into()),
                actual.unwrap_or_else(|| "the actual set".into()),
            ],
            in_execution_order,
            comparisons: Vec::new(),
            only_expected: Vec::new(),
            only_actual: Vec::new(),
            first_nan: None,
        }
    }

    /// Whether the sides have a path in common, and diverge at none.
    pub fn passed(&self) -> bool {
        !self.comparisons.is_empty() && self.first_divergence().is_none()
    }

    /// The first path that diverges.
    pub fn first_divergence(&self) -> Option<&Comparison> {
        self.comparisons.iter().find(|each| each.diverges())
    }

    /// The first path whose relative error is above rounding, and 30 times that of any before. A small
    /// mistake shows here long before it diverges.
    pub fn first_jump(&self) -> Option<&Comparison> {
        const ROUNDING: f64 = 1e-5;
        let mut largest = 0.0_f64;
        self.comparisons.iter().find(|each| {
            let (error, before) = (each.relative_error().unwrap_or(0.0), largest);
            largest = largest.max(error);
            self.in_execution_order && error > ROUNDING && error > 30.0 * before
        })
    }

    /// The prefix of one side's paths, and what to read it as, that would pair up the most of those left over.
    fn likely_rename(&self) -> Option<(&str, &str)> {
        /// Each way to cut a path at a dot, or not at all, as its prefix and the rest.
        fn cuts(path: &str) -> impl Iterator<Item = (&str, &str)> {
            let dots = path.match_indices('.').take(3);
            [("", path)]
                .into_iter()
                .chain(dots.map(|(at, _)| (&path[..at], &path[at + 1..])))
        }
        let mut prefixes = BTreeMap::<_, Vec<_>>::new();
        for (prefix, rest) in self.only_expected.iter().flat_map(|it| cuts(it)) {
            // An ending that many paths share says nothing, and would make the search quadratic.
            let known = prefixes.entry(rest).or_default();
            known.extend((known.len() < 8).then_some(prefix));
        }
        let mut votes = BTreeMap::<_, usize>::new();
        for (own, rest) in self.only_actual.iter().flat_map(|it| cuts(it)) {
            for &other in prefixes.get(rest).into_iter().flatten() {
                let pair = if own.is_empty() {
                    (other, own)
                } else {
                    (own, other)
                };
                *votes.entry(pair).or_default() += 1;
            }
        }
        let best = votes
            .into_iter()
            .max_by_key(|&((from, to), count)| (count, Reverse(from.len() + to.len())))?;
        (best.1 > self.comparisons.len()).then_some(best.0)
    }

    /// Every path that both sides have, in the execution order of the expected side, or failing
    /// that, of the actual side. If neither records one, they are in order of name and number.
    pub fn comparisons(&self) -> &[Comparison] {
        &self.comparisons
    }

    /// The paths that only the expected side has.
    pub fn only_expected(&self) -> &[String] {
        &self.only_expected
    }

    /// The paths that only the actual side has.
    pub fn only_actual(&self) -> &[String] {
        &self.only_actual
    }

    /// The first path with a NaN on either side.
    pub fn first_nan(&self) -> Option<&str> {
        Some(&self.first_nan.as_ref()?.path)
    }

    /// Writes a page that plots the error by layer, replacing `path` atomically.
    pub fn save_html(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        write_atomically(path.as_ref(), |file| write!(file, "{}", Page(self)))
    }

    /// The summary, without the lists of paths.
    pub(super) fn verdict(&self) -> impl fmt::Display {
        fmt::from_fn(|f| {
            let compared = self.comparisons.len();
            match self.first_divergence() {
                _ if compared == 0 => write!(f, "nothing to compare: no path is on both sides")?,
                Some(first) => {
                    let diverging = self.comparisons.iter().filter(|each| each.diverges());
                    writeln!(f, "first divergence: {first}")?;
                    write!(f, "{} of {compared} paths diverge", diverging.count())?;
                    if !self.in_execution_order {
                        write!(f, "; neither file records execution order, so names decide")?;
                    }
                }
                None => {
                    write!(f, "no divergence in {compared} paths")?;
                    let errors = self.comparisons.iter();
                    let errors = errors.filter_map(|each| Some((each.relative_error()?, each)));
                    let largest = errors.max_by(|a, b| a.0.total_cmp(&b.0));
                    if let Some((error, at)) = largest.filter(|(error, _)| *error > 0.0) {
                        let path = at.path();
                        write!(f, "; the largest relative error is {error:.1e}, at {path}")?;
                    }
                }
            }
            let diverging = self.first_divergence().map(Comparison::path);
            let mut until = self
                .comparisons
                .iter()
                .take_while(|it| Some(it.path()) != diverging);
            if let Some(jump) = self
                .first_jump()
                .filter(|jump| until.any(|it| it.path() == jump.path()))
            {
                let (path, error) = (jump.path(), jump.relative_error().unwrap_or_default());
                write!(
                    f,
                    "\nthe relative error first jumps at {path}, to {error:.1e}"
                )?;
            }
            let unpaired = self.only_expected.len().min(self.only_actual.len());
            if unpaired > compared {
                write!(
                    f,
                    "\nonly {compared} of {} paths were compared",
                    compared + unpaired
                )?;
                if let Some((from, to)) = self.likely_rename() {
                    write!(f, "; try --rename {from}={to}")?;
                }
            }
            match &self.first_nan {
                Some(Nan { path, side, index }) => {
                    write!(f, "\nfirst NaN: {path} at {index:?}, in {side}")
                }
                None => Ok(()),
            }
        })
    }

    /// The name of each side that has paths of its own, and those paths.
    pub(super) fn unshared(&self) -> impl Iterator<Item = (&String, &Vec<String>)> {
        let sides = self
            .names
            .iter()
            .zip([&self.only_expected, &self.only_actual]);
        sides.filter(|(_, paths)| !paths.is_empty())
    }
}

impl fmt::Display for DiffReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The verdict comes last, where a long list cannot scroll it away.
        for (name, paths) in self.unshared() {
            writeln!(f, "only in {name} ({}):", paths.len())?;
            paths.iter().try_for_each(|path| writeln!(f, "  {path}"))?;
        }
        self.verdict().fmt(f)
    }
}

impl Serialize for DiffReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let first = self.first_divergence().map(Comparison::path);
        let missing: Vec<_> = self.only_expected.iter().chain(&self.only_actual).collect();
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("version", &1)?;
        map.serialize_entry("passed", &self.passed())?;
        map.serialize_entry("first_divergence", &first)?;
        map.serialize_entry("first_jump", &self.first_jump().map(Comparison::path))?;
        map.serialize_entry("first_nan", &self.first_nan)?;
        map.serialize_entry("compared", &self.comparisons.len())?;
        map.serialize_entry("missing", &missing)?;
        map.serialize_entry("only_expected", &self.only_expected)?;
        map.serialize_entry("only_actual", &self.only_actual)?;
        map.serialize_entry("in_execution_order", &self.in_execution_order)?;
        map.serialize_entry("comparisons", &self.comparisons)?;
        map.end()
    }
}
