//! Ternary weights, as in BitNet b1.58: each is -1, 0 or 1 times the matrix's mean magnitude.
//!
//! Three traits make the format work with `linear` and `embedding` on every backend. The weights
//! stay on the device at two bits each, and a product unpacks a band of rows at a time.

use tensorjack::{CoreError, DType, Dequantize, Device, Quantize, Result, Tensor, Weight};

const PER_BYTE: usize = 4;
/// The most weights that a product unpacks at once.
const BAND_WEIGHTS: usize = 1 << 20;

/// The scheme: divide by the mean magnitude, then round into -1, 0 and 1.
pub struct AbsMean;

/// A packed matrix.
pub struct Ternary {
    /// `u8` of `[rows, columns / 4]`: each weight plus 1, the first in the lowest bits.
    codes: Tensor,
    /// One `f32`.
    scale: Tensor,
}

fn shifts(device: &Device) -> Result<Tensor> {
    Tensor::arange(0, 8, 2, DType::U8, device)
}

impl Ternary {
    /// The weights in some rows of codes, of any leading shape.
    fn unpack(&self, codes: &Tensor) -> Result<Tensor> {
        let fields = codes
            .unsqueeze(-1)?
            .bitwise_right_shift(&shifts(codes.device())?)?
            .bitwise_and(3)?;
        fields
            .flatten(-2, -1)?
            .cast(DType::F32)?
            .sub(1)?
            .mul(&self.scale)
    }
}

impl Quantize<Ternary> for AbsMean {
    fn quantize(&self, tensor: &Tensor, device: &Device) -> Result<Ternary> {
        let [rows, columns] = tensor.sizes()?;
        if tensor.numel() == 0 || !columns.is_multiple_of(PER_BYTE) {
            let message =
                format!("expected rows that are a multiple of {PER_BYTE}, got {tensor:?}");
            return Err(CoreError::invalid_argument("quantize", message));
        }
        let weights = tensor.to_device(device)?.cast(DType::F32)?;
        let scale = weights.abs()?.mean_all()?.clamp_min(f32::MIN_POSITIVE)?;
        let codes = weights
            .div(&scale)?
            .round()?
            .clamp(-1, 1)?
            .add(1)?
            .cast(DType::U8)?;
        let fields = codes
            .reshape([rows, columns / PER_BYTE, PER_BYTE])?
            .bitwise_left_shift(&shifts(device)?)?;
        Ok(Ternary {
            codes: fields.sum([2], false)?,
            scale,
        })
    }
}

impl Dequantize<Ternary> for AbsMean {
    fn dequantize(&self, quantized: &Ternary, device: &Device) -> Result<Tensor> {
        quantized.unpack(&quantized.codes)?.to_device(device)
    }
}

impl Weight for Ternary {
    fn project(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let [rows, bytes] = self.codes.sizes()?;
        let band = BAND_WEIGHTS.div_ceil(bytes * PER_BYTE);
        let parts = (0..rows).step_by(band).map(|start| {
            let weights = self.unpack(&self.codes.narrow(0, start, band.min(rows - start))?)?;
            x.linear(&weights.cast(x.dtype())?, None)
        });
        let product = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, -1)?;
        bias.map_or(Ok(product.clone()), |bias| product.add(bias))
    }

    fn look_up(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        self.unpack(&Tensor::embedding(&self.codes, ids, DType::U8)?)?
            .cast(dtype)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_pack_to_two_bits_and_work_in_linear_and_embedding() -> Result<()> {
        let device = minimal_backend::device()?;
        // The mean magnitude is 2, so only magnitudes above 1 are kept.
        let values = vec![5.0_f32, -0.75, -1.25, 0.0, -3.0, 1.5, 4.0, 0.5];
        let weight = AbsMean.quantize(&Tensor::from_vec(values, [2, 4], &device)?, &device)?;
        assert_eq!(weight.codes.to_vec::<u8>()?, [0b01_00_01_10, 0b01_10_10_00]);
        let unpacked = AbsMean.dequantize(&weight, &device)?.to_vec::<f32>()?;
        assert_eq!(unpacked, [2.0, 0.0, -2.0, 0.0, -2.0, 2.0, 2.0, 0.0]);

        let x = Tensor::from_vec(vec![1.0_f32, 10.0, 100.0, 1000.0], [1, 4], &device)?;
        let bias = Tensor::from_vec(vec![0.5_f32, 0.25], [2], &device)?;
        assert_eq!(
            x.linear(&weight, Some(&bias))?.to_vec::<f32>()?,
            [-197.5, 218.25]
        );
        let ids = Tensor::from_vec(vec![1_u32], [1], &device)?;
        assert_eq!(
            Tensor::embedding(&weight, &ids, DType::F32)?.to_vec::<f32>()?,
            unpacked[4..]
        );
        Ok(())
    }
}
