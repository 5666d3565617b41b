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

    /// Loads a matrix, in as many blocks of rows as the device's buffers need, unless it `must_be_whole`.
    pub(crate) fn load(
        self,
        stored: &Stored,
        [rows, columns]: [usize; 2],
        must_be_whole: bool,
        device: &Device,
    ) -> Result<ParameterValue> {
        let row_bytes = match (self, stored.encoding()) {
            (Self::Quantized(format), _) | (Self::Stored, &Encoding::Quantized(format)) => {
                columns / format.block_len() * format.block_bytes()
            }
            (Self::Float(dtype), _) => columns * dtype.size(),
            (_, Encoding::Dense(dtype)) if stored.widened_on_host(device).is_none() => {
                columns * dtype.size()
            }
            _ => columns * DType::F32.size(),
        };
        let fitting =
            (device.info().max_buffer_bytes() / row_bytes.max(1) as u64).min(rows as u64) as usize;
        if must_be_whole || fitting == 0 {
            return self.load_rows(stored, 0..rows, columns, device);
        }
        let step = rows.div_ceil(rows.div_ceil(fitting));
        let spans = (0..rows)
            .step_by(step)
            .map(|start| start..rows.min(start + step));
        let blocks = spans.map(|rows| self.load_rows(stored, rows, columns, device));
        blocks.collect::<Result<_>>().map(RowBlocks::join)
    }

    fn load_rows(
        self,
        stored: &Stored,
        rows: Range<usize>,
        columns: usize,
        device: &Device,
    ) -> Result<ParameterValue> {
        let (dtype, width) = match (self, stored.encoding()) {
            (Self::Float(dtype), found) if *found != Encoding::Dense(dtype) => (dtype, columns),
            (Self::Quantized(format), found) if *found != Encoding::Quantized(format) => (
                DType::U8,
                columns / format.block_len() * format.block_bytes(),
            ),
            _ => return stored.upload_rows(rows, device),
        };
        let step = (WEIGHTS_AT_ONCE / columns.max(1)).max(1);
        if rows.len() <= step {
            return self.convert(stored.upload_rows(rows, device)?);
        }
        let mut whole = Tensor::zeros([rows.len(), width], dtype, device)?;
        for start in rows.clone().step_by(step) {
            let part =
                self.convert(stored.upload_rows(start..rows.end.min(start + step), device)?)?;
            whole.slice_assign(part.storage()[0], 0, start - rows.start)?;
        }
        Ok(match self {
            Self::Quantized(format) => QuantizedTensor::from_packed(whole, format)?.into(),
            _ => whole.into(),
        })
    }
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
