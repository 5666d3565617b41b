//! Chat templates, rendered as `transformers` renders them.

use anyhow::Context;
use minijinja::{Value, context};
use serde::{Deserialize, Serialize};

use super::Tokenizer;

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Usually `system`, `user` or `assistant`.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// A turn in which `role` says `content`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
        }
    }
}

impl Tokenizer {
    /// Lays out `messages` by the model's chat template. Each is a [`Message`], or any other
    /// object that the template takes.
    ///
    /// The text has its special tokens already, so encode it without adding any.
    pub fn chat(
        &self,
        messages: &[impl Serialize],
        add_generation_prompt: bool,
    ) -> crate::Result<String> {
        Ok(self.chat_with(messages, &Extras::default(), add_generation_prompt)?)
    }

    pub(crate) fn chat_with(
        &self,
        messages: &[impl Serialize],
        extras: &Extras,
        add_generation_prompt: bool,
    ) -> anyhow::Result<String> {
        let for_tools = self
            .tool_template
            .as_ref()
            .filter(|_| extras.tools.is_some());
        let template = for_tools.or(self.chat_template.as_ref());
        let Extras { tools, documents } = extras;
        let tokens = Value::from_serialize(&self.named_tokens);
        let variables = context! { messages, tools, documents, add_generation_prompt, ..tokens };
        super::jinja::render(
            template.context("the model has no chat template")?,
            variables,
            messages.len(),
        )
        .context("the model's chat template failed")
    }
}

/// What a chat may have beside its messages. These values keep the order of their keys.
#[derive(Default, Deserialize)]
pub(crate) struct Extras {
    tools: Option<Vec<Value>>,
    documents: Option<Vec<Value>>,
}
