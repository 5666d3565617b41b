//! Cross-entropy with class weights, label smoothing and soft targets.

use tensorjack::{CoreError, LossReduction, Result, Tensor};

use crate::settings::check_share;

/// PyTorch's `CrossEntropyLoss`. With no settings, [`Tensor::cross_entropy`] gives the same in less memory.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct CrossEntropy {
    class_weights: Option<Tensor>,
    smoothing: f64,
    ignore_index: Option<i64>,
    reduction: LossReduction,
}

impl CrossEntropy {
    /// The plain mean, with no target ignored.
    pub fn new() -> Self {
        Self::default()
    }

    /// A weight for each class. A mean over indices is then divided by the sum of their weights.
    pub fn with_class_weights(self, weights: Tensor) -> Self {
        Self {
            class_weights: Some(weights),
            ..self
        }
    }

    /// The share of each target that is spread evenly over the classes.
    pub fn with_label_smoothing(self, smoothing: f64) -> Self {
        Self { smoothing, ..self }
    }

    /// The index whose examples do not count.
    pub fn with_ignore_index(self, index: i64) -> Self {
        Self {
            ignore_index: Some(index),
            ..self
        }
    }

    /// How the examples' losses become one.
    pub fn with_reduction(self, reduction: LossReduction) -> Self {
        Self { reduction, ..self }
    }

    /// The loss of `logits`, which are `[batch, classes, ...]`. The target is indices of `[batch, ...]`, or
    /// probabilities in the shape of the logits. The loss of half types is `f32`.
    pub fn forward(&self, logits: &Tensor, target: &Tensor) -> Result<Tensor> {
        self.check(logits, target)?;
        let (classes, dtype) = (logits.size(1)?, logits.dtype().accumulator());
        let last = |x: &Tensor| {
            x.cast(dtype)?.permute(Vec::from_iter(
                (0..x.rank()).filter(|&dim| dim != 1).chain([1]),
            ))
        };
        let weights = match &self.class_weights {
            Some(weights) => weights.cast(dtype)?,
            None => Tensor::ones([classes], dtype, logits.device())?,
        };
        let costs = last(logits)?.log_softmax(-1)?.mul(&weights.neg()?)?;
        let smoothed = |losses: Tensor| match self.smoothing {
            0.0 => Ok(losses),
            share => losses.lerp(&costs.mean([-1], false)?, share),
        };
        if target.dtype().is_float() {
            return self
                .reduction
                .apply(&smoothed(costs.mul(&last(target)?)?.sum([-1], false)?)?);
        }
        let is_ignored = match self.ignore_index {
            Some(index) => target.eq(index)?,
            None => target.ne(target)?,
        };
        let index = target.masked_fill(&is_ignored, 0)?;
        let losses = smoothed(costs.gather(-1, &index.unsqueeze(-1)?)?.squeeze(-1)?)?
            .masked_fill(&is_ignored, 0)?;
        if self.reduction != LossReduction::Mean {
            return self.reduction.apply(&losses);
        }
        let shares = weights
            .index_select(0, &index.flatten(0, -1)?)?
            .reshape(index.shape())?;
        losses
            .sum_all()?
            .div(&shares.masked_fill(&is_ignored, 0)?.sum_all()?)
    }

    fn check(&self, logits: &Tensor, target: &Tensor) -> Result<()> {
        check_share("label smoothing", self.smoothing)?;
        let (shape, given) = (logits.shape(), target.shape());
        let weights = self.class_weights.as_ref().map(Tensor::shape);
        let problem = match shape {
            [] | [_] => format!("expected logits of [batch, classes, ...], got {shape:?}"),
            [_, classes, ..] if weights.is_some_and(|it| it != [*classes]) => format!(
                "expected {classes} class weights, got shape {:?}",
                weights.unwrap_or_default()
            ),
            _ if target.dtype().is_float() && given == shape => return Ok(()),
            [batch, _, rest @ ..]
                if !target.dtype().is_float() && given == [&[*batch], rest].concat() =>
            {
                return Ok(());
            }
            _ => format!(
                "a target of {} {given:?} does not fit logits of {shape:?}",
                target.dtype()
            ),
        };
        Err(CoreError::invalid_argument("cross_entropy", problem))
    }
}
