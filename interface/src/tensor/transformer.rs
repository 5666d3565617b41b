//! The fused ops of transformer models.

use smallvec::SmallVec;

use super::Tensor;
use crate::error::require;
use crate::op::TransformerOp;
use crate::{Dim, Result};

/// The optional parts of [`Tensor::attention`].
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct AttentionOptions<'a> {
    mask: Option<&'a Tensor>,
    causal: bool,
    scale: Option<f64>,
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
        self.run(
            TransformerOp::Attention {
                causal: options.causal,
                scale,
            },
            &others,
        )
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
