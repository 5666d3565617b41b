//! Writing a GGUF file of version 3.

use std::path::Path;

use tensorjack::{CoreError, Result, Tensor};
use tensorjack_files::write_atomically;

use super::{DEFAULT_ALIGNMENT, MAGIC, Metadata, TYPES, Value};
use crate::ParameterValue;
use crate::checkpoint::Encoding;

pub(crate) struct Entry {
    pub(crate) name: String,
    /// It may cut the value's rows into a stack.
    pub(crate) shape: Vec<usize>,
    pub(crate) value: ParameterValue,
}

/// `rearrange` gets each tensor and its bytes, and gives the bytes to write in their place.
pub(crate) fn write(
    path: &Path,
    metadata: &Metadata,
    tensors: &[Entry],
    rearrange: impl Fn(&Entry, Vec<u8>) -> Vec<u8>,
) -> Result<()> {
    let mut header = Header(MAGIC.into());
    header.u32(3);
    header.size(tensors.len());
    header.size(metadata.len());
    for (key, value) in metadata {
        header.string(key);
        header.u32(kind(value));
        header
            .value(value)
            .ok_or_else(|| CoreError::invalid_config(format!("the array {key} mixes types")))?;
    }
    let mut offset = 0;
    for Entry { name, shape, value } in tensors {
        header.string(name);
        header.u32(shape.len() as u32);
        shape.iter().rev().for_each(|&size| header.size(size));
        header.u32(tensor_type(name, value)?);
        header.size(offset);
        let bytes: usize = value.storage().iter().map(|it| it.spec().byte_len()).sum();
        offset += bytes.next_multiple_of(DEFAULT_ALIGNMENT);
    }
    write_atomically(path, |file| {
        let mut write_padded = |bytes: &[u8]| {
            let padding = bytes.len().next_multiple_of(DEFAULT_ALIGNMENT) - bytes.len();
            file.write_all(bytes)?;
            file.write_all(&[0; DEFAULT_ALIGNMENT][..padding])
        };
        write_padded(&header.0)?;
        for entry in tensors {
            let mut blocks = entry.value.storage().into_iter().map(Tensor::to_bytes);
            let mut bytes = blocks.next().transpose()?.unwrap_or_default();
            blocks.try_for_each(|block| block.map(|block| bytes.extend(block)))?;
            write_padded(&rearrange(entry, bytes))?;
        }
        Ok(())
    })
}

fn tensor_type(name: &str, value: &ParameterValue) -> Result<u32> {
    let encoding = Encoding::of(value);
    let kind = match &encoding {
        Encoding::Dense(dtype) => dtype.name(),
        Encoding::Quantized(format) => format.name(),
        Encoding::Unknown(name) => name,
    };
    let known = TYPES
        .iter()
        .find(|(_, known)| *known == encoding)
        .map(|&(number, _)| number);
    known.ok_or_else(|| {
        CoreError::invalid_config(format!("{name} is {kind}, which GGUF has no type for"))
    })
}

fn kind(value: &Value) -> u32 {
    match value {
        Value::U8(_) => 0,
        Value::I8(_) => 1,
        Value::U16(_) => 2,
        Value::I16(_) => 3,
        Value::U32(_) => 4,
        Value::I32(_) => 5,
        Value::F32(_) => 6,
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        Value::U64(_) => 10,
        Value::I64(_) => 11,
        Value::F64(_) => 12,
    }
}

struct Header(Vec<u8>);

impl Header {
    fn u32(&mut self, value: u32) {
        self.0.extend(value.to_le_bytes());
    }

    fn size(&mut self, value: usize) {
        self.0.extend((value as u64).to_le_bytes());
    }

    fn string(&mut self, text: &str) {
        self.size(text.len());
        self.0.extend(text.as_bytes());
    }

    /// `None` for an array of mixed types.
    fn value(&mut self, value: &Value) -> Option<()> {
        match value {
            Value::U8(value) => self.0.push(*value),
            Value::I8(value) => self.0.extend(value.to_le_bytes()),
            Value::U16(value) => self.0.extend(value.to_le_bytes()),
            Value::I16(value) => self.0.extend(value.to_le_bytes()),
            Value::U32(value) => self.u32(*value),
            Value::I32(value) => self.0.extend(value.to_le_bytes()),
            Value::F32(value) => self.0.extend(value.to_le_bytes()),
            Value::Bool(value) => self.0.push(u8::from(*value)),
            Value::String(text) => self.string(text),
            Value::U64(value) => self.0.extend(value.to_le_bytes()),
            Value::I64(value) => self.0.extend(value.to_le_bytes()),
            Value::F64(value) => self.0.extend(value.to_le_bytes()),
            Value::Array(values) => {
                // The only lists that are ever empty in practice are of strings.
                let element = values.first().map_or(8, kind);
                self.u32(element);
                self.size(values.len());
                for value in values {
                    self.value(Some(value).filter(|value| kind(value) == element)?)?;
                }
            }
        }
        Some(())
    }
}
