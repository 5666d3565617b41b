//! Opening files, and errors that name them.

mod atomic;
mod text;

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::path::Path;

use tensorjack::{CoreError, Result};

pub(crate) use atomic::write_atomically;
pub(crate) use text::read_json;
pub use text::read_text;

pub(crate) fn open(path: &Path) -> Result<File> {
    if path.is_dir() {
        return Err(malformed(path, "expected a file, found a folder"));
    }
    File::open(path).map_err(|error| failed("read", path, error))
}

/// A clone made without Git LFS has these in place of its large files.
pub(crate) fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(malformed(
            path,
            "this is a Git LFS pointer, not the file; run `git lfs pull`",
        ));
    }
    Ok(())
}

pub(crate) fn failed(verb: &str, path: &Path, error: io::Error) -> CoreError {
    let message = format!("cannot {verb} {}: {error}", path.display());
    match error.kind() {
        io::ErrorKind::OutOfMemory => CoreError::oom(message).with_source(error),
        _ => CoreError::io(message).with_source(error),
    }
}

pub(crate) fn malformed(path: &Path, problem: impl Display) -> CoreError {
    CoreError::io(format!("{}: {problem}", path.display()))
}
