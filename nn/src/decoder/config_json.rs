//! Reading `config.json`, in the forms that releases of `transformers` have written it.

use std::path::Path;

use serde_json::Value;
use tensorjack::{CoreError, Result};
use tensorjack_files::read_json;

use super::LlamaConfig;
use super::rope::{Rope, Scaling};

/// Settings of related models that change the result unless they are unset.
const MUST_BE_UNSET: [&str; 12] = [
    "quantization_config",
    "quantization",
    "rope_interleaved",
    "num_local_experts",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "attention_multiplier",
    "attention_chunk_size",
    "clip_qkv",
    "use_qk_norm",
    "qk_layernorm",
    "alibi",
];

/// Those that change it unless they are unset or 1.
const MUST_BE_ONE: [&str; 5] = [
    "partial_rotary_factor",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "logit_scale",
];

pub(super) fn read(path: &Path) -> Result<LlamaConfig> {
    parse(&read_json(path)?)
        .map_err(|problem| CoreError::invalid_config(format!("{}: {problem}", path.display())))
}

pub(super) fn parse(json: &Value) -> Result<LlamaConfig, String> {
    if !json.is_object() {
        return Err("expected a JSON object".into());
    }
    let keys = Keys(json);
    keys.refuse_other_models()?;
    let required = |key| keys.size(key)?.ok_or_else(|| format!("{key} is missing"));
    let (hidden_size, heads) = (required("hidden_size")?, required("num_attention_heads")?);
    let context_length = keys.size("max_position_embeddings")?.unwrap_or(2048);
    let (rope, context_length) = keys.rope(context_length)?;
    keys.refuse_window(context_length)?;
    let config = LlamaConfig {
        vocab_size: required("vocab_size")?,
        hidden_size,
        intermediate_size: required("intermediate_size")?,
        layers: required("num_hidden_layers")?,
        heads,
        key_heads: keys.size("num_key_value_heads")?.unwrap_or(heads),
        head_dim: keys.size("head_dim")?.unwrap_or(hidden_size / heads.max(1)),
        context_length,
        rms_norm_eps: keys.number("rms_norm_eps")?.unwrap_or(1e-6),
        rope,
        attention_bias: keys.flag("attention_bias")?.unwrap_or(false),
        mlp_bias: keys.flag("mlp_bias")?.unwrap_or(false),
        tied: keys.flag("tie_word_embeddings")?,
    };
    config.check().map(|()| config)
}

/// A JSON object, in which null counts as missing.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a Value);

impl<'a> Keys<'a> {
    fn get<T>(
        self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        match &self.0[key] {
            Value::Null => Ok(None),
            value => read(value)
                .map(Some)
                .ok_or_else(|| format!("{key} is {value}; expected {expected}")),
        }
    }

    fn size(self, key: &str) -> Result<Option<usize>, String> {
        self.get(key, "a whole number", |value| {
            value
                .as_f64()
                .filter(|size| *size >= 0.0 && size.fract() == 0.0)
                .map(|size| size as usize)
        })
    }

    fn number(self, key: &str) -> Result<Option<f64>, String> {
        self.get(key, "a number", Value::as_f64)
    }

    fn flag(self, key: &str) -> Result<Option<bool>, String> {
        self.get(key, "true or false", Value::as_bool)
    }

    fn text(self, key: &str) -> Result<Option<&'a str>, String> {
        self.get(key, "a string", Value::as_str)
    }

    fn object(self, key: &str) -> Result<Option<Self>, String> {
        let object = self.get(key, "an object", Value::as_object)?;
        Ok(object
            .filter(|object| !object.is_empty())
            .map(|_| Keys(&self.0[key])))
    }

    fn unsupported(self, key: &str) -> String {
        format!("{key} is {}, which is not supported", self.0[key])
    }

    fn refuse_other_models(self) -> Result<(), String> {
        if !matches!(self.text("model_type")?, None | Some("llama" | "mistral")) {
            return Err(format!(
                "{}; expected llama or mistral",
                self.unsupported("model_type")
            ));
        }
        let has_unknown = |key, known: &[&str]| {
            let list = self.get(key, "a list", Value::as_array)?;
            let mut names = list.into_iter().flatten();
            Ok::<_, String>(names.any(|name| !known.iter().any(|known| name == known)))
        };
        let causal = [
            "LlamaForCausalLM",
            "LLaMAForCausalLM",
            "LlamaModel",
            "MistralForCausalLM",
            "MistralModel",
        ];
        for (key, refused) in [
            ("architectures", has_unknown("architectures", &causal)?),
            (
                "layer_types",
                has_unknown("layer_types", &["full_attention"])?,
            ),
            (
                "hidden_act",
                !matches!(self.text("hidden_act")?, None | Some("silu" | "swish")),
            ),
            ("is_causal", self.flag("is_causal")? == Some(false)),
        ] {
            if refused {
                return Err(self.unsupported(key));
            }
        }
        self.refuse_settings()
    }

    fn refuse_settings(self) -> Result<(), String> {
        let is_set = |key: &&str| !matches!(self.0[*key], Value::Null | Value::Bool(false));
        let is_not_one = |key: &&str| is_set(key) && self.0[*key].as_f64() != Some(1.0);
        let refused = MUST_BE_UNSET
            .into_iter()
            .find(is_set)
            .or(MUST_BE_ONE.into_iter().find(is_not_one));
        refused.map_or(Ok(()), |key| Err(self.unsupported(key)))
    }

    /// A window changes nothing as long as it spans the context.
    fn refuse_window(self, context: usize) -> Result<(), String> {
        const MISTRAL_WINDOW: usize = 4096;
        let is_mistral =
            self.0["model_type"] == "mistral" || self.0["architectures"][0] == "MistralForCausalLM";
        // Here alone, null differs from missing.
        let (window, origin) = match self.0.get("sliding_window") {
            None if is_mistral => (Some(MISTRAL_WINDOW), " by default"),
            _ => (self.size("sliding_window")?, ""),
        };
        match window {
            Some(window) if window < context && self.flag("use_sliding_window")? != Some(false) => {
                Err(format!(
                    "sliding_window is {window}{origin}, and one shorter than the context of {context} is not supported"
                ))
            }
            _ => Ok(()),
        }
    }

    /// The angles, and the context that they allow.
    fn rope(self, context: usize) -> Result<(Rope, usize), String> {
        let mut rope = Rope {
            theta: self.number("rope_theta")?.unwrap_or(10_000.0),
            scaling: Scaling::None,
            magnitude: 1.0,
        };
        let mut allowed = context;
        // Where a file has both, the older key is the one that someone added.
        for key in ["rope_parameters", "rope_scaling"] {
            if let Some(settings) = self.object(key)? {
                rope = settings
                    .scaled_rope(rope.theta, context)
                    .map_err(|problem| format!("in {key}, {problem}"))?;
            }
        }
        // For this kind alone, max_position_embeddings is the length before stretching.
        if let Scaling::Linear(factor) = rope.scaling {
            allowed = allowed.max((context as f64 * factor) as usize);
        }
        Ok((rope, allowed))
    }

    fn scaled_rope(self, theta: f64, context: usize) -> Result<Rope, String> {
        self.refuse_settings()?;
        let mut entries = self.0.as_object().into_iter().flatten();
        if let Some((kind, _)) = entries.find(|(_, value)| value.is_object()) {
            return Err(format!(
                "{kind} has settings of its own, which is not supported"
            ));
        }
        let required = |key| self.number(key)?.ok_or_else(|| format!("{key} is missing"));
        let trained_context = self
            .number("original_max_position_embeddings")?
            .unwrap_or(context as f64);
        let kind = if self.text("rope_type")?.is_some() {
            "rope_type"
        } else {
            "type"
        };
        let mut magnitude = 1.0;
        let scaling = match self.text(kind)? {
            None if self.number("factor")?.is_some() => return Err("rope_type is missing".into()),
            // Dynamic scaling starts only past max_position_embeddings, where this model stops.
            None | Some("default" | "dynamic") => Scaling::None,
            Some("linear") => Scaling::Linear(required("factor")?),
            Some("llama3") => Scaling::Llama3 {
                factor: required("factor")?,
                trained_context,
                low_turns: required("low_freq_factor")?,
                high_turns: required("high_freq_factor")?,
            },
            Some("yarn") => {
                let factor = self
                    .number("factor")?
                    .unwrap_or(context as f64 / trained_context);
                let weighted = |weight| Rope::yarn_magnitude(factor, weight);
                magnitude = match (
                    self.number("attention_factor")?,
                    self.number("mscale")?,
                    self.number("mscale_all_dim")?,
                ) {
                    (Some(given), ..) => given,
                    (_, Some(over), Some(under)) if over * under != 0.0 => {
                        weighted(over) / weighted(under)
                    }
                    _ => weighted(1.0),
                };
                Scaling::Yarn {
                    factor,
                    trained_context,
                    low_turns: self.number("beta_slow")?.unwrap_or(1.0),
                    high_turns: self.number("beta_fast")?.unwrap_or(32.0),
                    round: self.flag("truncate")?.unwrap_or(true),
                }
            }
            Some(_) => return Err(self.unsupported(kind)),
        };
        Ok(Rope {
            theta: self.number("rope_theta")?.unwrap_or(theta),
            scaling,
            magnitude,
        })
    }
}
