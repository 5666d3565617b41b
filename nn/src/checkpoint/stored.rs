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
            ParameterValue::Blocks(blocks) => Self::of(&blocks.parts()[0]),
            ParameterValue::Placed(_) => Self::Unknown("layerwise or split".into()),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Stored {
    data: Data,
    shape: Vec<usize>,
    encoding: Encoding,
}

#[derive(Clone)]
enum Data {
    RowMajor(Region),
    /// Each run of this many rows has its two halves interleaved.
    Interleaved(Region, usize),
    /// With strides in elements of this size, which reach only bytes of the region.
    Strided(Region, Vec<usize>, usize),
    /// Tensors of one shape, each of which continues the rows of the last.
    Stacked(Vec<Stored>),
    /// These runs of another's rows. They are copied, since pages of the file would bring other rows along.
    Picked(Box<Stored>, Vec<Range<usize>>),
}

impl Stored {
    pub(crate) fn new(bytes: Region, shape: Vec<usize>, encoding: Encoding) -> Self {
        Self {
            data: Data::RowMajor(bytes),
            shape,
            encoding,
        }
    }

    /// A view from the start of `bytes`, or `None` if it reaches past their end.
    pub(crate) fn strided(
        bytes: &Region,
        shape: Vec<usize>,
        strides: Vec<usize>,
        dtype: DType,
    ) -> Option<Self> {
        let (mut last, mut count, mut is_row_major) = (0_usize, 1_usize, true);
        for (&size, &stride) in shape.iter().zip(&strides).rev() {
            is_row_major &= size <= 1 || stride == count;
            last = last.checked_add(size.saturating_sub(1).checked_mul(stride)?)?;
            count = count.checked_mul(size.max(1))?;
        }
        let len = count.checked_mul(dtype.size())?;
        let data = if shape.contains(&0) {
            Data::RowMajor(bytes.part(0, 0)?)
        } else if is_row_major {
            Data::RowMajor(bytes.part(0, len)?)
        } else if len > bytes.as_ref().len() {
            // A few bytes could claim any amount of memory.
            let encoding = Encoding::Unknown("expanded view".into());
            return Some(Self::new(bytes.part(0, 0)?, shape, encoding));
        } else {
            let span = last.checked_add(1)?.checked_mul(dtype.size())?;
            Data::Strided(bytes.part(0, span)?, strides, dtype.size())
        };
        Some(Self {
            data,
            shape,
            encoding: Encoding::Dense(dtype),
        })
    }

    /// The rows of `parts` in turn. They have one shape, and `None` means that their types differ.
    pub(crate) fn stack(parts: Vec<Self>) -> Option<Self> {
        let (mut shape, encoding) = parts
            .first()
            .map(|it| (it.shape.clone(), it.encoding.clone()))?;
        *shape.first_mut()? *= parts.len();
        parts
            .iter()
            .all(|it| it.encoding == encoding)
            .then_some(Self {
                data: Data::Stacked(parts),
                shape,
                encoding,
            })
    }

    /// These runs of a matrix's rows, in turn.
    pub(crate) fn picked(&self, runs: Vec<Range<usize>>) -> Self {
        Self {
            shape: vec![runs.iter().map(Range::len).sum(), self.shape[1]],
            encoding: self.encoding.clone(),
            data: Data::Picked(self.clone().into(), runs),
        }
    }

    /// Has the system fetch its pages, if it lies in the file as it is used.
    pub(crate) fn read_ahead(&self) {
        if let Data::RowMajor(bytes) = &self.data {
            std::hint::black_box(bytes.as_ref().iter().step_by(4096).max());
        }
    }

    /// A dense matrix's transpose.
    pub(crate) fn transposed(&self) -> Option<Self> {
        let (&[rows, columns], &Encoding::Dense(dtype)) = (&self.shape[..], &self.encoding) else {
            return None;
        };
        let (bytes, strides) = match &self.data {
            Data::RowMajor(bytes) => (bytes, vec![1, columns]),
            Data::Strided(bytes, strides, _) => (bytes, vec![strides[1], strides[0]]),
            Data::Interleaved(..) | Data::Stacked(_) | Data::Picked(..) => return None,
        };
        Self::strided(bytes, vec![columns, rows], strides, dtype)
    }

    /// Some rows of one matrix in a dense stack of `[matrices, rows, columns]`.
    pub(crate) fn matrix(&self, index: usize, rows: Range<usize>) -> Option<Self> {
        let (&[_, height, columns], &Encoding::Dense(dtype)) = (&self.shape[..], &self.encoding)
        else {
            return None;
        };
        let (bytes, strides) = match &self.data {
            Data::RowMajor(bytes) => (bytes, &[height * columns, columns, 1][..]),
            Data::Strided(bytes, strides, _) => (bytes, &strides[..]),
            Data::Interleaved(..) | Data::Stacked(_) | Data::Picked(..) => return None,
        };
        let start = (index * strides[0] + rows.start * strides[1]) * dtype.size();
        let rest = bytes.part(start, bytes.as_ref().len().checked_sub(start)?)?;
        Self::strided(&rest, vec![rows.len(), columns], strides[1..].into(), dtype)
    }

    /// Makes a row-major stack of `[matrices, rows, columns]` one matrix.
    pub(crate) fn flatten_stack(&mut self) {
        if let (Data::RowMajor(_), &[matrices, rows, columns]) = (&self.data, &self.shape[..]) {
            self.shape = vec![matrices.saturating_mul(rows), columns];
        }
    }

    /// Marks each run of `run` rows as stored in the order `0, run / 2, 1, run / 2 + 1, ...`.
    pub(crate) fn mark_interleaved(&mut self, run: usize) {
        if let Data::RowMajor(bytes) = &self.data {
            self.data = Data::Interleaved(bytes.clone(), run);
        }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn encoding(&self) -> &Encoding {
        &self.encoding
    }

    /// In row-major order.
    pub(crate) fn bytes(&self) -> Result<HostBytes> {
        self.row_bytes(0..self.rows())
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
        let part = |bytes: &Region, rows: Range<usize>| {
            let width = bytes.as_ref().len() / self.rows().max(1);
            let part = bytes.part(rows.start * width, rows.len() * width);
            part.ok_or_else(|| {
                CoreError::dim_mismatch(format!("no rows {rows:?} in {:?}", self.shape))
            })
        };
        let mut bytes = Vec::new();
        match &self.data {
            Data::RowMajor(all) => return Ok(HostBytes::new(part(all, rows)?)),
            &Data::Interleaved(ref all, run) => {
                let source = part(all, 0..rows.end.next_multiple_of(run))?;
                let width = all.as_ref().len() / self.rows().max(1);
                self.reserve(&mut bytes, rows.len() * width)?;
                for row in rows {
                    let within = row % run;
                    let stored = row - within + within % (run / 2) * 2 + within / (run / 2);
                    bytes.extend_from_slice(&source.as_ref()[stored * width..][..width]);
                }
            }
            // The clone lets the pages go afterwards.
            Data::Strided(all, strides, size) => {
                bytes = self.gather(all.clone().as_ref(), strides, *size, rows)?;
            }
            Data::Stacked(parts) => {
                let height = self.rows() / parts.len();
                bytes = self.join(parts.iter().map(|part| (part, 0..height)), rows)?;
            }
            Data::Picked(whole, runs) => {
                bytes = self.join(runs.iter().map(|run| (&**whole, run.clone())), rows)?
            }
        }
        Ok(bytes.into())
    }

    /// Some rows of what `runs` make in turn.
    fn join<'a>(
        &self,
        runs: impl Iterator<Item = (&'a Self, Range<usize>)>,
        rows: Range<usize>,
    ) -> Result<Vec<u8>> {
        let (mut bytes, mut start) = (Vec::new(), 0);
        for (part, run) in runs {
            let [first, end] = [rows.start, rows.end]
                .map(|row| run.start + row.saturating_sub(start).min(run.len()));
            start += run.len();
            if first < end {
                let piece = part.row_bytes(first..end)?;
                if bytes.is_empty() {
                    self.reserve(&mut bytes, piece.len() / (end - first) * rows.len())?;
                }
                bytes.extend_from_slice(&piece);
            }
        }
        Ok(bytes)
    }

    fn gather(
        &self,
        source: &[u8],
        strides: &[usize],
        size: usize,
        rows: Range<usize>,
    ) -> Result<Vec<u8>> {
        /// Rows that are filled side by side, so that a transpose reads whole cache lines.
        const TILE: usize = 32;
        let columns: usize = self.shape[1..].iter().product();
        let mut bytes = Vec::new();
        self.reserve(&mut bytes, rows.len() * columns * size)?;
        bytes.resize(rows.len() * columns * size, 0);
        for (tile, out) in bytes
            .chunks_mut(TILE.saturating_mul(columns * size))
            .enumerate()
        {
            for column in 0..columns {
                let dims = self.shape[1..].iter().zip(&strides[1..]).rev();
                let (_, offset) = dims.fold((column, 0), |(rest, offset), (size, stride)| {
                    (rest / size, offset + rest % size * stride)
                });
                for (row, out) in (rows.start + tile * TILE..).zip(out.chunks_mut(columns * size)) {
                    let from = &source[(row * strides[0] + offset) * size..][..size];
                    out[column * size..][..size].copy_from_slice(from);
                }
            }
        }
        Ok(bytes)
    }

    fn reserve(&self, bytes: &mut Vec<u8>, len: usize) -> Result<()> {
        bytes.try_reserve_exact(len).map_err(|error| {
            CoreError::oom(format!("cannot reorder a tensor of shape {:?}", self.shape))
                .with_source(error)
        })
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
