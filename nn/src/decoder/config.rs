//! A Llama's sizes and settings.

use tensorjack::{CoreError, Result, ValidatableConfig};

use super::config_json;
use super::rope::Rope;
use crate::settings::MAX_SIZE;

const MAX_HEAD_DIM: usize = 1 << 14;
const MAX_CONTEXT: usize = i32::MAX as usize;

/// The sizes and settings of a [`Llama`](super::Llama).
#[derive(Debug, Clone, PartialEq)]
pub struct LlamaConfig {
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) key_heads: usize,
    pub(super) head_dim: usize,
    pub(super) context_length: usize,
    pub(super) rms_norm_eps: f64,
    pub(super) rope: Rope,
    pub(super) attention_bias: bool,
    pub(super) mlp_bias: bool,
    /// `None` leaves it to the checkpoint.
    pub(super) tied: Option<bool>,
}

impl LlamaConfig {
    /// Parses the text of a `config.json`. Optional keys that are null or missing get the defaults
    /// of `transformers`. A setting that changes the model and is not implemented is an error.
    ///
    /// ```
    /// let config = tensorjack_nn::LlamaConfig::from_json(
    ///     r#"{"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64,
    ///         "num_hidden_layers": 2, "num_attention_heads": 4}"#,
    /// )?;
    /// assert_eq!(config.context_length(), 2048);
    /// # Ok::<(), tensorjack::CoreError>(())
    /// ```
    pub fn from_json(text: &str) -> Result<Self> {
        let json = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        json.map_err(|error| format!("bad JSON: {error}"))
            .and_then(|json| config_json::parse(&json))
            .map_err(CoreError::invalid_config)
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The width of the hidden states.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// The number of decoder layers.
    pub fn num_hidden_layers(&self) -> usize {
        self.layers
    }

    /// The most positions that the model takes.
    pub fn context_length(&self) -> usize {
        self.context_length
    }

    /// What is wrong, in the words of `config.json`.
    pub(super) fn check(&self) -> Result<(), String> {
        let Self {
            heads,
            key_heads,
            head_dim,
            rms_norm_eps,
            ref rope,
            ..
        } = *self;
        for (name, size, most) in [
            ("vocab_size", self.vocab_size, MAX_SIZE),
            ("hidden_size", self.hidden_size, MAX_SIZE),
            ("intermediate_size", self.intermediate_size, MAX_SIZE),
            ("num_hidden_layers", self.layers, MAX_SIZE),
            ("num_attention_heads", heads, MAX_HEAD_DIM),
            ("num_key_value_heads", key_heads, MAX_HEAD_DIM),
            ("head_dim", head_dim, MAX_HEAD_DIM),
            ("max_position_embeddings", self.context_length, MAX_CONTEXT),
        ] {
            if !(1..=most).contains(&size) {
                return Err(format!("{name} is {size}; expected 1 to {most}"));
            }
        }
        let is_positive = |value: f64| value.is_finite() && value > 0.0;
        Err(if !heads.is_multiple_of(key_heads) {
            format!(
                "num_attention_heads, {heads}, is not a multiple of num_key_value_heads, {key_heads}"
            )
        } else if !head_dim.is_multiple_of(2) {
            format!("head_dim is {head_dim}; expected an even number")
        } else if !is_positive(rms_norm_eps) && rms_norm_eps != 0.0 {
            format!("rms_norm_eps is {rms_norm_eps}; expected 0 or more")
        } else if !is_positive(rope.theta) {
            format!("rope_theta is {}; expected more than 0", rope.theta)
        } else if !rope
            .frequencies(head_dim)
            .chain([rope.magnitude])
            .all(is_positive)
        {
            "rope_scaling needs factors that are more than 0".into()
        } else {
            return Ok(());
        })
    }
}

impl ValidatableConfig for LlamaConfig {
    fn validate(&self) -> Result<()> {
        self.check().map_err(CoreError::invalid_config)
    }
}
