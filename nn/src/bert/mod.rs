//! The BERT family of text encoders.

mod layer;

use std::path::Path;

use tensorjack::{CoreError, DType, Device, Result, Tensor};

use crate::settings::{Activation, Settings};
use crate::{Builder, Checkpoint, Embedding, LayerNorm, Linear, WeightOptions, impl_module};
use layer::EncoderLayer;

/// The sizes and settings of a [`Bert`].
#[derive(Debug, Clone, PartialEq)]
pub struct BertConfig {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    layers: usize,
    heads: usize,
    context_length: usize,
    token_types: usize,
    layer_norm_eps: f64,
    activation: Activation,
    has_pooler: bool,
}

impl BertConfig {
    /// Reads the text of a `config.json`. A setting that is not implemented is refused by name.
    pub fn from_json(json: &str) -> Result<Self> {
        Settings::parse_text(json, Self::parse)
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The width of each position's state.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// The most positions in one text.
    pub fn context_length(&self) -> usize {
        self.context_length
    }

    /// What a file leaves out has the value that `transformers` gives it.
    fn parse(settings: &Settings) -> Result<Self, String> {
        settings.require("model_type", "bert")?;
        settings.require("position_embedding_type", "absolute")?;
        settings.require("is_decoder", false)?;
        settings.require("add_cross_attention", false)?;
        settings.require("pruned_heads", serde_json::Map::new())?;
        let hidden_size = settings.size("hidden_size", 768)?;
        let heads = settings.size("num_attention_heads", 12)?;
        if !hidden_size.is_multiple_of(heads) {
            return Err(format!(
                "hidden_size {hidden_size} is not a multiple of num_attention_heads {heads}"
            ));
        }
        let layer_norm_eps = settings.get("layer_norm_eps", 1e-12)?;
        if layer_norm_eps < 0.0 {
            return Err(settings.unsupported("layer_norm_eps"));
        }
        Ok(Self {
            vocab_size: settings.size("vocab_size", 30522)?,
            hidden_size,
            intermediate_size: settings.size("intermediate_size", 3072)?,
            layers: settings.get("num_hidden_layers", 12)?,
            heads,
            context_length: settings.size("max_position_embeddings", 512)?,
            token_types: settings.size("type_vocab_size", 2)?,
            layer_norm_eps,
            activation: settings.activation("gelu")?,
            has_pooler: true,
        })
    }
}

/// A BERT encoder, with no dropout. Parameters and observations have the names of the `BertModel`
/// of `transformers`.
///
/// ```no_run
/// use tensorjack::{DeviceConfig, Tensor};
/// use tensorjack_nn::{Bert, WeightOptions};
///
/// let device = tensorjack::get_device(&DeviceConfig::from_env())?;
/// let model = Bert::load("all-MiniLM-L6-v2", WeightOptions::new(), &device)?;
/// let ids = Tensor::from_vec(vec![101_u32, 7592, 102], [1, 3], &device)?;
/// let sentence = model.forward(&ids, None, None)?.hidden_states.mean([1], false)?;
/// # Ok::<(), tensorjack::CoreError>(())
/// ```
#[derive(Debug)]
pub struct Bert {
    config: BertConfig,
    embeddings: Embeddings,
    encoder_path: String,
    layers: Vec<EncoderLayer>,
    pooler: Option<Pooler>,
}
impl_module!(Bert {
    embeddings,
    layers,
    pooler
});

/// What [`Bert::forward`] gives.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct BertOutput {
    /// The last layer's output, as `[batch, positions, hidden]`.
    pub hidden_states: Tensor,
    /// The first position through the pooler, as `[batch, hidden]`, if the model has a pooler.
    pub pooled: Option<Tensor>,
}

impl Bert {
    /// Loads a folder with `config.json` and safetensors, whose names may start with `bert.`.
    ///
    /// Warns of unused tensors, such as those of a task's head.
    pub fn load(folder: impl AsRef<Path>, options: WeightOptions, device: &Device) -> Result<Self> {
        let mut config = Settings::parse_folder(folder.as_ref(), BertConfig::parse)?;
        let mut checkpoint = Checkpoint::open(folder)?;
        // Models that were trained on masked words alone have no pooler.
        config.has_pooler = checkpoint
            .names()
            .any(|name| name.contains("pooler.dense."));
        if checkpoint.names().any(|name| name.starts_with("bert.")) {
            checkpoint = checkpoint.with_naming(|name| format!("bert.{name}"));
        }
        let builder = Builder::from_checkpoint(checkpoint, device).with_options(options);
        let model = Self::new(config, &builder)?;
        builder.report_unused(|name| name.ends_with("embeddings.position_ids"));
        Ok(model)
    }

    /// A model with the parameters that `builder` gives.
    pub fn new(config: BertConfig, builder: &Builder) -> Result<Self> {
        let encoder = builder.child("encoder");
        Ok(Self {
            embeddings: Embeddings::new(&builder.child("embeddings"), &config)?,
            encoder_path: encoder.path().into(),
            layers: (0..config.layers)
                .map(|index| EncoderLayer::new(&encoder.child("layer").child(index), &config))
                .collect::<Result<_>>()?,
            pooler: config
                .has_pooler
                .then(|| Pooler::new(&builder.child("pooler"), config.hidden_size))
                .transpose()?,
            config,
        })
    }

    /// The model's sizes and settings.
    pub fn config(&self) -> &BertConfig {
        &self.config
    }

    /// Encodes `ids` of `[batch, positions]`.
    ///
    /// `token_types` has that shape too, and is zero if left out. So has `mask`, a `bool` tensor
    /// that is false at padding.
    pub fn forward(
        &self,
        ids: &Tensor,
        token_types: Option<&Tensor>,
        mask: Option<&Tensor>,
    ) -> Result<BertOutput> {
        let [batch, positions] = self.check_inputs(ids, token_types, mask)?;
        let mask = mask.map(|mask| mask.reshape([batch, 1, 1, positions]));
        let mask = mask.transpose()?;
        let mut x = self.embeddings.forward(ids, token_types)?;
        for layer in &self.layers {
            x = layer.forward(&x, mask.as_ref())?;
        }
        let hidden_states = x.observe(&self.encoder_path)?;
        let pooled = self
            .pooler
            .as_ref()
            .map(|pooler| pooler.forward(&hidden_states));
        Ok(BertOutput {
            pooled: pooled.transpose()?,
            hidden_states,
        })
    }

    fn check_inputs(
        &self,
        ids: &Tensor,
        token_types: Option<&Tensor>,
        mask: Option<&Tensor>,
    ) -> Result<[usize; 2]> {
        let (shape, context) = (ids.shape(), self.config.context_length);
        let is_misshapen = |other: Option<&Tensor>| other.is_some_and(|it| it.shape() != shape);
        let problem = match *shape {
            _ if is_misshapen(token_types) => format!("token_types must have the shape {shape:?}"),
            // A float mask would be added to the scores, and ones and zeros would hide nothing.
            _ if is_misshapen(mask) || mask.is_some_and(|mask| mask.dtype() != DType::Bool) => {
                format!("the mask must be bool, of the shape {shape:?}")
            }
            [_, positions] if positions > context => {
                format!("{positions} tokens are more than the model's context of {context}")
            }
            [batch, positions] if ids.numel() > 0 => return Ok([batch, positions]),
            _ => format!("expected ids of [batch, positions] that are not empty, got {shape:?}"),
        };
        Err(CoreError::invalid_argument("bert", problem))
    }
}

#[derive(Debug)]
struct Embeddings {
    path: String,
    dropout_path: String,
    words: Embedding,
    token_types: Embedding,
    positions: Embedding,
    norm: LayerNorm,
}
impl_module!(Embeddings {
    words,
    token_types,
    positions,
    norm
});

impl Embeddings {
    fn new(builder: &Builder, config: &BertConfig) -> Result<Self> {
        let width = config.hidden_size;
        let table = |name, count| Embedding::new(&builder.child(name), count, width);
        Ok(Self {
            path: builder.path().into(),
            dropout_path: builder.child("dropout").path().into(),
            words: table("word_embeddings", config.vocab_size)?,
            token_types: table("token_type_embeddings", config.token_types)?,
            positions: table("position_embeddings", config.context_length)?,
            norm: LayerNorm::new(&builder.child("LayerNorm"), width, config.layer_norm_eps)?,
        })
    }

    fn forward(&self, ids: &Tensor, token_types: Option<&Tensor>) -> Result<Tensor> {
        let words = self.words.forward(ids)?;
        // Made from `ids`, so that whatever observes them observes these.
        let token_types = match token_types {
            Some(given) => given.to_device(ids.device())?,
            None => ids.zeros_like()?,
        };
        let places = Tensor::arange(0, ids.size(1)?, 1, DType::U32, ids.device())?.unsqueeze(0)?;
        let sum = words
            .add(&self.token_types.forward(&token_types)?)?
            .add(&self.positions.forward(&places)?)?;
        let normalized = self.norm.forward(&sum)?;
        normalized.observe(&self.dropout_path)?.observe(&self.path)
    }
}

#[derive(Debug)]
struct Pooler {
    path: String,
    activation_path: String,
    dense: Linear,
}
impl_module!(Pooler { dense });

impl Pooler {
    fn new(builder: &Builder, width: usize) -> Result<Self> {
        Ok(Self {
            path: builder.path().into(),
            activation_path: builder.child("activation").path().into(),
            dense: Linear::new(&builder.child("dense"), width, width, true)?,
        })
    }

    fn forward(&self, hidden_states: &Tensor) -> Result<Tensor> {
        let first = hidden_states.narrow(1, 0, 1)?.squeeze(1)?;
        let pooled = self.dense.forward(&first)?.tanh()?;
        pooled.observe(&self.activation_path)?.observe(&self.path)
    }
}
