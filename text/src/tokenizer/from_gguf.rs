//! Rebuilding a tokenizer from the metadata of a GGUF file.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value as Json, json};
use tensorjack_nn::gguf::{self, Metadata, Value};

use super::splitting::SPLITTINGS;
use super::{EXACT_KEY, SPACE, Tokenizer, kind};

/// Many files do not list the token that ends a turn, so llama.cpp knows it by its text.
const TURN_ENDS: [&str; 9] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<｜end▁of▁sentence｜>",
];

/// What chat templates and GGUF call each special token.
pub(super) const NAMED_TOKENS: [(&str, &str); 6] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
    ("sep_token", "seperator"),
    ("mask_token", "mask"),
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

pub(super) fn build(metadata: &Metadata) -> Result<Tokenizer> {
    let settings = Settings(metadata);
    let tokens = settings
        .list("tokens", Value::as_str)?
        .context("tokenizer.ggml.tokens is missing")?;
    let kinds = settings.list("token_type", |value| value.as_u64()?.try_into().ok())?;
    let mut kinds = kinds.unwrap_or_else(|| vec![kind::NORMAL; tokens.len()]);
    ensure!(
        kinds.len() == tokens.len(),
        "tokenizer.ggml.token_type does not have one entry for each token"
    );
    let turn_ends = (0..)
        .zip(&tokens)
        .filter(|(_, text)| TURN_ENDS.contains(text));
    let turn_ends: Vec<u32> = turn_ends.map(|(id, _)| id).collect();
    turn_ends
        .iter()
        .for_each(|&id| kinds[id as usize] = kind::CONTROL);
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
    let name = metadata.get("general.name").and_then(Value::as_str);
    let is_phi3 = name.is_some_and(|it| it.to_lowercase().replace('-', "").contains("phi3"));
    json["added_tokens"] = added_tokens(&vocabulary, is_phi3);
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

    let text = |key| metadata.get(key).and_then(Value::as_str);
    if let Some(exact) = text(EXACT_KEY) {
        json = tensorjack_files::parse_json(exact)
            .with_context(|| format!("{EXACT_KEY} is damaged"))?;
    }
    let mut named_tokens = BTreeMap::new();
    for (name, key) in NAMED_TOKENS {
        let id = match key {
            "bos" => begin_token,
            "eos" => end_token,
            _ => settings.id(key)?,
        };
        let token = id.and_then(|id| vocabulary.tokens.get(id as usize));
        named_tokens.extend(token.map(|&token| (name.into(), token.into())));
    }
    let listed = [end_token, settings.id("eot")?, settings.id("eom")?];
    Ok(Tokenizer {
        begin_token,
        end_tokens: listed.into_iter().flatten().chain(turn_ends).collect(),
        named_tokens,
        chat_template: text("tokenizer.chat_template").map(Into::into),
        tool_template: text("tokenizer.chat_template.tool_use").map(Into::into),
        ..Tokenizer::new(super::parse(&json)?)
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

    let marks_start = settings
        .get("add_space_prefix", Value::as_bool)?
        .unwrap_or(true);
    let mut normalizers =
        vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE})];
    normalizers.extend(marks_start.then(|| json!({"type": "Prepend", "prepend": SPACE})));
    let unknown = kinds
        .iter()
        .position(|&each| each == kind::UNKNOWN)
        .map(|id| tokens[id]);
    Ok(json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": super::sentencepiece_decoder(marks_start),
        "model": {"type": "BPE", "merges": merges, "byte_fallback": true, "unk_token": unknown, "fuse_unk": true},
    }))
}

/// The tokens that are matched in the text before anything else. llama.cpp knows by its name that
/// most of Phi-3's take the white space after them.
fn added_tokens(vocabulary: &Vocabulary<'_>, is_phi3: bool) -> Json {
    let tokens = vocabulary.tokens.iter().zip(&vocabulary.kinds).enumerate();
    let added = tokens.filter(|(_, (_, kind))| {
        matches!(**kind, kind::UNKNOWN | kind::CONTROL | kind::USER_DEFINED)
    });
    added
        .map(|(id, (text, &kind))| {
            let rstrip = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(text);
            json!({
                "id": id, "content": text, "special": kind != kind::USER_DEFINED,
                "single_word": false, "lstrip": false, "rstrip": rstrip, "normalized": false,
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
