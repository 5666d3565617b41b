//! Describing a tokenizer in the metadata of a GGUF file.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use serde_json::Value as Json;
use tensorjack_nn::gguf::{Metadata, Value};
use tokenizers::NormalizedString;

use super::from_gguf::{NAMED_TOKENS, build};
use super::splitting::{SPLITTINGS, patterns_of};
use super::{EXACT_KEY, SPACE, Tokenizer, kind};

impl Tokenizer {
    /// The `tokenizer.*` keys for a model with `vocab_size` ids. Fails if GGUF has no such kind
    /// of tokenizer. If its keys only come close, the tokenizer itself goes with them.
    pub(crate) fn to_gguf(&self, vocab_size: usize) -> Result<Metadata> {
        let json = serde_json::to_value(&self.inner)?;
        let model = &json["model"];
        ensure!(
            model["type"] == "BPE",
            "the tokenizer's model is {}, and GGUF needs BPE",
            model["type"]
        );
        // Added tokens may lie past the model's table, as Gemma 3's for images does.
        let count = self.inner.get_vocab_size(false);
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
        let mut metadata: Metadata = keys.collect();
        for (name, key) in &NAMED_TOKENS[2..] {
            let id = self
                .named_tokens
                .get(*name)
                .and_then(|it| self.inner.token_to_id(it));
            let id = id.filter(|&id| (id as usize) < vocab_size);
            metadata
                .extend(id.map(|id| (format!("tokenizer.ggml.{key}_token_id"), Value::U32(id))));
        }
        let rebuilt = build(&metadata).context("GGUF cannot hold the tokenizer")?;
        if let Some(text) = self.difference(&rebuilt, vocab_size)? {
            tracing::warn!(
                "llama.cpp will give some texts other ids than this tokenizer does, such as {text:?}; tensorjack will not"
            );
            metadata.insert(EXACT_KEY.into(), Value::String(json.to_string()));
        }
        for (key, template) in [
            ("tokenizer.chat_template", &self.chat_template),
            ("tokenizer.chat_template.tool_use", &self.tool_template),
        ] {
            let template = template
                .as_ref()
                .map(|it| self.with_own_tokens(it, &rebuilt));
            metadata.extend(template.map(|it| (key.into(), Value::String(it))));
        }
        Ok(metadata)
    }

    /// A text to which `rebuilt` gives other ids, if a sample of words and of added tokens has one.
    fn difference(&self, rebuilt: &Self, vocab_size: usize) -> Result<Option<String>> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut added: Vec<_> = added
            .iter()
            .filter(|(id, _)| (**id as usize) < vocab_size)
            .collect();
        added.sort_by_key(|&(id, _)| id);
        let around = added.into_iter().flat_map(|(_, token)| {
            let token = &token.content;
            [
                format!("{token}a"),
                format!("a{token} a {token}\n{token}{token}"),
            ]
        });
        let ids = (0..vocab_size as u32).step_by(vocab_size.div_ceil(4096));
        let words = ids.map(|id| self.decode(&[id]).unwrap_or_default());
        let plain = ["a", " a", "  It's 12345,\té 🙂 \r\n\n"].map(String::from);
        for text in plain.into_iter().chain(around).chain(words) {
            // llama.cpp leaves composing characters to its callers.
            let text = NormalizedString::from(text).nfc().get().to_owned();
            if self.encode(&text, true)? != rebuilt.encode(&text, true)? {
                return Ok(Some(text));
            }
        }
        Ok(None)
    }

    /// `template`, after lines that set those of its special tokens that GGUF has no key for.
    fn with_own_tokens(&self, template: &str, rebuilt: &Self) -> String {
        let names = self.named_tokens.keys().chain(rebuilt.named_tokens.keys());
        let settings = BTreeSet::from_iter(names).into_iter().filter_map(|name| {
            let own = self.named_tokens.get(name);
            let is_needed = template.contains(name) && own != rebuilt.named_tokens.get(name);
            is_needed.then(|| {
                format!(
                    "{{% set {name} = {} %}}\n",
                    Json::from(own.map_or("", String::as_str))
                )
            })
        });
        settings.chain([template.into()]).collect()
    }

    fn tokens_and_kinds(&self, vocab_size: usize, model: &Json) -> (Vec<String>, Vec<i32>) {
        let added = self.inner.get_added_tokens_decoder();
        let is_byte = |text: &str| {
            model["byte_fallback"] == true && text.len() == 6 && text.starts_with("<0x")
        };
        let describe = |id: u32| {
            // A model's table is often padded past the last real token.
            let text = added.get(&id).map(|token| token.content.clone());
            let Some(text) = text.or_else(|| self.inner.id_to_token(id)) else {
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
            // Gemma's, which finds no space left to cut at.
            Some("Split") => step["pattern"]["String"] == " " && !json["normalizer"].is_null(),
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
    let steps = normalizer["normalizers"].as_array();
    let mut steps = steps
        .map_or(std::slice::from_ref(normalizer), Vec::as_slice)
        .iter();
    let keeps_text = steps.all(|step| step.is_null() || step["type"] == "NFC");
    ensure!(
        keeps_text,
        "GGUF has no form for the tokenizer's normalizer, {normalizer}"
    );
    let patterns = patterns_of(pre_tokenizer);
    let splitting = SPLITTINGS
        .iter()
        .filter(|splitting| Some(splitting.patterns) == patterns.as_deref())
        .min_by_key(|splitting| json["model"]["ignore_merges"] != splitting.whole_words);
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
