//! Rearranging, through views, gathers and slice writes.

use crate::op::CopyOp;
use crate::shape::with_size;
use crate::{DType, Result, Spec, Tensor};

pub(super) fn run(op: &CopyOp, inputs: &[Tensor], output: &Spec) -> Result<Tensor> {
    let x = &inputs[0];
    let device = x.device();
    match op {
        CopyOp::Flip { dims } => {
            dims.iter()
                .filter(|&&dim| x.shape()[dim] > 1)
                .try_fold(x.clone(), |x, &dim| {
                    let backwards = Tensor::arange(x.shape()[dim] - 1, -1, -1, DType::U32, device)?;
                    x.index_select(dim, &backwards)
                })
        }
        CopyOp::Repeat { repeats } => {
            let mut tiled = x.clone();
            for (dim, &count) in repeats
                .iter()
                .enumerate()
                .rev()
                .filter(|&(_, &count)| count != 1)
            {
                let shape = tiled.shape();
                let (outer, inner) = (shape[..dim].iter().product(), shape[dim..].iter().product());
                let copies = tiled
                    .reshape([outer, 1, inner])?
                    .expand([outer, count, inner])?;
                tiled = copies.reshape(with_size(shape, dim, shape[dim] * count))?;
            }
            Ok(tiled)
        }
        &CopyOp::Cat { dim } => {
            let mut joined = Tensor::zeros(output.shape(), output.dtype(), device)?;
            let mut start = 0;
            for part in inputs {
                joined.slice_assign(part, dim, start)?;
                start += part.shape()[dim];
            }
            Ok(joined)
        }
        CopyOp::Pad { pads, value } => {
            let mut padded = x.clone();
            for (dim, &[before, _]) in pads.iter().enumerate().filter(|&(_, pair)| *pair != [0, 0])
            {
                let shape = with_size(padded.shape(), dim, output.shape()[dim]);
                let mut wider = Tensor::full(shape, *value, x.dtype(), device)?;
                wider.slice_assign(&padded, dim, before)?;
                padded = wider;
            }
            Ok(padded)
        }
        &CopyOp::Tril { diagonal } | &CopyOp::Triu { diagonal } => {
            let (rows, columns) = (x.size(-2)?, x.size(-1)?);
            let diagonals = diagonals(rows, columns, x)?;
            let diagonal = diagonal.clamp(-(rows as i64), columns as i64);
            let outside = if matches!(op, CopyOp::Tril { .. }) {
                diagonals.gt(diagonal)
            } else {
                diagonals.lt(diagonal)
            };
            x.masked_fill(&outside?, 0)
        }
    }
}

/// `column - row` at each position of a matrix, on the device of `like`.
pub(super) fn diagonals(rows: usize, columns: usize, like: &Tensor) -> Result<Tensor> {
    let positions = |len: usize| Tensor::arange(0, len, 1, DType::I32, like.device());
    positions(columns)?.sub(&positions(rows)?.unsqueeze(1)?)
}
