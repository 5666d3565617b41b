//! Chat templates, rendered as `transformers` renders them.

use std::path::Path;

use anyhow::{Context, Result};
use minijinja::{Environment, Error, ErrorKind, context};
use serde_json::Value;
use tensorjack_files::read_json;
use tensorjack_nn::read_text;

use super::{Tokenizer, is_listed};

/// The template, from wherever a release of `transformers` has put it.
pub(super) fn read_template(folder: &Path, tokenizer_config: &Value) -> Result<Option<String>> {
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

impl Tokenizer {
    /// Lays out `messages`, objects with a `role` and `content`, by the model's chat template.
    ///
    /// The text has its special tokens already, so encode it without adding any.
    pub fn chat(&self, messages: &[Value], add_generation_prompt: bool) -> Result<String> {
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
        jinja
            .render_str(
                &template,
                context! { messages, add_generation_prompt, bos_token, eos_token },
            )
            .context("the model's chat template failed")
    }
}
