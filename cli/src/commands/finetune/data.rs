//! Training examples from plain text or JSON Lines.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};
use tensorjack::Tensor;
use tensorjack_nn::Llama;

use crate::model::upload_ids;
use crate::output;
use crate::tokenizer::Tokenizer;

/// A run of tokens that the model reads at once.
pub struct Example {
    pub ids: Vec<u32>,
    /// The token that follows each id, where it is to be learned.
    pub targets: Vec<Option<u32>>,
}

/// The contents of a data file, checked as far as they can be without a model.
pub enum Data {
    Text(String),
    /// Each with the number of its line.
    Records(Vec<(usize, Record)>),
}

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

impl Data {
    pub fn read(path: &Path) -> Result<Self> {
        let text = tensorjack_nn::files::read_text(path)?;
        let lines = (1..)
            .zip(text.split('\n'))
            .filter(|(_, line)| !line.trim().is_empty());
        let (_, first) = lines
            .clone()
            .next()
            .with_context(|| format!("{} is empty", path.display()))?;
        let extension = path
            .extension()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        let has_records = match &*extension {
            "jsonl" | "ndjson" | "json" => true,
            "txt" | "md" => Record::parse(first).is_ok(),
            _ => first.trim_start().starts_with('{'),
        };
        if !has_records {
            return Ok(Self::Text(text));
        }
        let records = lines.map(|(number, line)| {
            Ok((
                number,
                Record::parse(line).with_context(|| place(path, number))?,
            ))
        });
        Ok(Self::Records(records.collect::<Result<_>>()?))
    }

    /// Examples of up to `context` tokens. What is longer is cut into several, so nothing is lost.
    pub fn examples(
        &self,
        path: &Path,
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Result<Vec<Example>> {
        let mut examples = Vec::new();
        match self {
            Self::Text(text) => {
                let begin = tokenizer.added_begin_token()?;
                let ids = tokenizer.encode(text, false)?;
                // As in `perplexity`, every window starts as the model expects a text to.
                for window in ids.chunks(context + 1 - begin.iter().len()) {
                    examples.extend(
                        Tokens::learned_from([begin.as_slice(), window].concat(), 0)
                            .windows(context),
                    );
                }
                ensure!(
                    !examples.is_empty(),
                    "{} is too short: training needs two tokens",
                    path.display()
                );
            }
            Self::Records(records) => {
                let (mut long_lines, mut empty_lines) = (Vec::new(), Vec::new());
                for (number, record) in records {
                    // Data sets that were cut at line breaks are full of these.
                    if matches!(record, Record::Text(text) if text.is_empty()) {
                        empty_lines.push(*number);
                        continue;
                    }
                    let (tokens, before) = (
                        record
                            .tokenize(tokenizer)
                            .with_context(|| place(path, *number))?,
                        examples.len(),
                    );
                    examples.extend(tokens.windows(context));
                    ensure!(
                        examples.len() > before,
                        "{}: it has no token to learn",
                        place(path, *number)
                    );
                    long_lines.extend((tokens.ids.len() > context + 1).then_some(*number));
                }
                ensure!(
                    !examples.is_empty(),
                    "{}: every `text` is empty",
                    path.display()
                );
                warn_of("records with an empty `text` are skipped", &empty_lines);
                warn_of(
                    "records longer than --context are cut into pieces",
                    &long_lines,
                );
            }
        }
        Ok(examples)
    }
}

fn warn_of(what: &str, lines: &[usize]) {
    if let Some(first) = lines.first() {
        output::note(format_args!(
            "warning: {what}: {}, the first on line {first}",
            lines.len()
        ));
    }
}

fn place(path: &Path, line: usize) -> String {
    format!("{}, line {line}", path.display())
}

impl Record {
    fn parse(line: &str) -> Result<Self> {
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

    fn tokenize(&self, tokenizer: &Tokenizer) -> Result<Tokens> {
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

struct Tokens {
    ids: Vec<u32>,
    learned: Vec<bool>,
}

impl Tokens {
    fn learned_from(ids: Vec<u32>, start: usize) -> Self {
        Self {
            learned: (0..ids.len()).map(|position| position >= start).collect(),
            ids,
        }
    }

    /// The windows that have something to learn.
    fn windows(&self, context: usize) -> Vec<Example> {
        let targets: Vec<_> = self
            .ids
            .iter()
            .zip(&self.learned)
            .skip(1)
            .map(|(&id, learned)| learned.then_some(id))
            .collect();
        let windows = self.ids.chunks(context).zip(targets.chunks(context));
        let useful = windows.filter(|(_, targets)| targets.iter().any(Option::is_some));
        useful
            .map(|(ids, targets)| Example {
                ids: ids[..targets.len()].into(),
                targets: targets.into(),
            })
            .collect()
    }
}

/// Examples side by side, padded on the right, where causal attention keeps padding from mattering.
pub struct Batch {
    pub ids: Tensor,
    pub targets: Vec<Option<u32>>,
}

impl Batch {
    pub fn new(examples: &[&Example], model: &Llama) -> Result<Self> {
        let width = examples
            .iter()
            .map(|example| example.ids.len())
            .max()
            .unwrap_or(0);
        let (mut ids, mut targets) = (Vec::new(), Vec::new());
        for (rows, example) in (1..).zip(examples) {
            ids.extend(&example.ids);
            ids.resize(rows * width, 0);
            targets.extend(&example.targets);
            targets.resize(rows * width, None);
        }
        Ok(Self {
            ids: upload_ids(&ids, model)?.reshape([examples.len(), width])?,
            targets,
        })
    }

    /// How many tokens it has to learn.
    pub fn learned(&self) -> usize {
        self.targets.iter().flatten().count()
    }
}
