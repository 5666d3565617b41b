//! Ops on packed weights. Products decompose through the unpacked rows.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::blocks::{pack, unpack};
use super::broadcast::Broadcast;
use super::check::Check;
use super::index;
use super::index::rows_of;
use super::product::projected;
use super::steps::{as_rows, join, widen};
use crate::backend::Operand;
use crate::error::require;
use crate::quant::QuantFormat;
use crate::{DType, Result, Spec, Tensor};

/// Ops on a packed matrix: a `u8` tensor of `[rows, bytes a row]`, each row whole blocks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum QuantizedOp {
    /// `(x)`: packs an `f32` matrix.
    Quantize { format: QuantFormat },
    /// `(packed)`: the `f32` matrix.
    Dequantize { format: QuantFormat },
    /// `(x, packed)`: `f32` `[..., columns]` times the matrix's transpose.
    Linear {
        format: QuantFormat,
        activations: Activations,
    },
    /// `(x, packed)`: `f32` `[..., rows]` times the matrix itself, as the gradient of `Linear` is.
    Matmul { format: QuantFormat },
    /// `(packed, ids)`: rows of the matrix, in `f32`.
    Embedding { format: QuantFormat },
    /// `(x, packed, bias?)`: as `Linear`, for an `x` and a result of `f16` or `bf16`. The bias is
    /// `f32`, and is added before the one rounding.
    HalfLinear {
        format: QuantFormat,
        activations: Activations,
    },
}

/// How far a packed product may round its activations. A backend is always free to be exact.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Activations {
    /// They keep every bit.
    #[default]
    Exact,
    /// Each run of 32 may be rounded to 8-bit integers under one scale, for an integer dot product.
    /// An activation then moves by at most 1/254 of the largest magnitude in its run. A backend
    /// may instead round in any way that moves no term of a sum further than that would.
    Int8,
}

pub(super) fn name(op: &QuantizedOp) -> &'static str {
    match op {
        QuantizedOp::Quantize { .. } => "quantize",
        QuantizedOp::Dequantize { .. } => "dequantize",
        QuantizedOp::Linear { .. } | QuantizedOp::HalfLinear { .. } => "linear",
        QuantizedOp::Matmul { .. } => "matmul",
        QuantizedOp::Embedding { .. } => "embedding",
    }
}

pub(super) fn infer(op: &QuantizedOp, check: Check<'_>) -> Result<Spec> {
    let is_f32 = |x: &Operand| {
        require!(
            x.dtype() == DType::F32,
            check.op,
            "expected f32, got {}",
            x.dtype()
        );
        Ok(())
    };
    let unpacked = |packed: &Operand, format: QuantFormat| format.unpacked_shape(check.op, packed);
    match *op {
        QuantizedOp::Quantize { format } => {
            let [x] = check.operands()?;
            is_f32(x)?;
            require!(
                format.can_quantize(),
                check.op,
                "{format} can be read but not written"
            );
            let [rows, columns] = check.ranked("the weight", x)?;
            Ok(Spec::new(
                [rows, format.row_bytes(check.op, columns)?],
                DType::U8,
            ))
        }
        QuantizedOp::Dequantize { format } => Ok(Spec::new(
            unpacked(&check.operands::<1>()?[0], format)?,
            DType::F32,
        )),
        QuantizedOp::Linear { format, .. } | QuantizedOp::Matmul { format } => {
            let [x, packed] = check.operands()?;
            is_f32(x)?;
            let [rows, columns] = unpacked(packed, format)?;
            match op {
                QuantizedOp::Linear { .. } => projected(check, x, columns, rows),
                _ => projected(check, x, rows, columns),
            }
        }
        QuantizedOp::HalfLinear { format, .. } => {
            let ([x, packed], bias) = check.operands_and_option()?;
            require!(
                x.dtype().is_half(),
                check.op,
                "expected f16 or bf16, got {}",
                x.dtype()
            );
            let [rows, columns] = unpacked(packed, format)?;
            if let Some(bias) = bias {
                is_f32(bias)?;
                check.shaped("the bias", bias, &[rows])?;
            }
            projected(check, x, columns, rows)
        }
        QuantizedOp::Embedding { format } => {
            let [packed, ids] = check.operands()?;
            rows_of(check, unpacked(packed, format)?, ids, DType::F32)
        }
    }
}

pub(super) fn broadcast(op: &QuantizedOp, _call: &mut Broadcast<'_>) {
    match op {
        QuantizedOp::Quantize { .. }
        | QuantizedOp::Dequantize { .. }
        | QuantizedOp::Linear { .. }
        | QuantizedOp::Matmul { .. }
        | QuantizedOp::Embedding { .. }
        | QuantizedOp::HalfLinear { .. } => {}
    }
}

pub(super) fn decompose(op: &QuantizedOp, inputs: &[Tensor], output: &Spec) -> Result<Tensor> {
    let first = &inputs[0];
    let is_empty = output.numel() == 0 || inputs.iter().any(|input| input.numel() == 0);
    let unpacked = |packed: &Tensor, format| packed.run(QuantizedOp::Dequantize { format }, &[]);
    let result = match *op {
        QuantizedOp::HalfLinear {
            format,
            activations,
        } => {
            let wide = QuantizedOp::Linear {
                format,
                activations,
            };
            let mut product = widen(first)?.run(wide, &[&inputs[1]])?;
            if let Some(bias) = inputs.get(2) {
                product.add_assign(bias)?;
            }
            product
        }
        _ if is_empty => Tensor::zeros(output.shape(), output.dtype(), first.device())?,
        QuantizedOp::Quantize { format } => join(
            by_bands(first, first.size(1)?, |_, band| pack(band, format))?,
            0,
        )?,
        QuantizedOp::Dequantize { format } => join(
            by_bands(first, output.shape()[1], |_, band| unpack(band, format))?,
            0,
        )?,
        QuantizedOp::Embedding { format } => {
            unpacked(&index::select("embedding", first, 0, &inputs[1])?, format)?
        }
        QuantizedOp::Linear { format, .. } => {
            let x = as_rows(first)?;
            join(
                by_bands(&inputs[1], x.size(1)?, |_, band| {
                    x.linear(&unpacked(band, format)?, None)
                })?,
                1,
            )?
        }
        QuantizedOp::Matmul { format } => {
            let x = as_rows(first)?;
            let columns = output.shape()[first.rank() - 1];
            let mut total = Tensor::zeros([x.size(0)?, columns], DType::F32, x.device())?;
            by_bands(&inputs[1], columns, |start, band| {
                total.add_assign(
                    &x.narrow(1, start, band.size(0)?)?
                        .matmul(&unpacked(band, format)?)?,
                )
            })?;
            total
        }
    };
    result.reshape(output.shape())
}

/// The most weights that are unpacked at once, so that a product never holds the whole matrix.
const BAND_ELEMENTS: usize = 1 << 21;

/// Calls `work` with the first row and the rows of each band of a matrix of `columns` weights a row.
fn by_bands<T>(
    matrix: &Tensor,
    columns: usize,
    mut work: impl FnMut(usize, &Tensor) -> Result<T>,
) -> Result<Vec<T>> {
    let (rows, band) = (matrix.size(0)?, (BAND_ELEMENTS / columns).max(1));
    (0..rows)
        .step_by(band)
        .map(|start| work(start, &matrix.narrow(0, start, band.min(rows - start))?))
        .collect()
}
