//! Chat templates, rendered as `transformers` renders them.

use anyhow::Context;
use minijinja::{Environment, Error, ErrorKind, context};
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
        let template = self
            .chat_template
            .as_deref()
            .context("the model has no chat template")?;
        // These tags only mark the assistant's words, and Jinja proper does not know them.
        let template = template
            .replace(" generation %}", " if true %}")
            .replace(" generation -%}", " if true -%}");
        let template = template.replace(" endgeneration ", " endif ");
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| {
            Err::<String, _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        let text_of = |id: Option<u32>| {
            id.and_then(|id| self.inner.id_to_token(id))
                .unwrap_or_default()
        };
        let (bos_token, eos_token) = (
            text_of(self.begin_token),
            text_of(self.end_tokens.first().copied()),
        );
        let messages = serde_json::to_value(messages).context("a message is not JSON")?;
        Ok(jinja
            .render_str(
                &template,
                context! { messages, add_generation_prompt, bos_token, eos_token },
            )
            .context("the model's chat template failed")?)
    }
}
