//! How a model's matrices are held on the device, and converting them on the way there.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use tensorjack::op::Activations;
use tensorjack::quant::{QuantFormat, QuantizedTensor};
use tensorjack::{CoreError, DType, Device, Quantize, Result, Tensor, ValidatableConfig};

use crate::ParameterValue;
use crate::blocks::RowBlocks;
use crate::checkpoint::{Encoding, Stored};

/// A matrix is converted this many weights at a time, so that it is never held whole in `f32`.
const WEIGHTS_AT_ONCE: usize = 1 << 20;

/// The storage of linear and embedding weights. Norms and biases are always `f32`.
///
/// It parses from `stored`, `f32`, `f16`, `bf16`, `q8_0`, `q4_0`, `q4_k_m`, `q5_k_m`, `q6_k` or `nf4`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(non_camel_case_types, reason = "these are the formats' names")]
pub enum WeightFormat {
    /// As in the file, without loss.
    #[default]
    Stored,
    /// `f32`, `f16` or `bf16`.
    Float(DType),
    /// Packed into blocks.
    Quantized(QuantFormat),
    /// llama.cpp's mix of `Q4_K`, with `Q6_K` for the matrices of a Llama that suffer most.
    Q4_K_M,
    /// The same mix with `Q5_K`.
    Q5_K_M,
}

impl WeightFormat {
    const NAMED: [Self; 10] = [
        Self::Stored,
        Self::Float(DType::F32),
        Self::Float(DType::F16),
        Self::Float(DType::BF16),
        Self::Quantized(QuantFormat::Q8_0),
        Self::Quantized(QuantFormat::Q4_0),
        Self::Q4_K_M,
        Self::Q5_K_M,
        Self::Quantized(QuantFormat::Q6_K),
        Self::Quantized(QuantFormat::Nf4),
    ];

    /// The format of a matrix's blocks, and the one to use if its rows are not a whole number of those.
    pub(crate) fn blocks(self, spared: bool) -> Option<[QuantFormat; 2]> {
        use QuantFormat::{Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0};
        match self {
            Self::Stored | Self::Float(_) => None,
            Self::Q4_K_M if !spared => Some([Q4_K, Q5_0]),
            Self::Q5_K_M if !spared => Some([Q5_K, Q5_1]),
            Self::Q4_K_M | Self::Q5_K_M | Self::Quantized(Q6_K) => Some([Q6_K, Q8_0]),
            Self::Quantized(format) => Some([format; 2]),
        }
    }

    pub(crate) fn convert(self, value: ParameterValue) -> Result<ParameterValue> {
        Ok(match (self, self.blocks(false)) {
            (Self::Float(dtype), _) => value.to_dense()?.cast(dtype)?.into(),
            (_, None) => value,
            (_, Some([format, _])) if format.can_quantize() => {
                format.quantize(&value.to_dense()?, value.device())?.into()
            }
            (_, Some([format, _])) => crate::pack::pack(&value.to_dense()?, format)?.into(),
        })
    }
}

/// A matrix in a file, and what it is to become on a device.
#[derive(Clone)]
pub(crate) struct Conversion {
    pub(crate) stored: Stored,
    pub(crate) format: WeightFormat,
    pub(crate) activations: Activations,
    pub(crate) must_be_whole: bool,
    pub(crate) device: Device,
}

impl Conversion {
    pub(crate) fn shape(&self) -> [usize; 2] {
        [0, 1].map(|dim| self.stored.shape()[dim])
    }

    /// On the device.
    pub(crate) fn row_bytes(&self) -> usize {
        let columns = self.shape()[1];
        match (self.format, self.stored.encoding()) {
            (WeightFormat::Quantized(format), _)
            | (WeightFormat::Stored, &Encoding::Quantized(format)) => {
                columns / format.block_len() * format.block_bytes()
            }
            (WeightFormat::Float(dtype), _) => columns * dtype.size(),
            (_, Encoding::Dense(dtype)) if self.stored.widened_on_host(&self.device).is_none() => {
                columns * dtype.size()
            }
            _ => columns * DType::F32.size(),
        }
    }

    /// The matrix of these runs of rows.
    pub(crate) fn picked(&self, runs: Vec<Range<usize>>) -> Self {
        Self {
            stored: self.stored.picked(runs),
            device: self.device.clone(),
            ..*self
        }
    }

    /// Fetches the file's pages, if the matrix is used as it lies there.
    pub(crate) fn read_ahead(&self) {
        if self.packing().is_none() {
            self.stored.read_ahead();
        }
    }

    /// In as many blocks of rows as the device's buffers need, unless it must be whole.
    pub(crate) fn load(&self) -> Result<ParameterValue> {
        let (rows, limit) = (self.shape()[0], self.device.info().max_buffer_bytes());
        let fitting = (limit / self.row_bytes().max(1) as u64).min(rows as u64) as usize;
        if self.must_be_whole || fitting == 0 {
            return self.load_rows(0..rows);
        }
        let step = rows.div_ceil(rows.div_ceil(fitting));
        let blocks = (0..rows)
            .step_by(step)
            .map(|start| self.load_rows(start..rows.min(start + step)));
        blocks.collect::<Result<_>>().map(RowBlocks::join)
    }

    pub(crate) fn load_rows(&self, rows: Range<usize>) -> Result<ParameterValue> {
        finished(self.converted_rows(rows)?, self.activations)
    }

    /// The dtype and the width of the converted storage, unless the file has that already.
    fn packing(&self) -> Option<(DType, usize)> {
        match (self.format, self.stored.encoding()) {
            (WeightFormat::Float(dtype), found) if *found != Encoding::Dense(dtype) => {
                Some((dtype, self.shape()[1]))
            }
            (WeightFormat::Quantized(format), found) if *found != Encoding::Quantized(format) => {
                Some((DType::U8, self.row_bytes()))
            }
            _ => None,
        }
    }

    fn converted_rows(&self, rows: Range<usize>) -> Result<ParameterValue> {
        let Self {
            stored,
            format,
            device,
            ..
        } = self;
        let Some((dtype, width)) = self.packing() else {
            return stored.upload_rows(rows, device);
        };
        let step = (WEIGHTS_AT_ONCE / self.shape()[1].max(1)).max(1);
        if rows.len() <= step {
            return format.convert(stored.upload_rows(rows, device)?);
        }
        let mut whole = Tensor::zeros([rows.len(), width], dtype, device)?;
        for start in rows.clone().step_by(step) {
            let part =
                format.convert(stored.upload_rows(start..rows.end.min(start + step), device)?)?;
            whole.slice_assign(part.storage()[0], 0, start - rows.start)?;
        }
        Ok(match *format {
            WeightFormat::Quantized(format) => QuantizedTensor::from_packed(whole, format)?.into(),
            _ => whole.into(),
        })
    }
}

/// A matrix as it is multiplied.
pub(crate) fn finished(matrix: ParameterValue, activations: Activations) -> Result<ParameterValue> {
    Ok(match matrix {
        ParameterValue::Quantized(matrix) => matrix.with_activations(activations).into(),
        // A weight may be narrower than the activations, but not wider.
        ParameterValue::Dense(tensor) if tensor.dtype() == DType::F64 => {
            tensor.cast(DType::F32)?.into()
        }
        dense => dense,
    })
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Stored => "stored",
            Self::Float(dtype) => dtype.name(),
            Self::Quantized(format) => format.name(),
            Self::Q4_K_M => "q4_k_m",
            Self::Q5_K_M => "q5_k_m",
        })
    }
}

impl FromStr for WeightFormat {
    type Err = CoreError;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::NAMED
            .into_iter()
            .find(|format| format.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| unusable(name))
    }
}

fn unusable(name: impl fmt::Display) -> CoreError {
    let known = WeightFormat::NAMED
        .map(|format| format.to_string())
        .join(", ");
    CoreError::invalid_config(format!(
        "weights cannot be converted to `{name}`; expected one of {known}"
    ))
}

/// How a model's weights are held and multiplied. By default they are as stored, and exact, and
/// the model computes in `f32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct WeightOptions {
    pub(crate) format: WeightFormat,
    pub(crate) activations: Activations,
    pub(crate) dtype: DType,
    /// The last names of the modules whose matrices get more bits in a mixed format.
    pub(crate) spared: &'static [&'static str],
}

impl Default for WeightOptions {
    fn default() -> Self {
        Self {
            format: WeightFormat::default(),
            activations: Activations::default(),
            dtype: DType::F32,
            spared: &[],
        }
    }
}

impl WeightOptions {
    /// Weights as stored, with exact activations.
    pub fn new() -> Self {
        Self::default()
    }

    /// Converts matrices to `format`.
    pub fn with_format(self, format: WeightFormat) -> Self {
        Self { format, ..self }
    }

    /// The dtype of the model's activations and of its cache: `f32`, `f16` or `bf16`.
    ///
    /// It changes no weight. Tensor cores need float matrices to be of this dtype too; others are
    /// multiplied in `f32`, with a warning.
    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// How far products with quantized matrices may round their activations.
    pub fn with_activations(self, activations: Activations) -> Self {
        Self {
            activations,
            ..self
        }
    }
}

impl ValidatableConfig for WeightOptions {
    fn validate(&self) -> Result<()> {
        if self.dtype.accumulator() != DType::F32 {
            return Err(CoreError::invalid_config(format!(
                "a model cannot compute in {}; expected f32, f16 or bf16",
                self.dtype
            )));
        }
        WeightFormat::NAMED
            .contains(&self.format)
            .then_some(())
            .ok_or_else(|| unusable(self.format))
    }
}
