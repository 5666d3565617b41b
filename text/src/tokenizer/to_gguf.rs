//! Describing a tokenizer in the metadata of a GGUF file.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde_json::Value as Json;
use tensorjack_nn::gguf::{Metadata, Value};

use super::splitting::{SPLITTINGS, patterns_of};
use super::{SPACE, Tokenizer, kind};

impl Tokenizer {
    /// The `tokenizer.*` keys for a model with `vocab_size` ids. Fails if llama.cpp would cut text
    /// up otherwise than this tokenizer does.
    pub(crate) fn to_gguf(&self, vocab_size: usize) -> Result<Metadata> {
        let json = serde_json::to_value(&self.inner)?;
        let model = &json["model"];
        ensure!(
            model["type"] == "BPE",
            "the tokenizer's model is {}, and GGUF needs BPE",
            model["type"]
        );
        let count = self.inner.get_vocab_size(true);
        ensure!(
            count <= vocab_size,
            "the tokenizer has {count} tokens, and the model's vocab_size is {vocab_size}"
        );
        let merges: Vec<(String, String)> = serde_json::from_value(model["merges"].clone())?;
        let (tokens, kinds) = self.tokens_and_kinds(vocab_size, model);

        let mut keys = if model["byte_fallback"] == true {
            check_only_spaces_change(&json)?;
            self.sentencepiece_keys(&tokens, &merges)?
        } else {
            byte_level_keys(&json, &merges)?
        };
        let (added_begin, added_end) = (self.added_begin_token()?, self.added_end_token()?);
        keys.extend([
            (
                "tokens",
                Value::Array(tokens.into_iter().map(Value::String).collect()),
            ),
            (
                "token_type",
                Value::Array(kinds.into_iter().map(Value::I32).collect()),
            ),
            ("add_bos_token", Value::Bool(added_begin.is_some())),
            ("add_eos_token", Value::Bool(added_end.is_some())),
        ]);
        keys.extend(
            added_begin
                .or(self.begin_token)
                .map(|id| ("bos_token_id", Value::U32(id))),
        );
        let mut ends = [added_end.as_slice(), &self.end_tokens].concat();
        for key in ["eos_token_id", "eot_token_id", "eom_token_id"] {
            if let Some(&id) = ends.first() {
                keys.push((key, Value::U32(id)));
                ends.retain(|&other| other != id);
            }
        }
        let keys = keys
            .into_iter()
            .map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
        let template = self
            .chat_template
            .clone()
            .map(|text| ("tokenizer.chat_template".into(), Value::String(text)));
        Ok(keys.chain(template).collect())
    }

    fn tokens_and_kinds(&self, vocab_size: usize, model: &Json) -> (Vec<String>, Vec<i32>) {
        let added = self.inner.get_added_tokens_decoder();
        let is_byte = |text: &str| {
            model["byte_fallback"] == true && text.len() == 6 && text.starts_with("<0x")
        };
        let describe = |id: u32| {
            // A model's table is often padded past the last real token.
            let Some(text) = self.inner.id_to_token(id) else {
                return (format!("[PAD{id}]"), kind::UNUSED);
            };
            let kind = match added.get(&id) {
                _ if model["unk_token"] == *text => kind::UNKNOWN,
                Some(token) if token.special => kind::CONTROL,
                Some(_) => kind::USER_DEFINED,
                None if is_byte(&text) => kind::BYTE,
                None => kind::NORMAL,
            };
            (text, kind)
        };
        (0..vocab_size as u32).map(describe).unzip()
    }

    /// A token scores by how early the first merge that makes it comes.
    fn sentencepiece_keys(
        &self,
        tokens: &[String],
        merges: &[(String, String)],
    ) -> Result<Vec<(&'static str, Value)>> {
        let ranks: HashMap<String, usize> = merges
            .iter()
            .map(|(a, b)| format!("{a}{b}"))
            .zip(0..merges.len())
            .rev()
            .collect();
        let score = |token| Value::F32(-(ranks.get(token).copied().unwrap_or(merges.len()) as f32));
        let first = self
            .encode("a", false)?
            .first()
            .and_then(|&id| self.inner.id_to_token(id));
        Ok(vec![
            ("model", Value::String("llama".into())),
            ("scores", Value::Array(tokens.iter().map(score).collect())),
            (
                "add_space_prefix",
                Value::Bool(first.is_some_and(|token| token.starts_with(SPACE))),
            ),
        ])
    }
}

/// All that GGUF's SentencePiece does to a text before merging is to mark its spaces.
fn check_only_spaces_change(json: &Json) -> Result<()> {
    for (key, list) in [
        ("normalizer", "normalizers"),
        ("pre_tokenizer", "pretokenizers"),
    ] {
        let whole = &json[key];
        let steps = whole[list]
            .as_array()
            .map_or(std::slice::from_ref(whole), Vec::as_slice);
        let marks_spaces = |step: &Json| match step["type"].as_str() {
            Some("Prepend") => step["prepend"] == SPACE,
            Some("Replace") => step["pattern"]["String"] == " " && step["content"] == SPACE,
            Some("Metaspace") => step["replacement"] == SPACE,
            _ => step.is_null(),
        };
        ensure!(
            steps.iter().all(marks_spaces),
            "GGUF has no form for the tokenizer's {key}, {whole}"
        );
    }
    Ok(())
}

fn byte_level_keys(json: &Json, merges: &[(String, String)]) -> Result<Vec<(&'static str, Value)>> {
    let (normalizer, pre_tokenizer) = (&json["normalizer"], &json["pre_tokenizer"]);
    let keeps_text = normalizer.is_null()
        || normalizer["normalizers"]
            .as_array()
            .is_some_and(Vec::is_empty);
    ensure!(
        keeps_text,
        "GGUF has no form for the tokenizer's normalizer, {normalizer}"
    );
    let patterns = patterns_of(pre_tokenizer);
    let splitting = SPLITTINGS
        .iter()
        .find(|splitting| Some(splitting.patterns) == patterns.as_deref());
    let splitting = splitting.with_context(|| {
        format!("GGUF has no name for the tokenizer's pre_tokenizer, {pre_tokenizer}")
    })?;
    Ok(vec![
        ("model", Value::String("gpt2".into())),
        ("pre", Value::String(splitting.names[0].into())),
        (
            "merges",
            Value::Array(
                merges
                    .iter()
                    .map(|(a, b)| Value::String(format!("{a} {b}")))
                    .collect(),
            ),
        ),
    ])
}
