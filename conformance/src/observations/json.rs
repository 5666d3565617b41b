//! Observations as JSON: a serialized `ObservationSet`, with a version.

use std::cell::Cell;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use tensorjack::observation::{ObservationSet, ObservationValue};

use super::{Index, Place, VERSION, check_version};

pub(super) fn write(observations: &ObservationSet, file: &mut dyn Write) -> io::Result<()> {
    #[derive(Serialize)]
    struct Versioned<'a> {
        version: u64,
        #[serde(flatten)]
        observations: &'a ObservationSet,
    }
    let versioned = Versioned {
        version: VERSION,
        observations,
    };
    serde_json::to_writer(&mut *file, &versioned)?;
    file.write_all(b"\n")
}

pub(super) fn parse(text: &[u8]) -> Result<ObservationValue, String> {
    serde_json::from_slice(text).map_err(|error| without_position(&error))
}

/// A position within one value would be mistaken for one in the file.
pub(super) fn without_position(error: &serde_json::Error) -> String {
    let position = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().replace(&position, "")
}

/// Finds where each value lies, from byte `start` on, and keeps none.
pub(super) fn index(mut file: &File, start: u64) -> Result<Index, String> {
    file.seek(SeekFrom::Start(start))
        .map_err(|error| error.to_string())?;
    let progress = Progress::default();
    progress.position.set(start);
    let mut parser = serde_json::Deserializer::from_reader(Counting {
        reader: BufReader::with_capacity(1 << 16, file),
        progress: &progress,
    });
    let index = parser.deserialize_map(Root(&progress));
    let index = index.and_then(|index| parser.end().map(|()| index));
    index.map_err(|error| {
        let place = progress.path.take().map(|path| format!("`{path}`: "));
        let cause = match progress.last_byte.get() {
            _ if error.is_eof() => "the file is cut off: ",
            // Python writes these bare unless it is told not to.
            b'N' | b'I' if error.is_syntax() && place.is_some() => "NaN and Infinity need quotes: ",
            _ if error.is_syntax() && place.is_none() => "neither JSON nor safetensors: ",
            _ => "",
        };
        format!("{}{cause}{error}", place.unwrap_or_default())
    })
}

/// How far the parser has come.
#[derive(Default)]
struct Progress {
    position: Cell<u64>,
    last_byte: Cell<u8>,
    /// The path whose value is being skipped.
    path: Cell<Option<String>>,
}

/// Gives a byte at a time, so that its count is where the parser is.
struct Counting<'a> {
    reader: BufReader<&'a File>,
    progress: &'a Progress,
}

impl Read for Counting<'_> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Some(slot), Some(&byte)) = (buffer.first_mut(), self.reader.fill_buf()?.first())
        else {
            return Ok(0);
        };
        *slot = byte;
        self.reader.consume(1);
        self.progress.position.update(|position| position + 1);
        self.progress.last_byte.set(byte);
        Ok(1)
    }
}

struct Root<'a>(&'a Progress);

impl<'de> Visitor<'de> for Root<'_> {
    type Value = Index;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with the key `values`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Index, A::Error> {
        let (mut index, mut order, mut has_version) = (None, None, false);
        while let Some(key) = map.next_key::<String>()? {
            match &*key {
                "version" => {
                    let version: Value = map.next_value()?;
                    check_version(&version.to_string()).map_err(de::Error::custom)?;
                    has_version = true;
                }
                "values" if index.is_some() => return Err(de::Error::duplicate_field("values")),
                "values" => index = Some(map.next_value_seed(Values(self.0))?),
                "order" => order = map.next_value::<Option<Vec<String>>>()?,
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        let mut index = index.ok_or_else(|| de::Error::missing_field("values"))?;
        // Other writers sort by path, which says nothing of execution.
        index.is_execution_order = has_version || !index.order.is_sorted();
        if let Some(order) = order {
            index
                .set_execution_order(order)
                .map_err(de::Error::custom)?;
        }
        Ok(index)
    }
}

struct Values<'a>(&'a Progress);

impl<'de> DeserializeSeed<'de> for Values<'_> {
    type Value = Index;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Index, D::Error> {
        parser.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Values<'_> {
    type Value = Index;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("`values` to map paths to observations")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Index, A::Error> {
        let mut index = Index::default();
        while let Some(path) = map.next_key::<String>()? {
            self.0.path.set(Some(path.clone()));
            let span = map.next_value_seed(Span(self.0))?;
            self.0.path.set(None);
            index
                .insert(path, Place::Json(span))
                .map_err(de::Error::custom)?;
        }
        Ok(index)
    }
}

/// Skips one value. The parser does not look past the brace that ends an object.
struct Span<'a>(&'a Progress);

impl<'de> DeserializeSeed<'de> for Span<'_> {
    type Value = Range<u64>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Range<u64>, D::Error> {
        #[derive(Deserialize)]
        #[serde(expecting = "an object with `kind` and `value`")]
        struct Skipped {}
        let start = self.0.position.get();
        Skipped::deserialize(parser)?;
        Ok(start..self.0.position.get())
    }
}
