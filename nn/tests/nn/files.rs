//! The text reader.

use std::fs;

use tempfile::TempDir;
use tensorjack::Result;
use tensorjack_nn::read_text;

use crate::support::assert_refused;

fn read(bytes: &[u8]) -> Result<String> {
    let folder = TempDir::new()?;
    fs::write(folder.path().join("text"), bytes)?;
    read_text(folder.path().join("text"))
}

#[test]
fn every_encoding_and_line_ending_reads_as_the_clean_text() -> Result<()> {
    let clean = "naïve\n\n東京 🙂\n";
    for mark in ["", "\u{feff}"] {
        for ending in ["\n", "\r\n", "\r"] {
            let text = format!("{mark}{}", clean.replace('\n', ending));
            let little = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [text.into_bytes(), little, big] {
                assert_eq!(read(&bytes)?, clean, "{bytes:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn what_is_not_text_is_refused_with_its_line() -> Result<()> {
    assert_refused(read(b"one\ntwo\ncaf\xe9"), "line 3 is not UTF-8");
    assert_refused(read(b"one\ntw\0"), "line 2 has a zero byte");
    assert_refused(read(b"\xff\xfe\n\0\0\xd8a\0"), "line 2 is not UTF-16");
    assert_refused(read(b"\xff\xfea\0b"), "cut off");
    assert_refused(read(b"\xff\xfe\0\0a\0\0\0"), "UTF-32");
    let folder = TempDir::new()?;
    assert_refused(read_text(&folder), "found a folder");
    fs::File::create(folder.path().join("huge"))?.set_len((1 << 30) + 1)?;
    assert_refused(read_text(folder.path().join("huge")), "limited to");
    Ok(())
}
