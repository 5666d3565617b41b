//! The BERT family of text encoders.

mod config;
mod layer;

use std::path::Path;

use tensorjack::{CoreError, DType, Device, Result, Tensor, ValidatableConfig};

use crate::settings::Settings;
use crate::{Builder, Checkpoint, Embedding, LayerNorm, Linear, WeightOptions, impl_module};
pub use config::BertConfig;
use layer::EncoderLayer;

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
        config.validate()?;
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
