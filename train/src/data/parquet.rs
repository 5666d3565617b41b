//! Apache Parquet.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use tensorjack::Result;
use tensorjack_files::{malformed, open};

use super::Records;

impl<T: DeserializeOwned> Records<T> {
    /// Reads a file that is plain, or compressed with Snappy, gzip, LZ4 or Zstandard.
    ///
    /// Lists, structs and maps nest as they do in JSON, and bytes go into a `Vec<u8>`. Dates and
    /// times are the integers that the file holds, and a decimal is an `f64`.
    pub fn from_parquet(path: impl AsRef<Path>) -> Result<Self> {
        let (path, file) = (path.as_ref(), open(path.as_ref())?);
        let unreadable =
            |cause| malformed(path, format_args!("cannot read it as Parquet: {cause}"));
        let read = || {
            let reader = SerializedFileReader::new(file).map_err(unreadable)?;
            let rows = reader.get_row_iter(None).map_err(unreadable)?.map(|row| {
                let row = Field::Group(row.map_err(|error| error.to_string())?);
                serde_path_to_error::deserialize(Cell(&row)).map_err(|error| error.to_string())
            });
            Self::collect(path, "row", (1..).zip(rows))
        };
        // The reader panics on some malformed files, and on types that it lacks.
        catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| {
            Err(malformed(
                path,
                "it is damaged, or has a column of an unsupported type",
            ))
        })
    }
}

#[derive(Clone, Copy)]
struct Cell<'a>(&'a Field);

impl IntoDeserializer<'_> for Cell<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Cell<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Field::Null => visitor.visit_unit(),
            &Field::Bool(value) => visitor.visit_bool(value),
            &Field::Byte(value) => visitor.visit_i8(value),
            &Field::Short(value) => visitor.visit_i16(value),
            &(Field::Int(value) | Field::Date(value) | Field::TimeMillis(value)) => {
                visitor.visit_i32(value)
            }
            &(Field::Long(value)
            | Field::TimeMicros(value)
            | Field::TimestampMillis(value)
            | Field::TimestampMicros(value)) => visitor.visit_i64(value),
            &Field::UByte(value) => visitor.visit_u8(value),
            &Field::UShort(value) => visitor.visit_u16(value),
            &Field::UInt(value) => visitor.visit_u32(value),
            &Field::ULong(value) => visitor.visit_u64(value),
            Field::Float16(value) => visitor.visit_f32(value.to_f32()),
            &Field::Float(value) => visitor.visit_f32(value),
            &Field::Double(value) => visitor.visit_f64(value),
            Field::Decimal(_) => visitor.visit_f64(
                self.0
                    .to_string()
                    .parse()
                    .map_err(serde::de::Error::custom)?,
            ),
            Field::Str(text) => visitor.visit_str(text),
            Field::Bytes(bytes) => visitor.visit_bytes(bytes.data()),
            Field::Group(row) => {
                let cells = row
                    .get_column_iter()
                    .map(|(name, field)| (&**name, Cell(field)));
                MapDeserializer::new(cells).deserialize_any(visitor)
            }
            Field::ListInternal(list) => {
                SeqDeserializer::new(list.elements().iter().map(Cell)).deserialize_any(visitor)
            }
            Field::MapInternal(map) => {
                let entries = map
                    .entries()
                    .iter()
                    .map(|(key, value)| (Cell(key), Cell(value)));
                MapDeserializer::new(entries).deserialize_any(visitor)
            }
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Field::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Field::Bytes(bytes) => {
                SeqDeserializer::new(bytes.data().iter().copied()).deserialize_any(visitor)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.0 {
            Field::Str(name) => visitor.visit_enum(name.as_str().into_deserializer()),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct tuple tuple_struct map struct identifier ignored_any
    }
}
