//! What can go wrong outside a case.

use std::io;
use std::path::{Path, PathBuf};

use tensorjack::CoreError;

/// A file could not be used, or a check failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// A file could not be read or written.
    #[error("cannot {action} {}", path.display())]
    #[non_exhaustive]
    Io {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },

    /// A file is not in the format that it should be in.
    #[error("{}: {message}", path.display())]
    #[non_exhaustive]
    Malformed { path: PathBuf, message: String },

    /// One line of a case file is not a case. `name` is that of the case, if the line gives one.
    #[error("{}, line {line}: {message}", path.display())]
    #[non_exhaustive]
    MalformedCase {
        path: PathBuf,
        line: usize,
        name: Option<String>,
        message: String,
    },

    /// One line of a list of known failures is wrong.
    #[error("known failures, line {line}: {message}")]
    #[non_exhaustive]
    KnownFailures { line: usize, message: String },

    /// A check ran and found a fault.
    #[error("{message}")]
    #[non_exhaustive]
    Failed { message: String },

    /// An op failed.
    #[error(transparent)]
    Core(#[from] CoreError),
}

impl Error {
    /// For `map_err`, with an action such as `"read"`.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Io {
            action,
            path: path.into(),
            source,
        }
    }

    pub(crate) fn malformed(path: &Path, message: impl Into<String>) -> Self {
        Self::Malformed {
            path: path.into(),
            message: message.into(),
        }
    }
}
