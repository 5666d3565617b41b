//! One line of a JSON Lines file.

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::chat::Chat;
use super::example::{Tokens, shared_len};
use crate::tokenizer::Tokenizer;

pub enum Record {
    Text(String),
    Completion { prompt: String, completion: String },
    Chat(Chat),
}

impl Record {
    pub fn parse(line: &str) -> Result<Self> {
        // Files that were joined keep the byte-order mark of each.
        let line = line.trim_start_matches('\u{feff}');
        let mut fields = match tensorjack_files::parse_json(line) {
            Ok(Value::Object(fields)) => fields,
            Ok(_) => bail!("expected one JSON object on each line"),
            Err(error) if error.line() == 0 => bail!(error),
            Err(error) => {
                // The parser saw one line, so its own line number would mislead.
                let message = error.to_string();
                let problem = message.split(" at line ").next().unwrap_or_default();
                bail!(
                    "{problem} at column {}; expected one JSON object on each line",
                    error.column()
                )
            }
        };
        // A table with several kinds of record has null in the columns that a row does not use.
        let mut take = |key| {
            fields
                .get_mut(key)
                .map(Value::take)
                .filter(|it| !it.is_null())
        };
        match (
            take("messages"),
            take("prompt"),
            take("completion"),
            take("text"),
        ) {
            (Some(Value::Array(_)), ..) => Chat::parse(line, &["messages"]).map(Self::Chat),
            (Some(_), ..) => bail!("`messages` must be a list"),
            (_, Some(Value::String(prompt)), Some(Value::String(completion)), _) => {
                ensure!(!completion.is_empty(), "`completion` is empty");
                Ok(Self::Completion { prompt, completion })
            }
            (_, Some(Value::Array(_)), Some(Value::Array(_)), _) => {
                Chat::parse(line, &["prompt", "completion"]).map(Self::Chat)
            }
            (_, Some(_), Some(_), _) => {
                bail!("`prompt` and `completion` must be two strings or two lists of messages")
            }
            (.., Some(Value::String(text))) => Ok(Self::Text(text)),
            (.., Some(_)) => bail!("`text` must be a string"),
            (_, Some(_), None, _) => bail!("`prompt` has no `completion`"),
            (_, None, Some(_), _) => bail!("`completion` has no `prompt`"),
            _ => Err(unknown_keys(&fields)),
        }
    }

    pub fn tokenize(&self, tokenizer: &Tokenizer) -> Result<Tokens> {
        // The end token teaches the model to stop.
        let ended = |text: &str| -> Result<Vec<u32>> {
            let (mut ids, ends) = (tokenizer.encode(text, true)?, tokenizer.end_tokens());
            if !ids.last().is_some_and(|last| ends.contains(last)) {
                ids.extend(ends.first());
            }
            Ok(ids)
        };
        match self {
            Self::Text(text) => Ok(Tokens::learned_from(ended(text)?, 0)),
            Self::Completion { prompt, completion } => {
                let ids = ended(&format!("{prompt}{completion}"))?;
                let start = shared_len(&ids, &tokenizer.encode(prompt, true)?);
                Ok(Tokens::learned_from(ids, start))
            }
            Self::Chat(chat) => chat.tokenize(tokenizer),
        }
    }
}

fn unknown_keys(fields: &Map<String, Value>) -> anyhow::Error {
    let keys: Vec<_> = fields.keys().take(8).collect();
    anyhow!(
        "expected `text`, `prompt` and `completion`, or `messages`, not null; found the keys {keys:?}"
    )
}
