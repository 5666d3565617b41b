//! Batch norm by the batch's own statistics, as a layer norm with a row for each channel.

use alloc::vec;
use alloc::vec::Vec;

use crate::op::BackwardOp;
use crate::op::steps::widen;
use crate::{Result, Tensor};

fn by_channel(x: &Tensor) -> Result<Tensor> {
    widen(x)?.transpose(0, 1)?.flatten(1, -1)
}

fn shaped_like(rows: &Tensor, x: &Tensor) -> Result<Tensor> {
    let swapped = x.transpose(0, 1)?;
    rows.reshape(swapped.shape())?.transpose(0, 1)?.contiguous()
}

pub(super) fn normalize(inputs: &[Tensor], eps: f64) -> Result<Vec<Tensor>> {
    let rows = by_channel(&inputs[0])?;
    let mut normal = rows.layer_norm(None, None, eps)?;
    normal.mul_assign(&widen(&inputs[1])?.unsqueeze(1)?)?;
    normal.add_assign(&widen(&inputs[2])?.unsqueeze(1)?)?;
    Ok(vec![
        shaped_like(&normal, &inputs[0])?,
        rows.mean([1], false)?,
        rows.var([1], false, 0)?,
    ])
}

pub(in crate::op) fn gradients(inputs: &[Tensor], eps: f64) -> Result<Vec<Tensor>> {
    let (x, g) = (by_channel(&inputs[0])?, by_channel(&inputs[1])?);
    let mut by_x = x.run(BackwardOp::LayerNorm { eps }, &[&g])?;
    by_x.mul_assign(&widen(&inputs[2])?.unsqueeze(1)?)?;
    Ok(vec![
        shaped_like(&by_x, &inputs[0])?,
        x.layer_norm(None, None, eps)?.mul(&g)?.sum([1], false)?,
        g.sum([1], false)?,
    ])
}
