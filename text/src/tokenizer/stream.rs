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
            None => Ok(self.tokenizer.decode(after)?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spaces_between_tokens_are_kept_and_characters_are_never_split() -> Result<()> {
        let inner = crate::tokenizer::parse(&serde_json::from_str(
            r#"{"model": {"type": "BPE", "merges": [], "vocab": {"▁a": 0, "▁": 1, "<0xC3>": 2, "<0xA9>": 3}},
                "decoder": {"type": "Sequence", "decoders": [
                    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
                    {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}}"#,
        )?)?;
        let tokenizer = Tokenizer::new(inner);
        let mut stream = TextStream::new(&tokenizer, &[0]);
        let pieces = [0, 1, 0, 2, 3, 2, 3, 2].map(|id| stream.push(id).unwrap());
        assert_eq!(pieces, [" a", " ", " a", "", "é", "", "é", ""]);
        assert_eq!(stream.held_back()?, "\u{fffd}");
        Ok(())
    }
}
