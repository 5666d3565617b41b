//! The files of a model as `transformers` saves it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use tensorjack_files::read_json;

use super::repository::Repository;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Each model has one of these, which says how to prepare its input.
const PREPROCESSORS: [&str; 2] = ["tokenizer.json", "preprocessor_config.json"];
const OPTIONAL: [&str; 3] = [
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
];

/// The folder that holds the model.
pub(super) fn fetch(repository: &Repository<'_>) -> Result<PathBuf> {
    let (name, snapshot) = (repository.name, repository.cached_snapshot());
    let missing = snapshot.as_deref().map(first_missing_file);
    if let (Some(folder), Some(None)) = (snapshot, &missing) {
        return Ok(folder);
    }
    let what = missing
        .flatten()
        .map_or(name.into(), |file| format!("{file} of {name}"));
    repository.require_network(&what)?;
    download(repository).with_context(|| {
        format!("{name} is not a folder or in the cache, and cannot be downloaded")
    })
}

fn first_missing_file(folder: &Path) -> Option<String> {
    let has = |file: &str| folder.join(file).exists();
    let weights = if has(WEIGHTS) {
        None
    } else {
        shards(&folder.join(INDEX)).ok()
    };
    let preprocessor = PREPROCESSORS
        .into_iter()
        .find(|file| has(file))
        .unwrap_or(PREPROCESSORS[0]);
    let needed = ["config.json", preprocessor].map(String::from).into_iter();
    needed
        .chain(weights.unwrap_or([WEIGHTS.into()].into()))
        .find(|file| !has(file))
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
    let json: Value = read_json(index)?;
    let files = json["weight_map"]
        .as_object()
        .into_iter()
        .flat_map(|map| map.values());
    // A shard's name becomes a path in the cache, so it must not lead out of it.
    let checked = files.map(|file| match file.as_str() {
        Some(name) if Path::new(name).file_name().is_some_and(|last| last == name) => {
            Ok(name.into())
        }
        _ => Err(anyhow!(
            "{}: the shard {file} is not a plain file name",
            index.display()
        )),
    });
    checked.collect()
}

/// The weights come last, so that a download that was stopped never looks complete.
fn download(repository: &Repository<'_>) -> Result<PathBuf> {
    let (name, get) = (repository.name, |file: &str| repository.download(file));
    let config = get("config.json")?.with_context(|| {
        format!("it has no config.json; to pick a GGUF file, write {name}:Q4_K_M or the like")
    })?;
    let folder = config.parent().context("the cache has no folder for it")?;
    for file in OPTIONAL.into_iter().chain(PREPROCESSORS) {
        get(file)?;
    }
    if get(WEIGHTS)?.is_none() {
        let index = get(INDEX)?.with_context(|| format!("it has no {WEIGHTS} or {INDEX}"))?;
        for shard in shards(&index)? {
            get(&shard)?.with_context(|| format!("its shard {shard} is missing"))?;
        }
    }
    Ok(folder.into())
}
