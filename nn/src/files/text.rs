//! Reading text as people have it.

use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use tensorjack::Result;

use super::{failed, malformed, open, refuse_lfs_pointer};

const MAX_TEXT_BYTES: u64 = 1 << 30;

/// Reads UTF-8 or UTF-16 text, dropping a byte-order mark and giving every line a `\n` ending.
///
/// Errors name the file, and the line where it stops being text. The limit is 1 GiB.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let too_large = || {
        malformed(
            path,
            format_args!("text is limited to {MAX_TEXT_BYTES} bytes"),
        )
    };
    let file = open(path)?;
    if file
        .metadata()
        .is_ok_and(|facts| facts.len() > MAX_TEXT_BYTES)
    {
        return Err(too_large());
    }
    // A pipe has no length to check beforehand.
    let mut bytes = Vec::new();
    let read = file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes);
    if read.map_err(|error| failed("read", path, error))? as u64 > MAX_TEXT_BYTES {
        return Err(too_large());
    }
    refuse_lfs_pointer(path, &bytes)?;
    let text = decode(bytes).map_err(|problem| malformed(path, problem))?;
    Ok(match (text.contains('\r'), text.contains('\n')) {
        (false, _) => text,
        (true, true) => text.replace("\r\n", "\n"),
        (true, false) => text.replace('\r', "\n"),
    })
}

/// Reads one JSON value from any file that [`read_text`] takes.
pub(crate) fn read_json<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<T> {
    let path = path.as_ref();
    serde_json::from_str(&read_text(path)?).map_err(|error| {
        let cause = if error.is_eof() {
            "the JSON is cut off"
        } else {
            "bad JSON"
        };
        malformed(path, format_args!("{cause}: {error}")).with_source(error)
    })
}

fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let mut text = match bytes[..] {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err("it is UTF-32; save it as UTF-8".into());
        }
        // Without a mark, UTF-16 shows in the zero half of an ASCII character.
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => decode_utf16(&bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => decode_utf16(&bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let line = last_line(&error.as_bytes()[..error.utf8_error().valid_up_to()]);
            format!("line {line} is not UTF-8; save the file as UTF-8")
        })?,
    };
    if let Some(zero) = text.find('\0') {
        let line = last_line(&text.as_bytes()[..zero]);
        return Err(format!(
            "line {line} has a zero byte, so this is not UTF-8 text"
        ));
    }
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (units, []) = bytes.as_chunks() else {
        return Err("it is UTF-16 that is cut off in the middle of a character".into());
    };
    let mut text = String::new();
    for character in char::decode_utf16(units.iter().copied().map(unit)) {
        match character {
            Ok(character) => text.push(character),
            Err(_) => return Err(format!("line {} is not UTF-16", last_line(text.as_bytes()))),
        }
    }
    Ok(text)
}

fn last_line(text: &[u8]) -> usize {
    1 + text.iter().filter(|&&byte| byte == b'\n').count()
}
