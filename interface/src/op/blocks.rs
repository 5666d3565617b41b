//! Packing and unpacking blocks, with integer ops.

use super::index;
use crate::quant::{IQ4_LEVELS, MXFP4_LEVELS, NF4_LEVELS, QuantFormat};
use crate::{DType, Result, Tensor};

/// Packed blocks, one a row.
struct Blocks(Tensor);

impl Blocks {
    fn bytes(&self, start: usize, len: usize) -> Result<Tensor> {
        self.0.narrow(1, start, len)?.cast(DType::I32)
    }

    fn signed_bytes(&self, start: usize, len: usize) -> Result<Tensor> {
        self.bytes(start, len)?.bitwise_xor(128)?.sub(128)
    }

    fn float(&self, start: usize, dtype: DType) -> Result<Tensor> {
        self.0
            .narrow(1, start, dtype.size())?
            .bitcast(dtype)?
            .cast(DType::F32)
    }

    /// Splits `len` bytes into fields of `bits`. Each run of `run` bytes gives its lowest fields
    /// first, then its next lowest, and so on.
    fn fields(&self, start: usize, len: usize, run: usize, bits: i32) -> Result<Tensor> {
        let shifts = Tensor::arange(0, 8, bits, DType::I32, self.0.device())?.unsqueeze(1)?;
        let runs = self
            .bytes(start, len)?
            .reshape([-1, (len / run) as i64, 1, run as i64])?;
        runs.bitwise_right_shift(&shifts)?
            .bitwise_and((1 << bits) - 1)?
            .flatten(1, 3)
    }

    /// The six-bit scales and offsets of the eight runs of a `Q4_K` or `Q5_K` block.
    fn six_bit_pairs(&self) -> Result<[Tensor; 2]> {
        let low = self.bytes(12, 4)?;
        let eight = |start, low: Tensor| {
            let first = self.bytes(start, 4)?;
            Tensor::cat(
                &[
                    first.bitwise_and(63)?,
                    with_high_bits(&low, &first.bitwise_right_shift(6)?)?,
                ],
                1,
            )
        };
        Ok([
            eight(4, low.bitwise_and(15)?)?,
            eight(8, low.bitwise_right_shift(4)?)?,
        ])
    }
}

fn with_high_bits(nibbles: &Tensor, high: &Tensor) -> Result<Tensor> {
    nibbles.bitwise_or(&high.bitwise_left_shift(4)?)
}

/// The entry of `levels` for each of `codes`.
fn looked_up(codes: &Tensor, levels: [f32; 16]) -> Result<Tensor> {
    let levels = Tensor::from_vec(levels.into(), [16], codes.device())?;
    index::select("dequantize", &levels, 0, codes)?.reshape(codes.shape())
}

/// Splits each block of `codes` into a run for each of its `scales`, and multiplies.
fn scaled(codes: &Tensor, scales: &Tensor) -> Result<Tensor> {
    let runs =
        codes
            .cast(DType::F32)?
            .reshape([codes.size(0)? as i64, scales.size(1)? as i64, -1])?;
    runs.mul(&scales.unsqueeze(2)?)
}

/// The weights of each block, as `[blocks, runs, weights a run]`.
pub(super) fn unpack(packed: &Tensor, format: QuantFormat) -> Result<Tensor> {
    let blocks = Blocks(packed.reshape([-1, format.block_bytes() as i64])?);
    let half = |start| blocks.float(start, DType::F16);
    let times_half = |factors: Tensor, start| factors.cast(DType::F32)?.mul(&half(start)?);
    let nibbles = |start| blocks.fields(start, 16, 16, 4);
    let five_bits = |start| with_high_bits(&nibbles(start + 4)?, &blocks.fields(start, 4, 1, 1)?);
    let with_offset = |codes: Tensor| scaled(&codes, &half(0)?)?.add(&half(2)?.unsqueeze(2)?);
    let with_run_offsets = |codes: Tensor| {
        let [scales, offsets] = blocks.six_bit_pairs()?;
        scaled(&codes, &times_half(scales, 0)?)?.sub(&times_half(offsets, 2)?.unsqueeze(2)?)
    };
    let iq4 = |codes: Tensor| looked_up(&codes, IQ4_LEVELS.map(f32::from));
    match format {
        QuantFormat::Q8_0 => scaled(&blocks.signed_bytes(2, 32)?, &half(0)?),
        QuantFormat::Q4_0 => scaled(&nibbles(2)?.sub(8)?, &half(0)?),
        QuantFormat::Q4_1 => with_offset(nibbles(4)?),
        QuantFormat::Q5_0 => scaled(&five_bits(2)?.sub(16)?, &half(0)?),
        QuantFormat::Q5_1 => with_offset(five_bits(4)?),
        QuantFormat::Q4_K => with_run_offsets(blocks.fields(16, 128, 32, 4)?),
        QuantFormat::Q5_K => with_run_offsets(with_high_bits(
            &blocks.fields(48, 128, 32, 4)?,
            &blocks.fields(16, 32, 32, 1)?,
        )?),
        QuantFormat::Q6_K => {
            let codes = with_high_bits(
                &blocks.fields(0, 128, 64, 4)?,
                &blocks.fields(128, 64, 32, 2)?,
            )?;
            scaled(
                &codes.sub(32)?,
                &times_half(blocks.signed_bytes(192, 16)?, 208)?,
            )
        }
        QuantFormat::Nf4 => {
            let bytes = blocks.bytes(4, 32)?;
            let codes = Tensor::stack(&[bytes.bitwise_right_shift(4)?, bytes.bitwise_and(15)?], 2)?;
            scaled(
                &looked_up(&codes.reshape([-1, 64])?, NF4_LEVELS)?,
                &blocks.float(0, DType::F32)?,
            )
        }
        QuantFormat::Q2_K => {
            let pairs = blocks.bytes(0, 16)?;
            let offsets = times_half(pairs.bitwise_right_shift(4)?, 82)?.unsqueeze(2)?;
            let scales = times_half(pairs.bitwise_and(15)?, 80)?;
            scaled(&blocks.fields(16, 64, 32, 2)?, &scales)?.sub(&offsets)
        }
        QuantFormat::Q3_K => {
            let high = blocks.fields(0, 32, 32, 1)?.bitwise_left_shift(2)?;
            let codes = blocks.fields(32, 64, 32, 2)?.bitwise_or(&high)?;
            let scales =
                with_high_bits(&blocks.fields(96, 8, 8, 4)?, &blocks.fields(104, 4, 4, 2)?)?;
            scaled(&codes.sub(4)?, &times_half(scales.sub(32)?, 108)?)
        }
        QuantFormat::IQ4_NL => scaled(&iq4(nibbles(2)?)?, &half(0)?),
        QuantFormat::IQ4_XS => {
            let scales = with_high_bits(&blocks.fields(4, 4, 1, 4)?, &blocks.fields(2, 2, 1, 2)?)?;
            scaled(
                &iq4(blocks.fields(8, 128, 16, 4)?)?,
                &times_half(scales.sub(32)?, 0)?,
            )
        }
        QuantFormat::MXFP4 => {
            // The scale may be subnormal, so it is applied as two factors that are not.
            let factor = |exponent: &Tensor| {
                exponent
                    .add(63)?
                    .bitwise_left_shift(23)?
                    .bitcast(DType::F32)
            };
            let exponent = blocks.bytes(0, 1)?;
            let first = exponent.bitwise_right_shift(1)?;
            let levels = looked_up(&nibbles(1)?, MXFP4_LEVELS.map(f32::from))?;
            scaled(
                &levels.mul(&factor(&first)?)?,
                &factor(&exponent.sub(&first)?)?,
            )
        }
    }
}

/// The bytes of each block. Each step is the format's own, in `f32`, so that the bytes match.
pub(super) fn pack(x: &Tensor, format: QuantFormat) -> Result<Tensor> {
    let x = x.detach()?.reshape([-1, format.block_len() as i64])?;
    let relative_to = |scale: &Tensor| x.mul(&scale.reciprocal()?.masked_fill(&scale.eq(0)?, 0)?);
    let (scale, codes) = match format {
        QuantFormat::Q8_0 => {
            let scale = x.abs()?.amax([1], true)?.div(127)?;
            let exact = relative_to(&scale)?;
            // Ties round away from zero.
            let whole = exact.trunc()?;
            let rounded = whole.add(&exact.sub(&whole)?.mul(2)?.trunc()?)?;
            (scale.cast(DType::F16)?, rounded.cast(DType::I32)?)
        }
        QuantFormat::Q4_0 => {
            let extreme = x.gather(1, &x.abs()?.argmax(1, true)?)?;
            // The format starts its search from +0, so a block of -0 has that as its extreme.
            let scale = extreme.masked_fill(&extreme.eq(0)?, 0)?.mul(-0.125)?;
            let codes = relative_to(&scale)?
                .add(8.5)?
                .cast(DType::I32)?
                .clamp(0, 15)?;
            (
                scale.cast(DType::F16)?,
                with_high_bits(&codes.narrow(1, 0, 16)?, &codes.narrow(1, 16, 16)?)?,
            )
        }
        // Validation lets no other format through.
        _ => {
            let scale = x.abs()?.amax([1], true)?;
            let exact = relative_to(&scale)?;
            let mut codes = Tensor::zeros(x.shape(), DType::I32, x.device())?;
            for pair in NF4_LEVELS.windows(2) {
                codes.add_assign(&exact.gt(pair[0].midpoint(pair[1]))?.cast(DType::I32)?)?;
            }
            (
                scale,
                with_high_bits(&codes.slice(1, 1.., 2)?, &codes.slice(1, .., 2)?)?,
            )
        }
    };
    Tensor::cat(&[scale.bitcast(DType::U8)?, codes.cast(DType::U8)?], 1)
}
