//! Quantized weights: bytes that stay packed on the device, and the format that explains them.
//!
//! [`Tensor::linear`] and [`Tensor::embedding`] take a [`QuantizedTensor`] as they take a tensor.
//! For a format of your own, implement [`Quantize`], [`Dequantize`] and [`Weight`].

mod format;

pub use format::{IQ4_LEVELS, MXFP4_LEVELS, NF4_LEVELS, QuantFormat};

use crate::error::require;
use crate::op::{Activations, QuantizedOp};
use crate::{DType, Device, HostBytes, Result, Tensor, Weight};

/// A scheme that packs a tensor into a `Q`.
pub trait Quantize<Q>: Send + Sync {
    /// Packs `tensor`, with the result on `device`.
    fn quantize(&self, tensor: &Tensor, device: &Device) -> Result<Q>;
}

/// A scheme that unpacks a `Q` into a tensor.
pub trait Dequantize<Q>: Send + Sync {
    /// Unpacks `quantized`, with the result on `device`.
    fn dequantize(&self, quantized: &Q, device: &Device) -> Result<Tensor>;
}

/// A packed matrix of `[rows, columns]`. Each row is a whole number of blocks.
///
/// It needs a backend with `u8` and `f16`. Products with it are computed in `f32`.
#[derive(Debug, Clone)]
pub struct QuantizedTensor {
    packed: Tensor,
    format: QuantFormat,
    shape: [usize; 2],
    activations: Activations,
}

impl QuantizedTensor {
    /// Reads a `u8` tensor of `[rows, bytes a row]` as `format`.
    pub fn from_packed(packed: Tensor, format: QuantFormat) -> Result<Self> {
        let shape = format.unpacked_shape("from_packed", packed.operand())?;
        Ok(Self {
            packed,
            format,
            shape,
            activations: Activations::Exact,
        })
    }

    /// Uploads the blocks of a matrix of `[rows, columns]`, as a GGUF file stores them.
    pub fn from_bytes(
        bytes: impl Into<HostBytes>,
        [rows, columns]: [usize; 2],
        format: QuantFormat,
        device: &Device,
    ) -> Result<Self> {
        let shape = [rows, format.row_bytes("from_bytes", columns)?];
        Self::from_packed(Tensor::from_bytes(bytes, shape, DType::U8, device)?, format)
    }

    /// Adopts an NF4 matrix of `[rows, columns]` from bitsandbytes' two tensors: the `u8` codes and
    /// the `f32` `absmax` of each block of 64.
    pub fn from_bitsandbytes(
        codes: &Tensor,
        absmax: &Tensor,
        [rows, columns]: [usize; 2],
    ) -> Result<Self> {
        let (op, format) = ("from_bitsandbytes", QuantFormat::Nf4);
        let row_bytes = format.row_bytes(op, columns)?;
        let blocks = rows.saturating_mul(columns) / format.block_len();
        let agree = (codes.dtype(), absmax.dtype()) == (DType::U8, DType::F32)
            && (codes.numel(), absmax.numel()) == (blocks * 32, blocks);
        require!(
            agree,
            op,
            "expected {} u8 codes and {blocks} f32 scales, got {codes:?} and {absmax:?}",
            blocks * 32
        );
        let scales = absmax.reshape([blocks, 1])?.bitcast(DType::U8)?;
        let packed = Tensor::cat(&[scales, codes.reshape([blocks, 32])?], 1)?;
        Self::from_packed(packed.reshape([rows, row_bytes])?, format)
    }

    /// The codes, as `[bytes, 1]`, and the `absmax` of an NF4 matrix, as bitsandbytes stores them.
    pub fn to_bitsandbytes(&self) -> Result<(Tensor, Tensor)> {
        require!(
            self.format == QuantFormat::Nf4,
            "to_bitsandbytes",
            "expected nf4, got {}",
            self.format
        );
        let count = self.packed.numel() / self.format.block_bytes();
        let blocks = self.packed.reshape([count, self.format.block_bytes()])?;
        let absmax = blocks
            .narrow(1, 0, 4)?
            .bitcast(DType::F32)?
            .reshape([count])?;
        Ok((blocks.narrow(1, 4, 32)?.reshape([count * 32, 1])?, absmax))
    }

    /// The same matrix, whose [`linear`](Tensor::linear) may round activations as `activations` says.
    #[must_use]
    pub fn with_activations(self, activations: Activations) -> Self {
        Self {
            activations,
            ..self
        }
    }

    /// How far [`linear`](Tensor::linear) may round activations.
    pub fn activations(&self) -> Activations {
        self.activations
    }

    /// The bytes, as a `u8` tensor of `[rows, bytes a row]`.
    pub fn packed(&self) -> &Tensor {
        &self.packed
    }

    /// The format of the blocks.
    pub fn format(&self) -> QuantFormat {
        self.format
    }

    /// `[rows, columns]` when unpacked.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The same matrix on `device`.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        Ok(Self {
            packed: self.packed.to_device(device)?,
            ..*self
        })
    }

    /// The matrix in `f32`.
    pub fn dequantize(&self) -> Result<Tensor> {
        self.packed.run(
            QuantizedOp::Dequantize {
                format: self.format,
            },
            &[],
        )
    }

    /// `x` of `[..., rows]` times this matrix: the other way round from [`linear`](Tensor::linear).
    pub fn left_multiply(&self, x: &Tensor) -> Result<Tensor> {
        let op = QuantizedOp::Matmul {
            format: self.format,
        };
        require_float("matmul", x)?;
        x.cast(DType::F32)?
            .run(op, &[&self.packed])?
            .cast(x.dtype())
    }
}

fn require_float(op: &str, x: &Tensor) -> Result<()> {
    let dtype = x.dtype();
    require!(dtype.is_float(), op, "expected a float dtype, got {dtype}");
    Ok(())
}

impl Weight for QuantizedTensor {
    fn project(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        require_float("linear", x)?;
        let widened = |bias: &Tensor| {
            let rows = self.shape[0];
            let fits = bias.shape() == [rows] && bias.dtype().is_float();
            require!(
                fits,
                "linear",
                "the bias must be {rows} floats, got {bias:?}"
            );
            bias.cast(DType::F32)
        };
        let bias = bias.map(widened).transpose()?;
        let (format, activations) = (self.format, self.activations);
        if x.dtype().is_half() {
            let op = QuantizedOp::HalfLinear {
                format,
                activations,
            };
            return match &bias {
                Some(bias) => x.run(op, &[&self.packed, bias]),
                None => x.run(op, &[&self.packed]),
            };
        }
        let op = QuantizedOp::Linear {
            format,
            activations,
        };
        let mut product = x.cast(DType::F32)?.run(op, &[&self.packed])?;
        if let Some(bias) = &bias {
            product.add_assign(bias)?;
        }
        product.cast(x.dtype())
    }

    fn look_up(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        self.packed
            .run(
                QuantizedOp::Embedding {
                    format: self.format,
                },
                &[ids],
            )?
            .cast(dtype)
    }
}

impl Quantize<QuantizedTensor> for QuantFormat {
    fn quantize(&self, tensor: &Tensor, device: &Device) -> Result<QuantizedTensor> {
        require_float("quantize", tensor)?;
        let packed = tensor
            .cast(DType::F32)?
            .run(QuantizedOp::Quantize { format: *self }, &[])?;
        QuantizedTensor::from_packed(packed.to_device(device)?, *self)
    }
}

impl Dequantize<QuantizedTensor> for QuantFormat {
    fn dequantize(&self, quantized: &QuantizedTensor, device: &Device) -> Result<Tensor> {
        require!(
            quantized.format == *self,
            "dequantize",
            "expected {self}, got {}",
            quantized.format
        );
        quantized.to_device(device)?.dequantize()
    }
}
