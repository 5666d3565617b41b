//! A BERT's sizes and settings.

use tensorjack::{CoreError, Result, ValidatableConfig};

use crate::settings::{Activation, Settings, check_sizes};

/// The sizes and settings of a [`Bert`](super::Bert).
#[derive(Debug, Clone, PartialEq)]
pub struct BertConfig {
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) context_length: usize,
    pub(super) token_types: usize,
    pub(super) layer_norm_eps: f64,
    pub(super) activation: Activation,
    pub(super) has_pooler: bool,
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
    pub(super) fn parse(settings: &Settings) -> Result<Self, String> {
        settings.require("model_type", "bert")?;
        settings.require("position_embedding_type", "absolute")?;
        settings.require("is_decoder", false)?;
        settings.require("add_cross_attention", false)?;
        settings.require("pruned_heads", serde_json::Map::new())?;
        let config = Self {
            vocab_size: settings.get("vocab_size", 30522)?,
            hidden_size: settings.get("hidden_size", 768)?,
            intermediate_size: settings.get("intermediate_size", 3072)?,
            layers: settings.get("num_hidden_layers", 12)?,
            heads: settings.get("num_attention_heads", 12)?,
            context_length: settings.get("max_position_embeddings", 512)?,
            token_types: settings.get("type_vocab_size", 2)?,
            layer_norm_eps: settings.get("layer_norm_eps", 1e-12)?,
            activation: settings.activation("gelu")?,
            has_pooler: true,
        };
        config.check().map(|()| config)
    }

    /// What is wrong, in the words of `config.json`.
    fn check(&self) -> Result<(), String> {
        let (width, heads, eps) = (self.hidden_size, self.heads, self.layer_norm_eps);
        check_sizes(&[
            ("vocab_size", self.vocab_size),
            ("hidden_size", width),
            ("intermediate_size", self.intermediate_size),
            // A model may be its embeddings alone.
            ("num_hidden_layers", self.layers.max(1)),
            ("num_attention_heads", heads),
            ("max_position_embeddings", self.context_length),
            ("type_vocab_size", self.token_types),
        ])?;
        if !width.is_multiple_of(heads) {
            return Err(format!(
                "hidden_size {width} is not a multiple of num_attention_heads {heads}"
            ));
        }
        if eps < 0.0 {
            return Err(format!("layer_norm_eps is {eps}; expected 0 or more"));
        }
        Ok(())
    }
}

impl ValidatableConfig for BertConfig {
    fn validate(&self) -> Result<()> {
        self.check().map_err(CoreError::invalid_config)
    }
}
