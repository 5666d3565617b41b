//! A decoder's sizes and settings.

use tensorjack::{CoreError, Result, ValidatableConfig};

use super::config_json;
use super::family::Family;
use super::rope::Rope;
use crate::settings::{Activation, MAX_SIZE};

const MAX_HEAD_DIM: usize = 1 << 14;
const MAX_EXPERTS: usize = 1 << 12;
const MAX_CONTEXT: usize = i32::MAX as usize;

/// The sizes and settings of a [`Decoder`](super::Decoder).
#[derive(Debug, Clone, PartialEq)]
pub struct DecoderConfig {
    pub(super) family: Family,
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) key_heads: usize,
    pub(super) head_dim: usize,
    pub(super) context_length: usize,
    pub(super) norm_eps: f64,
    pub(super) activation: Activation,
    /// `None` where positions are learned.
    pub(super) rope: Option<Rope>,
    /// For the sliding layers, if they have their own.
    pub(super) sliding_rope: Option<Rope>,
    /// Which layers have the window.
    pub(super) sliding: Vec<bool>,
    pub(super) window: Option<usize>,
    pub(super) attention_scale: f64,
    /// Whether layer `i` also divides its scores by `i + 1`.
    pub(super) scales_by_depth: bool,
    pub(super) attention_cap: Option<f64>,
    pub(super) logit_cap: Option<f64>,
    pub(super) experts: Option<Experts>,
    pub(super) qkv_bias: bool,
    pub(super) output_bias: bool,
    pub(super) mlp_bias: bool,
    /// `None` leaves it to the checkpoint.
    pub(super) tied: Option<bool>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Experts {
    pub(super) count: usize,
    /// How many each token takes.
    pub(super) used: usize,
    pub(super) width: usize,
    /// Whether the weights of those that a token takes are made to sum to 1.
    pub(super) normalizes: bool,
    /// Which layers are mixtures.
    pub(super) layers: Vec<bool>,
}

/// Checked apart from the rest, since lists of this length are made first.
pub(super) fn check_layers(layers: usize) -> Result<usize, String> {
    check_size("num_hidden_layers", layers, MAX_SIZE).map(|()| layers)
}

fn check_size(name: &str, size: usize, most: usize) -> Result<(), String> {
    if (1..=most).contains(&size) {
        return Ok(());
    }
    Err(format!("{name} is {size}; expected 1 to {most}"))
}

impl DecoderConfig {
    /// Parses the text of a `config.json`. Optional keys that are null or missing get the defaults
    /// of `transformers`. A setting that changes the model and is not implemented is an error.
    ///
    /// ```
    /// let config = tensorjack_nn::DecoderConfig::from_json(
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

    /// Drops a window that changes nothing, and checks the rest.
    pub(super) fn finish(mut self) -> Result<Self, String> {
        let matters =
            |&window: &usize| window < self.context_length && self.sliding.contains(&true);
        self.window = self.window.filter(matters);
        if self.window.is_none() && self.sliding_rope.is_none() {
            self.sliding.fill(false);
        }
        self.check().map(|()| self)
    }

    /// What is wrong, in the words of `config.json`.
    fn check(&self) -> Result<(), String> {
        let (heads, key_heads, eps) = (self.heads, self.key_heads, self.norm_eps);
        check_size("vocab_size", self.vocab_size, MAX_SIZE)?;
        check_size("hidden_size", self.hidden_size, MAX_SIZE)?;
        check_size("intermediate_size", self.intermediate_size, MAX_SIZE)?;
        check_size("num_attention_heads", heads, MAX_HEAD_DIM)?;
        check_size("num_key_value_heads", key_heads, MAX_HEAD_DIM)?;
        check_size("head_dim", self.head_dim, MAX_HEAD_DIM)?;
        check_size("max_position_embeddings", self.context_length, MAX_CONTEXT)?;
        check_size("sliding_window", self.window.unwrap_or(1), MAX_CONTEXT)?;
        if let Some(experts) = &self.experts {
            check_size("num_local_experts", experts.count, MAX_EXPERTS)?;
            check_size("num_experts_per_tok", experts.used, experts.count)?;
            check_size("moe_intermediate_size", experts.width, MAX_SIZE)?;
        }
        if !heads.is_multiple_of(key_heads) {
            return Err(format!(
                "num_attention_heads, {heads}, is not a multiple of num_key_value_heads, {key_heads}"
            ));
        }
        if !(eps.is_finite() && eps >= 0.0) {
            let is_gpt2 = self.family == Family::Gpt2;
            let name = if is_gpt2 {
                "layer_norm_epsilon"
            } else {
                "rms_norm_eps"
            };
            return Err(format!("{name} is {eps}; expected 0 or more"));
        }
        for (name, value) in [
            ("query_pre_attn_scalar", Some(self.attention_scale)),
            ("attn_logit_softcapping", self.attention_cap),
            ("final_logit_softcapping", self.logit_cap),
        ] {
            if value.is_some_and(|value| !(value.is_finite() && value > 0.0)) {
                return Err(format!("{name} must be more than 0"));
            }
        }
        let mut ropes = self.rope.iter().chain(&self.sliding_rope);
        ropes.try_for_each(|rope| rope.check(self.head_dim))
    }
}

impl ValidatableConfig for DecoderConfig {
    fn validate(&self) -> Result<()> {
        self.check().map_err(CoreError::invalid_config)
    }
}
