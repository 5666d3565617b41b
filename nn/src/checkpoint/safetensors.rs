//! The safetensors format.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::json;
use tensorjack::{CoreError, DType, Result, Tensor};
use tensorjack_files::{malformed, write_atomically};

use super::{Checkpoint, Encoding, Region, Stored};

const DTYPES: [(DType, Dtype); 9] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::U32, Dtype::U32),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

pub(super) fn read(path: &Path, file: &Region) -> Result<Checkpoint> {
    let (header_len, header) = SafeTensors::read_metadata(file.as_ref())
        .map_err(|error| malformed(path, explain(&error, file.as_ref().len())))?;
    let mut checkpoint = Checkpoint::new(path, BTreeMap::new());
    checkpoint
        .metadata
        .extend(header.metadata().clone().unwrap_or_default());
    for (name, info) in header.tensors() {
        let (start, end) = info.data_offsets;
        let bytes = file
            .part(size_of::<u64>() + header_len + start, end - start)
            .ok_or_else(|| malformed(path, format_args!("tensor {name} is cut off")))?;
        let encoding = match DTYPES.iter().find(|(_, stored)| *stored == info.dtype) {
            Some(&(dtype, _)) => Encoding::Dense(dtype),
            None => Encoding::Unknown(info.dtype.to_string()),
        };
        checkpoint
            .tensors
            .insert(name, Stored::new(bytes, info.shape.clone(), encoding));
    }
    Ok(checkpoint)
}

fn explain(error: &SafeTensorError, len: usize) -> String {
    use SafeTensorError::*;
    match error {
        HeaderTooSmall | InvalidHeaderLength => {
            format!("the file is cut off: its {len} bytes end within its header")
        }
        MetadataIncompleteBuffer => {
            format!(
                "the file is cut off or damaged: its {len} bytes are not the size that its header gives"
            )
        }
        HeaderTooLarge => {
            "not a safetensors file: its header claims more than the limit of 100 MB".into()
        }
        other => format!("not a valid safetensors file: {other}"),
    }
}

/// Writes named tensors and notes as a safetensors file, atomically.
///
/// The same input gives the same bytes. Tensors come to the host one at a time.
pub fn save_safetensors(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl Into<String>, impl Borrow<Tensor>)>,
    metadata: &BTreeMap<String, String>,
) -> Result<()> {
    let mut tensors: Vec<(String, _)> = tensors
        .into_iter()
        .map(|(name, tensor)| (name.into(), tensor))
        .collect();
    // Widest first, so that every tensor is aligned for its dtype.
    tensors.sort_by_cached_key(|(name, tensor)| {
        (Reverse(tensor.borrow().dtype().size()), name.clone())
    });
    let mut header = BTreeMap::from([("__metadata__", json!(metadata))]);
    let mut offset = 0;
    for (name, tensor) in &tensors {
        let tensor: &Tensor = tensor.borrow();
        let Some((dtype, stored)) = DTYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype())
        else {
            return Err(CoreError::not_implemented(format!(
                "saving {name} as {}",
                tensor.dtype()
            )));
        };
        let end = offset + tensor.numel() * dtype.size();
        let entry =
            json!({"dtype": stored, "shape": tensor.shape(), "data_offsets": [offset, end]});
        if header.insert(name, entry).is_some() {
            return Err(CoreError::invalid_config(format!(
                "cannot save two tensors as {name}"
            )));
        }
        offset = end;
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(
        (size_of::<u64>() + header.len()).next_multiple_of(64) - size_of::<u64>(),
        b' ',
    );
    write_atomically(path, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        tensors
            .iter()
            .try_for_each(|(_, tensor)| Ok(file.write_all(&tensor.borrow().to_bytes()?)?))
    })
}
