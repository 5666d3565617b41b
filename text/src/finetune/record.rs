//! One line of a JSON Lines file.

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::example::Tokens;
use crate::tokenizer::Tokenizer;

pub enum Record {
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    /// The assistant's turns from `first_learned` on are learned.
    Chat {
        messages: Vec<Value>,
        first_learned: usize,
    },
}

impl Record {
    pub fn parse(line: &str) -> Result<Self> {
        let fields = match serde_json::from_str(line) {
            Ok(Value::Object(fields)) => fields,
            Ok(_) => bail!("expected one JSON object on each line"),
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
        let take = |key| fields.get(key).filter(|value| !value.is_null()).cloned();
        match (
            take("messages"),
            take("prompt"),
            take("completion"),
            take("text"),
        ) {
            (Some(Value::Array(messages)), ..) => Self::chat(messages, 0),
            (Some(_), ..) => bail!("`messages` must be a list"),
            (_, Some(Value::String(prompt)), Some(Value::String(completion)), _) => {
                ensure!(!completion.is_empty(), "`completion` is empty");
                Ok(Self::Completion { prompt, completion })
            }
            (_, Some(Value::Array(prompt)), Some(Value::Array(completion)), _) => {
                let first_learned = prompt.len();
                Self::chat([prompt, completion].concat(), first_learned)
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

    fn chat(messages: Vec<Value>, first_learned: usize) -> Result<Self> {
        for (number, message) in (1..).zip(&messages) {
            let complete = message["role"].is_string() && message["content"].is_string();
            ensure!(
                complete,
                "message {number} needs a `role` and a `content` that are strings"
            );
        }
        ensure!(
            messages[first_learned..].iter().any(is_answer),
            "no message has the role `assistant`, so there is nothing to learn"
        );
        Ok(Self::Chat {
            messages,
            first_learned,
        })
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
            Self::Chat {
                messages,
                first_learned,
            } => {
                let render = |count: usize, open_turn| {
                    tokenizer.encode(&tokenizer.chat(&messages[..count], open_turn)?, false)
                };
                let ids = render(messages.len(), false)?;
                let mut learned = vec![false; ids.len()];
                for turn in
                    (*first_learned..messages.len()).filter(|&turn| is_answer(&messages[turn]))
                {
                    let start = if turn == 0 {
                        0
                    } else {
                        shared_len(&ids, &render(turn, true)?)
                    };
                    let end = shared_len(&ids, &render(turn + 1, false)?);
                    ensure!(
                        start < end,
                        "the chat template rewrites earlier turns, so message {} cannot be found in it",
                        turn + 1
                    );
                    learned[start..end].fill(true);
                }
                Ok(Tokens { ids, learned })
            }
        }
    }
}

fn unknown_keys(fields: &Map<String, Value>) -> anyhow::Error {
    let keys: Vec<_> = fields.keys().take(8).collect();
    anyhow!(
        "expected `text`, `prompt` and `completion`, or `messages`, not null; found the keys {keys:?}"
    )
}

fn is_answer(message: &Value) -> bool {
    message["role"] == "assistant"
}

/// Where a text's tokens leave those of its beginning. A token may span the boundary.
fn shared_len(whole: &[u32], beginning: &[u32]) -> usize {
    whole
        .iter()
        .zip(beginning)
        .take_while(|(a, b)| a == b)
        .count()
}
