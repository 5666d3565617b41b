//! Files, with this crate's errors.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::Error;

/// Reads UTF-8 or UTF-16 of at most `limit` bytes.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String, Error> {
    File::open(path)
        .and_then(|file| tensorjack_files::read_up_to(file, limit))
        .map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => Error::malformed(path, error.to_string()),
            _ => Error::io("read", path)(error),
        })
}

/// On a failure the old file stays whole.
pub(crate) fn write_atomically(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Error> {
    tensorjack_files::replace(path, fill)
        .flatten()
        .map_err(Error::io("write", path))
}
