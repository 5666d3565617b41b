//! The Llama family of language models.

mod config;
mod config_json;
mod gguf;
mod layer;
mod rope;

use std::path::Path;

pub use config::LlamaConfig;
use layer::DecoderLayer;
use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Device, Result, Tensor, ValidatableConfig};

use crate::causal_lm::feed;
use crate::{
    Builder, CausalLm, Checkpoint, Embedding, KvCache, Linear, RmsNorm, Rotary, WeightFormat,
    WeightOptions, impl_module,
};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// A Llama or Mistral model. Parameters and observations have the names that `transformers` uses.
///
/// ```no_run
/// use tensorjack::{DeviceConfig, Tensor};
/// use tensorjack_nn::{KvCache, Llama, WeightOptions};
///
/// let device = tensorjack::get_device(&DeviceConfig::from_env())?;
/// let model = Llama::load("SmolLM2-135M-Instruct", WeightOptions::new(), &device)?;
/// let mut cache = KvCache::with_capacity(64);
/// let prompt = Tensor::from_vec(vec![504_u32, 3575, 282, 4649, 314], [1, 5], &device)?;
/// let next: u32 = model.next_logits(&prompt, &mut cache)?.argmax(-1, false)?.item()?;
/// # Ok::<(), tensorjack::CoreError>(())
/// ```
#[derive(Debug)]
pub struct Llama {
    config: LlamaConfig,
    /// Of the activations and the cache.
    dtype: DType,
    rotary: Rotary,
    model_path: String,
    head_path: String,
    logits_path: String,
    embed_tokens: Embedding,
    layers: Vec<DecoderLayer>,
    norm: RmsNorm,
    /// `None` when tied to the embedding.
    lm_head: Option<Linear>,
}
impl_module!(Llama {
    embed_tokens,
    layers,
    norm,
    lm_head
});

impl Llama {
    /// Loads a GGUF file, or a folder with `config.json` and safetensors. Warns of unused tensors.
    ///
    /// Four-bit formats spare the matrices that suffer most, as their makers do: with `q4_0` the
    /// output matrix is `q8_0`, and with `nf4` it and the embedding stay as stored. `q4_k_m` and
    /// `q5_k_m` use `q6_k` for the output matrix, and for two matrices in half of the layers.
    pub fn load(path: impl AsRef<Path>, options: WeightOptions, device: &Device) -> Result<Self> {
        let path = path.as_ref();
        let (config, checkpoint) = if path.is_dir() {
            open_folder(path)?
        } else {
            gguf::open(path)?
        };
        let builder = Builder::from_checkpoint(checkpoint, device).with_options(options);
        let model = Self::new(config, &builder)?;
        builder.report_unused(|name| name.ends_with("rotary_emb.inv_freq"));
        Ok(model)
    }

    /// A model with the parameters that `builder` gives.
    pub fn new(config: LlamaConfig, builder: &Builder) -> Result<Self> {
        config.validate()?;
        let options = builder.options();
        let (input_format, output_format) = match options.format {
            format @ WeightFormat::Quantized(QuantFormat::Q4_0) => {
                (format, WeightFormat::Quantized(QuantFormat::Q8_0))
            }
            format @ (WeightFormat::Q4_K_M | WeightFormat::Q5_K_M) => {
                (format, WeightFormat::Quantized(QuantFormat::Q6_K))
            }
            WeightFormat::Quantized(QuantFormat::Nf4) => {
                (WeightFormat::Stored, WeightFormat::Stored)
            }
            format => (format, format),
        };
        let tied = config.tied.unwrap_or(false);
        let (vocabulary, width) = (config.vocab_size, config.hidden_size);
        let model = builder.child("model");
        let embedding_options =
            options.with_format(if tied { output_format } else { input_format });
        let head = builder
            .child("lm_head")
            .with_options(options.with_format(output_format));
        Ok(Self {
            dtype: options.dtype,
            rotary: Rotary::from_frequencies(
                config.rope.frequencies(config.head_dim),
                config.rope.magnitude,
            ),
            model_path: model.path().into(),
            head_path: head.path().into(),
            logits_path: model.child("logits").path().into(),
            embed_tokens: Embedding::new(
                &model.child("embed_tokens").with_options(embedding_options),
                vocabulary,
                width,
            )?,
            layers: (0..config.layers)
                .map(|index| {
                    let spared = spared_modules(index, config.layers);
                    let layers = model
                        .child("layers")
                        .with_options(WeightOptions { spared, ..options });
                    DecoderLayer::new(&layers.child(index), &config, index)
                })
                .collect::<Result<_>>()?,
            norm: RmsNorm::new(&model.child("norm"), width, config.rms_norm_eps)?,
            lm_head: (!tied)
                .then(|| Linear::new(&head, width, vocabulary, false))
                .transpose()?,
            config,
        })
    }

    /// The model's sizes and settings.
    pub fn config(&self) -> &LlamaConfig {
        &self.config
    }

    /// The device that holds the parameters.
    pub fn device(&self) -> &Device {
        self.embed_tokens.weight().value().device()
    }

    /// The logits at every position: `[batch, positions]` of ids to `[batch, positions, vocabulary]`.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        CausalLm::forward(self, ids)
    }

    /// The first part of [`forward`](Self::forward), up to `[batch, positions, hidden]`.
    ///
    /// Logits are large. Pass a few rows at a time to [`logits`](Self::logits) to bound them.
    pub fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        CausalLm::hidden_states(self, ids)
    }

    /// The last part of [`forward`](Self::forward): `[..., hidden]` to `[..., vocabulary]`.
    ///
    /// Logits are `f32` even where the model computes in a half type.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let logits = match &self.lm_head {
            Some(lm_head) => lm_head.forward(hidden)?,
            None => hidden
                .linear(self.embed_tokens.weight(), None)?
                .observe(&self.head_path)?,
        };
        let dtype = logits.dtype().accumulator();
        logits.cast(dtype)?.observe(&self.logits_path)
    }

    /// Appends `ids` of `[batch, positions]` to `cache`, and gives the logits of the token that
    /// follows them, as `[batch, vocabulary]`. On an error the cache keeps its length.
    pub fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        // Only the last position needs the last norm.
        feed(
            ids,
            cache,
            self.config.context_length,
            |ids, cache| self.run_layers(ids, cache),
            |last| self.logits(&self.normalize(last)?),
        )
    }

    /// The mean cross-entropy of `targets`: see [`CausalLm::loss`].
    pub fn loss(&self, ids: &Tensor, targets: &[Option<u32>]) -> Result<Tensor> {
        CausalLm::loss(self, ids, targets)
    }

    fn run_layers(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let rope = cache.rotary(&self.rotary, ids.size(1)?, self.dtype, self.device())?;
        let mut x = self.embed_tokens.forward(ids)?;
        for layer in &self.layers {
            x = layer.forward(&x, &rope, cache)?;
        }
        Ok(x)
    }

    fn normalize(&self, x: &Tensor) -> Result<Tensor> {
        self.norm.forward(x)?.observe(&self.model_path)
    }
}

impl CausalLm for Llama {
    fn vocab_size(&self) -> usize {
        self.config.vocab_size
    }

    fn context_length(&self) -> usize {
        self.config.context_length
    }

    fn device(&self) -> &Device {
        Llama::device(self)
    }

    fn decode(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.normalize(&self.run_layers(ids, cache)?)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        Llama::logits(self, hidden)
    }

    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        Llama::next_logits(self, ids, cache)
    }
}

/// The modules of a layer that a mixed format gives more bits: as in llama.cpp's files, those of
/// the first and the last eighth of the layers, and of every third layer between.
fn spared_modules(layer: usize, layers: usize) -> &'static [&'static str] {
    let middle = layers / 8..7 * layers / 8;
    if middle.contains(&layer) && (layer - middle.start) % 3 != 2 {
        &[]
    } else {
        &["v_proj", "down_proj"]
    }
}

fn open_folder(folder: &Path) -> Result<(LlamaConfig, Checkpoint)> {
    let mut config = config_json::read(&folder.join("config.json"))?;
    let checkpoint = Checkpoint::open(folder)?;
    let has_head = checkpoint.shape(HEAD).is_some();
    let tied = *config.tied.get_or_insert(!has_head);
    // Of two tied tensors a file keeps one, and tools differ on which.
    let only_head = tied && has_head && checkpoint.shape(EMBEDDING).is_none();
    // A model saved without its head has no `model.` either.
    let bare = checkpoint.shape("norm.weight").is_some();
    let checkpoint = checkpoint.with_naming(move |name| match name.strip_prefix("model.") {
        _ if only_head && name == EMBEDDING => HEAD.into(),
        Some(rest) if bare => rest.into(),
        _ => name.into(),
    });
    Ok((config, checkpoint))
}
