//! Which points to record, and how.

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Not;

use serde::{Deserialize, Serialize};

/// Picks points by path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "match", content = "path", rename_all = "snake_case")]
#[non_exhaustive]
pub enum ObservationSelector {
    /// This path alone.
    Exact(String),
    /// This path and all below it: `layers.2` picks `layers.2.mlp`, and not `layers.20`.
    Prefix(String),
}

impl ObservationSelector {
    /// Whether it picks `path`.
    pub fn matches(&self, path: &str) -> bool {
        match self {
            Self::Exact(exact) => path == exact,
            Self::Prefix(prefix) => path
                .strip_prefix(prefix.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.')),
        }
    }

    /// The path or the prefix.
    pub fn path(&self) -> &str {
        let (Self::Exact(path) | Self::Prefix(path)) = self;
        path
    }
}

/// What a [`Capture`](super::Capture) records. With no selectors, that is every point.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObservationRequest {
    selectors: Vec<ObservationSelector>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) byte_budget: Option<usize>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(super) summaries: bool,
}

impl ObservationRequest {
    /// Every point.
    pub fn all() -> Self {
        Self::default()
    }

    /// The points that any of `selectors` picks.
    pub fn selected(selectors: impl IntoIterator<Item = ObservationSelector>) -> Self {
        Self {
            selectors: selectors.into_iter().collect(),
            ..Self::default()
        }
    }

    /// Records at most `bytes` of values. A point that does not fit is left on the device, and is
    /// listed in [`CaptureReport::over_budget`](super::CaptureReport::over_budget).
    #[must_use]
    pub fn with_byte_budget(self, bytes: usize) -> Self {
        Self {
            byte_budget: Some(bytes),
            ..self
        }
    }

    /// Records `PATH.min`, `PATH.max`, `PATH.mean` and `PATH.nan_count` in place of each tensor.
    ///
    /// They are computed on the device. The first three leave NaN out, and are NaN if nothing is left.
    #[must_use]
    pub fn with_summaries(self) -> Self {
        Self {
            summaries: true,
            ..self
        }
    }

    /// Whether the point at `path` is wanted.
    pub fn matches(&self, path: &str) -> bool {
        self.selectors.is_empty() || self.selectors.iter().any(|selector| selector.matches(path))
    }

    /// The selectors.
    pub fn selectors(&self) -> &[ObservationSelector] {
        &self.selectors
    }
}
