//! Finding a checkpoint's files, and telling their format.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use serde::Deserialize;
use tensorjack::Result;
use tensorjack_files::{malformed, read_json};

use super::{Checkpoint, Region, pytorch, safetensors};

/// What a model's folder may call its weights, in order of preference.
const NAMES: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    if path.is_dir() {
        let mut files = NAMES.iter().map(|name| path.join(name));
        let found = files.find(|file| file.symlink_metadata().is_ok());
        let missing = || malformed(path, format_args!("there is no {}", NAMES.join(" or ")));
        open_named(&found.ok_or_else(missing)?)
    } else {
        open_named(path)
    }
}

fn open_named(path: &Path) -> Result<Checkpoint> {
    if path.extension().is_some_and(|it| it == "json") {
        open_shards(path)
    } else {
        open_file(path)
    }
}

fn open_file(path: &Path) -> Result<Checkpoint> {
    read(path, &Region::open(path)?)
}

pub(super) fn read(path: &Path, file: &Region) -> Result<Checkpoint> {
    match pytorch::read(file) {
        Some(Ok(tensors)) => Ok(Checkpoint::new(path, tensors)),
        Some(Err(problem)) => Err(malformed(path, problem)),
        None => safetensors::read(path, file),
    }
}

fn open_shards(path: &Path) -> Result<Checkpoint> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Index { weight_map } = read_json(path)?;
    let mut checkpoint = Checkpoint::new(path, BTreeMap::new());
    for name in weight_map.values().collect::<BTreeSet<_>>() {
        let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(name).components().all(stays_inside) {
            return Err(malformed(
                path,
                format_args!("shard {name} is outside the model's folder"),
            ));
        }
        let file = path.with_file_name(name);
        if !file.exists() {
            return Err(malformed(path, format_args!("shard {name} is missing")));
        }
        let mut shard = open_file(&file)?;
        // Where two shards have a tensor, the index says which counts.
        shard
            .tensors
            .retain(|tensor, _| weight_map.get(tensor).is_none_or(|home| home == name));
        checkpoint.tensors.extend(shard.tensors);
        checkpoint.metadata.extend(shard.metadata);
    }
    Ok(checkpoint)
}
