//! One GGUF model out of the many in a repository, picked as in `OWNER/NAME:Q4_K_M`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tensorjack_nn::gguf::part_paths;

use super::repository::Repository;

/// The file, or the first of the files, that `tag` picks.
pub(super) fn fetch(repository: &Repository<'_>, tag: &str) -> Result<PathBuf> {
    let name = repository.name;
    ensure!(
        !tag.is_empty(),
        "{name}: needs a type after the colon, as in {name}:Q4_K_M"
    );
    if let Some(folder) = repository.cached_snapshot()
        && let Ok(first) = pick(files_under(&folder, Path::new("")), tag)
        && part_paths(folder.join(&first))
            .iter()
            .all(|part| part.exists())
    {
        return Ok(folder.join(first));
    }
    repository.require_network(&format!("{name}:{tag}"))?;
    download(repository, tag)
        .with_context(|| format!("{name}:{tag} is not in the cache, and cannot be downloaded"))
}

/// The files in `root`'s `folder` and below it, as paths from `root`.
fn files_under(root: &Path, folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(root.join(folder))
        .into_iter()
        .flatten()
        .flatten()
    {
        let path = folder.join(entry.file_name());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_under(root, &path));
        } else {
            files.push(path);
        }
    }
    files
}

/// A path as the Hub writes it.
fn hub_name(path: &Path) -> String {
    let names: Vec<_> = path.iter().map(|name| name.to_string_lossy()).collect();
    names.join("/")
}

/// The first part of the one model whose path is `tag`, or whose name ends in the word `tag`.
fn pick(files: Vec<PathBuf>, tag: &str) -> Result<PathBuf> {
    let wanted = tag.to_lowercase();
    let (mut all, mut matching) = (Vec::new(), Vec::new());
    for file in files {
        let (parts, name) = (part_paths(&file), hub_name(&file).to_lowercase());
        // An `mmproj` file is the image encoder that goes with a model.
        let Some(mut stem) = name
            .strip_suffix(".gguf")
            .filter(|_| parts[0] == file && !name.contains("mmproj"))
        else {
            continue;
        };
        if name == wanted {
            return Ok(file);
        }
        if parts.len() > 1 {
            stem = &stem[..stem.len() - "-00001-of-00002".len()];
        }
        all.push(hub_name(&file));
        if stem
            .strip_suffix(&wanted)
            .is_some_and(|rest| !rest.ends_with(char::is_alphanumeric))
        {
            matching.push(hub_name(&file));
        }
    }
    match &matching[..] {
        [file] => Ok(file.into()),
        [] if all.is_empty() => bail!("it has no GGUF file"),
        [] => bail!("it has no {tag} file; it has {}", all.join(", ")),
        _ => bail!(
            "{tag} could be any of {}; put one of those after the colon",
            matching.join(", ")
        ),
    }
}

fn download(repository: &Repository<'_>, tag: &str) -> Result<PathBuf> {
    let get = |file: &Path| {
        let name = hub_name(file);
        let path = repository.download(&name)?;
        path.with_context(|| format!("{name} is missing"))
    };
    let file = pick(repository.list()?, tag)?;
    let first = get(&file)?;
    for part in &part_paths(&file)[1..] {
        get(part)?;
    }
    Ok(first)
}
