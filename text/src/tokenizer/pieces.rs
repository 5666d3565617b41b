//! Encoding a long text a piece at a time. Given it whole, the library takes 85 bytes for each of its bytes.

use anyhow::Result;

use super::Tokenizer;

const PIECE_BYTES: usize = 64 << 10;
/// The text on each side of a cut that is taken to decide its tokens.
const MARGIN_BYTES: usize = 256;

impl Tokenizer {
    pub(super) fn encode_in_pieces(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        if text.len() <= PIECE_BYTES {
            return self.encode_whole(text, add_special);
        }
        // A short text shows what goes before and after.
        let (mut framed, bare) = (
            self.encode_whole("a", add_special)?,
            self.encode_whole("a", false)?,
        );
        let Some(start) =
            (0..=framed.len()).find(|&at| framed[at..].starts_with(&bare) && !bare.is_empty())
        else {
            return self.encode_whole(text, add_special);
        };
        framed.splice(start..start + bare.len(), self.encode_bare(text)?);
        Ok(framed)
    }

    fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        // Each piece follows a margin whose ids are dropped, since a text's start may be marked.
        let (mut ids, mut start, mut dropped) = (Vec::new(), 0, 0);
        let mut cut = 0;
        while let Some(next) = word_end(text, cut + PIECE_BYTES) {
            cut = next;
            let before = text.floor_char_boundary(cut - MARGIN_BYTES);
            let after = text.ceil_char_boundary(cut + MARGIN_BYTES);
            let margin = self.encode_whole(&text[before..cut], false)?;
            // Where a token spans the cut, the piece runs on to the next.
            if self
                .encode_whole(&text[before..after], false)?
                .starts_with(&margin)
            {
                ids.extend(
                    self.encode_whole(&text[start..cut], false)?
                        .iter()
                        .skip(dropped),
                );
                (start, dropped) = (before, margin.len());
            }
        }
        ids.extend(
            self.encode_whole(&text[start..], false)?
                .iter()
                .skip(dropped),
        );
        Ok(ids)
    }
}

/// The first place after `from` where white space follows something else.
fn word_end(text: &str, from: usize) -> Option<usize> {
    let from = text.ceil_char_boundary(from);
    let word = from + text[from..].find(|it: char| !it.is_whitespace())?;
    Some(word + text[word..].find(char::is_whitespace)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pieces_give_the_ids_of_the_whole() -> Result<()> {
        // The start of a text is marked, and one token spans a space.
        let inner = crate::tokenizer::parse(&json!({
            "normalizer": {"type": "Prepend", "prepend": " "},
            "post_processor": {"type": "BertProcessing", "cls": ["<s>", 7], "sep": ["</s>", 8]},
            "model": {
                "type": "BPE",
                "vocab": {" ": 0, "a": 1, "é": 2, "\n": 3, " a": 4, "é ": 5, "aé": 6},
                "merges": [["é", " "], [" ", "a"], ["a", "é"]],
            },
        }))?;
        let tokenizer = Tokenizer::new(inner);
        let mut state = 1_u32;
        let letter = |_| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            [' ', 'a', 'é', '\n'][(state >> 30) as usize]
        };
        let mixed: String = (0..12 * PIECE_BYTES).map(letter).collect();
        for text in [
            mixed,
            "é ".repeat(PIECE_BYTES),
            "é".repeat(PIECE_BYTES),
            String::new(),
        ] {
            assert!(tokenizer.encode(&text, true)? == tokenizer.encode_whole(&text, true)?);
        }
        Ok(())
    }
}
