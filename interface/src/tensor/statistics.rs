//! Norms and losses: an elementwise step, and a reduction.

use serde::{Deserialize, Serialize};

use super::Tensor;
use crate::error::require;
use crate::{Dim, Result};

/// How the losses of the elements become one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LossReduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Their sum over the size of dim 0.
    BatchMean,
    /// They stay apart.
    None,
}

impl LossReduction {
    /// Reduces the losses of the elements.
    pub fn apply(self, losses: &Tensor) -> Result<Tensor> {
        match self {
            Self::Mean => losses.mean_all(),
            Self::Sum => losses.sum_all(),
            Self::BatchMean => losses.sum_all()?.div(*losses.shape().first().unwrap_or(&1)),
            Self::None => Ok(losses.clone()),
        }
    }
}

/// Spreads and norms. No `dims` means all of them.
impl Tensor {
    /// The standard deviation: the square root of [`var`](Self::var).
    pub fn std<D: Dim>(
        &self,
        dims: impl AsRef<[D]>,
        keepdim: bool,
        correction: usize,
    ) -> Result<Self> {
        Self::in_accumulator("std", [self], |[x]| {
            x.var(dims, keepdim, correction)?
                .apart_from_zero(0.0, Self::sqrt)
        })
    }

    /// `sum(|x|^ord)^(1 / ord)`. An `ord` of 0 counts what is not zero, and an infinite one gives
    /// the largest or the least magnitude.
    #[doc(alias = "norm")]
    pub fn vector_norm<D: Dim>(
        &self,
        ord: f64,
        dims: impl AsRef<[D]>,
        keepdim: bool,
    ) -> Result<Self> {
        require!(!ord.is_nan(), "vector_norm", "the order is NaN");
        let at_zero = if ord < 0.0 { f64::INFINITY } else { 0.0 };
        Self::in_accumulator("vector_norm", [self], |[x]| match ord {
            f64::INFINITY => x.abs()?.amax(dims, keepdim),
            f64::NEG_INFINITY => x.abs()?.amin(dims, keepdim),
            0.0 => x.ne(0)?.cast(x.dtype())?.sum(dims, keepdim),
            1.0 => x.abs()?.sum(dims, keepdim),
            2.0 => x
                .mul(x)?
                .sum(dims, keepdim)?
                .apart_from_zero(0.0, Self::sqrt),
            _ => x
                .apart_from_zero(at_zero, |x| x.abs()?.pow(ord))?
                .sum(dims, keepdim)?
                .apart_from_zero(at_zero, |sum| sum.pow(1.0 / ord)),
        })
    }
}

/// Losses of these predictions. The target broadcasts with them.
impl Tensor {
    /// `(x - target)²`.
    pub fn mse_loss(&self, target: &Self, reduction: LossReduction) -> Result<Self> {
        Self::in_accumulator("mse_loss", [self, target], |[x, target]| {
            let error = x.sub(target)?;
            reduction.apply(&error.mul(&error)?)
        })
    }

    /// Half the squared error up to `delta`, and from there a straight line.
    pub fn huber_loss(&self, target: &Self, delta: f64, reduction: LossReduction) -> Result<Self> {
        let is_valid = delta.is_finite() && delta > 0.0;
        require!(
            is_valid,
            "huber_loss",
            "delta must be finite and above 0, got {delta}"
        );
        Self::in_accumulator("huber_loss", [self, target], |[x, target]| {
            let error = x.sub(target)?;
            let limited = error.clamp(-delta, delta)?;
            reduction.apply(&limited.mul(&error.sub(&limited.mul(0.5)?)?)?)
        })
    }

    /// The cross-entropy of the probabilities `target`, and the sigmoid of these logits.
    pub fn binary_cross_entropy_with_logits(
        &self,
        target: &Self,
        reduction: LossReduction,
    ) -> Result<Self> {
        Self::in_accumulator(
            "binary_cross_entropy_with_logits",
            [self, target],
            |[x, target]| {
                let negative = x.neg()?.logsigmoid()?.mul(&target.sub(1)?)?;
                reduction.apply(&negative.sub(&x.logsigmoid()?.mul(target)?)?)
            },
        )
    }

    /// `target * (log(target) - x)`, for log-probabilities `x`. [`LossReduction::BatchMean`] gives the
    /// mean divergence of the rows.
    pub fn kl_div(&self, target: &Self, reduction: LossReduction) -> Result<Self> {
        Self::in_accumulator("kl_div", [self, target], |[x, target]| {
            reduction.apply(
                &target
                    .apart_from_zero(0.0, Self::log)?
                    .sub(x)?
                    .mul(target)?,
            )
        })
    }
}
