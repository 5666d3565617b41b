//! Saving a decoder.

use std::path::Path;

use tensorjack::quant::QuantFormat;
use tensorjack::{CoreError, DType, Result, Tensor};

use super::settings::{describe, rope_factors};
use super::{attention_scale, gguf_name, is_experts, is_rotated};
use crate::checkpoint::Encoding;
use crate::decoder::family::Family;
use crate::gguf::{self, Entry, Metadata, Value};
use crate::layers::AdapterSlot;
use crate::{Decoder, Linear, Module, Parameter, ParameterValue, WeightFormat};

impl Decoder {
    /// Writes the model, with its weights as they are held, as a GGUF file for llama.cpp. The file
    /// is written atomically.
    ///
    /// `metadata` supplies the tokenizer and any notes. Its keys that describe a model's structure
    /// are replaced. NF4 weights, adapters and settings that have no form in such a file are errors.
    pub fn save_gguf(&self, path: impl AsRef<Path>, mut metadata: Metadata) -> Result<()> {
        let layers = self
            .find::<Linear>()
            .into_iter()
            .filter(|it| it.has_adapter());
        let slots = self
            .find::<AdapterSlot>()
            .into_iter()
            .filter(|it| it.has_adapter());
        if let Some(path) = layers
            .map(Linear::path)
            .chain(slots.map(AdapterSlot::path))
            .next()
        {
            let problem = format!("{path} has an adapter, which GGUF cannot hold");
            return Err(CoreError::invalid_config(problem));
        }
        let config = &self.config;
        describe(config, &mut metadata)
            .map_err(|setting| CoreError::invalid_config(format!("GGUF cannot hold {setting}")))?;
        let entries = self.parameters().into_iter().map(|each| self.entry(each));
        let mut entries = entries.collect::<Result<Vec<_>>>()?;
        for (name, factors) in rope_factors(config) {
            let shape = vec![factors.len()];
            let value = Tensor::from_vec(factors, &shape, self.device())?.into();
            entries.push(Entry {
                name: name.into(),
                shape,
                value,
            });
        }
        if let Some(kind) = file_type(&entries) {
            metadata.insert("general.file_type".into(), Value::U32(kind));
        }
        gguf::write(path.as_ref(), &metadata, &entries, |entry, bytes| {
            if is_rotated(config.family, &entry.name) {
                interleave(&bytes, entry.shape[0], config.head_dim)
            } else {
                bytes
            }
        })
    }

    fn entry(&self, parameter: &Parameter) -> Result<Entry> {
        let (config, family) = (&self.config, self.config.family);
        let (name, mut value) = (
            gguf_name(family, parameter.name()),
            parameter.value().clone(),
        );
        if family.is_gemma() && name.ends_with("norm.weight") {
            value = value.to_dense()?.add(1.0)?.into();
        }
        // The queries take what the scale of a Gemma's scores differs by from llama.cpp's.
        let per_head = config.hidden_size / config.heads;
        let ratio = config.attention_scale
            / attention_scale(family, config.layers, per_head, config.head_dim);
        let last_on_queries = if family == Family::Gemma3 {
            ".attn_q_norm."
        } else {
            ".attn_q."
        };
        if ratio != 1.0 && name.contains(last_on_queries) {
            let scaled = value.to_dense()?.cast(DType::F32)?.mul(ratio)?.into();
            value = match value {
                ParameterValue::Quantized(old) => {
                    WeightFormat::Quantized(old.format()).convert(scaled)?
                }
                _ => scaled,
            };
        }
        let mut shape = value.shape();
        if let Some(experts) = config.experts.as_ref().filter(|_| is_experts(&name)) {
            shape = vec![experts.count, shape[0] / experts.count, shape[1]];
        }
        Ok(Entry { name, shape, value })
    }
}

/// llama.cpp's label for a file, which goes by its narrowest type.
fn file_type(entries: &[Entry]) -> Option<u32> {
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
        entries
            .iter()
            .any(|entry| Encoding::of(&entry.value) == *encoding)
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
