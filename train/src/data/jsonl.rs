//! JSON Lines.

use std::path::Path;

use serde::de::DeserializeOwned;
use tensorjack::Result;
use tensorjack_files::read_text;

use super::Records;

impl<T: DeserializeOwned> Records<T> {
    /// Reads one JSON value from each line that is not blank, from up to 1 GiB of UTF-8 or UTF-16.
    pub fn from_jsonl(path: impl AsRef<Path>) -> Result<Self> {
        let (path, text) = (path.as_ref(), read_text(&path)?);
        // Files that were joined have a byte-order mark at each seam.
        let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{feff}')));
        let filled = lines.filter(|(_, line)| !line.trim().is_empty());
        Self::collect(
            path,
            "line",
            filled.map(|(number, line)| (number, parse(line))),
        )
    }
}

fn parse<T: DeserializeOwned>(line: &str) -> Result<T, String> {
    let mut json = serde_json::Deserializer::from_str(line);
    let record = serde_path_to_error::deserialize(&mut json).map_err(|error| error.to_string());
    let record = record.and_then(|record| {
        json.end()
            .map(|()| record)
            .map_err(|error| error.to_string())
    });
    record.map_err(|problem| problem.replace("at line 1 column", "at column"))
}
