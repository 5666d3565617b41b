//! A Llama in a GGUF file: llama.cpp's names, settings and order of rows.

use std::collections::BTreeMap;
use std::path::Path;

use tensorjack::quant::QuantFormat;
use tensorjack::{CoreError, DType, Result, Tensor};

use super::rope::{Rope, Scaling};
use super::{Llama, LlamaConfig};
use crate::checkpoint::{Encoding, Stored};
use crate::files::malformed;
use crate::gguf::{self, Metadata, Value};
use crate::{Checkpoint, Linear, Module, ParameterValue};

const ROPE_FACTORS: &str = "rope_freqs.weight";

/// Each module's name in `transformers` and in llama.cpp.
const MODULES: [(&str, &str); 12] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

fn gguf_name(name: &str) -> String {
    let translated = MODULES.iter().find_map(|(ours, theirs)| {
        let (before, after) = name.split_once(ours)?;
        Some(format!(
            "{}{theirs}{after}",
            before.replace("model.layers.", "blk.")
        ))
    });
    translated.unwrap_or_else(|| name.into())
}

/// llama.cpp rotates neighbours and `transformers` rotates halves, so these rows differ in order.
fn is_rotated(gguf_name: &str) -> bool {
    gguf_name.contains(".attn_q.") || gguf_name.contains(".attn_k.")
}

pub(super) fn open(path: &Path) -> Result<(LlamaConfig, Checkpoint)> {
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
    if metadata.get("split.count").and_then(Value::as_u64) > Some(1) {
        return Err(
            "this is one part of a split model; join the parts with `llama-gguf-split --merge`"
                .into(),
        );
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

impl Llama {
    /// Writes the model, with its weights as they are held, as a GGUF file for llama.cpp. The file
    /// is written atomically.
    ///
    /// `metadata` supplies the tokenizer and any notes. Its keys that describe a model's structure
    /// are replaced. NF4 weights and adapters have no form in such a file, and are errors.
    pub fn save_gguf(&self, path: impl AsRef<Path>, mut metadata: Metadata) -> Result<()> {
        if let Some(layer) = self
            .find::<Linear>()
            .into_iter()
            .find(|layer| layer.has_adapter())
        {
            return Err(CoreError::invalid_config(format!(
                "{} has an adapter, which GGUF cannot hold",
                layer.path()
            )));
        }
        let Self { config, .. } = self;
        let named = self
            .parameters()
            .into_iter()
            .map(|each| (gguf_name(each.name()), each.value().clone()));
        let mut tensors: Vec<_> = named.collect();
        // One list of factors can express every kind of scaling.
        if config.rope.scaling != Scaling::None {
            let pairs = config.head_dim / 2;
            let factors = (0..pairs).map(|pair| config.rope.slowdown(pair, config.head_dim) as f32);
            tensors.push((
                ROPE_FACTORS.into(),
                Tensor::from_vec(factors.collect(), [pairs], self.device())?.into(),
            ));
        }
        let stale = ["llama.", "split.", "general.alignment", "general.file_type"];
        metadata.retain(|key, _| !stale.iter().any(|prefix| key.starts_with(prefix)));
        write_config(config, &mut metadata);
        let typical = tensors.iter().find(|(name, _)| is_rotated(name));
        if let Some(kind) = typical.and_then(|(_, value)| file_type(value)) {
            metadata.insert("general.file_type".into(), Value::U32(kind));
        }
        gguf::write(
            path.as_ref(),
            &metadata,
            &tensors,
            |index, bytes| match &tensors[index] {
                (name, value) if is_rotated(name) => {
                    interleave(&bytes, value.shape()[0], config.head_dim)
                }
                _ => bytes,
            },
        )
    }
}

fn write_config(config: &LlamaConfig, metadata: &mut Metadata) {
    metadata.insert("general.architecture".into(), Value::String("llama".into()));
    metadata.insert("general.quantization_version".into(), Value::U32(2));
    let sizes = [
        ("vocab_size", config.vocab_size),
        ("context_length", config.context_length),
        ("embedding_length", config.hidden_size),
        ("feed_forward_length", config.intermediate_size),
        ("block_count", config.layers),
        ("attention.head_count", config.heads),
        ("attention.head_count_kv", config.key_heads),
        ("attention.key_length", config.head_dim),
        ("attention.value_length", config.head_dim),
        ("rope.dimension_count", config.head_dim),
    ];
    let numbers = [
        ("attention.layer_norm_rms_epsilon", config.rms_norm_eps),
        ("rope.freq_base", config.rope.theta),
        ("rope.scaling.attn_factor", config.rope.magnitude),
    ];
    metadata.extend(sizes.map(|(key, size)| (format!("llama.{key}"), Value::U32(size as u32))));
    metadata
        .extend(numbers.map(|(key, number)| (format!("llama.{key}"), Value::F32(number as f32))));
}

/// llama.cpp's label for a file whose matrices are mostly like this one.
fn file_type(value: &ParameterValue) -> Option<u32> {
    match value {
        ParameterValue::Dense(tensor) => match tensor.dtype() {
            DType::F32 => Some(0),
            DType::F16 => Some(1),
            DType::BF16 => Some(32),
            _ => None,
        },
        ParameterValue::Quantized(matrix) => match matrix.format() {
            QuantFormat::Q4_0 => Some(2),
            QuantFormat::Q8_0 => Some(7),
            _ => None,
        },
    }
}

/// Puts row `i` of each head beside row `i + head_dim / 2`.
fn interleave(bytes: &[u8], rows: usize, head_dim: usize) -> Vec<u8> {
    let width = bytes.len() / rows;
    let mut interleaved = Vec::with_capacity(bytes.len());
    for head in bytes.chunks(head_dim * width) {
        let (first, second) = head.split_at(head.len() / 2);
        for (a, b) in first.chunks(width).zip(second.chunks(width)) {
            interleaved.extend_from_slice(a);
            interleaved.extend_from_slice(b);
        }
    }
    interleaved
}
