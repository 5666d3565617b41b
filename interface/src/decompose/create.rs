//! Ranges, identity matrices and random numbers.

use core::f64::consts::TAU;

use crate::op::{CreateOp, Primitive};
use crate::{DType, Device, Result, Scalar, Spec, Tensor};

pub(super) fn run(op: &CreateOp, output: &Spec, device: &Device) -> Result<Tensor> {
    let (count, dtype) = (output.numel(), output.dtype());
    let wide = dtype.accumulator();
    let words = |len, seed| Tensor::create(Primitive::RandomBits { len, seed }, device);
    match *op {
        CreateOp::Arange { len: 0, .. } => Tensor::zeros([0], dtype, device),
        CreateOp::Arange {
            start, step, len, ..
        } => Tensor::iota(len, device)?
            .cast(wide)?
            .mul(wrapped(step, dtype))?
            .add(start),
        CreateOp::Eye { n, .. } => {
            let positions = Tensor::iota(n, device)?;
            positions.unsqueeze(1)?.eq(&positions)
        }
        CreateOp::Rand { seed, .. } => {
            // No more bits than the dtype holds, so that nothing rounds up to 1.
            let bits = match dtype {
                DType::F16 => 11,
                DType::BF16 => 8,
                DType::F64 => 32,
                _ => 24,
            };
            top_bits(&words(count, seed)?, bits, wide)?.reshape(output.shape())
        }
        CreateOp::Randn { seed, .. } => {
            // Box and Muller's transform. The first number is moved into (0, 1], where log is finite.
            let pairs = top_bits(&words(2 * count, seed)?, 24, wide)?;
            let radius = pairs
                .slice(0, .., 2)?
                .add(1.0 / f64::from(1 << 24))?
                .log()?
                .mul(-2.0)?
                .sqrt()?;
            radius
                .mul(&pairs.slice(0, 1.., 2)?.mul(TAU)?.cos()?)?
                .reshape(output.shape())
        }
    }
}

/// The top `bits` of each word, as a fraction in `[0, 1)`.
fn top_bits(words: &Tensor, bits: u32, dtype: DType) -> Result<Tensor> {
    words
        .bitwise_right_shift(32 - bits)?
        .cast(dtype)?
        .mul(1.0 / (1_u64 << bits) as f64)
}

/// A step that an integer dtype holds and that, with wrapping, reaches the same values.
fn wrapped(step: Scalar, dtype: DType) -> Scalar {
    match dtype {
        DType::U8 => (step.to_i64() as u8).into(),
        DType::U32 => (step.to_i64() as u32).into(),
        DType::I32 => (step.to_i64() as i32).into(),
        _ => step,
    }
}
