//! Finding the first path at which two runs of a model part.

mod html;
mod measure;
mod report;
pub(crate) mod scale;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use tensorjack::observation::{ObservationSelector, ObservationSet, ObservationValue};
use tensorjack::{CoreError, ValidatableConfig};

use crate::{Error, ObservationFile, Tolerance};
pub use measure::Comparison;
pub use report::DiffReport;
use report::Nan;

/// Compares two sets of observations, path by path in execution order.
///
/// A float may be `atol + rtol * |expected|` from the expected one. Unless it is given, `atol`
/// follows the data: it is `rtol` times the size of an ordinary value in the element's row. So one
/// huge activation hides no error in the rest. Integers, flags and text must be equal, and NaN and
/// infinity match only themselves.
///
/// ```no_run
/// use tensorjack_conformance::{Diff, ObservationFile};
///
/// let mut expected = ObservationFile::open("pytorch.safetensors")?;
/// let mut actual = ObservationFile::open("ours.safetensors")?;
/// let report = Diff::new().compare_files(&mut expected, &mut actual)?;
/// assert!(report.passed(), "{report}");
/// # Ok::<(), tensorjack_conformance::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Diff {
    rtol: f64,
    atol: Option<f64>,
    renames: Vec<(ObservationSelector, String)>,
}

impl Default for Diff {
    fn default() -> Self {
        Self {
            rtol: 2e-3,
            atol: None,
            renames: Vec::new(),
        }
    }
}

impl Diff {
    /// The default tolerance, `rtol` = 0.002, which suits two runs in `f32`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the relative tolerance.
    #[must_use]
    pub fn with_rtol(self, rtol: f64) -> Self {
        Self { rtol, ..self }
    }

    /// Fixes the absolute tolerance, which makes the test that of `numpy.allclose`.
    #[must_use]
    pub fn with_atol(self, atol: f64) -> Self {
        Self {
            atol: Some(atol),
            ..self
        }
    }

    /// Reads paths under the prefix `from`, on either side, as if they were under `to`. An empty
    /// `to` drops the prefix. The first rename that fits a path is the one that applies.
    #[must_use]
    pub fn with_rename(mut self, from: &str, to: &str) -> Self {
        let [from, to] = [from, to].map(|prefix| prefix.trim_end_matches('.').to_owned());
        self.renames.push((ObservationSelector::Prefix(from), to));
        self
    }

    /// Compares two files, holding one value of each in memory at a time.
    ///
    /// Every value is read, so a malformed one is an error even if only one file has its path.
    pub fn compare_files(
        &self,
        expected: &mut ObservationFile,
        actual: &mut ObservationFile,
    ) -> Result<DiffReport, Error> {
        self.compare([Source::File(expected), Source::File(actual)])
    }

    /// Compares two sets in memory.
    pub fn compare_sets(
        &self,
        expected: &ObservationSet,
        actual: &ObservationSet,
    ) -> Result<DiffReport, Error> {
        self.compare([Source::Set(expected), Source::Set(actual)])
    }

    fn compare(&self, mut sources: [Source<'_>; 2]) -> Result<DiffReport, Error> {
        self.validate()?;
        let paths = sources.each_ref().map(Source::paths);
        self.check_renames_apply(&paths)?;
        let renamed = [self.rename_all(&paths[0])?, self.rename_all(&paths[1])?];
        let originals: [BTreeMap<_, _>; 2] =
            [0, 1].map(|side| renamed[side].iter().zip(&paths[side]).collect());

        let leader = sources.iter().position(Source::has_execution_order);
        let first = leader.unwrap_or(0);
        let mut order = merge(&renamed[first], &renamed[1 - first]);
        if leader.is_none() {
            order.sort_by_cached_key(|path| numeric_order(path));
        }
        let mut report = DiffReport::new(sources.each_ref().map(Source::name), leader.is_some());
        for path in order {
            let mut values = [None, None];
            for (side, source) in sources.iter_mut().enumerate() {
                let original = originals[side].get(path);
                values[side] = original
                    .map(|path| source.read(path))
                    .transpose()?
                    .flatten();
            }
            if report.first_nan.is_none() {
                report.first_nan = Nan::find(path, values.each_ref().map(Option::as_deref));
            }
            match values {
                [Some(expected), Some(actual)] => {
                    let comparison = Comparison::new(path, &expected, &actual, self);
                    report.comparisons.push(comparison);
                }
                [Some(_), None] => report.only_expected.push(path.clone()),
                [None, _] => report.only_actual.push(path.clone()),
            }
        }
        Ok(report)
    }

    fn check_renames_apply(&self, paths: &[Vec<String>; 2]) -> Result<(), CoreError> {
        for (from, _) in &self.renames {
            if !paths.iter().flatten().any(|path| from.matches(path)) {
                return Err(CoreError::invalid_config(format!(
                    "no path has the prefix `{}` that is to be renamed",
                    from.path()
                )));
            }
        }
        Ok(())
    }

    fn rename_all(&self, paths: &[String]) -> Result<Vec<String>, CoreError> {
        let mut origins = BTreeMap::new();
        let rename = |path| {
            let renamed = self.rename(path);
            match origins.insert(renamed.clone(), path) {
                Some(other) => Err(CoreError::invalid_config(format!(
                    "renaming makes both `{other}` and `{path}` into `{renamed}`"
                ))),
                None => Ok(renamed),
            }
        };
        paths.iter().map(String::as_str).map(rename).collect()
    }

    fn rename(&self, path: &str) -> String {
        let Some((from, to)) = self.renames.iter().find(|(from, _)| from.matches(path)) else {
            return path.into();
        };
        let rest = &path[from.path().len()..];
        match to.as_str() {
            // The prefix itself would be left with no name, so it keeps its own.
            "" => rest.strip_prefix('.').unwrap_or(path).into(),
            to => format!("{to}{rest}"),
        }
    }
}

impl ValidatableConfig for Diff {
    fn validate(&self) -> Result<(), CoreError> {
        let tolerance = Tolerance::new(self.rtol, self.atol.unwrap_or(0.0));
        tolerance.validate().map_err(CoreError::invalid_config)
    }
}

enum Source<'a> {
    File(&'a mut ObservationFile),
    Set(&'a ObservationSet),
}

impl<'a> Source<'a> {
    fn name(&self) -> Option<String> {
        match self {
            Self::File(file) => Some(file.name().display().to_string()),
            Self::Set(_) => None,
        }
    }

    fn has_execution_order(&self) -> bool {
        match self {
            Self::File(file) => file.has_execution_order(),
            Self::Set(_) => true,
        }
    }

    fn paths(&self) -> Vec<String> {
        match self {
            Self::File(file) => file.paths().map(Into::into).collect(),
            Self::Set(set) => set
                .iter_in_execution_order()
                .map(|(path, _)| path.into())
                .collect(),
        }
    }

    fn read(&mut self, path: &str) -> Result<Option<Cow<'a, ObservationValue>>, Error> {
        Ok(match self {
            Self::File(file) => Some(Cow::Owned(file.read(path)?)),
            Self::Set(set) => set.get(path).map(Cow::Borrowed),
        })
    }
}

/// The paths of `leader` in order. Each that only `other` has comes after the shared path that it
/// follows there.
fn merge<'a>(leader: &'a [String], other: &'a [String]) -> Vec<&'a String> {
    let known: BTreeSet<_> = leader.iter().collect();
    let (mut followers, mut last_shared) = (BTreeMap::<_, Vec<_>>::new(), None);
    for path in other {
        if known.contains(path) {
            last_shared = Some(path);
        } else {
            followers.entry(last_shared).or_default().push(path);
        }
    }
    let mut order = followers.remove(&None).unwrap_or_default();
    for path in leader {
        order.push(path);
        order.extend(followers.remove(&Some(path)).unwrap_or_default());
    }
    order
}

/// A sort key that puts `layers.2` before `layers.10`, and `layer2` before `layer10`.
fn numeric_order(path: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = path
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    // Of two numbers, the longer is the larger.
    runs.map(|run| (run.len() * usize::from(run[0].is_ascii_digit()), run.into()))
        .collect()
}
