//! Text to token ids and back, from a model's folder or from a GGUF file.

mod chat;
mod folder;
mod from_gguf;
mod jinja;
mod pieces;
mod splitting;
mod stream;
mod to_gguf;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, bail};
pub(crate) use chat::Extras;
pub use chat::Message;
use serde::Deserialize;
use serde_json::{Value, json};
pub(crate) use stream::TextStream;
use tokenizers::Decoder;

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

/// Where we put the whole tokenizer in a GGUF file, if llama.cpp's keys would change its ids.
const EXACT_KEY: &str = "tensorjack.tokenizer.json";

/// What SentencePiece writes for a space.
const SPACE: &str = "\u{2581}";

/// A model's tokenizer, with its special tokens and its chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    begin_token: Option<u32>,
    end_tokens: Vec<u32>,
    /// The special tokens that chat templates know, by names such as `eos_token`.
    named_tokens: BTreeMap<String, String>,
    chat_template: Option<String>,
    /// For a chat that has tools, if the model has another template for that.
    tool_template: Option<String>,
    is_byte_level: bool,
}

impl Tokenizer {
    fn new(inner: tokenizers::Tokenizer) -> Self {
        let decoder = serde_json::to_string(&inner.get_decoder()).unwrap_or_default();
        Self {
            is_byte_level: decoder.contains(r#""ByteLevel""#),
            inner,
            begin_token: None,
            end_tokens: Vec::new(),
            named_tokens: BTreeMap::new(),
            chat_template: None,
            tool_template: None,
        }
    }

    /// The ids of `text`. With `add_special`, they are framed as the model expects a text to be.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>, Error> {
        Ok(self.encode_in_pieces(text, add_special)?)
    }

    fn encode_whole(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        let encoding = guarded(|| self.inner.encode_fast(text, add_special));
        Ok(encoding
            .context("the model's tokenizer failed on the text")?
            .get_ids()
            .into())
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String, Error> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let decode = |tokens: Vec<String>| {
            let text = guarded(|| match self.inner.get_decoder() {
                _ if tokens.is_empty() => Ok(String::new()),
                Some(decoder) => decoder.decode(tokens),
                None => Ok(tokens.join(" ")),
            });
            text.context("the model's tokenizer failed to decode")
        };
        let (mut text, mut tokens) = (String::new(), Vec::new());
        for id in ids {
            match added.get(id) {
                // The library misses a special token that its normalizer changes.
                Some(token) if token.special => {}
                // It would also read an added word's letters as the names of bytes.
                Some(token) if self.is_byte_level => {
                    text += &(decode(std::mem::take(&mut tokens))? + &token.content);
                }
                _ => tokens.extend(self.inner.id_to_token(*id)),
            }
        }
        Ok(text + &decode(tokens)?)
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

fn sentencepiece_decoder(strips_first_space: bool) -> Value {
    let mut steps = vec![
        json!({"type": "Replace", "pattern": {"String": SPACE}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    steps.extend(
        strips_first_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})),
    );
    json!({"type": "Sequence", "decoders": steps})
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
