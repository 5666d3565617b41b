//! A run's folder.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use tensorjack_files::failed;

use super::TrainerOptions;
use crate::Error;
use crate::error::ensure;

pub const CHECKPOINT: &str = "checkpoint.safetensors";
pub const MODEL: &str = "model.safetensors";
pub const BEST: &str = "best";
pub const LOGS: &str = "logs";

pub fn check_is_free(options: &TrainerOptions) -> Result<(), Error> {
    let (out, prefix) = (options.out.display(), options.name_prefix);
    ensure!(
        options.resume || options.overwrite || !options.out.join(CHECKPOINT).exists(),
        "{out} holds an earlier run; pass {prefix}resume to go on with it, or {prefix}overwrite to replace it"
    );
    Ok(())
}

/// Refuses to replace `name`, unless a run made it or the options allow that.
pub fn check_is_ours(options: &TrainerOptions, name: &str) -> Result<(), Error> {
    let (out, prefix) = (&options.out, options.name_prefix);
    ensure!(
        options.overwrite || out.join(CHECKPOINT).exists() || !out.join(name).exists(),
        "{} holds `{name}` and no checkpoint; pass {prefix}overwrite to replace it",
        out.display()
    );
    Ok(())
}

/// Makes the folder, and keeps other runs out of it while the result is open.
pub fn claim(folder: &Path) -> Result<File, Error> {
    fs::create_dir_all(folder).map_err(|error| failed("create", folder, error))?;
    // Only Unix locks a folder itself, which leaves no file behind.
    let file = if cfg!(unix) {
        File::open(folder)
    } else {
        File::create(folder.join(".lock"))
    };
    let (file, name) = (
        file.map_err(|error| failed("open", folder, error))?,
        folder.display(),
    );
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            return Err(Error::new(format_args!("another run is using {name}")));
        }
        Err(TryLockError::Error(error)) => {
            tracing::warn!("cannot keep other runs out of {name}: {error}")
        }
    }
    Ok(file)
}
