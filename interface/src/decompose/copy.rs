//! Rearranging, through views, gathers and slice writes.

use crate::op::CopyOp;
use crate::shape::with_size;
use crate::{DType, Device, Result, Spec, Tensor};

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
            let [columns, rows] = aligned_positions(x.size(-2)?, x.size(-1)?, diagonal, device)?;
            let outside = if matches!(op, CopyOp::Tril { .. }) {
                columns.gt(&rows)
            } else {
                columns.lt(&rows)
            };
            x.masked_fill(&outside?, 0)
        }
    }
}

/// The positions of a matrix's columns and of its rows, shifted to be equal on `diagonal`.
pub(super) fn aligned_positions(
    rows: usize,
    columns: usize,
    diagonal: i64,
    device: &Device,
) -> Result<[Tensor; 2]> {
    let diagonal = diagonal.clamp(-(rows as i64), columns as i64);
    // Only one side is shifted, and upward, so that `u32` serves until a position outgrows it.
    let positions = |len: usize, shift: i64| (shift.max(0), shift.max(0) + len as i64);
    let ranges = [positions(columns, -diagonal), positions(rows, diagonal)];
    let dtype = match ranges.iter().all(|&(_, end)| end <= 1 << 32) {
        true => DType::U32,
        false => DType::I64,
    };
    let [columns, rows] = ranges.map(|(start, end)| Tensor::arange(start, end, 1, dtype, device));
    Ok([columns?, rows?.unsqueeze(1)?])
}
