//! Writing files that are never left half done.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

#[cfg(unix)]
use atomic_write_file::AtomicWriteFile as Draft;
use tensorjack::Result;

use crate::errors::failed;
#[cfg(not(unix))]
use crate::windows::Draft;

/// Replaces the file at `path` with what `fill` writes. On any failure the old file stays whole.
///
/// The inner error is `fill`'s own.
pub fn replace<E>(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> Result<(), E>,
) -> io::Result<Result<(), E>> {
    let buffered = |file: &File| {
        let mut writer = BufWriter::new(file);
        match fill(&mut writer) {
            Ok(()) => writer.flush().map(Ok),
            failed => Ok(failed),
        }
    };
    // Renaming over a device or a pipe would replace it.
    if fs::metadata(path).is_ok_and(|old| !old.is_file()) {
        return buffered(&File::create(path)?);
    }
    // A link keeps pointing where it did.
    let draft = Draft::open(fs::canonicalize(path).unwrap_or_else(|_| path.into()))?;
    match buffered(draft.as_file())? {
        Ok(()) => commit(draft, path).map(Ok),
        failed => Ok(failed),
    }
}

/// On Linux a draft has no name. To replace a file it needs one for an instant, in which a kill would
/// leave it behind; a new file does not.
#[cfg(target_os = "linux")]
fn commit(draft: Draft, path: &Path) -> io::Result<()> {
    use std::os::fd::AsRawFd;

    use nix::fcntl::{AT_FDCWD, AtFlags};
    draft.sync_all()?;
    let (source, follow) = (
        format!("/proc/self/fd/{}", draft.as_raw_fd()),
        AtFlags::AT_SYMLINK_FOLLOW,
    );
    match (
        nix::unistd::linkat(AT_FDCWD, &*source, AT_FDCWD, path, follow),
        draft.directory(),
    ) {
        (Ok(()), Some(folder)) => Ok(nix::unistd::fsync(folder)?),
        (Ok(()), None) => Ok(()),
        (Err(_), _) => draft.commit(),
    }
}

#[cfg(not(target_os = "linux"))]
fn commit(draft: Draft, _: &Path) -> io::Result<()> {
    draft.commit()
}

/// [`replace`], with errors that name the file.
pub fn write_atomically(
    path: impl AsRef<Path>,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let path = path.as_ref();
    replace(path, |inner| write(&mut NamedWriter { inner, path }))
        .map_err(|error| failed("write", path, error))?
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
            // Nor would a kill at this point leave a draft.
            #[cfg(target_os = "linux")]
            assert_eq!(fs::read_dir(&folder)?.count(), 1);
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

    #[test]
    fn a_mapped_file_is_replaced_and_its_readers_keep_the_old_bytes() -> Result<()> {
        let folder = TempDir::new()?;
        let path = folder.path().join("my wéights");
        let write =
            |text: &str| write_atomically(&path, |file| Ok(file.write_all(text.as_bytes())?));
        write("first")?;
        let first = crate::Region::open(&path)?;
        write("second")?;
        let second = crate::Region::open(&path)?;
        write("third")?;
        assert_eq!(
            [first.as_ref(), second.as_ref(), &fs::read(&path)?],
            [&b"first"[..], b"second", b"third"]
        );
        drop((first, second));
        write("last")?;
        assert_eq!(fs::read_dir(&folder)?.count(), 1);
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
