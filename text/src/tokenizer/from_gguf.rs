//! Rebuilding a tokenizer from the metadata of a GGUF file.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value as Json, json};
use tensorjack_nn::gguf::{self, Metadata, Value};

use super::splitting::SPLITTINGS;
use super::{SPACE, Tokenizer, kind};

/// Many files do not list the token that ends a turn, so llama.cpp knows it by its text.
const TURN_ENDS: [&str; 5] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
];

impl Tokenizer {
    /// Reads a byte-level BPE or a SentencePiece tokenizer from a GGUF file.
    pub fn from_gguf(path: impl AsRef<Path>) -> crate::Result<Self> {
        let path = path.as_ref();
        let built = build(&gguf::read_metadata(path)?);
        Ok(built.with_context(|| format!("cannot read the tokenizer in {}", path.display()))?)
    }
}

/// The metadata under `tokenizer.ggml.`.
#[derive(Clone, Copy)]
struct Settings<'a>(&'a Metadata);

impl<'a> Settings<'a> {
    fn get<T>(self, key: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let value = self.0.get(&format!("tokenizer.ggml.{key}"));
        value
            .map(|value| {
                read(value).with_context(|| format!("tokenizer.ggml.{key} has the wrong type"))
            })
            .transpose()
    }

    fn list<T>(self, key: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<Vec<T>>> {
        self.get(key, |value| value.as_array()?.iter().map(&read).collect())
    }

    fn id(self, token: &str) -> Result<Option<u32>> {
        self.get(&format!("{token}_token_id"), |value| {
            value.as_u64()?.try_into().ok()
        })
    }
}

struct Vocabulary<'a> {
    tokens: Vec<&'a str>,
    kinds: Vec<i32>,
    ids: HashMap<&'a str, usize>,
}

fn build(metadata: &Metadata) -> Result<Tokenizer> {
    let settings = Settings(metadata);
    let tokens = settings
        .list("tokens", Value::as_str)?
        .context("tokenizer.ggml.tokens is missing")?;
    let kinds = settings.list("token_type", |value| value.as_u64()?.try_into().ok())?;
    let kinds = kinds.unwrap_or_else(|| vec![kind::NORMAL; tokens.len()]);
    ensure!(
        kinds.len() == tokens.len(),
        "tokenizer.ggml.token_type does not have one entry for each token"
    );
    // Padding has no text, so it stays out of the vocabulary.
    let ids = tokens
        .iter()
        .copied()
        .zip(0..)
        .filter(|&(_, id)| kinds[id] != kind::UNUSED)
        .collect();
    let vocabulary = Vocabulary { tokens, kinds, ids };

    let (mut begin_token, mut end_token) = (settings.id("bos")?, settings.id("eos")?);
    let (mut json, begins_by_default) = match settings.get("model", Value::as_str)? {
        Some("gpt2") => byte_level(settings)?,
        Some("llama") => {
            (begin_token, end_token) = (begin_token.or(Some(1)), end_token.or(Some(2)));
            (sentencepiece(settings, &vocabulary)?, true)
        }
        Some(other) => {
            bail!("the tokenizer model {other} is not supported; expected gpt2 or llama")
        }
        None => bail!("tokenizer.ggml.model is missing"),
    };
    json["model"]["vocab"] = json!(vocabulary.ids);
    json["added_tokens"] = added_tokens(&vocabulary);
    let added = |token: &str, id: Option<u32>, by_default| {
        let is_added = settings.get(&format!("add_{token}_token"), Value::as_bool)?;
        let known = id.filter(|&id| (id as usize) < vocabulary.tokens.len());
        let unknown = || format!("tokenizer.ggml.{token}_token_id is missing or out of range");
        is_added
            .unwrap_or(by_default)
            .then(|| known.with_context(unknown))
            .transpose()
    };
    json["post_processor"] = frame(
        added("bos", begin_token, begins_by_default)?,
        added("eos", end_token, false)?,
    );

    let turn_ends = TURN_ENDS.iter().filter_map(|text| vocabulary.ids.get(text));
    let turn_ends = turn_ends
        .filter(|&&id| vocabulary.kinds[id] == kind::CONTROL)
        .map(|&id| id as u32);
    let listed = [end_token, settings.id("eot")?, settings.id("eom")?];
    Ok(Tokenizer {
        inner: super::parse(&json)?,
        begin_token,
        end_tokens: listed.into_iter().flatten().chain(turn_ends).collect(),
        chat_template: metadata
            .get("tokenizer.chat_template")
            .and_then(Value::as_str)
            .map(Into::into),
    })
}

/// The tokenizer in the form of `tokenizer.json`, and whether its kind begins texts with a token.
fn byte_level(settings: Settings<'_>) -> Result<(Json, bool)> {
    let name = settings.get("pre", Value::as_str)?.unwrap_or_else(|| {
        tracing::warn!(
            "tokenizer.ggml.pre is missing, so text may be cut up otherwise than in training"
        );
        "default"
    });
    let splitting = SPLITTINGS
        .iter()
        .find(|splitting| splitting.names.contains(&name));
    let splitting =
        splitting.with_context(|| format!("the pre-tokenizer {name} is not supported"))?;
    let merges = settings
        .list("merges", Value::as_str)?
        .context("tokenizer.ggml.merges is missing")?;
    let pairs = merges.iter().map(|merge| {
        merge
            .split_once(' ')
            .with_context(|| format!("the merge {merge:?} is not two tokens"))
    });
    let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let steps: Vec<_> = splitting
        .patterns
        .iter()
        .map(split)
        .chain([bytes.clone()])
        .collect();
    let json = json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytes,
        "model": {"type": "BPE", "merges": pairs.collect::<Result<Vec<_>>>()?, "ignore_merges": splitting.whole_words},
    });
    Ok((json, splitting.whole_words))
}

/// SentencePiece joins the two neighbours whose union has the best score. That is BPE with every
/// way of cutting a token in two as a merge, in order of score.
fn sentencepiece(settings: Settings<'_>, vocabulary: &Vocabulary<'_>) -> Result<Json> {
    /// Far longer than real tokens. It bounds the work, which grows as a token's length squared.
    const LONGEST_MERGED: usize = 1024;
    let Vocabulary { tokens, kinds, ids } = vocabulary;
    let scores = settings
        .list("scores", |value| value.as_f64())?
        .unwrap_or_else(|| vec![0.0; tokens.len()]);
    ensure!(
        scores.len() == tokens.len(),
        "tokenizer.ggml.scores does not have one entry for each token"
    );
    let mut merged: Vec<_> = (0..tokens.len())
        .filter(|&id| kinds[id] == kind::NORMAL && tokens[id].len() <= LONGEST_MERGED)
        .collect();
    merged.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let cuts = merged.iter().flat_map(|&id| {
        tokens[id]
            .char_indices()
            .skip(1)
            .map(move |(at, _)| tokens[id].split_at(at))
    });
    let merges: Vec<_> = cuts
        .filter(|(a, b)| ids.contains_key(a) && ids.contains_key(b))
        .collect();

    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", SPACE)];
    let mut decoders = vec![
        replace(SPACE, " "),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if settings
        .get("add_space_prefix", Value::as_bool)?
        .unwrap_or(true)
    {
        normalizers.push(json!({"type": "Prepend", "prepend": SPACE}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    let unknown = kinds
        .iter()
        .position(|&each| each == kind::UNKNOWN)
        .map(|id| tokens[id]);
    Ok(json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "merges": merges, "byte_fallback": true, "unk_token": unknown, "fuse_unk": true},
    }))
}

/// The tokens that are matched in the text before anything else.
fn added_tokens(vocabulary: &Vocabulary<'_>) -> Json {
    let tokens = vocabulary.tokens.iter().zip(&vocabulary.kinds).enumerate();
    let added = tokens.filter(|(_, (_, kind))| {
        matches!(**kind, kind::UNKNOWN | kind::CONTROL | kind::USER_DEFINED)
    });
    added
        .map(|(id, (text, &kind))| {
            json!({
                "id": id, "content": text, "special": kind != kind::USER_DEFINED,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        })
        .collect()
}

/// The step that puts these tokens before and after each text.
fn frame(begin: Option<u32>, end: Option<u32>) -> Json {
    let mark = |name| json!({"SpecialToken": {"id": name, "type_id": 0}});
    let template = json!([mark("begin"), {"Sequence": {"id": "A", "type_id": 0}}, mark("end")]);
    let tokens = |name, id: Option<u32>| json!({"id": name, "ids": id.as_slice(), "tokens": id.map(|_| name).as_slice()});
    json!({
        "type": "TemplateProcessing",
        "single": template,
        "pair": template,
        "special_tokens": {"begin": tokens("begin", begin), "end": tokens("end", end)},
    })
}
