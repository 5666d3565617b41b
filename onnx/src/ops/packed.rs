//! ONNX Runtime's weights of 2, 4 or 8 bits, in blocks with a scale each.

use half::f16;
use tensorjack::quant::{QuantFormat, QuantizedTensor};
use tensorjack::{DType, Result, Tensor};

use super::Lowering::{self, Like};
use super::index::gather;
use super::{plus, product};
use crate::ElementType::U8;
use crate::call::{Call, axis};

/// The weights under one scale in our formats.
const RUN: usize = 32;

pub fn microsoft(name: &str) -> Option<Lowering> {
    Some(match name {
        "MatMulNBits" => Like(0, matmul),
        "GatherBlockQuantized" => Like(2, gather_rows),
        _ => return None,
    })
}

fn bits(n: &Call<'_>) -> Result<usize> {
    let bits = n.count("bits", Some(4))?;
    ensure!(
        [2, 4, 8].contains(&bits),
        "it has {bits} bits, and 2, 4 and 8 are supported"
    );
    Ok(bits)
}

/// A matrix of `[rows, columns]`, on the host.
struct Blocks {
    shape: [usize; 2],
    block: usize,
    bits: usize,
    codes: Vec<u8>,
    scales: Vec<f64>,
    /// One for each scale.
    zeros: Vec<f64>,
}

/// Code `at` of those packed into `bytes`, the lowest bits first.
fn code(bytes: &[u8], bits: usize, at: usize) -> u8 {
    bytes[at * bits / 8] >> (at * bits % 8) & (u8::MAX >> (8 - bits))
}

impl Blocks {
    fn read(n: &Call<'_>, [rows, columns]: [usize; 2]) -> Result<Self> {
        let (block, bits, scales) = (n.count("block_size", None)?, bits(n)?, n.reals(2)?);
        let (across, codes) = (columns.div_ceil(block), U8.download(&n.x(1)?)?);
        let fits = n.kind(1)? == U8
            && scales.len() == rows * across
            && product(&[rows, across, block, bits]) == 8 * codes.len();
        ensure!(
            fits,
            "its weights or scales do not make {rows} rows of {columns} in blocks of {block}"
        );
        let zeros = match n.kind(3) {
            Err(_) => vec![f64::from(1 << (bits - 1)); scales.len()],
            Ok(U8) => {
                let bytes = U8.download(&n.x(3)?)?;
                let row = |row| (0..across).map(move |at| f64::from(code(row, bits, at)));
                bytes
                    .chunks_exact((across * bits).div_ceil(8))
                    .flat_map(row)
                    .collect()
            }
            Ok(_) => n.reals(3)?,
        };
        ensure!(
            zeros.len() == scales.len(),
            "it has {} zero points for {} scales",
            zeros.len(),
            scales.len()
        );
        Ok(Self {
            shape: [rows, columns],
            block,
            bits,
            codes,
            scales,
            zeros,
        })
    }

    /// The block of a weight, and the weight in units of its scale.
    fn steps(&self, row: usize, column: usize) -> (usize, f64) {
        let block = row * self.shape[1].div_ceil(self.block) + column / self.block;
        (
            block,
            f64::from(code(
                &self.codes,
                self.bits,
                block * self.block + column % self.block,
            )) - self.zeros[block],
        )
    }

    /// The format of ours that holds the same numbers, if there is one. Their scales are `f16`.
    fn format(&self) -> Option<QuantFormat> {
        let slack = self.scales.iter().fold(0.0, |most, it| it.abs().max(most)) * 1e-6;
        let is_half = |&scale: &f64| (f16::from_f64(scale).to_f64() - scale).abs() <= slack;
        let are_all = |zero: f64| self.zeros.iter().all(|&it| it == zero);
        let are_codes = self
            .zeros
            .iter()
            .all(|it| (0.0..16.0).contains(it) && it.fract() == 0.0);
        match self.bits {
            _ if !self.block.is_multiple_of(RUN)
                || !self.shape[1].is_multiple_of(RUN)
                || !self.scales.iter().all(is_half) =>
            {
                None
            }
            4 if are_all(8.0) => Some(QuantFormat::Q4_0),
            8 => are_all(128.0).then_some(QuantFormat::Q8_0),
            _ => are_codes.then_some(QuantFormat::Q8_0),
        }
    }

    /// The bytes of [`format`](Self::format) a row at a time, or else the weights in `f32`.
    fn upload(&self, n: &Call<'_>) -> Result<Tensor> {
        let [rows, columns] = self.shape;
        let runs = |step| {
            (0..rows)
                .flat_map(move |row| (0..columns).step_by(step).map(move |column| (row, column)))
        };
        let Some(format) = self
            .format()
            .filter(|_| n.device.stores_dtype(DType::U8) && n.device.stores_dtype(DType::F16))
        else {
            let weights = runs(1)
                .map(|(row, column)| self.steps(row, column))
                .map(|(block, steps)| (steps * self.scales[block]) as f32);
            return Tensor::from_vec(weights.collect(), self.shape, n.device);
        };
        let mut bytes = Vec::new();
        for (row, first) in runs(RUN) {
            let steps = |at: usize| self.steps(row, first + at).1 as i8;
            bytes.extend(f16::from_f64(self.scales[self.steps(row, first).0]).to_le_bytes());
            match format {
                QuantFormat::Q4_0 => bytes.extend(
                    (0..RUN / 2)
                        .map(|at| (steps(at) + 8) as u8 | ((steps(at + RUN / 2) + 8) as u8) << 4),
                ),
                _ => bytes.extend((0..RUN).map(|at| steps(at) as u8)),
            }
        }
        Ok(
            QuantizedTensor::from_bytes(bytes, self.shape, format, n.device)?
                .packed()
                .clone(),
        )
    }
}

fn matmul(n: &Call<'_>) -> Result<Tensor> {
    ensure!(!n.has(4), "g_idx is not supported");
    let (x, shape) = (
        n.x(0)?.cast(DType::F32)?,
        [n.count("N", None)?, n.count("K", None)?],
    );
    let weight = n.prepared(&[1, 2, 3], || Blocks::read(n, shape)?.upload(n))?;
    let y = match weight.dtype() {
        DType::F32 => x.linear(&weight, None),
        _ => {
            let is_q4 = weight.size(1)? == shape[1] / RUN * QuantFormat::Q4_0.block_bytes();
            x.linear(
                &QuantizedTensor::from_packed(
                    weight,
                    if is_q4 {
                        QuantFormat::Q4_0
                    } else {
                        QuantFormat::Q8_0
                    },
                )?,
                None,
            )
        }
    };
    plus(y?, n.optional(5)?)
}

/// Unpacks only the rows that are asked for.
fn gather_rows(n: &Call<'_>) -> Result<Tensor> {
    let (rank, block) = (n.shape(0)?.len(), n.count("block_size", Some(128))?);
    let (picked, blocked) = (
        axis(n.int("gather_axis")?.unwrap_or(0), rank)?,
        axis(n.int("quantize_axis")?.unwrap_or(1), rank)?,
    );
    ensure!(
        blocked + 1 == rank && picked != blocked,
        "only blocks along the last axis, and rows along another, are supported"
    );
    let (is_packed, bits) = (n.kind(0)? == U8, bits(n)?);
    let codes = |place| {
        let rows = gather(n, &n.x(place)?, picked)?.cast(DType::I32)?;
        if !is_packed {
            return rows.cast(DType::F32);
        }
        let shifts = Tensor::arange(0, 8, bits, DType::I32, n.device)?;
        rows.unsqueeze(-1)?
            .bitwise_right_shift(&shifts)?
            .bitwise_and((1 << bits) - 1)?
            .flatten(-2, -1)?
            .cast(DType::F32)
    };
    let rows = codes(0)?;
    let spread = |x: Tensor| {
        x.repeat_interleave(block.min(rows.size(-1)?), -1)?
            .narrow(-1, 0, rows.size(-1)?)
    };
    let steps = match n.has(3) {
        true => rows.sub(&spread(codes(3)?)?),
        false => rows.sub(if is_packed { 1 << (bits - 1) } else { 0 }),
    };
    steps?.mul(&spread(gather(n, &n.x(2)?, picked)?.cast(DType::F32)?)?)
}
