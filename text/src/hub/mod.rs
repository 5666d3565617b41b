//! Models from the Hugging Face Hub, kept in the cache that its other clients use.

mod folder;
mod gguf;
mod http;
mod repository;
mod settings;

use std::path::{Component, Path, PathBuf};

use anyhow::Context;
pub use repository::Download;
use repository::{Progress, Repository};
use settings::Settings;

use crate::error::{Result, ensure};
use crate::model_files::ModelFiles;

type Check = dyn Fn(&Path) -> Result<()> + Send + Sync;

/// Finds models on disk, and downloads them from the Hugging Face Hub.
pub struct Hub {
    settings: Settings,
    progress: Box<Progress>,
    check: Box<Check>,
}

impl Hub {
    /// Reads `HF_HOME`, `HF_TOKEN` and the other variables of `huggingface_hub`.
    pub fn from_env() -> Self {
        Self {
            settings: Settings::from_env(),
            progress: Box::new(|_| {}),
            check: Box::new(|folder| ModelFiles::open(folder)?.check_config()),
        }
    }

    /// Calls `progress` as each download starts, and after each piece of it.
    pub fn with_progress(self, progress: impl Fn(Download<'_>) + Send + Sync + 'static) -> Self {
        Self {
            progress: Box::new(progress),
            ..self
        }
    }

    /// Calls `check` on a folder that has the model's `config.json`, and downloads no more if it fails.
    /// The default is [`ModelFiles::check_config`], so replace it for a model of your own.
    pub fn with_check(self, check: impl Fn(&Path) -> Result<()> + Send + Sync + 'static) -> Self {
        Self {
            check: Box::new(check),
            ..self
        }
    }

    /// The model at a path, or else the one of a name: `[OWNER/]NAME[@REVISION]`. A further `:Q4_K_M` picks
    /// a GGUF file. A model that is in the cache needs no network.
    pub fn fetch(&self, model: impl AsRef<Path>) -> Result<ModelFiles> {
        let path = model.as_ref();
        let text = path.to_str().unwrap_or_default();
        let repository = |name| Repository::new(name, &self.settings, &self.progress);
        let exists = path.try_exists();
        let is_file_name = [".gguf", ".safetensors", ".bin", ".pt"]
            .iter()
            .any(|it| text.ends_with(it));
        ModelFiles::open(match text.split_once(':') {
            _ if exists.with_context(|| format!("cannot read {}", path.display()))? => path.into(),
            // On Windows, `C:` is no model's name.
            _ if matches!(path.components().next(), Some(Component::Prefix(_))) => path.into(),
            Some((name, tag)) if is_name(name) => gguf::fetch(&repository(name), tag)?,
            None if is_name(text) && !is_file_name => {
                folder::fetch(&repository(text), &self.check)?
            }
            _ => path.into(),
        })
    }

    /// One file, such as `onnx/model.onnx`, of the model `[OWNER/]NAME[@REVISION]`. The model's other
    /// files go into the same folders. A file that is in the cache needs no network.
    pub fn fetch_file(&self, model: &str, file: &str) -> Result<PathBuf> {
        ensure!(
            is_name(model),
            "{model:?} is not a Hugging Face name such as OWNER/NAME"
        );
        let repository = Repository::new(model, &self.settings, &self.progress);
        if let Some(snapshot) = repository.cached_snapshot() {
            if snapshot.join(file).is_file() {
                return Ok(snapshot.join(file));
            }
            repository.pin(&snapshot);
        }
        repository.require_network(&format!("{file} of {model}"))?;
        let path = repository
            .download(file)
            .with_context(|| format!("cannot download {model}"))?;
        Ok(path.with_context(|| format!("{model} has no {file}"))?)
    }
}

/// Whether `text` has the form `[owner/]name[@revision]`.
fn is_name(text: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word
                .chars()
                .all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
    };
    let (name, revision) = text.split_once('@').unwrap_or((text, "main"));
    name.splitn(2, '/').chain(revision.split('/')).all(is_word)
}
