//! One decoder, with parts that vary by family.

mod attention;
mod config;
mod config_json;
mod family;
mod folder;
mod gguf;
mod keys;
mod layer;
mod mixture;
mod mlp;
mod parts;
mod placement;
mod rope;
mod rope_json;

use std::ops::Range;
use std::path::Path;

pub use config::DecoderConfig;
use family::Family;
use layer::DecoderLayer;
use parts::{Norm, soft_cap};
pub use placement::Placement;
use placement::Plan;
use rope::Rope;
use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Device, Result, Tensor, ValidatableConfig};

use crate::causal_lm::feed;
use crate::layers::AdapterSlot;
use crate::{
    Builder, CausalLm, Embedding, Init, KvCache, Linear, Parameter, Rotary, WeightFormat,
    WeightOptions, impl_module,
};

/// A language model: Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, Gemma 2, Gemma 3, Phi-3 or GPT-2.
///
/// Parameters and observations have the names that `transformers` uses. A mixture holds the
/// matrices of its experts stacked, as in `mlp.experts.up_proj.weight`.
///
/// ```no_run
/// use tensorjack::{DeviceConfig, Tensor};
/// use tensorjack_nn::{Decoder, KvCache, WeightOptions};
///
/// let device = tensorjack::get_device(&DeviceConfig::from_env())?;
/// let model = Decoder::load("SmolLM2-135M-Instruct", WeightOptions::new(), &device)?;
/// let mut cache = KvCache::with_capacity(64);
/// let prompt = Tensor::from_vec(vec![504_u32, 3575, 282, 4649, 314], [1, 5], &device)?;
/// let next: u32 = model.next_logits(&prompt, &mut cache)?.argmax(-1, false)?.item()?;
/// # Ok::<(), tensorjack::CoreError>(())
/// ```
#[derive(Debug)]
pub struct Decoder {
    config: DecoderConfig,
    /// Of the activations and the cache.
    dtype: DType,
    rotary: Option<Rotary>,
    sliding_rotary: Option<Rotary>,
    model_path: String,
    logits_path: String,
    embed_tokens: Embedding,
    positions: Option<LearnedPositions>,
    layers: Vec<DecoderLayer>,
    norm: Norm,
    /// `None` when tied to the embedding.
    lm_head: Option<Linear>,
    /// Where an adapter goes in that case.
    tied_head: Option<AdapterSlot>,
    checkpoints_activations: bool,
    plan: Plan,
}
impl_module!(Decoder {
    embed_tokens,
    positions,
    layers,
    norm,
    lm_head,
    tied_head
});

impl Decoder {
    /// Loads a GGUF file, or a folder with `config.json` and weights. Warns of unused tensors.
    ///
    /// Four-bit formats spare the matrices that suffer most, as their makers do: with `q4_0` the
    /// output matrix is `q8_0`, and with `nf4` it and the embedding stay as stored. `q4_k_m` and
    /// `q5_k_m` use `q6_k` for the output matrix, and for two matrices in half of the layers.
    pub fn load(path: impl AsRef<Path>, options: WeightOptions, device: &Device) -> Result<Self> {
        Self::load_placed(path, options, device, &Placement::Resident)
    }

    /// As [`load`](Self::load), for a model that outgrows `device`. Ids and logits are still on that.
    pub fn load_placed(
        path: impl AsRef<Path>,
        options: WeightOptions,
        device: &Device,
        placement: &Placement,
    ) -> Result<Self> {
        let path = path.as_ref();
        let open = if path.is_dir() {
            folder::open
        } else {
            gguf::open
        };
        let (config, checkpoint) = open(path)?;
        let builder = Builder::from_checkpoint(checkpoint, device).with_options(options);
        let mut model = Self::build(config, &builder, placement)?;
        if !path.is_dir() {
            gguf::center_norms(&mut model)?;
        }
        builder.report_unused(folder::is_needless);
        Ok(model)
    }

    /// A model with the parameters that `builder` gives.
    pub fn new(config: DecoderConfig, builder: &Builder) -> Result<Self> {
        Self::build(config, builder, &Placement::Resident)
    }

    fn build(config: DecoderConfig, root: &Builder, placement: &Placement) -> Result<Self> {
        config.validate()?;
        let plan = Plan::new(placement, config.layers, root.device())?;
        let builder = plan.builder(root, None);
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
        let (family, names) = (config.family, config.family.names());
        let model = builder.child(names.model);
        let embedding_options =
            options.with_format(if tied { output_format } else { input_format });
        let head = builder
            .child("lm_head")
            .with_options(options.with_format(output_format));
        let embedding = model.child(names.embedding).with_options(embedding_options);
        let scale = family.is_gemma().then(|| (width as f64).sqrt());
        Ok(Self {
            dtype: options.dtype,
            rotary: config.rope.as_ref().map(Rope::rotary),
            sliding_rotary: config.sliding_rope.as_ref().map(Rope::rotary),
            model_path: model.path().into(),
            logits_path: builder.child("model.logits").path().into(),
            embed_tokens: Embedding::new(&embedding, vocabulary, width)?.with_scale(scale),
            positions: (family == Family::Gpt2)
                .then(|| LearnedPositions::new(&model, &config))
                .transpose()?,
            layers: (0..config.layers)
                .map(|index| {
                    let spared = spared_modules(index, config.layers);
                    let layers = plan
                        .builder(root, Some(index))
                        .child(names.model)
                        .child(names.layers)
                        .with_options(WeightOptions { spared, ..options });
                    DecoderLayer::new(&layers.child(index), &config, index)
                })
                .collect::<Result<_>>()?,
            norm: Norm::new(&model.child(names.final_norm), &config, width)?,
            lm_head: (!tied)
                .then(|| Linear::new(&head, width, vocabulary, false))
                .transpose()?,
            tied_head: tied.then(|| AdapterSlot::tied_head(head.path(), embedding.path())),
            checkpoints_activations: false,
            config,
            plan,
        })
    }

    /// The model's sizes and settings.
    pub fn config(&self) -> &DecoderConfig {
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
        let Some(ranks) = self.plan.ranks() else {
            return self.head(hidden);
        };
        let shape = [
            &hidden.shape()[..hidden.rank().saturating_sub(1)],
            &[self.config.vocab_size],
        ]
        .concat();
        match ranks.rank() {
            0 => ranks.broadcast(&self.head(hidden)?, 0),
            _ => ranks.broadcast(&Tensor::zeros(shape, DType::F32, hidden.device())?, 0),
        }
    }

    fn head(&self, hidden: &Tensor) -> Result<Tensor> {
        let logits = match (&self.lm_head, &self.tied_head) {
            (Some(lm_head), _) => lm_head.forward(hidden)?,
            (None, slot) => {
                let logits = hidden.linear(self.embed_tokens.weight(), None)?;
                slot.iter().try_fold(logits, |logits, slot| {
                    slot.adapt(hidden, logits)?.observe(slot.path())
                })?
            }
        };
        let mut logits = logits.cast(logits.dtype().accumulator())?;
        if let Some(cap) = self.config.logit_cap {
            logits = soft_cap(&logits, cap)?;
        }
        logits.observe(&self.logits_path)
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

    fn embed(&self, ids: &Tensor, cache: &KvCache) -> Result<Tensor> {
        let x = self.embed_tokens.forward(ids)?;
        match &self.positions {
            Some(positions) => positions.add_to(&x, cache),
            None => Ok(x),
        }
    }

    /// Runs layers that are on the device of `x`.
    fn run_range(
        &self,
        layers: Range<usize>,
        mut x: Tensor,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        // The cache keeps the tables, so they must not carry a capture.
        let device = if x.device() == self.device() {
            self.device().clone()
        } else {
            x.device().without_interceptors()
        };
        let mut tables = |rotary: Option<&Rotary>| {
            let tables = |it| cache.rotary(it, x.size(1)?, self.dtype, &device);
            rotary.map(tables).transpose()
        };
        let (full, sliding) = (
            tables(self.rotary.as_ref())?,
            tables(self.sliding_rotary.as_ref())?,
        );
        for (layer, &is_sliding) in self.layers[layers.clone()]
            .iter()
            .zip(&self.config.sliding[layers])
        {
            let rope = sliding.as_ref().filter(|_| is_sliding).or(full.as_ref());
            x = match self.checkpoints_activations {
                true => tensorjack_autodiff::checkpoint(&x, |x| layer.forward(x, rope, cache))?,
                false => layer.forward(&x, rope, cache)?,
            };
        }
        Ok(x)
    }

    fn normalize(&self, x: &Tensor) -> Result<Tensor> {
        self.norm.forward(x)?.observe(&self.model_path)
    }
}

impl CausalLm for Decoder {
    fn vocab_size(&self) -> usize {
        self.config.vocab_size
    }

    fn context_length(&self) -> usize {
        self.config.context_length
    }

    fn device(&self) -> &Device {
        Decoder::device(self)
    }

    fn decode(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.normalize(&self.run_layers(ids, cache)?)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        Decoder::logits(self, hidden)
    }

    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        Decoder::next_logits(self, ids, cache)
    }

    fn checkpoint_activations(&mut self) -> Result<()> {
        self.checkpoints_activations = true;
        Ok(())
    }
}

/// GPT-2's table of positions. Like llama.cpp, we never quantize it.
#[derive(Debug)]
struct LearnedPositions {
    path: String,
    dropout_path: String,
    table: Parameter,
}
impl_module!(LearnedPositions { table });

impl LearnedPositions {
    fn new(model: &Builder, config: &DecoderConfig) -> Result<Self> {
        let (builder, shape) = (
            model.child("wpe"),
            [config.context_length, config.hidden_size],
        );
        Ok(Self {
            path: builder.path().into(),
            dropout_path: model.child("drop").path().into(),
            table: builder.parameter("weight", shape, Init::Normal(1.0))?,
        })
    }

    fn add_to(&self, x: &Tensor, cache: &KvCache) -> Result<Tensor> {
        let positions = cache.positions(x.size(1)?, x.device())?;
        let mut vectors = Tensor::embedding(&self.table, &positions, x.dtype())?;
        if x.is_observed(&self.path) {
            // A capture travels with values that come from the ids.
            let zeros = x.narrow(0, 0, 1)?.mul(0.0)?;
            vectors = zeros.add(&vectors)?.observe(&self.path)?;
        }
        x.add(&vectors)?.observe(&self.dropout_path)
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
