//! Reading text as people save it, and writing files whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use crate::Error;

pub(crate) const LFS_START: &str = "version https://git-lfs";
pub(crate) const LFS_ADVICE: &str = "this is a Git LFS pointer, not the file; run `git lfs pull`";

/// Reads UTF-8 or UTF-16, with or without a byte-order mark, of at most `limit` bytes.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String, Error> {
    let failed = Error::io("read", path);
    let too_large =
        || Error::malformed(path, format!("the file is over the limit of {limit} bytes"));
    let file = File::open(path).map_err(&failed)?;
    if file.metadata().map_err(&failed)?.len() > limit {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    // A pipe has no length to check beforehand.
    if file
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .map_err(&failed)? as u64
        > limit
    {
        return Err(too_large());
    }
    decode(bytes).map_err(|message| Error::malformed(path, message))
}

pub(crate) fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks::<2>();
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        text.ok()
            .filter(|_| rest.is_empty())
            .ok_or("the file is cut-off or invalid UTF-16")
    };
    // JSON starts with an ASCII character, so a zero byte beside it gives UTF-16 away.
    let mut text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
            format!("line {line} is not UTF-8 or UTF-16 text")
        })?,
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// Fills a file beside `path` and renames it, so that a failure leaves the old file whole.
pub(crate) fn write_atomically(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Error> {
    let buffered = |file: &File| {
        let mut writer = BufWriter::new(file);
        fill(&mut writer).and_then(|()| writer.flush())
    };
    let write = || {
        let existing = fs::metadata(path).ok();
        if existing
            .as_ref()
            .is_some_and(|existing| !existing.is_file())
        {
            // A pipe or a device cannot be replaced, and has no contents to lose.
            return buffered(&File::options().write(true).open(path)?);
        }
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let folder = target.parent().filter(|folder| folder != &Path::new(""));
        let temporary = tempfile::Builder::new()
            .make_in(folder.unwrap_or(Path::new(".")), |path| {
                File::create_new(path)
            })?;
        if let Some(existing) = existing {
            temporary
                .as_file()
                .set_permissions(existing.permissions())?;
        }
        buffered(temporary.as_file())?;
        temporary.as_file().sync_all()?;
        temporary.persist(target)?;
        Ok(())
    };
    write().map_err(Error::io("write", path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("résultats 1.jsonl");
        write_atomically(&path, |file| file.write_all(b"old")).unwrap();
        let full_disk = write_atomically(&path, |file| {
            file.write_all(&[0; 100_000])?;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert!(
            full_disk
                .unwrap_err()
                .to_string()
                .contains("résultats 1.jsonl")
        );
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_file_over_the_limit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "12345").unwrap();
        assert_eq!(read_text(file.path(), 5).unwrap(), "12345");
        assert!(
            read_text(file.path(), 4)
                .unwrap_err()
                .to_string()
                .contains("limit of 4 bytes")
        );
    }
}
