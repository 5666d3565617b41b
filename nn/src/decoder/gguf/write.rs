//! Saving a Llama.

use std::path::Path;

use tensorjack::quant::QuantFormat;
use tensorjack::{CoreError, DType, Result, Tensor};

use super::{ROPE_FACTORS, gguf_name, is_rotated};
use crate::checkpoint::Encoding;
use crate::decoder::rope::Scaling;
use crate::gguf::{self, Metadata, Value};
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
        write_config(config, &mut metadata);
        if let Some(kind) = file_type(&tensors) {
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

/// Whether `metadata` is from a file that leaves readers to count its tokens. Like llama.cpp, we
/// then add no key for the count.
fn omits_vocab_size(config: &LlamaConfig, metadata: &Metadata) -> bool {
    let tokens = metadata.get("tokenizer.ggml.tokens");
    metadata.contains_key("general.architecture")
        && !metadata.contains_key("llama.vocab_size")
        && tokens.and_then(Value::as_array).map(<[_]>::len) == Some(config.vocab_size)
}

/// Replaces what `metadata` says of the model's structure and of its file.
fn write_config(config: &LlamaConfig, metadata: &mut Metadata) {
    let omits_vocab_size = omits_vocab_size(config, metadata);
    let stale = ["llama.", "split.", "general.alignment", "general.file_type"];
    metadata.retain(|key, _| !stale.iter().any(|prefix| key.starts_with(prefix)));
    metadata.insert("general.architecture".into(), Value::String("llama".into()));
    metadata.insert("general.quantization_version".into(), Value::U32(2));
    let mut sizes = vec![
        ("context_length", config.context_length),
        ("embedding_length", config.hidden_size),
        ("feed_forward_length", config.intermediate_size),
        ("block_count", config.layers),
        ("attention.head_count", config.heads),
        ("attention.head_count_kv", config.key_heads),
        ("rope.dimension_count", config.head_dim),
    ];
    let mut numbers = vec![
        ("attention.layer_norm_rms_epsilon", config.rms_norm_eps),
        ("rope.freq_base", config.rope.theta),
    ];
    // The rest are written only where they are not what a reader assumes.
    if !omits_vocab_size {
        sizes.push(("vocab_size", config.vocab_size));
    }
    if config.heads * config.head_dim != config.hidden_size {
        sizes.extend(
            ["attention.key_length", "attention.value_length"].map(|key| (key, config.head_dim)),
        );
    }
    if config.rope.magnitude != 1.0 {
        numbers.push(("rope.scaling.attn_factor", config.rope.magnitude));
    }
    metadata.extend(
        sizes
            .into_iter()
            .map(|(key, size)| (format!("llama.{key}"), Value::U32(size as u32))),
    );
    metadata.extend(
        numbers
            .into_iter()
            .map(|(key, number)| (format!("llama.{key}"), Value::F32(number as f32))),
    );
}

/// llama.cpp's label for a file, which goes by its narrowest type.
fn file_type(tensors: &[(String, ParameterValue)]) -> Option<u32> {
    use Encoding::{Dense, Quantized};
    use QuantFormat::*;
    let labels = [
        (Quantized(Q2_K), 10),
        (Quantized(Q3_K), 12),
        (Quantized(IQ4_XS), 30),
        (Quantized(IQ4_NL), 25),
        (Quantized(Q4_0), 2),
        (Quantized(Q4_K), 15),
        (Quantized(Q4_1), 3),
        (Quantized(Q5_K), 17),
        (Quantized(Q5_0), 8),
        (Quantized(Q5_1), 9),
        (Quantized(Q6_K), 18),
        (Quantized(Q8_0), 7),
        (Dense(DType::F16), 1),
        (Dense(DType::BF16), 32),
        (Dense(DType::F32), 0),
    ];
    let is_used = |encoding: &Encoding| {
        tensors
            .iter()
            .any(|(_, value)| Encoding::of(value) == *encoding)
    };
    labels
        .iter()
        .find(|(encoding, _)| is_used(encoding))
        .map(|&(_, label)| label)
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
