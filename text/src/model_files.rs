//! A model on disk.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::Value;
use tensorjack::{CoreError, DType, Device};
use tensorjack_files::{open, read_json, write_atomically};
use tensorjack_nn::{CausalLm, Decoder, DecoderConfig, Placement, WeightOptions, gguf};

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
        self.load_placed(options, device, &Placement::Resident)
    }

    /// Loads a language model that outgrows `device`.
    pub fn load_placed(
        &self,
        options: WeightOptions,
        device: &Device,
        placement: &Placement,
    ) -> Result<Box<dyn CausalLm>> {
        Ok(Box::new(Decoder::load_placed(
            &self.path, options, device, placement,
        )?))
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

    /// Writes a model that came from these files into `folder`, in their form.
    pub(crate) fn save_trained(
        &self,
        model: &impl CausalLm,
        folder: &Path,
    ) -> tensorjack::Result<()> {
        if !self.path.is_dir() {
            let decoder = model.find::<Decoder>().pop();
            let decoder = decoder.ok_or_else(|| {
                CoreError::invalid_config("only a `Decoder` can be saved as GGUF")
            })?;
            return decoder.save_gguf(folder.join("model.gguf"), gguf::read_metadata(&self.path)?);
        }
        model.save(&folder.join("model.safetensors"))?;
        for path in self.files() {
            let name = path.file_name().unwrap_or_default();
            if name == "config.json" {
                // transformers would otherwise round the weights to the dtype that they had.
                let mut config: Value = read_json(&path)?;
                let matrix = model
                    .parameters()
                    .into_iter()
                    .find(|it| it.value().shape().len() == 2);
                let dtype = match matrix
                    .map(|it| it.tensor())
                    .transpose()?
                    .map(|it| it.dtype())
                {
                    Some(DType::F16) => "float16",
                    Some(DType::BF16) => "bfloat16",
                    _ => "float32",
                };
                for key in ["dtype", "torch_dtype"] {
                    config
                        .get_mut(key)
                        .into_iter()
                        .for_each(|old| *old = dtype.into());
                }
                write_atomically(folder.join(name), |file| Ok(writeln!(file, "{config:#}")?))?;
            } else if !is_weights(&name.to_string_lossy()) {
                let mut source = open(&path)?;
                write_atomically(folder.join(name), |file| {
                    Ok(io::copy(&mut source, file).map(drop)?)
                })?;
            }
        }
        Ok(())
    }

    /// Whether a run in `out` would save over these files.
    pub(crate) fn is_saved_over_in(&self, out: &Path) -> bool {
        let own = self.path.canonicalize().ok();
        let places = ["", "best", "model.gguf", "best/model.gguf"]
            .map(|name| out.join(name).canonicalize().ok());
        own.is_some() && places.contains(&own)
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
            let starts = [
                "tokenizer.json",
                "chat_template.",
                "special_tokens_map.json",
                "added_tokens.json",
            ];
            is_weights(name)
                || name.ends_with("config.json")
                || starts.iter().any(|it| name.starts_with(it))
        };
        let own = entries
            .flatten()
            .filter(|entry| is_the_models(&entry.file_name().to_string_lossy()));
        own.map(|entry| entry.path()).collect()
    }
}

fn is_weights(name: &str) -> bool {
    let is_shard = name.contains("model-") && name.contains("-of-");
    is_shard
        || ["model.safetensors", "pytorch_model.bin"]
            .iter()
            .any(|it| name.starts_with(it))
}
