//! Replacing a file on Windows, where one that is mapped can be renamed, and not replaced or deleted.
//! It needs nothing of that system, so it also stands in where there are no files.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile};

/// Ends the name of a file that has been replaced, and that something may still have mapped.
const REPLACED: &str = ".replaced";

pub(crate) struct Draft {
    file: NamedTempFile,
    path: PathBuf,
    prefix: OsString,
}

impl Draft {
    pub(crate) fn open(path: PathBuf) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let prefix = OsString::from_iter([
            ".".as_ref(),
            path.file_name().unwrap_or_default(),
            ".".as_ref(),
        ]);
        let file = Builder::new()
            .prefix(&prefix)
            .tempfile_in(folder_of(&path))?;
        Ok(Self { file, path, prefix })
    }

    pub(crate) fn as_file(&self) -> &File {
        self.file.as_file()
    }

    pub(crate) fn commit(self) -> io::Result<()> {
        let Self { file, path, prefix } = self;
        file.as_file().sync_all()?;
        let aside = file.path().with_added_extension(&REPLACED[1..]);
        if let Err(refused) = file.persist(&path) {
            // A kill between the two renames leaves both files whole, under their other names.
            fs::rename(&path, &aside).map_err(|_| refused.error)?;
            if let Err(refused) = refused.file.persist(&path) {
                fs::rename(&aside, &path)?;
                return Err(refused.error);
            }
        }
        // Those that are still mapped stay, for a later write to remove.
        for entry in fs::read_dir(folder_of(&path))
            .into_iter()
            .flatten()
            .flatten()
        {
            let name = entry.file_name();
            let name = name.as_encoded_bytes();
            if name.starts_with(prefix.as_encoded_bytes()) && name.ends_with(REPLACED.as_bytes()) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
