//! The fused ops of transformer models.
#![allow(missing_docs, reason = "each variant documents its fields")]

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::broadcast::Broadcast;
use super::check::{Check, Takes};
use super::copy::aligned_positions;
use super::reduction::centre;
use super::steps::widen;
use crate::error::require;
use crate::shape::{broadcasts_to, with_size};
use crate::{DType, Dim, Result, Scalar, Spec, Tensor};

/// The fused ops of transformer models.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TransformerOp {
    /// `(x)`
    Softmax { dim: usize },
    /// `(x)`
    LogSoftmax { dim: usize },
    /// `(x, weight?, bias?)`, over the last dim. The flags say which operands follow `x`.
    LayerNorm { eps: f64, weight: bool, bias: bool },
    /// `(x, weight?)`, over the last dim.
    RmsNorm { eps: f64 },
    /// `(x, cos, sin)`. The tables broadcast to the shape of `x` with the last dim halved.
    Rope { interleaved: bool },
    /// `(q, k, v, mask?)`. The mask broadcasts to `[batch, heads, queries, keys]`, and is `Bool`
    /// (true is seen) or is added to the scaled scores.
    Attention { causal: bool, scale: f64 },
    /// `(logits, target)`: the mean loss of `[rows, classes]` against `[rows]`.
    CrossEntropy { ignore_index: Option<i64> },
}

pub(super) fn name(op: &TransformerOp) -> &'static str {
    match op {
        TransformerOp::Softmax { .. } => "softmax",
        TransformerOp::LogSoftmax { .. } => "log_softmax",
        TransformerOp::LayerNorm { .. } => "layer_norm",
        TransformerOp::RmsNorm { .. } => "rms_norm",
        TransformerOp::Rope { .. } => "rope",
        TransformerOp::Attention { .. } => "attention",
        TransformerOp::CrossEntropy { .. } => "cross_entropy",
    }
}

pub(super) fn infer(transformer: &TransformerOp, check: Check<'_>) -> Result<Spec> {
    let op = check.op;
    match *transformer {
        TransformerOp::Softmax { dim } | TransformerOp::LogSoftmax { dim } => {
            let [x] = check.operands()?;
            check.dtype(x.dtype(), Takes::Floats)?;
            check.size(x, dim)?;
            Ok(x.spec())
        }
        TransformerOp::LayerNorm { eps, weight, bias } => {
            let count = 1 + usize::from(weight) + usize::from(bias);
            if check.inputs.len() != count {
                return Err(check.wrong_count(count));
            }
            norm(check, eps)
        }
        TransformerOp::RmsNorm { eps } => {
            check.operands_and_option::<1>()?;
            norm(check, eps)
        }
        TransformerOp::Rope { .. } => {
            let [x, cos, sin] = check.operands()?;
            check.same_dtype(x, [cos, sin], Takes::Floats)?;
            let width = check.last_size(x)?;
            require!(
                width.is_multiple_of(2),
                op,
                "the last dim must be even, got shape {:?}",
                x.shape()
            );
            let pairs = with_size(x.shape(), x.rank() - 1, width / 2);
            for table in [cos.shape(), sin.shape()] {
                require!(
                    broadcasts_to(table, &pairs),
                    op,
                    "a table of shape {table:?} does not broadcast to {pairs:?}"
                );
            }
            Ok(x.spec())
        }
        TransformerOp::Attention { scale, .. } => {
            require!(
                scale.is_finite(),
                op,
                "the scale must be finite, got {scale}"
            );
            attention_spec(check)
        }
        TransformerOp::CrossEntropy { .. } => {
            let [logits, target] = check.operands()?;
            let [rows, classes] = check.ranked("the logits", logits)?;
            check.index(target, classes)?;
            check.shaped("the target", target, &[rows])?;
            Ok(Spec::new([], check.dtype(logits.dtype(), Takes::Floats)?))
        }
    }
}

pub(super) fn norm(check: Check<'_>, eps: f64) -> Result<Spec> {
    let (x, affine) = (&check.inputs[0], &check.inputs[1..]);
    check.same_dtype(x, affine, Takes::Floats)?;
    check.eps(eps)?;
    let width = check.last_size(x)?;
    affine
        .iter()
        .try_for_each(|vector| check.shaped("a weight or bias", vector, &[width]))?;
    Ok(x.spec())
}

fn attention_spec(check: Check<'_>) -> Result<Spec> {
    let (op, ([q, k, v], mask)) = (check.op, check.operands_and_option()?);
    let dtype = check.same_dtype(q, [k, v], Takes::Floats)?;
    let [batch, heads, queries, width] = check.ranked("q", q)?;
    let [_, key_heads, keys, _] = check.ranked("k", k)?;
    let [.., value_width] = check.ranked::<4>("v", v)?;
    check.shaped("k", k, &[batch, key_heads, keys, width])?;
    check.shaped("v", v, &[batch, key_heads, keys, value_width])?;
    require!(
        heads.is_multiple_of(key_heads),
        op,
        "{heads} query heads are not a multiple of {key_heads} key heads"
    );
    if let Some(mask) = mask {
        let known = mask.dtype() == DType::Bool || mask.dtype() == dtype;
        require!(
            known,
            op,
            "the mask must be bool or {dtype}, got {}",
            mask.dtype()
        );
        let (shape, scores) = (mask.shape(), [batch, heads, queries, keys]);
        require!(
            broadcasts_to(shape, &scores),
            op,
            "a mask of shape {shape:?} does not broadcast to {scores:?}"
        );
    }
    Ok(Spec::new([batch, heads, queries, value_width], dtype))
}

pub(super) fn broadcast(op: &TransformerOp, call: &mut Broadcast<'_>) {
    match op {
        TransformerOp::Rope { .. } => {
            let last = call.result.len() - 1;
            call.rest(1, &with_size(call.result, last, call.result[last] / 2));
        }
        TransformerOp::Attention { .. } => {
            let keys = call.operands[1].shape()[2];
            call.rest(3, &with_size(call.result, 3, keys));
        }
        TransformerOp::Softmax { .. }
        | TransformerOp::LogSoftmax { .. }
        | TransformerOp::LayerNorm { .. }
        | TransformerOp::RmsNorm { .. }
        | TransformerOp::CrossEntropy { .. } => {}
    }
}

pub(super) fn decompose(op: &TransformerOp, inputs: &[Tensor]) -> Result<Tensor> {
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
            None,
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
    dropout: Option<(f64, u64)>,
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
    let mut weights = scores
        .masked_fill(&blind, 0)?
        .softmax(3)?
        .masked_fill(&blind, 0)?;
    if let Some((probability, seed)) = dropout {
        let dropped =
            Tensor::rand(weights.shape(), seed, DType::F32, q.device())?.lt(probability)?;
        weights = weights.masked_fill(&dropped, 0)?.div(1.0 - probability)?;
    }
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

/// The optional parts of [`Tensor::attention`].
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct AttentionOptions<'a> {
    mask: Option<&'a Tensor>,
    causal: bool,
    scale: Option<f64>,
    dropout: Option<(f64, u64)>,
}

impl<'a> AttentionOptions<'a> {
    /// Every query sees every key, and scores are scaled by `1 / sqrt(width)`.
    pub fn new() -> Self {
        Self::default()
    }

    /// A mask that broadcasts to `[batch, heads, queries, keys]`: bool, where true is seen, or
    /// floats to add to the scaled scores.
    pub fn with_mask(self, mask: &'a Tensor) -> Self {
        Self {
            mask: Some(mask),
            ..self
        }
    }

    /// Hides later keys from each query, with the last query lined up with the last key.
    pub fn with_causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// What the scores are multiplied by.
    pub fn with_scale(self, scale: f64) -> Self {
        Self {
            scale: Some(scale),
            ..self
        }
    }

    /// Zeroes each weight with a `probability` below 1, and scales up the rest. A weight is dropped
    /// where [`Tensor::rand`] of `seed` is less, in `f32`.
    ///
    /// The weights are then stored, for a backward pass too, which a fused kernel avoids.
    pub fn with_dropout(self, probability: f64, seed: u64) -> Self {
        let dropout = (probability != 0.0).then_some((probability, seed));
        Self { dropout, ..self }
    }
}

/// Transformer ops.
impl Tensor {
    /// `exp(x) / sum(exp(x))` along `dim`, without overflow.
    pub fn softmax(&self, dim: impl Dim) -> Result<Self> {
        self.along("softmax", dim, |x, dim| {
            x.run(TransformerOp::Softmax { dim }, &[])
        })
    }

    /// The logarithm of [`softmax`](Self::softmax), without underflow.
    pub fn log_softmax(&self, dim: impl Dim) -> Result<Self> {
        self.along("log_softmax", dim, |x, dim| {
            x.run(TransformerOp::LogSoftmax { dim }, &[])
        })
    }

    /// `(x - mean) / sqrt(variance + eps) * weight + bias`, over the last dim.
    pub fn layer_norm(&self, weight: Option<&Self>, bias: Option<&Self>, eps: f64) -> Result<Self> {
        let affine: SmallVec<[_; 2]> = weight.into_iter().chain(bias).collect();
        self.run(
            TransformerOp::LayerNorm {
                eps,
                weight: weight.is_some(),
                bias: bias.is_some(),
            },
            &affine,
        )
    }

    /// `x / sqrt(mean(x * x) + eps) * weight`, over the last dim.
    pub fn rms_norm(&self, weight: Option<&Self>, eps: f64) -> Result<Self> {
        self.run(TransformerOp::RmsNorm { eps }, weight.as_slice())
    }

    /// Rotates pairs of elements of the last dim: `(a, b)` becomes `(a cos - b sin, a sin + b cos)`.
    ///
    /// A pair is two neighbours if `interleaved`, and otherwise one element from each half. The
    /// tables broadcast to this shape with the last dim halved.
    pub fn rope(&self, cos: &Self, sin: &Self, interleaved: bool) -> Result<Self> {
        self.run(TransformerOp::Rope { interleaved }, &[cos, sin])
    }

    /// Scaled dot-product attention of these queries, all as `[batch, heads, positions, width]`.
    ///
    /// There may be fewer key heads than query heads, and values may have another width. A query
    /// that sees no key gives zeros.
    #[doc(alias = "scaled_dot_product_attention")]
    pub fn attention(
        &self,
        keys: &Self,
        values: &Self,
        options: AttentionOptions<'_>,
    ) -> Result<Self> {
        let width = self.shape().last().map_or(1, |&width| width.max(1));
        let scale = options.scale.unwrap_or_else(|| 1.0 / square_root(width));
        let others: SmallVec<[_; 3]> = [keys, values].into_iter().chain(options.mask).collect();
        let op = TransformerOp::Attention {
            causal: options.causal,
            scale,
        };
        let Some((probability, _)) = options.dropout else {
            return self.run(op, &others);
        };
        let is_valid = (0.0..1.0).contains(&probability);
        require!(
            is_valid,
            "attention",
            "dropout must be at least 0 and below 1, got {probability}"
        );
        let inputs: SmallVec<[_; 4]> = [self]
            .iter()
            .chain(&others)
            .map(|it| it.operand().clone())
            .collect();
        infer(
            &op,
            Check {
                op: "attention",
                inputs: &inputs,
            },
        )?;
        Self::in_accumulator("attention", [self, keys, values], |[q, k, v]| {
            attention(
                q,
                k,
                v,
                options.mask,
                options.causal,
                scale,
                options.dropout,
            )
        })
    }

    /// The mean negative log-likelihood of the classes in `target`, under these logits.
    ///
    /// Logits are `[classes]` or `[batch, classes, ...]`, and `target` lacks the classes' dim.
    /// Targets equal to `ignore_index` do not count; PyTorch's default is -100.
    pub fn cross_entropy(&self, target: &Self, ignore_index: Option<i64>) -> Result<Self> {
        let op = TransformerOp::CrossEntropy { ignore_index };
        if self.rank() == 2 {
            return self.run(op, &[target]);
        }
        let (shape, targets) = (self.shape(), target.shape());
        let class_dim = usize::from(self.rank() > 1);
        let others = || (0..shape.len()).filter(|&dim| dim != class_dim);
        let agree = !shape.is_empty() && others().map(|dim| shape[dim]).eq(targets.iter().copied());
        require!(
            agree,
            "cross_entropy",
            "logits of shape {shape:?} do not fit a target of shape {targets:?}"
        );
        let classes_last =
            self.permute(others().chain([class_dim]).collect::<alloc::vec::Vec<_>>())?;
        let rows = target.numel();
        classes_last
            .reshape([rows, shape[class_dim]])?
            .run(op, &[&target.reshape([rows])?])
    }
}

/// Newton's method, since `core` has no `sqrt`. From the integer root, six steps reach every bit.
fn square_root(n: usize) -> f64 {
    (0..6).fold(n.isqrt() as f64, |root, _| 0.5 * (root + n as f64 / root))
}
