//! The fused transformer ops, step by step.

use super::copy::aligned_positions;
use super::reduce::centre;
use super::widen;
use crate::op::TransformerOp;
use crate::{DType, Result, Scalar, Tensor};

pub(super) fn run(op: &TransformerOp, inputs: &[Tensor]) -> Result<Tensor> {
    let x = &widen(&inputs[0])?;
    let mean = |x: &Tensor| x.mean([-1], true);
    let normalize = |x: &Tensor, eps: f64| x.div(&mean(&x.mul(x)?)?.add(eps)?.sqrt()?);
    match *op {
        TransformerOp::Softmax { dim } => {
            let weights = below_peak(x, dim)?.exp()?;
            weights.div(&weights.sum([dim], true)?)
        }
        TransformerOp::LogSoftmax { dim } => {
            let shifted = below_peak(x, dim)?;
            shifted.sub(&shifted.exp()?.sum([dim], true)?.log()?)
        }
        TransformerOp::LayerNorm { eps, weight, bias } => {
            let normal = normalize(&centre(x, mean)?, eps)?;
            affine(
                normal,
                inputs.get(1).filter(|_| weight),
                inputs.last().filter(|_| bias),
            )
        }
        TransformerOp::RmsNorm { eps } => affine(normalize(x, eps)?, inputs.get(1), None),
        TransformerOp::Rope { interleaved } => {
            rope(x, &widen(&inputs[1])?, &widen(&inputs[2])?, interleaved)
        }
        TransformerOp::Attention { causal, scale } => attention(
            x,
            &widen(&inputs[1])?,
            &widen(&inputs[2])?,
            inputs.get(3),
            causal,
            scale,
        ),
        TransformerOp::CrossEntropy { ignore_index } => cross_entropy(x, &inputs[1], ignore_index),
    }
}

/// `x` less its largest element along `dim`, so that `exp` cannot overflow.
fn below_peak(x: &Tensor, dim: usize) -> Result<Tensor> {
    if x.numel() == 0 {
        Ok(x.clone())
    } else {
        x.sub(&x.detach()?.amax([dim], true)?)
    }
}

fn affine(mut x: Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>) -> Result<Tensor> {
    if let Some(weight) = weight {
        x.mul_assign(&widen(weight)?)?;
    }
    if let Some(bias) = bias {
        x.add_assign(&widen(bias)?)?;
    }
    Ok(x)
}

fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor, interleaved: bool) -> Result<Tensor> {
    let half = x.size(-1)? / 2;
    let (a, b) = if interleaved {
        (x.slice(-1, .., 2)?, x.slice(-1, 1.., 2)?)
    } else {
        (x.narrow(-1, 0, half)?, x.narrow(-1, half, half)?)
    };
    let turned = [
        a.mul(cos)?.sub(&b.mul(sin)?)?,
        a.mul(sin)?.add(&b.mul(cos)?)?,
    ];
    if interleaved {
        Tensor::stack(&turned, -1)?.reshape(x.shape())
    } else {
        Tensor::cat(&turned, -1)
    }
}

fn attention(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    causal: bool,
    scale: f64,
) -> Result<Tensor> {
    let [batch, heads, queries, width] = q.sizes()?;
    let [_, key_heads, keys, value_width] = v.sizes()?;
    // The queries that share a key head become rows of one matrix, so keys are never repeated.
    let rows = heads / key_heads.max(1) * queries;
    let scores = q
        .reshape([batch, key_heads, rows, width])?
        .matmul(&k.transpose(2, 3)?)?;
    let mut scores = scores.mul(scale)?.reshape([batch, heads, queries, keys])?;
    if let Some(mask) = mask {
        scores = match mask.dtype() {
            DType::Bool => scores.masked_fill(&mask.logical_not()?, f64::NEG_INFINITY)?,
            _ => scores.add(&widen(mask)?)?,
        };
    }
    if causal && queries > 1 {
        let past = keys as i64 - queries as i64;
        let [key, query] = aligned_positions(queries, keys, past, q.device())?;
        scores = scores.masked_fill(&key.gt(&query)?, f64::NEG_INFINITY)?;
    }
    let blind = scores.eq(f64::NEG_INFINITY)?.all([3], true)?;
    let weights = scores
        .masked_fill(&blind, 0)?
        .softmax(3)?
        .masked_fill(&blind, 0)?;
    weights
        .reshape([batch, key_heads, rows, keys])?
        .matmul(v)?
        .reshape([batch, heads, queries, value_width])
}

/// Which of a loss's targets do not count.
pub(super) fn ignored(target: &Tensor, ignore_index: Option<i64>) -> Result<Tensor> {
    match ignore_index.filter(|&index| Scalar::Int(index).check_fits("", target.dtype()).is_ok()) {
        Some(index) => target.eq(index),
        None => Tensor::zeros(target.shape(), DType::Bool, target.device()),
    }
}

fn cross_entropy(logits: &Tensor, target: &Tensor, ignore_index: Option<i64>) -> Result<Tensor> {
    let target = target.unsqueeze(1)?;
    let ignored = ignored(&target, ignore_index)?;
    let picked =
        logits
            .log_softmax(1)?
            .gather_for("cross_entropy", 1, &target.masked_fill(&ignored, 0)?)?;
    let count = ignored.logical_not()?.cast(logits.dtype())?.sum_all()?;
    picked
        .neg()?
        .masked_fill(&ignored, 0)?
        .sum_all()?
        .div(&count)
}
