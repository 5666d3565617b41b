//! Reading and writing case files.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Case, Script, VERSION};
use crate::Error;
use crate::files::{read_text, write_atomically};

const MAX_FILE_BYTES: u64 = 1 << 31;

/// A file of cases, one JSON object a line.
#[derive(Debug)]
pub struct CaseFile {
    path: PathBuf,
    text: String,
}

impl CaseFile {
    /// Reads a file of up to 2 GiB, in UTF-8 or UTF-16. One with no cases is an error.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let text = read_text(path, MAX_FILE_BYTES)?;
        if text.trim().is_empty() {
            return Err(Error::malformed(path, "the file holds no cases"));
        }
        Ok(Self {
            path: path.into(),
            text,
        })
    }

    /// Parses each line that is not blank. A bad line does not stop the rest.
    pub fn cases(&self) -> impl Iterator<Item = Result<Case, Error>> {
        // Files that were joined have a byte-order mark in the middle.
        let lines = self
            .text
            .lines()
            .map(|line| line.trim_start_matches('\u{feff}').trim());
        (1..)
            .zip(lines)
            .filter(|(_, text)| !text.is_empty())
            .map(|(line, text)| {
                parse(text)
                    .map(Case)
                    .map_err(|(name, message)| Error::MalformedCase {
                        path: self.path.clone(),
                        line,
                        name,
                        message,
                    })
            })
    }
}

/// The error has the case's name, if that much can be read.
pub(crate) fn parse(line: &str) -> Result<Script, (Option<String>, String)> {
    #[derive(Default, Deserialize)]
    struct Header {
        version: Option<u64>,
        name: Option<String>,
    }

    let script = serde_json::from_str::<Script>(line).map_err(|error| explain(&error, line));
    let header = match &script {
        Ok(script) => Header {
            version: Some(script.version),
            name: Some(script.name.clone()),
        },
        Err(_) => serde_json::from_str(line).unwrap_or_default(),
    };
    let script = match header.version {
        Some(version) if version != VERSION => Err(format!(
            "the case has version {version}, and this release reads version {VERSION}"
        )),
        _ => script.and_then(|script| script.validate().map(|()| script)),
    };
    script.map_err(|message| (header.name, message))
}

/// The error without serde's line number, which is always 1, and with advice on the usual slips.
fn explain(error: &serde_json::Error, line: &str) -> String {
    let column = error.column();
    let message = error.to_string().replace(
        &format!(" at line 1 column {column}"),
        &format!(" (column {column})"),
    );
    let rest = line.get(column.saturating_sub(1)..).unwrap_or_default();
    if error.is_syntax() && (rest.starts_with("NaN") || rest.starts_with("Infinity")) {
        format!(r#"{message}; write "NaN", "Infinity" and "-Infinity" in quotes"#)
    } else if error.is_eof() || !line.starts_with('{') || message.starts_with("trailing characters")
    {
        format!("{message}; a case file has one whole JSON object on each line")
    } else {
        message
    }
}

impl Case {
    /// Writes a case file that holds this case, replacing `path` atomically.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        write_lines(path.as_ref(), [&self.0])
    }
}

pub(crate) fn write_lines<T: Serialize>(
    path: &Path,
    lines: impl IntoIterator<Item = T>,
) -> Result<(), Error> {
    write_atomically(path, |file| {
        lines.into_iter().try_for_each(|line| {
            serde_json::to_writer(&mut *file, &line)?;
            file.write_all(b"\n")
        })
    })
}
