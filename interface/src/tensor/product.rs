//! Matrix products, and the weights that they take.

use super::Tensor;
use crate::op::{IndexOp, Precision, Primitive, ProductOp};
use crate::{DType, Result};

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
