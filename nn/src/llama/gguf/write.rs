//! Saving a Llama.

use std::path::Path;

use tensorjack::quant::QuantFormat;
use tensorjack::{CoreError, DType, Result, Tensor};

use super::{ROPE_FACTORS, gguf_name, is_rotated};
use crate::gguf::{self, Metadata, Value};
use crate::llama::rope::Scaling;
use crate::{Linear, Llama, LlamaConfig, Module, ParameterValue};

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
