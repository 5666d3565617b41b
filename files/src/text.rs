//! Reading text as people have it.

use std::fs::File;
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::path::Path;

use encoding_rs::{DecoderResult, UTF_16BE, UTF_16LE};
use serde::de::DeserializeOwned;
use tensorjack::Result;

use crate::errors::{failed, malformed, open, refuse_lfs_pointer};

const MAX_TEXT_BYTES: u64 = 1 << 30;
/// Parsed, a value takes up to some hundreds of bytes. The largest tokenizers have two million.
const MAX_JSON_VALUES: usize = 1 << 22;

/// Reads text of up to 1 GiB, and gives every line a `\n` ending.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let text =
        read_up_to(open(path)?, MAX_TEXT_BYTES).map_err(|error| failed("read", path, error))?;
    if let Some(zero) = text.find('\0') {
        let line = 1 + line_ends(&text.as_bytes()[..zero]);
        let problem = format!("line {line} has a zero byte, so this is not UTF-8 text");
        return Err(malformed(path, problem));
    }
    Ok(match (text.contains('\r'), text.contains('\n')) {
        (false, _) => text,
        (true, true) => text.replace("\r\n", "\n"),
        (true, false) => text.replace('\r', "\n"),
    })
}

/// Reads one JSON value from any file that [`read_text`] takes.
pub fn read_json<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<T> {
    let path = path.as_ref();
    parse_json(&read_text(path)?).map_err(|error| {
        let cause = if error.is_eof() {
            "the JSON is cut off"
        } else {
            "bad JSON"
        };
        malformed(path, format_args!("{cause}: {error}")).with_source(error)
    })
}

/// Parses JSON of up to 2²² values. Past that, the error has no line.
pub fn parse_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    let (mut values, mut is_quoted, mut bytes) = (0, false, text.bytes());
    while let Some(byte) = bytes.next().filter(|_| text.len() > MAX_JSON_VALUES) {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' => drop(bytes.next()),
            b',' | b'[' | b'{' if !is_quoted => values += 1,
            _ => {}
        }
        if values > MAX_JSON_VALUES {
            let problem = format!("it has more than the limit of {MAX_JSON_VALUES} values");
            return Err(serde::de::Error::custom(problem));
        }
    }
    serde_json::from_str(text)
}

/// Reads UTF-8 or UTF-16 of at most `limit` bytes, and drops its byte-order mark.
pub fn read_up_to(file: File, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    // A pipe has no length to check beforehand.
    if file.metadata()?.len() > limit
        || file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit
    {
        return Err(invalid(format!("text is limited to {limit} bytes")));
    }
    refuse_lfs_pointer(&bytes).map_err(invalid)?;
    let bytes = utf16_to_utf8(&bytes[..], || Ok(Vec::new()))?.unwrap_or(bytes);
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let line = 1 + line_ends(&error.as_bytes()[..error.utf8_error().valid_up_to()]);
        invalid(format!("line {line} is not UTF-8; save the file as UTF-8"))
    })?;
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

/// If `text` is UTF-16, writes it as UTF-8 to what `create` makes, a piece at a time.
pub fn utf16_to_utf8<W: Write>(
    mut text: impl BufRead,
    create: impl FnOnce() -> io::Result<W>,
) -> io::Result<Option<W>> {
    let encoding = match text.fill_buf()? {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err(invalid("it is UTF-32; save it as UTF-8"));
        }
        // The first release also opens UTF-16 that has no mark and starts with an ASCII character.
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => UTF_16LE,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => UTF_16BE,
        _ => return Ok(None),
    };
    let (mut decoder, mut out) = (encoding.new_decoder_with_bom_removal(), create()?);
    let (mut piece, mut line) = ([0; 8192], 1);
    loop {
        let bytes = text.fill_buf()?;
        let is_last = bytes.is_empty();
        let (result, read, written) =
            decoder.decode_to_utf8_without_replacement(bytes, &mut piece, is_last);
        text.consume(read);
        out.write_all(&piece[..written])?;
        line += line_ends(&piece[..written]);
        match (result, is_last) {
            (DecoderResult::Malformed(..), true) => {
                return Err(invalid(
                    "it is cut-off UTF-16: its last character is cut off",
                ));
            }
            (DecoderResult::Malformed(..), false) => {
                return Err(invalid(format!("line {line} is not UTF-16")));
            }
            (_, true) => return Ok(Some(out)),
            (_, false) => {}
        }
    }
}

fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.into())
}

fn line_ends(text: &[u8]) -> usize {
    text.iter().filter(|&&byte| byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    #[test]
    fn utf16_may_be_split_anywhere_between_reads() -> io::Result<()> {
        let text = "a🙂é\n".repeat(3000);
        let bytes: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for capacity in [7, 1 << 20] {
            let reader = BufReader::with_capacity(capacity, &bytes[..]);
            let utf8 = utf16_to_utf8(reader, || Ok(Vec::new()))?;
            assert_eq!(utf8.as_deref(), Some(text.as_bytes()));
        }
        Ok(())
    }

    #[test]
    fn json_is_limited_by_its_values_and_not_by_its_text() {
        let list = format!("[{}0]", "0,".repeat(MAX_JSON_VALUES));
        let refused = parse_json::<Vec<u8>>(&list).unwrap_err();
        assert!(refused.to_string().contains("limit of 4194304 values"));
        let quoted: String = parse_json(&format!(r#""\"{list}""#)).unwrap();
        assert_eq!(quoted.len(), list.len() + 1);
    }

    #[test]
    fn the_limit_is_the_last_length_that_is_read() -> io::Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, "12345")?;
        assert_eq!(read_up_to(file.reopen()?, 5)?, "12345");
        let refused = read_up_to(file.reopen()?, 4).unwrap_err();
        assert_eq!(refused.to_string(), "text is limited to 4 bytes");
        Ok(())
    }
}
