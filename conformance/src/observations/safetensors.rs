//! Observations as safetensors: a tensor for each path, and the rest in the header's notes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::Range;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde::Deserializer;
use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde_json::json;
use tensorjack::CoreError;
use tensorjack::observation::{
    ObservationError, ObservationSet, ObservationValue, TensorObservation,
    TensorObservationData as Data,
};

use super::json::without_position;
use super::{Index, Place, VERSION, check_version};
use crate::array::try_collect;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: u64 = 8;

const NOTES: &str = "__metadata__";
const VERSION_NOTE: &str = "observations.version";
/// A JSON list of every path, in execution order.
const ORDER_NOTE: &str = "observations.order";
/// The values that are not tensors, as a serialized `ObservationSet`.
const SCALARS_NOTE: &str = "observations.scalars";

/// A tensor whose bytes are known to lie within the file and to fill its shape.
#[derive(Debug)]
pub(super) struct Stored {
    dtype: Dtype,
    shape: Vec<usize>,
    pub span: Range<u64>,
}

impl Stored {
    fn new(info: TensorInfo, data: &Range<u64>) -> Result<Self, String> {
        let (dtype, shape, (start, end)) = (info.dtype, info.shape, info.data_offsets);
        let bits = shape
            .iter()
            .try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size));
        let len = bits.ok_or(ObservationError::ShapeOverflow.to_string())? / 8;
        if end.checked_sub(start) != Some(len) {
            return Err(format!(
                "{dtype} {shape:?} takes {len} bytes, and its offsets are [{start}, {end}]"
            ));
        }
        let available = data.end - data.start;
        if end as u64 > available {
            return Err(format!(
                "the file is cut off: the tensor ends at byte {end} of {available}"
            ));
        }
        let span = data.start + start as u64..data.start + end as u64;
        Ok(Self { dtype, shape, span })
    }

    /// The outer error is a lack of memory, and the inner one a fault of the file.
    pub fn decode(&self, bytes: &[u8]) -> Result<Result<ObservationValue, String>, CoreError> {
        fn each<const N: usize, T>(
            bytes: &[u8],
            read: impl Fn([u8; N]) -> T,
        ) -> Result<Vec<T>, CoreError> {
            try_collect(bytes.as_chunks().0.iter().copied().map(read))
        }
        let data = match self.dtype {
            Dtype::F16 => Data::F32(each(bytes, |b| f16::from_le_bytes(b).into())?),
            Dtype::BF16 => Data::F32(each(bytes, |b| bf16::from_le_bytes(b).into())?),
            Dtype::F32 => Data::F32(each(bytes, f32::from_le_bytes)?),
            Dtype::F64 => Data::F32(each(bytes, |b| f64::from_le_bytes(b) as f32)?),
            Dtype::I8 => Data::I64(each(bytes, |b| i8::from_le_bytes(b).into())?),
            Dtype::I16 => Data::I64(each(bytes, |b| i16::from_le_bytes(b).into())?),
            Dtype::I32 => Data::I64(each(bytes, |b| i32::from_le_bytes(b).into())?),
            Dtype::I64 => Data::I64(each(bytes, i64::from_le_bytes)?),
            Dtype::U8 => Data::U64(each(bytes, |[byte]| byte.into())?),
            Dtype::U16 => Data::U64(each(bytes, |b| u16::from_le_bytes(b).into())?),
            Dtype::U32 => Data::U64(each(bytes, |b| u32::from_le_bytes(b).into())?),
            Dtype::U64 => Data::U64(each(bytes, u64::from_le_bytes)?),
            Dtype::BOOL => Data::Bool(each(bytes, |[byte]| byte != 0)?),
            other => return Ok(Err(format!("{other} is not supported; save it as F32"))),
        };
        let tensor = TensorObservation::new(self.shape.clone(), data);
        Ok(tensor
            .map(ObservationValue::Tensor)
            .map_err(|error| error.to_string()))
    }
}

pub(super) fn index(file: &File) -> Result<Index, String> {
    let (header, data) = read_header(file)?;
    let mut parser = serde_json::Deserializer::from_slice(&header);
    let entries = parser.deserialize_map(Entries);
    let (mut tensors, notes) = entries
        .and_then(|entries| parser.end().map(|()| entries))
        .map_err(|error| format!("bad safetensors header: {}", without_position(&error)))?;
    if let Some(version) = notes.get(VERSION_NOTE) {
        check_version(version)?;
    }

    let mut index = Index::default();
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let mut end = data.start;
    for (path, info) in tensors {
        let stored = Stored::new(info, &data).map_err(|why| format!("`{path}`: {why}"))?;
        if stored.span.start != end {
            return Err(format!(
                "`{path}`: its bytes do not start where those before them end"
            ));
        }
        end = stored.span.end;
        index.insert(path, Place::Tensor(stored))?;
    }
    if end != data.end {
        return Err(format!("{} bytes follow the last tensor", data.end - end));
    }
    let scalars: Option<ObservationSet> = note(&notes, SCALARS_NOTE)?;
    for (path, value) in scalars.unwrap_or_default().iter() {
        index.insert(path.into(), Place::Header(value.clone()))?;
    }
    if let Some(order) = note(&notes, ORDER_NOTE)? {
        index.set_execution_order(order)?;
    }
    Ok(index)
}

/// The header, and where the data lies.
fn read_header(mut file: &File) -> Result<(Vec<u8>, Range<u64>), String> {
    let failed = |error: io::Error| error.to_string();
    let file_len = file.metadata().map_err(failed)?.len();
    if file_len < LENGTH_BYTES {
        return Err("the file is cut off before its header".into());
    }
    let mut len = [0; LENGTH_BYTES as usize];
    file.rewind().map_err(failed)?;
    file.read_exact(&mut len).map_err(failed)?;
    let len = u64::from_le_bytes(len);
    if len > MAX_HEADER_BYTES {
        return Err(format!(
            "not a safetensors file: its header claims {len} bytes, over the limit of {MAX_HEADER_BYTES}"
        ));
    }
    if len > file_len - LENGTH_BYTES {
        return Err(format!(
            "the file is cut off: it has {file_len} bytes, and its header claims {len}"
        ));
    }
    let mut header = vec![0; len as usize];
    file.read_exact(&mut header).map_err(failed)?;
    Ok((header, LENGTH_BYTES + len..file_len))
}

type Notes = BTreeMap<String, String>;

fn note<T: DeserializeOwned>(notes: &Notes, key: &str) -> Result<Option<T>, String> {
    let parsed = notes.get(key).map(|text| serde_json::from_str(text));
    parsed
        .transpose()
        .map_err(|error| format!("in {key}, {}", without_position(&error)))
}

/// Unlike the safetensors crate's reader, this names a bad entry and keeps duplicates.
struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = (Vec<(String, TensorInfo)>, Notes);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from names to tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut tensors, mut notes) = (Vec::new(), None);
        while let Some(name) = map.next_key::<String>()? {
            let named = |error| de::Error::custom(format!("`{name}`: {error}"));
            if name == NOTES {
                notes = map.next_value().map_err(named)?;
            } else {
                let info = map.next_value().map_err(named)?;
                tensors.push((name, info));
            }
        }
        Ok((tensors, notes.unwrap_or_default()))
    }
}

pub(super) fn write(observations: &ObservationSet, file: &mut dyn Write) -> io::Result<()> {
    let (mut tensors, mut scalars, mut order) = (Vec::new(), ObservationSet::new(), Vec::new());
    for (path, value) in observations.iter_in_execution_order() {
        order.push(path);
        match value {
            ObservationValue::Tensor(_) if path == NOTES => {
                return Err(io::Error::other(format!(
                    "safetensors reserves the name `{NOTES}`"
                )));
            }
            ObservationValue::Tensor(tensor) => {
                tensors.push((path, dtype_of(path, tensor.data())?, tensor));
            }
            scalar => scalars
                .insert(path, scalar.clone())
                .map_err(io::Error::other)?,
        }
    }
    // Widest first, so that every tensor is aligned for its dtype.
    tensors.sort_by_key(|(_, dtype, _)| Reverse(dtype.bitsize()));

    let mut notes = Notes::from([
        (VERSION_NOTE.into(), VERSION.to_string()),
        (ORDER_NOTE.into(), serde_json::to_string(&order)?),
    ]);
    if !scalars.is_empty() {
        notes.insert(SCALARS_NOTE.into(), serde_json::to_string(&scalars)?);
    }
    let (mut header, mut start) = (BTreeMap::from([(NOTES, json!(notes))]), 0);
    for (path, dtype, tensor) in &tensors {
        let end = start + tensor.data().len() * (dtype.bitsize() / 8);
        let entry = json!({"dtype": dtype, "shape": tensor.shape(), "data_offsets": [start, end]});
        header.insert(path, entry);
        start = end;
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() as u64 > MAX_HEADER_BYTES {
        return Err(io::Error::other(format!(
            "the header is over the limit of {MAX_HEADER_BYTES} bytes; save as .json"
        )));
    }
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    tensors
        .iter()
        .try_for_each(|(_, _, tensor)| write_elements(tensor.data(), file))
}

fn dtype_of(path: &str, data: &Data) -> io::Result<Dtype> {
    Ok(match data {
        Data::F32(_) => Dtype::F32,
        Data::I64(_) => Dtype::I64,
        Data::U64(_) => Dtype::U64,
        Data::Bool(_) => Dtype::BOOL,
        _ => return Err(io::Error::other(format!("`{path}` has an unknown dtype"))),
    })
}

fn write_elements(data: &Data, file: &mut dyn Write) -> io::Result<()> {
    fn each<const N: usize, T: Copy>(
        values: &[T],
        encode: impl Fn(T) -> [u8; N],
        file: &mut dyn Write,
    ) -> io::Result<()> {
        values.chunks(1 << 14).try_for_each(|chunk| {
            let bytes: Vec<_> = chunk.iter().copied().map(&encode).collect();
            file.write_all(bytes.as_flattened())
        })
    }
    match data {
        Data::F32(values) => each(values, f32::to_le_bytes, file),
        Data::I64(values) => each(values, i64::to_le_bytes, file),
        Data::U64(values) => each(values, u64::to_le_bytes, file),
        Data::Bool(values) => each(values, |flag| [flag.into()], file),
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}
