//! Parsing a GGUF header. No count in it is trusted until the bytes that it claims are seen.

use std::collections::BTreeMap;
use std::path::Path;

use tensorjack::Result;
use tensorjack_files::malformed;

use super::{DEFAULT_ALIGNMENT, MAGIC, Metadata, TYPES, Value};
use crate::checkpoint::{Encoding, Region, Stored};

const MAX_HEADER_BYTES: usize = 256 << 20;
/// Keys, array elements and tensors together. The largest tokenizers take under two million.
const MAX_ITEMS: usize = 1 << 23;
const MAX_NESTING: usize = 8;
const MAX_RANK: u32 = 4;

/// The names of the types that we do not read, for errors.
const OTHER_TYPES: [(u32, &str); 18] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
];

pub(crate) struct Contents {
    pub(crate) metadata: Metadata,
    pub(crate) tensors: BTreeMap<String, Stored>,
}

pub(super) fn read_part(path: &Path) -> Result<Contents> {
    parse(&Region::open(path)?).map_err(|problem| malformed(path, problem))
}

type Parsed<T> = Result<T, String>;

fn parse(file: &Region) -> Parsed<Contents> {
    let mut reader = Reader {
        bytes: file.as_ref(),
        position: 0,
        items_left: MAX_ITEMS,
    };
    if reader.array::<4>()? != *MAGIC {
        return Err("not a GGUF file; a model is a GGUF file, or a folder with config.json".into());
    }
    match reader.u32()? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 2 | 3) => {
            return Err("big-endian GGUF is not supported".into());
        }
        version => {
            return Err(format!(
                "GGUF version {version} is not supported; expected 2 or 3"
            ));
        }
    }
    let (tensor_count, key_count) = (reader.count("tensors")?, reader.count("keys")?);
    let mut metadata = Metadata::new();
    for _ in 0..key_count {
        let key = reader.string()?;
        let value = reader.u32().and_then(|kind| reader.value(kind, 0));
        let value = value.map_err(|problem| format!("{problem}, at key {key}"))?;
        if metadata.insert(key.clone(), value).is_some() {
            return Err(format!("key {key} appears twice"));
        }
    }
    let entries = (0..tensor_count)
        .map(|_| reader.entry())
        .collect::<Parsed<Vec<_>>>()?;
    let alignment = match metadata.get("general.alignment").map(Value::as_u64) {
        None => DEFAULT_ALIGNMENT,
        Some(Some(alignment @ ..0x4000_0000)) if alignment.is_power_of_two() => alignment as usize,
        Some(_) => return Err("general.alignment is not a power of two".into()),
    };
    let data_start = reader.position.next_multiple_of(alignment);
    let mut tensors = BTreeMap::new();
    for entry in entries {
        let name = entry.name.clone();
        let stored = entry
            .locate(file, data_start)
            .map_err(|problem| format!("tensor {name} {problem}"))?;
        if tensors.insert(name.clone(), stored).is_some() {
            return Err(format!("tensor {name} appears twice"));
        }
    }
    Ok(Contents { metadata, tensors })
}

/// What the header says of a tensor.
struct Entry {
    name: String,
    shape: Vec<usize>,
    kind: u32,
    offset: usize,
}

impl Entry {
    fn locate(self, file: &Region, data_start: usize) -> Parsed<Stored> {
        let Self {
            shape,
            kind,
            offset,
            ..
        } = self;
        let encoding = TYPES
            .iter()
            .find(|(number, _)| *number == kind)
            .map(|(_, encoding)| encoding);
        let (encoding, block_len, block_bytes) = match encoding {
            Some(encoding @ Encoding::Dense(dtype)) => (encoding.clone(), 1, dtype.size()),
            Some(encoding @ Encoding::Quantized(format)) => {
                (encoding.clone(), format.block_len(), format.block_bytes())
            }
            _ => {
                let name = OTHER_TYPES.iter().find(|(number, _)| *number == kind);
                let name =
                    name.map_or_else(|| kind.to_string(), |(_, name)| format!("{name} ({kind})"));
                (Encoding::Unknown(name), 1, 0)
            }
        };
        if !shape.last().unwrap_or(&1).is_multiple_of(block_len) {
            return Err(format!(
                "has shape {shape:?}, whose rows are not whole blocks of {block_len}"
            ));
        }
        let count = shape
            .iter()
            .try_fold(1_usize, |count, &size| count.checked_mul(size));
        let len = count.and_then(|count| (count / block_len).checked_mul(block_bytes));
        match len.and_then(|len| file.part(data_start.checked_add(offset)?, len)) {
            Some(bytes) => Ok(Stored::new(bytes, shape, encoding)),
            None => Err(format!(
                "of shape {shape:?} ends past the file's {} bytes: the file is cut off",
                file.as_ref().len()
            )),
        }
    }
}

struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
    items_left: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Parsed<&'a [u8]> {
        let Some(bytes) = self.bytes[self.position..].get(..len) else {
            return Err(format!(
                "the file is cut off: its {} bytes end within its header",
                self.bytes.len()
            ));
        };
        self.position += len;
        if self.position > MAX_HEADER_BYTES {
            return Err(format!(
                "the header is over the limit of {MAX_HEADER_BYTES} bytes"
            ));
        }
        Ok(bytes)
    }

    fn array<const LEN: usize>(&mut self) -> Parsed<[u8; LEN]> {
        let bytes = self.take(LEN)?;
        Ok(std::array::from_fn(|index| bytes[index]))
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Parsed<usize> {
        Ok(u64::from_le_bytes(self.array()?)
            .try_into()
            .unwrap_or(usize::MAX))
    }

    /// A number of things that each take at least a byte.
    fn count(&mut self, things: &str) -> Parsed<usize> {
        let count = self.size()?;
        if count > self.bytes.len() - self.position {
            return Err(format!(
                "the file is cut off or damaged: its header claims {count} {things}"
            ));
        }
        let left = self.items_left.checked_sub(count);
        self.items_left =
            left.ok_or_else(|| format!("the header is over the limit of {MAX_ITEMS} items"))?;
        Ok(count)
    }

    fn string(&mut self) -> Parsed<String> {
        let len = self.size()?;
        // Some vocabularies have a few tokens that are not UTF-8, and llama.cpp takes them.
        Ok(String::from_utf8_lossy(self.take(len)?).into())
    }

    fn value(&mut self, kind: u32, depth: usize) -> Parsed<Value> {
        Ok(match kind {
            0 => Value::U8(u8::from_le_bytes(self.array()?)),
            1 => Value::I8(i8::from_le_bytes(self.array()?)),
            2 => Value::U16(u16::from_le_bytes(self.array()?)),
            3 => Value::I16(i16::from_le_bytes(self.array()?)),
            4 => Value::U32(self.u32()?),
            5 => Value::I32(i32::from_le_bytes(self.array()?)),
            6 => Value::F32(f32::from_le_bytes(self.array()?)),
            7 => Value::Bool(self.array()? != [0]),
            8 => Value::String(self.string()?),
            9 if depth == MAX_NESTING => {
                return Err(format!(
                    "arrays nest deeper than the limit of {MAX_NESTING}"
                ));
            }
            9 => {
                let (kind, count) = (self.u32()?, self.count("array elements")?);
                Value::Array(
                    (0..count)
                        .map(|_| self.value(kind, depth + 1))
                        .collect::<Parsed<_>>()?,
                )
            }
            10 => Value::U64(u64::from_le_bytes(self.array()?)),
            11 => Value::I64(i64::from_le_bytes(self.array()?)),
            12 => Value::F64(f64::from_le_bytes(self.array()?)),
            _ => return Err(format!("the value type {kind} is unknown")),
        })
    }

    fn entry(&mut self) -> Parsed<Entry> {
        let (name, rank) = (self.string()?, self.u32()?);
        if rank > MAX_RANK {
            return Err(format!(
                "tensor {name} has rank {rank}, over the limit of {MAX_RANK}"
            ));
        }
        let mut shape = (0..rank).map(|_| self.size()).collect::<Parsed<Vec<_>>>()?;
        // The file lists the innermost dim first.
        shape.reverse();
        Ok(Entry {
            name,
            shape,
            kind: self.u32()?,
            offset: self.size()?,
        })
    }
}
