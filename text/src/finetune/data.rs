//! Training examples from plain text or JSON Lines.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::example::{Example, Tokens};
use super::record::Record;
use crate::tokenizer::Tokenizer;

/// Training data, checked as far as it can be without a model.
#[derive(Clone)]
pub struct Dataset {
    path: PathBuf,
    data: Arc<Data>,
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dataset").field(&self.path).finish()
    }
}

impl Dataset {
    /// Reads plain text, or JSON Lines with `text`, `prompt` and `completion`, or `messages`.
    pub fn read(path: impl Into<PathBuf>) -> crate::Result<Self> {
        let path = path.into();
        let data = Data::read(&path)?.into();
        Ok(Self { path, data })
    }

    /// Examples of up to `context` tokens. What is longer is cut into several, so nothing is lost.
    pub(super) fn examples(&self, tokenizer: &Tokenizer, context: usize) -> Result<Vec<Example>> {
        self.data.examples(&self.path, tokenizer, context)
    }
}

enum Data {
    Text(String),
    /// Each with the number of its line.
    Records(Vec<(usize, Record)>),
}

impl Data {
    fn read(path: &Path) -> Result<Self> {
        let text = tensorjack_files::read_text(path)?;
        let lines = (1..)
            .zip(text.split('\n'))
            .filter(|(_, line)| !line.trim_start_matches('\u{feff}').trim().is_empty());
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

    fn examples(&self, path: &Path, tokenizer: &Tokenizer, context: usize) -> Result<Vec<Example>> {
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
                let mut odd_roles = Vec::new();
                for (number, record) in records {
                    if let Record::Chat(chat) = record {
                        odd_roles.extend(chat.unknown_role().map(|role| (role, *number)));
                    }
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
                if let Some((role, _)) = odd_roles.first() {
                    let lines: Vec<_> = odd_roles.iter().map(|&(_, line)| line).collect();
                    warn_of(
                        &format!(
                            "records with turns that are not learned, since a role such as {role:?} is unknown"
                        ),
                        &lines,
                    );
                }
                warn_of("records with an empty `text` are skipped", &empty_lines);
                warn_of(
                    "records longer than the context are cut into pieces",
                    &long_lines,
                );
            }
        }
        Ok(examples)
    }
}

fn warn_of(what: &str, lines: &[usize]) {
    if let Some(first) = lines.first() {
        tracing::warn!("{what}: {}, the first on line {first}", lines.len());
    }
}

fn place(path: &Path, line: usize) -> String {
    format!("{}, line {line}", path.display())
}
