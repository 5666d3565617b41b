//! JSON files.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde_json::Value;

/// Reads one value, in any encoding that [`tensorjack_nn::read_text`] takes.
pub fn read_json(path: impl AsRef<Path>) -> Result<Value> {
    let path = path.as_ref();
    serde_json::from_str(&tensorjack_nn::read_text(path)?).map_err(|error| {
        let cause = if error.is_eof() {
            "the JSON is cut off"
        } else {
            "bad JSON"
        };
        anyhow!("{}: {cause}: {error}", path.display())
    })
}
