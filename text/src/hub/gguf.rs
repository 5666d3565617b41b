//! One GGUF model out of the many in a repository, picked as in `OWNER/NAME:Q4_K_M`.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tensorjack_nn::gguf::part_paths;

use super::{cached_snapshot, download_file, explained, repository, require_network};

/// The file, or the first of the files, that `tag` picks. If they are in the cache, it needs no network.
pub fn fetch(name: &str, tag: &str) -> Result<PathBuf> {
    ensure!(
        !tag.is_empty(),
        "{name}: needs a type after the colon, as in {name}:Q4_K_M"
    );
    let cache = hf_hub::resolve_cache_dir();
    if let Some(folder) = cached_snapshot(&cache, name)
        && let Ok(first) = pick(files_under(&folder, Path::new("")), tag)
        && part_paths(folder.join(&first))
            .iter()
            .all(|part| part.exists())
    {
        return Ok(folder.join(first));
    }
    require_network(&format!("{name}:{tag}"), &cache)?;
    download(name, tag)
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

fn download(name: &str, tag: &str) -> Result<PathBuf> {
    let repository = repository(name)?;
    let info = repository
        .info()
        .send()
        .map_err(|error| explained(error, "its list of files"))?;
    let files = info.siblings.into_iter().flatten();
    let file = pick(files.map(|file| file.rfilename.into()).collect(), tag)?;
    // The name becomes a path in the cache, so it must not lead out of it.
    let plain = file
        .components()
        .all(|part| matches!(part, Component::Normal(_)));
    ensure!(plain, "{} is not a plain file name", file.display());
    let get = |revision: &str, file: &Path| {
        let name = hub_name(file);
        download_file(&repository, revision, &name)?.with_context(|| format!("{name} is missing"))
    };
    let first = get("main", &file)?;
    // Every part comes from one commit, even if the model changes meanwhile.
    let snapshot = first.ancestors().nth(file.components().count());
    let commit = snapshot
        .and_then(Path::file_name)
        .context("the cache has no folder for it")?;
    for part in &part_paths(&file)[1..] {
        get(&commit.to_string_lossy(), part)?;
    }
    Ok(first)
}
