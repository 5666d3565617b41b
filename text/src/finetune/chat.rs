//! A conversation to learn from.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::example::{Tokens, shared_len};
use crate::tokenizer::{Extras, Tokenizer};

const ANSWERER: &str = "assistant";
/// Each role that templates know, and what else data sets call it.
const ROLES: [(&str, &[&str]); 8] = [
    (ANSWERER, &["gpt", "model", "bot", "ai", "chatbot"]),
    ("user", &["human"]),
    ("system", &[]),
    ("developer", &[]),
    ("tool", &[]),
    ("function", &[]),
    ("ipython", &[]),
    ("observation", &[]),
];

/// How many answers of one chat may need all that precedes them to be laid out again.
const MAX_SLOW_TURNS: usize = 128;

pub struct Chat {
    /// As the template's values, which keep the order of their keys.
    messages: Vec<Value>,
    extras: Extras,
    /// The messages that are to be learned.
    answers: Vec<usize>,
}

impl Chat {
    /// Joins the lists of messages under `keys`. The answers in the last are learned.
    pub fn parse(line: &str, keys: &[&str]) -> Result<Self> {
        let record: Value = serde_json::from_str(line)?;
        let (mut messages, mut answers, mut has_answer) = (Vec::new(), Vec::new(), false);
        for key in keys {
            answers.clear();
            has_answer = false;
            for message in record.get_attr(key)?.try_iter()? {
                let (message, weight) = tidy(&message, messages.len() + 1)?;
                let is_answer = role(&message) == ANSWERER;
                has_answer |= is_answer;
                answers.extend((is_answer && weight).then_some(messages.len()));
                messages.push(message);
            }
        }
        ensure!(
            has_answer,
            "no message has the role `assistant`, so there is nothing to learn"
        );
        ensure!(
            !answers.is_empty(),
            "every answer has a `weight` of 0, so there is nothing to learn"
        );
        Ok(Self {
            messages,
            extras: serde_json::from_str(line)
                .ok()
                .context("`tools` and `documents` must be lists")?,
            answers,
        })
    }

    pub fn unknown_role(&self) -> Option<String> {
        let mut roles = self.messages.iter().map(role);
        roles.find(|role| ROLES.iter().all(|(known, _)| known != role))
    }

    /// An answer's tokens are those that it adds to the messages before it.
    pub fn tokenize(&self, tokenizer: &Tokenizer) -> Result<Tokens> {
        let render = |messages: &[Value], open_turn| -> Result<Vec<u32>> {
            Ok(tokenizer.encode(
                &tokenizer.chat_with(messages, &self.extras, open_turn)?,
                false,
            )?)
        };
        // The ids up to where the last message's words begin, and up to its end.
        let bounds = |messages: &[Value]| -> Result<_> {
            let before = &messages[..messages.len() - 1];
            let opened = if before.is_empty() {
                Vec::new()
            } else {
                render(before, true)?
            };
            Ok((opened, render(messages, false)?))
        };
        let ids = render(&self.messages, false)?;
        let (mut learned, mut slow_turns) = (vec![false; ids.len()], 0);
        let head = &self.messages[..=self.answers[0]];
        let head_ids = render(head, false)?;
        // Where the last answer ends, in messages and in ids.
        let mut last: Option<(usize, usize)> = None;
        for &turn in &self.answers {
            // Leaving out the messages between the first answer and the last keeps the time linear.
            let mut span = None;
            if let Some((next, from)) = last {
                let (opened, whole) = bounds(&[head, &self.messages[next..=turn]].concat())?;
                let skipped = shared_len(&head_ids, &whole);
                let reach = |part: &[u32]| {
                    from + shared_len(&ids[from..], part.get(skipped..).unwrap_or_default())
                };
                // The last token may merge with the next message's first.
                let agrees = reach(&whole) + 1 >= from + whole.len() - skipped
                    && skipped + 1 >= head_ids.len();
                span = agrees.then(|| reach(&opened)..reach(&whole));
            }
            let span = match span {
                Some(span) => span,
                None if slow_turns == MAX_SLOW_TURNS => bail!(
                    "this chat template lays a turn out by its place, so a chat is limited to {MAX_SLOW_TURNS} answers"
                ),
                None => {
                    slow_turns += 1;
                    let (opened, whole) = bounds(&self.messages[..=turn])?;
                    shared_len(&ids, &opened)..shared_len(&ids, &whole)
                }
            };
            ensure!(
                !span.is_empty(),
                "the chat template rewrites earlier turns, so message {} cannot be found in it",
                turn + 1
            );
            last = Some((turn + 1, span.end));
            learned[span].fill(true);
        }
        Ok(Tokens { ids, learned })
    }
}

fn role(message: &Value) -> String {
    message.get_attr("role").unwrap_or_default().to_string()
}

/// The message with its role's usual spelling, and whether its weight lets it be learned.
fn tidy(message: &Value, number: usize) -> Result<(Value, bool)> {
    let field = |key| message.get_attr(key).unwrap_or_default();
    let has_content = match field("content").kind() {
        ValueKind::String | ValueKind::Seq | ValueKind::None => true,
        kind => kind == ValueKind::Undefined && field("tool_calls").is_true(),
    };
    ensure!(
        field("role").as_str().is_some() && has_content,
        "message {number} needs a `role` and a `content` that are strings"
    );
    let weight = match field("weight") {
        unset if unset.is_undefined() || unset.is_none() => true,
        weight if [0, 1].map(Value::from).contains(&weight) => weight.is_true(),
        other => bail!("message {number}: `weight` is {other:?}; expected 0 or 1"),
    };
    let spelt = role(message).trim().to_lowercase();
    let usual = ROLES
        .iter()
        .find(|(usual, others)| *usual == spelt || others.contains(&&*spelt));
    let fields = message.try_iter()?.map(|key| match usual {
        Some(&(usual, _)) if key.as_str() == Some("role") => (key, usual.into()),
        _ => (key.clone(), message.get_item(&key).unwrap_or_default()),
    });
    Ok((fields.collect(), weight))
}
