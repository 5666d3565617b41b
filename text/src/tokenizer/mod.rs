//! Text to token ids and back, from a model's folder or from a GGUF file.

mod chat;
mod from_gguf;
mod pieces;
mod splitting;
mod stream;
mod to_gguf;

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
pub use chat::Message;
use serde::Deserialize;
use serde_json::Value;
pub(crate) use stream::TextStream;
use tensorjack_files::{read_json, read_text};

use crate::Error;

/// GGUF's kinds of token.
mod kind {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}

/// What SentencePiece writes for a space.
const SPACE: &str = "\u{2581}";

/// A model's tokenizer, with its special tokens and its chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    begin_token: Option<u32>,
    /// The first is the one that chat templates know as `eos_token`.
    end_tokens: Vec<u32>,
    chat_template: Option<String>,
}

impl Tokenizer {
    /// Reads `tokenizer.json`, and what the folder's other files say of special tokens and chats.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = folder.as_ref();
        let path = folder.join("tokenizer.json");
        let inner = parse(&read_json(&path)?)
            .with_context(|| format!("{} is not a valid tokenizer", path.display()))?;
        let optional = |file: &str| match folder.join(file) {
            path if is_listed(&path) => read_json(path),
            _ => Ok(Value::Null),
        };
        let settings = optional("tokenizer_config.json")?;
        let named = |key: &str| {
            inner.token_to_id(
                settings[key]
                    .as_str()
                    .or(settings[key]["content"].as_str())?,
            )
        };
        let (mut begin_token, mut end_tokens) =
            (named("bos_token"), Vec::from_iter(named("eos_token")));
        for file in ["generation_config.json", "config.json"] {
            let json = optional(file)?;
            let ids = |key| {
                token_ids(&json, key).with_context(|| folder.join(file).display().to_string())
            };
            begin_token = begin_token.or(ids("bos_token_id")?.first().copied());
            end_tokens.extend(ids("eos_token_id")?);
        }
        Ok(Self {
            inner,
            begin_token,
            end_tokens,
            chat_template: read_template(folder, &settings)?,
        })
    }

    /// The ids of `text`. With `add_special`, they are framed as the model expects a text to be.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>, Error> {
        let encoding = guarded(|| self.inner.encode_fast(text, add_special));
        Ok(encoding
            .context("the model's tokenizer failed on the text")?
            .get_ids()
            .into())
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String, Error> {
        let text = guarded(|| self.inner.decode(ids, true));
        Ok(text.context("the model's tokenizer failed to decode")?)
    }

    /// The token that [`encode`](Self::encode) puts before every text, if it puts one.
    pub(crate) fn added_begin_token(&self) -> Result<Option<u32>> {
        let (framed, bare) = (self.encode("a", true)?, self.encode("a", false)?);
        Ok(framed
            .first()
            .copied()
            .filter(|_| framed.first() != bare.first()))
    }

    /// The token that [`encode`](Self::encode) puts after every text, if it puts one.
    fn added_end_token(&self) -> Result<Option<u32>> {
        let (framed, bare) = (self.encode("a", true)?, self.encode("a", false)?);
        Ok(framed
            .last()
            .copied()
            .filter(|_| framed.last() != bare.last()))
    }

    /// The tokens that end a generation. The first is the one that ends a text or a turn.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }
}

/// What `call` gives, with a panic as an error: the library panics on some malformed files.
fn guarded<T, E: Display>(call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|error| anyhow!("{error:#}")),
        Err(panic) => match panic.downcast_ref::<String>() {
            Some(message) => bail!("it is malformed: {message}"),
            None => bail!("it is malformed"),
        },
    }
}

/// The template, from wherever a release of `transformers` has put it.
fn read_template(folder: &Path, tokenizer_config: &Value) -> Result<Option<String>> {
    let (jinja, json) = (
        folder.join("chat_template.jinja"),
        folder.join("chat_template.json"),
    );
    if is_listed(&jinja) {
        return Ok(Some(read_text(jinja)?));
    }
    let holder = if is_listed(&json) {
        &read_json(json)?
    } else {
        tokenizer_config
    };
    let template = match &holder["chat_template"] {
        Value::Array(named) => named
            .iter()
            .find(|each| each["name"] == "default")
            .map(|each| &each["template"]),
        single => Some(single),
    };
    Ok(template.and_then(Value::as_str).map(Into::into))
}

/// Unlike `exists`, true of a broken link, so that a cache that lost a file is an error.
fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// A key that may be missing, null, a number or a list. A negative number also means none.
fn token_ids(json: &Value, key: &str) -> Result<Vec<u32>> {
    let value = &json[key];
    let values = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    let mut ids = Vec::new();
    for id in values.iter().filter(|id| !id.is_null()) {
        match id.as_i64() {
            Some(id) => ids.extend(u32::try_from(id)),
            None => bail!("{key} is {value}; expected a token id or a list of them"),
        }
    }
    Ok(ids)
}

/// From a value rather than from text, where the library stumbles over a key that it does not know.
fn parse(json: &Value) -> Result<tokenizers::Tokenizer> {
    let mut tokenizer = guarded(|| tokenizers::Tokenizer::deserialize(json))?;
    // These are left over from training, and would silently cut or pad a prompt.
    tokenizer
        .with_padding(None)
        .with_truncation(None)
        .map_err(|error| anyhow!("{error}"))?;
    Ok(tokenizer)
}
