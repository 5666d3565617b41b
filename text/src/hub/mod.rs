//! Models from the Hugging Face Hub, kept in the cache that its other clients use.

pub mod gguf;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::ProgressBar;
use serde_json::Value;
use tensorjack_files::read_json;

use crate::output;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Each model has one of these, which says how to prepare its input.
const PREPROCESSORS: [&str; 2] = ["tokenizer.json", "preprocessor_config.json"];
const OPTIONAL: [&str; 3] = [
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
];

/// Whether `text` has the form `owner/name`.
pub fn is_name(text: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word
                .chars()
                .all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
    };
    text.split_once('/')
        .is_some_and(|(owner, name)| is_word(owner) && is_word(name))
}

/// The folder that holds the model `name`. A model that is in the cache needs no network.
pub fn fetch(name: &str) -> Result<PathBuf> {
    let cache = hf_hub::resolve_cache_dir();
    let snapshot = cached_snapshot(&cache, name);
    let missing = snapshot.as_deref().map(first_missing_file);
    if let (Some(folder), Some(None)) = (snapshot, &missing) {
        return Ok(folder);
    }
    let what = missing
        .flatten()
        .map_or(name.into(), |file| format!("{file} of {name}"));
    require_network(&what, &cache)?;
    download(name).with_context(|| {
        format!("{name} is not a folder or in the cache, and cannot be downloaded")
    })
}

/// Refuses to go on for `what`, which is not in the cache, if downloads are turned off.
fn require_network(what: &str, cache: &Path) -> Result<()> {
    let offline = std::env::var("HF_HUB_OFFLINE")
        .unwrap_or_default()
        .to_lowercase();
    if matches!(&*offline, "1" | "true" | "yes" | "on") {
        bail!(
            "{what} is not in the cache at {}, and HF_HUB_OFFLINE is set",
            cache.display()
        );
    }
    Ok(())
}

fn repository(name: &str) -> Result<HFRepositorySync<RepoTypeModel>> {
    let (owner, repository) = hf_hub::split_id(name);
    let client = HFClient::builder().retry_max_attempts(3).build_sync()?;
    Ok(client.model(owner, repository))
}

fn cached_snapshot(cache: &Path, name: &str) -> Option<PathBuf> {
    let repository = cache.join(format!("models--{}", name.replace('/', "--")));
    let commit = fs::read_to_string(repository.join("refs").join("main")).ok()?;
    Some(repository.join("snapshots").join(commit.trim()))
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
fn download(name: &str) -> Result<PathBuf> {
    let repository = repository(name)?;
    let config = download_file(&repository, "main", "config.json")?.with_context(|| {
        format!("it has no config.json; to pick a GGUF file, write {name}:Q4_K_M or the like")
    })?;
    let folder = config.parent().context("the cache has no folder for it")?;
    // Every file comes from one commit, even if the model changes meanwhile.
    let commit = folder.file_name().unwrap_or_default().to_string_lossy();
    let get = |file: &str| download_file(&repository, &commit, file);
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

/// `None` if the model has no such file.
fn download_file(
    repository: &HFRepositorySync<RepoTypeModel>,
    revision: &str,
    file: &str,
) -> Result<Option<PathBuf>> {
    let progress = Progress::new(FileBar {
        file: file.into(),
        bar: OnceLock::new(),
    });
    match repository
        .download_file()
        .filename(file)
        .revision(revision)
        .progress(progress)
        .send()
    {
        Ok(path) => Ok(Some(path)),
        Err(HFError::EntryNotFound { .. }) => Ok(None),
        Err(error) => Err(explained(error, file)),
    }
}

/// The failure of a request for `what`.
fn explained(error: HFError, what: &str) -> anyhow::Error {
    let context = match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            "check its name, or set HF_TOKEN if it is private or gated"
        }
        _ => what,
    };
    anyhow::Error::new(error).context(context.to_owned())
}

struct FileBar {
    file: String,
    bar: OnceLock<ProgressBar>,
}

impl FileBar {
    fn start(&self, bytes: u64) -> ProgressBar {
        let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        let bar = output::progress(bytes, template).with_message(self.file.clone());
        // A log has no bar, and should still show what the wait is for.
        if bar.is_hidden() {
            output::note(format_args!(
                "downloading {} ({})",
                self.file,
                indicatif::HumanBytes(bytes)
            ));
        }
        bar
    }
}

impl ProgressHandler for FileBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else {
            return;
        };
        match (event, self.bar.get()) {
            (DownloadEvent::Start { total_bytes, .. }, _) => {
                self.bar.get_or_init(|| self.start(*total_bytes));
            }
            (DownloadEvent::Progress { files }, Some(bar)) => {
                bar.set_position(files.iter().map(|file| file.bytes_completed).sum());
            }
            (
                DownloadEvent::AggregateProgress {
                    bytes_completed, ..
                },
                Some(bar),
            ) => {
                bar.set_position(*bytes_completed);
            }
            _ => {}
        }
    }
}
