//! Reading files as people have them, and writing files that are never left half done.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use tensorjack::{CoreError, Result};

/// The largest file that [`read_text`] and [`read_json`] read: 1 GiB.
pub const MAX_TEXT_BYTES: u64 = 1 << 30;

/// Reads UTF-8 or UTF-16 text, dropping a byte-order mark and giving every line a `\n` ending.
///
/// Errors name the file, and the line where it stops being text.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let too_large = || {
        malformed(
            path,
            format_args!("text is limited to {MAX_TEXT_BYTES} bytes"),
        )
    };
    let file = open(path)?;
    if file
        .metadata()
        .is_ok_and(|facts| facts.len() > MAX_TEXT_BYTES)
    {
        return Err(too_large());
    }
    // A pipe has no length to check beforehand.
    let mut bytes = Vec::new();
    let read = file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes);
    if read.map_err(|error| failed("read", path, error))? as u64 > MAX_TEXT_BYTES {
        return Err(too_large());
    }
    refuse_lfs_pointer(path, &bytes)?;
    let text = decode(bytes).map_err(|problem| malformed(path, problem))?;
    Ok(match (text.contains('\r'), text.contains('\n')) {
        (false, _) => text,
        (true, true) => text.replace("\r\n", "\n"),
        (true, false) => text.replace('\r', "\n"),
    })
}

/// Reads one JSON value from any file that [`read_text`] takes.
pub fn read_json<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<T> {
    let path = path.as_ref();
    serde_json::from_str(&read_text(path)?).map_err(|error| {
        let cause = if error.is_eof() {
            "the JSON is cut off"
        } else {
            "bad JSON"
        };
        malformed(path, format_args!("{cause}: {error}")).with_source(error)
    })
}

/// Replaces the file at `path` with what `write` writes. On any failure the old file stays whole.
pub fn write_atomically(
    path: impl AsRef<Path>,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let path = path.as_ref();
    let fail = |error| failed("write", path, error);
    let fill = |file: &File| {
        let mut writer = NamedWriter {
            inner: BufWriter::new(file),
            path,
        };
        write(&mut writer)?;
        Ok(writer.flush()?)
    };
    let old = fs::metadata(path).ok();
    // Renaming over a device or a pipe would replace it.
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return fill(&File::create(path).map_err(fail)?);
    }
    // A link keeps pointing where it did.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let folder = target
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty());
    let draft = tempfile::Builder::new()
        .make_in(folder.unwrap_or(Path::new(".")), |draft| {
            File::create_new(draft)
        })
        .map_err(fail)?;
    if let Some(old) = old {
        draft
            .as_file()
            .set_permissions(old.permissions())
            .map_err(fail)?;
    }
    fill(draft.as_file())?;
    draft.as_file().sync_all().map_err(fail)?;
    draft.persist(&target).map_err(|error| fail(error.error))?;
    Ok(())
}

/// Puts the file's name in errors, so that callers can use a bare `?`.
struct NamedWriter<'a, W> {
    inner: W,
    path: &'a Path,
}

impl<W> NamedWriter<'_, W> {
    fn name(&self, error: io::Error) -> io::Error {
        io::Error::new(
            error.kind(),
            format!("cannot write {}: {error}", self.path.display()),
        )
    }
}

impl<W: Write> Write for NamedWriter<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).map_err(|error| self.name(error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush().map_err(|error| self.name(error))
    }
}

fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let mut text = match bytes[..] {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err("it is UTF-32; save it as UTF-8".into());
        }
        // Without a mark, UTF-16 shows in the zero half of an ASCII character.
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => decode_utf16(&bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => decode_utf16(&bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let line = last_line(&error.as_bytes()[..error.utf8_error().valid_up_to()]);
            format!("line {line} is not UTF-8; save the file as UTF-8")
        })?,
    };
    if let Some(zero) = text.find('\0') {
        let line = last_line(&text.as_bytes()[..zero]);
        return Err(format!(
            "line {line} has a zero byte, so this is not UTF-8 text"
        ));
    }
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (units, []) = bytes.as_chunks() else {
        return Err("it is UTF-16 that is cut off in the middle of a character".into());
    };
    let mut text = String::new();
    for character in char::decode_utf16(units.iter().copied().map(unit)) {
        match character {
            Ok(character) => text.push(character),
            Err(_) => return Err(format!("line {} is not UTF-16", last_line(text.as_bytes()))),
        }
    }
    Ok(text)
}

fn last_line(text: &[u8]) -> usize {
    1 + text.iter().filter(|&&byte| byte == b'\n').count()
}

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
