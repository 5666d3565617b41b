//! Writing files that are never left half done.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use tensorjack::Result;

use super::failed;

/// Replaces the file at `path` with what `write` writes. On any failure the old file stays whole.
pub(crate) fn write_atomically(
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

#[cfg(test)]
mod tests {
    use tempfile::TempDir;
    use tensorjack::CoreError;

    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() -> Result<()> {
        let folder = TempDir::new()?;
        let path = folder.path().join("out");
        write_atomically(&path, |file| Ok(file.write_all(b"old")?))?;
        let failed = write_atomically(&path, |file| {
            file.write_all(&[0; 100_000])?;
            Err(CoreError::io("the disk is full"))
        });
        assert!(failed.unwrap_err().to_string().contains("the disk is full"));
        assert_eq!(
            (fs::read(&path)?, fs::read_dir(&folder)?.count()),
            (b"old".into(), 1)
        );
        let failed = write_atomically(path.join("below"), |_| Ok(()));
        assert!(failed.unwrap_err().to_string().contains("below"));
        Ok(())
    }

    #[cfg(unix)]
    #[test]
    fn a_write_keeps_links_and_permissions() -> Result<()> {
        use std::os::unix::fs::{PermissionsExt, symlink};
        let folder = TempDir::new()?;
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        fs::write(&file, "old")?;
        fs::set_permissions(&file, fs::Permissions::from_mode(0o640))?;
        symlink(&file, &link)?;
        write_atomically(&link, |file| Ok(file.write_all(b"new")?))?;
        assert!(link.is_symlink());
        assert_eq!(
            (
                fs::read(&file)?,
                file.metadata()?.permissions().mode() & 0o777
            ),
            (b"new".into(), 0o640)
        );
        Ok(())
    }
}
