//! Decoding tokens as they are generated.

use anyhow::Result;

use super::Tokenizer;

/// Gives the text of tokens one at a time, holding back a character until all its bytes have come.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// A token's text can depend on what precedes it, so the last tokens shown stay in front.
    ids: Vec<u32>,
    shown: usize,
}

impl<'a> TextStream<'a> {
    /// A stream that continues the text of `before`.
    pub fn new(tokenizer: &'a Tokenizer, before: &[u32]) -> Self {
        Self {
            tokenizer,
            ids: before.into(),
            shown: before.len(),
        }
    }

    /// The text that `id` completes, which may be none.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        let text = self.held_back()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.shown);
        self.shown = self.ids.len();
        Ok(text)
    }

    /// The text that has not been given out yet, complete or not.
    pub fn held_back(&self) -> Result<String> {
        let (before, after) = self.ids.split_at(self.shown);
        match self
            .tokenizer
            .decode(&self.ids)?
            .strip_prefix(&self.tokenizer.decode(before)?)
        {
            Some(text) => Ok(text.into()),
            None => self.tokenizer.decode(after),
        }
    }
}
