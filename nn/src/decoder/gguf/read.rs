//! Loading a Llama's settings and tensors.

use std::collections::BTreeMap;
use std::path::Path;

use tensorjack::{DType, Result};
use tensorjack_files::malformed;

use super::{ROPE_FACTORS, gguf_name, is_rotated};
use crate::checkpoint::{Encoding, Stored};
use crate::decoder::rope::{Rope, Scaling};
use crate::gguf::{self, Metadata, Value};
use crate::{Checkpoint, LlamaConfig};

pub(crate) fn open(path: &Path) -> Result<(LlamaConfig, Checkpoint)> {
    let mut file = gguf::read(path)?;
    let config =
        read_config(&file.metadata, &file.tensors).map_err(|problem| malformed(path, problem))?;
    file.tensors.remove(ROPE_FACTORS);
    for (_, stored) in file.tensors.iter_mut().filter(|(name, _)| is_rotated(name)) {
        stored.mark_interleaved(config.head_dim);
    }
    Ok((
        config,
        Checkpoint::new(path, file.tensors).with_naming(gguf_name),
    ))
}

/// The metadata under `llama.`.
#[derive(Clone, Copy)]
struct Settings<'a>(&'a Metadata);

impl<'a> Settings<'a> {
    fn get<T>(
        self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let value = self.0.get(&format!("llama.{key}"));
        value
            .map(|value| read(value).ok_or_else(|| format!("llama.{key} is not {expected}")))
            .transpose()
    }

    fn size(self, key: &str) -> Result<Option<usize>, String> {
        self.get(key, "a whole number", |value| {
            value.as_u64()?.try_into().ok()
        })
    }

    fn number(self, key: &str) -> Result<Option<f64>, String> {
        self.get(key, "a number", Value::as_f64)
    }
}

fn read_config(
    metadata: &Metadata,
    tensors: &BTreeMap<String, Stored>,
) -> Result<LlamaConfig, String> {
    match metadata.get("general.architecture").and_then(Value::as_str) {
        Some("llama") => {}
        Some(other) => {
            return Err(format!(
                "the architecture {other} is not supported; expected llama"
            ));
        }
        None => return Err("general.architecture is missing".into()),
    }
    let settings = Settings(metadata);
    let required = |key| {
        settings
            .size(key)?
            .ok_or_else(|| format!("llama.{key} is missing"))
    };
    let (hidden_size, heads) = (
        required("embedding_length")?,
        required("attention.head_count")?,
    );
    let head_dim = settings
        .size("attention.key_length")?
        .unwrap_or(hidden_size / heads.max(1));
    let context_length = required("context_length")?;
    for (key, supported) in [
        ("expert_count", 0..=0),
        ("attention.value_length", head_dim..=head_dim),
        ("rope.dimension_count", head_dim..=head_dim),
        ("attention.sliding_window", context_length..=usize::MAX),
    ] {
        if let Some(size) = settings
            .size(key)?
            .filter(|size| *size != 0 && !supported.contains(size))
        {
            return Err(format!("llama.{key} is {size}, which is not supported"));
        }
    }
    if settings.get("attention.causal", "true or false", Value::as_bool)? == Some(false) {
        return Err("llama.attention.causal is false, which is not supported".into());
    }
    let embedding = tensors
        .get("token_embd.weight")
        .ok_or("tensor token_embd.weight is missing")?;
    let config = LlamaConfig {
        vocab_size: embedding.shape().first().copied().unwrap_or(0),
        hidden_size,
        intermediate_size: required("feed_forward_length")?,
        layers: required("block_count")?,
        heads,
        key_heads: settings.size("attention.head_count_kv")?.unwrap_or(heads),
        head_dim,
        context_length,
        rms_norm_eps: settings
            .number("attention.layer_norm_rms_epsilon")?
            .ok_or("llama.attention.layer_norm_rms_epsilon is missing")?,
        rope: read_rope(settings, tensors.get(ROPE_FACTORS), context_length)?,
        attention_bias: tensors
            .keys()
            .any(|name| name.contains(".attn_") && name.ends_with(".bias")),
        mlp_bias: tensors
            .keys()
            .any(|name| name.contains(".ffn_") && name.ends_with(".bias")),
        tied: Some(!tensors.contains_key("output.weight")),
    };
    config.check().map(|()| config)
}

fn read_rope(
    settings: Settings<'_>,
    factors: Option<&Stored>,
    context: usize,
) -> Result<Rope, String> {
    let factor = settings
        .number("rope.scaling.factor")?
        .or(settings.number("rope.scale_linear")?);
    let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
    let kind = settings
        .get("rope.scaling.type", "a string", Value::as_str)?
        .unwrap_or("linear");
    let mut magnitude = settings.number("rope.scaling.attn_factor")?.unwrap_or(1.0);
    let mut scaling = match kind {
        "none" => Scaling::None,
        "linear" if factor == 1.0 => Scaling::None,
        "linear" => Scaling::Linear(factor),
        "yarn" => {
            magnitude *= Rope::yarn_magnitude(factor, 1.0);
            Scaling::Yarn {
                factor,
                trained_context: settings
                    .number("rope.scaling.original_context_length")?
                    .unwrap_or(context as f64),
                low_turns: settings
                    .number("rope.scaling.yarn_beta_slow")?
                    .unwrap_or(1.0),
                high_turns: settings
                    .number("rope.scaling.yarn_beta_fast")?
                    .unwrap_or(32.0),
                round: true,
            }
        }
        _ => {
            return Err(format!(
                "llama.rope.scaling.type is {kind}, which is not supported"
            ));
        }
    };
    if let Some(factors) = factors {
        if scaling != Scaling::None || *factors.encoding() != Encoding::Dense(DType::F32) {
            return Err(format!(
                "{ROPE_FACTORS} is supported only in F32, and with no other scaling"
            ));
        }
        scaling = Scaling::Listed(
            factors
                .bytes()
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(f32::from_le_bytes)
                .collect(),
        );
    }
    Ok(Rope {
        theta: settings.number("rope.freq_base")?.unwrap_or(10_000.0),
        scaling,
        magnitude,
    })
}
