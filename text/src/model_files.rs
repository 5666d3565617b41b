//! A model on disk.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::Value;
use tensorjack::Device;
use tensorjack_files::read_json;
use tensorjack_nn::{CausalLm, Decoder, DecoderConfig, WeightOptions, gguf};

use crate::error::{Result, ensure};
use crate::tokenizer::Tokenizer;

/// A model on disk: a folder as `transformers` saves it, or a GGUF file.
#[derive(Debug, Clone)]
pub struct ModelFiles {
    path: PathBuf,
}

impl ModelFiles {
    /// The model at `path`, which must exist. Nothing is read yet.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let exists = path.try_exists();
        ensure!(
            exists.with_context(|| format!("cannot read {}", path.display()))?,
            "{} does not exist; a model is a folder, a .gguf file or a Hugging Face name such as OWNER/NAME",
            path.display()
        );
        Ok(Self { path })
    }

    /// The folder, or the GGUF file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Loads the language model.
    pub fn load(&self, options: WeightOptions, device: &Device) -> Result<Box<dyn CausalLm>> {
        Ok(Box::new(Decoder::load(&self.path, options, device)?))
    }

    /// Fails as [`load`](Self::load) would for the settings in a folder's `config.json`. It needs no weights.
    pub fn check_config(&self) -> Result<()> {
        if self.path.is_dir() {
            let path = self.path.join("config.json");
            DecoderConfig::from_json(&read_json::<Value>(&path)?.to_string())
                .with_context(|| path.display().to_string())?;
        }
        Ok(())
    }

    /// Reads the tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        if self.path.is_dir() {
            Tokenizer::from_folder(&self.path)
        } else {
            Tokenizer::from_gguf(&self.path)
        }
    }

    /// Writes the language model and its tokenizer as one GGUF file, with the weights as `options` say.
    pub fn save_gguf(&self, out: &Path, options: WeightOptions, device: &Device) -> Result<()> {
        let model = Decoder::load(&self.path, options, device)?;
        let metadata = if self.path.is_dir() {
            self.tokenizer()?.to_gguf(model.config().vocab_size())?
        } else {
            gguf::read_metadata(&self.path)?
        };
        Ok(model.save_gguf(out, metadata)?)
    }

    /// The `model_type` of a folder's `config.json`, in lower case. A GGUF file gives `None`, and so
    /// does a folder that does not say.
    pub fn model_type(&self) -> Result<Option<String>> {
        if !self.path.is_dir() {
            return Ok(None);
        }
        let config: Value = read_json(self.path.join("config.json"))?;
        // Older files give only the class.
        let class = config["architectures"][0].as_str().unwrap_or_default();
        let implied = ["Bert", "ResNet"]
            .into_iter()
            .find(|it| class.starts_with(it));
        Ok(config["model_type"]
            .as_str()
            .or(implied)
            .map(str::to_lowercase))
    }

    /// The files that make up the model, without any others in its folder.
    pub fn files(&self) -> Vec<PathBuf> {
        let Ok(entries) = self.path.read_dir() else {
            return gguf::part_paths(&self.path);
        };
        let is_the_models = |name: &str| {
            let is_shard = name.contains("model-") && name.contains("-of-");
            let starts = [
                "model.safetensors",
                "pytorch_model.bin",
                "tokenizer.json",
                "chat_template.",
                "special_tokens_map.json",
                "added_tokens.json",
            ];
            is_shard
                || name.ends_with("config.json")
                || starts.iter().any(|it| name.starts_with(it))
        };
        let own = entries
            .flatten()
            .filter(|entry| is_the_models(&entry.file_name().to_string_lossy()));
        own.map(|entry| entry.path()).collect()
    }
}
