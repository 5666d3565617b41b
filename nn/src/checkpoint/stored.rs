//! One tensor in a file.

use std::ops::Range;

use half::{bf16, f16};
use tensorjack::quant::{QuantFormat, QuantizedTensor};
use tensorjack::{CoreError, DType, Device, HostBytes, Result, Tensor};

use super::Region;
use crate::ParameterValue;

/// How a file holds a tensor's values.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Encoding {
    Dense(DType),
    Quantized(QuantFormat),
    /// A type of this name that we cannot read. It is an error only if the tensor is asked for.
    Unknown(String),
}

impl Encoding {
    pub(crate) fn of(value: &ParameterValue) -> Self {
        match value {
            ParameterValue::Dense(tensor) => Self::Dense(tensor.dtype()),
            ParameterValue::Quantized(matrix) => Self::Quantized(matrix.format()),
        }
    }
}

pub(crate) struct Stored {
    bytes: Region,
    shape: Vec<usize>,
    encoding: Encoding,
    /// Where each run of this many rows has its two halves interleaved.
    interleaved_rows: Option<usize>,
}

impl Stored {
    pub(crate) fn new(bytes: Region, shape: Vec<usize>, encoding: Encoding) -> Self {
        Self {
            bytes,
            shape,
            encoding,
            interleaved_rows: None,
        }
    }

    /// Marks each run of `run` rows as stored in the order `0, run / 2, 1, run / 2 + 1, ...`.
    pub(crate) fn mark_interleaved(&mut self, run: usize) {
        self.interleaved_rows = Some(run);
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn encoding(&self) -> &Encoding {
        &self.encoding
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.bytes.as_ref()
    }

    /// The tensor's dtype, if it is a half type that `device` cannot hold. It is uploaded as `f32`.
    pub(crate) fn widened_on_host(&self, device: &Device) -> Option<DType> {
        match self.encoding {
            Encoding::Dense(half) if half.is_half() && !device.stores_dtype(half) => Some(half),
            _ => None,
        }
    }

    pub(crate) fn upload(&self, device: &Device) -> Result<ParameterValue> {
        self.upload_rows(0..self.rows(), device)
    }

    /// A range of the first dim.
    pub(crate) fn upload_rows(
        &self,
        rows: Range<usize>,
        device: &Device,
    ) -> Result<ParameterValue> {
        let mut shape = self.shape.clone();
        if let Some(first) = shape.first_mut() {
            *first = rows.len();
        }
        let bytes = self.row_bytes(rows)?;
        match (&self.encoding, &shape[..]) {
            _ if let Some(dtype) = self.widened_on_host(device) => {
                Ok(Tensor::from_vec(widen(&bytes, dtype)?, shape, device)?.into())
            }
            (&Encoding::Dense(dtype), _) => {
                Ok(Tensor::from_bytes(bytes, shape, dtype, device)?.into())
            }
            (&Encoding::Quantized(format), &[rows, columns]) => {
                Ok(QuantizedTensor::from_bytes(bytes, [rows, columns], format, device)?.into())
            }
            (Encoding::Quantized(format), _) => Err(CoreError::not_implemented(format!(
                "a {format} tensor of shape {shape:?}"
            ))),
            (Encoding::Unknown(kind), _) => {
                Err(CoreError::not_implemented(format!("{kind} tensors")))
            }
        }
    }

    fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    fn row_bytes(&self, rows: Range<usize>) -> Result<HostBytes> {
        let width = self.bytes().len() / self.rows().max(1);
        let part = |rows: Range<usize>| {
            let part = self.bytes.part(rows.start * width, rows.len() * width);
            part.ok_or_else(|| {
                CoreError::dim_mismatch(format!("no rows {rows:?} in {:?}", self.shape))
            })
        };
        let Some(run) = self.interleaved_rows else {
            return Ok(HostBytes::new(part(rows)?));
        };
        let source = part(0..rows.end.next_multiple_of(run))?;
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(rows.len() * width)
            .map_err(|error| {
                CoreError::oom(format!("cannot reorder a tensor of shape {:?}", self.shape))
                    .with_source(error)
            })?;
        for row in rows {
            let within = row % run;
            let stored = row - within + within % (run / 2) * 2 + within / (run / 2);
            bytes.extend_from_slice(&source.as_ref()[stored * width..][..width]);
        }
        Ok(bytes.into())
    }
}

fn widen(halves: &[u8], dtype: DType) -> Result<Vec<f32>> {
    let (halves, mut wide) = (halves.as_chunks().0, Vec::new());
    wide.try_reserve_exact(halves.len()).map_err(|error| {
        CoreError::oom(format!("cannot widen {} values to f32", halves.len())).with_source(error)
    })?;
    wide.extend(halves.iter().map(|&bytes| match dtype {
        DType::F16 => f16::from_le_bytes(bytes).to_f32(),
        _ => bf16::from_le_bytes(bytes).to_f32(),
    }));
    Ok(wide)
}
