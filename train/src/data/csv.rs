//! Comma-separated values.

use std::path::Path;

use csv::{ErrorKind, ReaderBuilder, StringRecord, Trim};
use serde::de::DeserializeOwned;
use tensorjack::Result;
use tensorjack_files::read_text;

use super::Records;

impl<T: DeserializeOwned> Records<T> {
    /// Reads a table whose first line names its columns, from up to 1 GiB of UTF-8 or UTF-16.
    ///
    /// `delimiter` is usually `b','`, `b';'` or `b'\t'`. An empty cell is `None` to an `Option`.
    pub fn from_csv(path: impl AsRef<Path>, delimiter: u8) -> Result<Self> {
        let (path, text) = (path.as_ref(), read_text(&path)?);
        let mut builder = ReaderBuilder::new();
        builder
            .delimiter(delimiter)
            .trim(Trim::Headers)
            .flexible(true);
        let mut reader = builder.from_reader(text.as_bytes());
        let malformed = |error| tensorjack_files::malformed(path, error);
        let names = reader.headers().map_err(malformed)?.clone();
        let (mut row, mut next) = (StringRecord::new(), reader.position().clone());
        let records = std::iter::from_fn(|| {
            loop {
                let read = reader
                    .read_record(&mut row)
                    .map_err(|error| error.to_string());
                let start = std::mem::replace(&mut next, reader.position().clone());
                let source = &text.as_bytes()[start.byte() as usize..next.byte() as usize];
                let line =
                    start.line() as usize + source.iter().take_while(|&&it| it == b'\n').count();
                break match read {
                    Ok(false) => None,
                    Ok(true) if is_left_open(source, delimiter) => {
                        Some((line, Err("a quoted cell does not end with a quote".into())))
                    }
                    // A line of spaces is blank, unless it could be the one column's text.
                    Ok(true)
                        if names.len() > 1 && source.trim_ascii().is_empty() && row.len() == 1 =>
                    {
                        continue;
                    }
                    read => Some((line, read.and_then(|_| parse(&row, &names)))),
                };
            }
        });
        Self::collect(path, "line", records)
    }
}

/// The parser lets a stray quote swallow the lines after it, and says nothing.
fn is_left_open(row: &[u8], delimiter: u8) -> bool {
    let (mut is_quoted, mut starts_cell, mut bytes) = (false, true, row.iter().copied().peekable());
    while let Some(byte) = bytes.next() {
        if byte == b'"' && is_quoted {
            is_quoted = bytes.next_if_eq(&b'"').is_some();
            if !is_quoted
                && bytes
                    .peek()
                    .is_some_and(|next| ![delimiter, b'\n', b'\r'].contains(next))
            {
                return true;
            }
        } else if byte == b'"' {
            is_quoted = starts_cell;
        }
        starts_cell = byte == delimiter || byte == b'\n';
    }
    is_quoted
}

fn parse<T: DeserializeOwned>(row: &StringRecord, names: &StringRecord) -> Result<T, String> {
    if row.len() != names.len() {
        return Err(format!(
            "it has {} cells, and the header has {}",
            row.len(),
            names.len()
        ));
    }
    row.deserialize(Some(names))
        .map_err(|error| match error.kind() {
            ErrorKind::Deserialize { err, .. } => match err.field().map(|it| it as usize) {
                Some(column) => format!(
                    "{} is {:.60?}: {}",
                    &names[column],
                    &row[column],
                    err.kind()
                ),
                None => format!(
                    "{}; the columns are {:?}",
                    err.kind(),
                    Vec::from_iter(names.iter().take(20))
                ),
            },
            _ => error.to_string(),
        })
}
