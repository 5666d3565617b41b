//! Losses.

use tensorjack::{Result, Tensor};

use super::Lowering::{self, Like, Many};
use super::wide;
use crate::call::Call;

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "NegativeLogLikelihoodLoss" => Like(0, |n| likelihood(n, &wide(&n.x(0)?)?)),
        "SoftmaxCrossEntropyLoss" => Many(|n| {
            let logs = wide(&n.x(0)?)?.log_softmax(1)?;
            n.like(0, [likelihood(n, &logs)?, logs])
        }),
        _ => return None,
    })
}

fn likelihood(n: &Call<'_>, logs: &Tensor) -> Result<Tensor> {
    let given = n.x(1)?;
    let is_ignored = n
        .int("ignore_index")?
        .map_or_else(|| given.ne(&given), |class| given.eq(class))?;
    let classes = given.masked_fill(&is_ignored, 0)?;
    let weights = match n.optional(2)? {
        Some(weights) => weights
            .cast(logs.dtype())?
            .index_select(0, &classes.reshape([classes.numel()])?)?
            .reshape(classes.shape())?,
        None => Tensor::ones(classes.shape(), logs.dtype(), n.device)?,
    };
    let losses = logs
        .gather(1, &classes.unsqueeze(1)?)?
        .squeeze(1)?
        .neg()?
        .mul(&weights)?
        .masked_fill(&is_ignored, 0)?;
    match n.choice(
        "reduction",
        &[("mean", Some(true)), ("sum", Some(false)), ("none", None)],
    )? {
        Some(true) => losses
            .sum_all()?
            .div(&weights.masked_fill(&is_ignored, 0)?.sum_all()?),
        Some(false) => losses.sum_all(),
        None => Ok(losses),
    }
}
