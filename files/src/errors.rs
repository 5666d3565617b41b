//! Errors that name a file.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::path::Path;

use tensorjack::{CoreError, Result};

/// Opens a file to read, and refuses a folder.
pub fn open(path: &Path) -> Result<File> {
    if path.is_dir() {
        return Err(malformed(path, "expected a file, found a folder"));
    }
    File::open(path).map_err(|error| failed("read", path, error))
}

/// A clone made without Git LFS has pointers in place of its large files.
pub fn refuse_lfs_pointer(bytes: &[u8]) -> Result<(), &'static str> {
    match bytes.starts_with(b"version https://git-lfs") {
        true => Err("this is a Git LFS pointer, not the file; run `git lfs pull`"),
        false => Ok(()),
    }
}

/// The failure to `verb` the file.
pub fn failed(verb: &str, path: &Path, error: io::Error) -> CoreError {
    let message = format!("cannot {verb} {}: {error}", path.display());
    match error.kind() {
        io::ErrorKind::InvalidData => malformed(path, error),
        io::ErrorKind::OutOfMemory => CoreError::oom(message).with_source(error),
        _ => CoreError::io(message).with_source(error),
    }
}

/// A fault of the file's contents.
pub fn malformed(path: &Path, problem: impl Display) -> CoreError {
    CoreError::io(format!("{}: {problem}", path.display()))
}
