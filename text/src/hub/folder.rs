//! The files of a model as `transformers` saves it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;
use tensorjack_files::read_json;

use super::Check;
use super::http::Unreachable;
use super::repository::Repository;

/// In order of preference. Each may be an index of shards instead.
const WEIGHTS: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];
/// Each model has one of these, which says how to prepare its input.
const PREPROCESSORS: [&str; 2] = ["tokenizer.json", "preprocessor_config.json"];
const OPTIONAL: [&str; 5] = [
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
];

/// The folder that holds the model.
pub(super) fn fetch(repository: &Repository<'_>, check: &Check) -> Result<PathBuf> {
    let (name, snapshot) = (repository.name, repository.cached_snapshot());
    let missing = snapshot.as_deref().map(first_missing_file);
    if let (Some(folder), Some(None)) = (snapshot, &missing) {
        return complete(repository, &folder).map(|()| folder);
    }
    let what = missing
        .flatten()
        .map_or(name.into(), |file| format!("{file} of {name}"));
    repository.require_network(&what)?;
    let failed = || format!("{name} is not a folder or in the cache, and cannot be downloaded");
    let config = repository.download("config.json").with_context(failed)?;
    let hint =
        || format!("it has no config.json; to pick a GGUF file, write {name}:Q4_K_M or the like");
    let config = config.with_context(hint).with_context(failed)?;
    let folder = config.parent().context("the cache has no folder for it")?;
    check(folder)?;
    download(repository).with_context(failed)?;
    Ok(folder.into())
}

/// Another client may have fetched the weights, and not all that goes with the tokenizer.
fn complete(repository: &Repository<'_>, folder: &Path) -> Result<()> {
    let name = repository.name;
    let mut unknown = OPTIONAL.to_vec();
    unknown.retain(|file| {
        folder.join(PREPROCESSORS[0]).exists() && !repository.is_settled(folder, file)
    });
    repository.pin(folder);
    let warn = |file, why| {
        tracing::warn!(
            "if {name} has a {file}, it is not in the cache, and prompts may be wrong: {why}"
        );
    };
    for file in unknown {
        if repository.require_network(file).is_err() {
            warn(file, "downloads are turned off");
            break;
        }
        match repository.download(file) {
            Err(error) if error.is::<Unreachable>() => {
                warn(file, "the Hub does not answer");
                break;
            }
            result => result.with_context(|| format!("cannot complete the cache of {name}"))?,
        };
    }
    Ok(())
}

fn first_missing_file(folder: &Path) -> Option<String> {
    let has = |file: &str| folder.join(file).exists();
    let weights = WEIGHTS.into_iter().find_map(|file| match has(file) {
        true => Some([file.into()].into()),
        false => shards(&folder.join(index_of(file))).ok(),
    });
    let preprocessor = PREPROCESSORS
        .into_iter()
        .find(|file| has(file))
        .unwrap_or(PREPROCESSORS[0]);
    let needed = ["config.json", preprocessor].map(String::from).into_iter();
    needed
        .chain(weights.unwrap_or([WEIGHTS[0].into()].into()))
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
fn download(repository: &Repository<'_>) -> Result<()> {
    let get = |file: &str| repository.download(file);
    for file in OPTIONAL.into_iter().chain(PREPROCESSORS) {
        get(file)?;
    }
    for file in WEIGHTS {
        if get(file)?.is_some() {
            return Ok(());
        }
        if let Some(index) = get(&index_of(file))? {
            for shard in shards(&index)? {
                get(&shard)?.with_context(|| format!("its shard {shard} is missing"))?;
            }
            return Ok(());
        }
    }
    bail!("it has no {}, whole or in shards", WEIGHTS.join(" or "))
}

fn index_of(weights: &str) -> String {
    format!("{weights}.index.json")
}
