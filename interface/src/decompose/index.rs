//! Ops on whole rows, as gathers and scatters with a broadcast index.

use super::along_dim;
use crate::op::{IndexOp, ScatterMode};
use crate::shape::with_size;
use crate::{Result, Spec, Tensor};

pub(super) fn run(op: &IndexOp, inputs: &[Tensor], output: &Spec) -> Result<Tensor> {
    let (x, index) = (&inputs[0], &inputs[1]);
    match *op {
        IndexOp::Embedding { .. } => select("embedding", x, 0, index)?.reshape(output.shape()),
        IndexOp::IndexSelect { dim } => select("index_select", x, dim, index),
        IndexOp::IndexAdd { dim } => x.scatter_with(
            "index_add",
            ScatterMode::Add,
            dim,
            &spread(index, x, dim)?,
            &inputs[2],
        ),
    }
}

/// The slices of `x` along `dim` at each element of `index`.
pub(super) fn select(
    origin: &'static str,
    x: &Tensor,
    dim: usize,
    index: &Tensor,
) -> Result<Tensor> {
    x.gather_for(origin, dim, &spread(index, x, dim)?)
}

fn spread(index: &Tensor, x: &Tensor, dim: usize) -> Result<Tensor> {
    along_dim(index, dim, x.rank())?.expand(with_size(x.shape(), dim, index.numel()))
}
