//! Checking where a result will go before the work that makes it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// Refuses an `output` that cannot be made, or that would replace one of the command's `inputs`.
pub fn check(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let name = output.display();
    let absolute = std::path::absolute(output)?;
    ensure!(
        absolute.parent().is_some_and(Path::is_dir),
        "cannot write {name}: its folder does not exist"
    );
    ensure!(!output.is_dir(), "cannot write {name}: it is a folder");
    if let Ok(target) = output.canonicalize() {
        let is_target = |input: &PathBuf| input.canonicalize().is_ok_and(|input| input == target);
        ensure!(
            !inputs.iter().any(is_target),
            "cannot write {name}: this command reads it"
        );
    }
    Ok(())
}
