//! The records of a file, in memory.

use std::path::PathBuf;

use tensorjack::Result;

use super::{Dataset, element};

/// The records of a file, each read into a `T` by its field names. All are checked at once, and
/// kept in memory. Each format has a cargo feature of its name.
#[derive(Debug, Clone)]
pub struct Records<T> {
    path: PathBuf,
    /// What the numbers count: lines or rows.
    unit: &'static str,
    numbered: Vec<(usize, T)>,
}

impl<T> Records<T> {
    /// Every record, in the file's order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.numbered.iter().map(|(_, record)| record)
    }

    /// Each of `records` has its number in the file, which counts from 1.
    #[cfg(any(feature = "csv", feature = "jsonl", feature = "parquet"))]
    pub(super) fn collect(
        path: &std::path::Path,
        unit: &'static str,
        records: impl Iterator<Item = (usize, Result<T, String>)>,
    ) -> Result<Self> {
        let checked = records.map(|(number, record)| match record {
            Ok(record) => Ok((number, record)),
            Err(problem) => Err(tensorjack::CoreError::io(format!(
                "{}, {unit} {number}: {problem}",
                path.display()
            ))),
        });
        let numbered = checked.collect::<Result<Vec<_>>>()?;
        if numbered.is_empty() {
            return Err(tensorjack_files::malformed(path, "it has no records"));
        }
        Ok(Self {
            path: path.into(),
            unit,
            numbered,
        })
    }
}

impl<T: Clone + Send + Sync + 'static> Dataset for Records<T> {
    type Item = T;

    fn len(&self) -> usize {
        self.numbered.len()
    }

    fn example(&self, index: usize) -> Result<T> {
        Ok(element(&self.numbered, index)?.1.clone())
    }

    fn place(&self, index: usize) -> String {
        let number = self.numbered.get(index).map_or(0, |record| record.0);
        format!("{}, {} {number}", self.path.display(), self.unit)
    }
}
