//! Matrix products, and the weights that they take.
#![allow(missing_docs, reason = "each variant documents its fields")]

use serde::{Deserialize, Serialize};

use super::broadcast::Broadcast;
use super::check::{Check, Takes};
use super::index::IndexOp;
use super::primitive::{Precision, Primitive};
use super::steps::as_rows;
use crate::backend::Operand;
use crate::error::require;
use crate::shape::with_size;
use crate::{DType, Result, Spec, Tensor};

/// Matrix products.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ProductOp {
    /// `(x, weight, bias?)`: `[..., k]` times the transpose of `[n, k]`, plus `[n]`. The weight
    /// and the bias may be of a narrower float dtype than `x`.
    Linear,
}

pub(super) fn name(op: &ProductOp) -> &'static str {
    match op {
        ProductOp::Linear => "linear",
    }
}

pub(super) fn infer(ProductOp::Linear: &ProductOp, check: Check<'_>) -> Result<Spec> {
    let ([x, weight], bias) = check.operands_and_option()?;
    let dtype = check.dtype(x.dtype(), Takes::Numbers)?;
    for other in [weight].into_iter().chain(bias).map(Operand::dtype) {
        let narrower = other.is_float() && dtype.is_float() && other.size() < dtype.size();
        require!(
            other == dtype || narrower,
            check.op,
            "{other} weights are neither {dtype} nor a narrower float"
        );
    }
    let [outputs, inputs] = check.ranked("the weight", weight)?;
    if let Some(bias) = bias {
        check.shaped("the bias", bias, &[outputs])?;
    }
    projected(check, x, inputs, outputs)
}

/// `x` with its last dim mapped from `inputs` features to `outputs`.
pub(super) fn projected(
    check: Check<'_>,
    x: &Operand,
    inputs: usize,
    outputs: usize,
) -> Result<Spec> {
    let agree = check.last_size(x)? == inputs;
    require!(
        agree,
        check.op,
        "the weight takes {inputs} features, and the input has shape {:?}",
        x.shape()
    );
    Ok(Spec::new(
        with_size(x.shape(), x.rank() - 1, outputs),
        x.dtype(),
    ))
}

pub(super) fn broadcast(op: &ProductOp, _call: &mut Broadcast<'_>) {
    match op {
        ProductOp::Linear => {}
    }
}

pub(super) fn decompose(
    ProductOp::Linear: &ProductOp,
    inputs: &[Tensor],
    output: &Spec,
) -> Result<Tensor> {
    let bias = inputs.get(2);
    // With no bias to add, a half product already rounds once, and need not be widened.
    let dtype = if bias.is_some() {
        output.dtype().accumulator()
    } else {
        output.dtype()
    };
    let mut product =
        as_rows(&inputs[0].cast(dtype)?)?.matmul(&inputs[1].cast(dtype)?.transpose(0, 1)?)?;
    if let Some(bias) = bias {
        product.add_assign(&bias.cast(dtype)?)?;
    }
    product.reshape(output.shape())
}

/// A matrix of `[rows, columns]` in any storage: a [`Tensor`], a
/// [`QuantizedTensor`](crate::quant::QuantizedTensor), or a format of your own.
///
/// Call it through [`Tensor::linear`] and [`Tensor::embedding`].
pub trait Weight {
    /// `x` of `[..., columns]` times this matrix's transpose, plus `bias`, in the dtype of `x`.
    fn project(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor>;

    /// The rows at `ids`, as `dtype`.
    fn look_up(&self, ids: &Tensor, dtype: DType) -> Result<Tensor>;
}

impl Weight for Tensor {
    fn project(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        match bias {
            Some(bias) => x.run(ProductOp::Linear, &[self, bias]),
            None => x.run(ProductOp::Linear, &[self]),
        }
    }

    fn look_up(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        self.run(IndexOp::Embedding { dtype }, &[ids])
    }
}

/// Products.
impl Tensor {
    /// The matrix product. Batch dims broadcast, and a vector counts as one row or one column.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        self.matmul_with(other, Precision::Full)
    }

    /// [`matmul`](Self::matmul), letting the backend round the operands as far as `precision` says.
    pub fn matmul_with(&self, other: &Self, precision: Precision) -> Result<Self> {
        match (self.rank(), other.rank()) {
            (1.., 1) => self
                .matmul_with(&other.unsqueeze(1)?, precision)?
                .squeeze(-1),
            (1, 2..) => self
                .unsqueeze(0)?
                .matmul_with(other, precision)?
                .squeeze(-2),
            _ => self.run(Primitive::Matmul { precision }, &[other]),
        }
    }

    /// This `[..., inputs]` times the transpose of a `weight` of `[outputs, inputs]`, plus `bias`.
    ///
    /// The weight may be a narrower float, or quantized. The result has this tensor's dtype.
    pub fn linear(&self, weight: &(impl Weight + ?Sized), bias: Option<&Self>) -> Result<Self> {
        weight.project(self, bias)
    }

    /// The rows of `weight` at `ids`, as `dtype`, in a tensor of `[ids..., columns]`.
    pub fn embedding(weight: &(impl Weight + ?Sized), ids: &Self, dtype: DType) -> Result<Self> {
        weight.look_up(ids, dtype)
    }
}
