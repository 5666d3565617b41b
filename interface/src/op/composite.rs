//! The ops that have a decomposition, by family.
//!
//! Operands are listed in parentheses, with `?` on those that may be left out. Each op means what
//! the [`Tensor`](crate::Tensor) method of its name means. A backend gets no empty operand.
//! Those of elementwise ops, the tables of `Rope` and the mask of `Attention` are already broadcast;
//! weights, biases and statistics keep their own shape.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::BinaryOp;
use crate::quant::QuantFormat;
use crate::{DType, Scalar};

/// Ops with no operands.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CreateOp {
    /// `start + i * step` for `i` in `0..len`.
    Arange {
        start: Scalar,
        step: Scalar,
        len: usize,
        dtype: DType,
    },
    /// The identity matrix.
    Eye { n: usize, dtype: DType },
    /// Uniform in `[0, 1)`.
    Rand {
        shape: Vec<usize>,
        seed: u64,
        dtype: DType,
    },
    /// Standard normal.
    Randn {
        shape: Vec<usize>,
        seed: u64,
        dtype: DType,
    },
}

/// Ops that rearrange elements of any dtype.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CopyOp {
    /// `(x)`: reverses `dims`, which are ascending.
    Flip { dims: Vec<usize> },
    /// `(x)`: tiles, with a count for each dim.
    Repeat { repeats: Vec<usize> },
    /// `(xs...)`
    Cat { dim: usize },
    /// `(x)`: adds `[before, after]` elements of `value` to each dim.
    Pad {
        pads: Vec<[usize; 2]>,
        value: Scalar,
    },
    /// `(x)`: zeroes what lies above `diagonal` in the last two dims.
    Tril { diagonal: i64 },
    /// `(x)`: zeroes what lies below `diagonal` in the last two dims.
    Triu { diagonal: i64 },
}

/// Elementwise ops. They take `(x)` unless they say otherwise.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ElementwiseOp {
    Sign,
    Reciprocal,
    Rsqrt,
    IsNan,
    IsInf,
    BitwiseNot,
    Relu,
    Sigmoid,
    Silu,
    Softplus,
    Gelu,
    /// GELU's approximation through `tanh`.
    GeluTanh,
    /// `minimum(maximum(x, min), max)`.
    Clamp {
        min: Option<Scalar>,
        max: Option<Scalar>,
    },
    /// `(a, b)`
    FloorDivide,
    /// `(a, b)`: the remainder with the sign of `b`.
    Remainder,
    /// `x op value`, or `value op x` if `reversed`. `value` is rounded to the accumulator dtype,
    /// not to a half type.
    WithScalar {
        op: BinaryOp,
        value: Scalar,
        reversed: bool,
    },
}

/// Reductions over several dims, and selection.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReductionOp {
    /// `(x)`: reduces `dims`, which are ascending and stay, with size 1.
    Over { kind: Reduction, dims: Vec<usize> },
    /// `(x)`: the first `k` values and `u32` positions of the stable sort.
    TopK { k: usize, dim: usize, largest: bool },
}

/// What [`ReductionOp::Over`] computes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reduction {
    Sum,
    Mean,
    Prod,
    Amax,
    Amin,
    Any,
    All,
    LogSumExp,
    /// Divides by the count less `correction`.
    Var {
        correction: usize,
    },
}

/// Ops on whole rows, picked by `u32`, `i32` or `i64` indices.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum IndexOp {
    /// `(weight, ids)`: rows of a matrix, cast to `dtype`.
    Embedding { dtype: DType },
    /// `(x, index)`, with `index` of rank 1.
    IndexSelect { dim: usize },
    /// `(x, index, source)`, with `index` of rank 1.
    IndexAdd { dim: usize },
}

/// Matrix products.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ProductOp {
    /// `(x, weight, bias?)`: `[..., k]` times the transpose of `[n, k]`, plus `[n]`. The weight
    /// and the bias may be of a narrower float dtype than `x`.
    Linear,
}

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

/// How a kernel slides over the `[height, width]` of an image.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub stride: [usize; 2],
    /// Added on both sides.
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

/// Ops on `[batch, channels, height, width]`. `conv1d` arrives as `Conv2d` with a height of 1.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum VisionOp {
    /// `(x, weight, bias?)`, with `weight` as `[out, in / groups, height, width]`.
    Conv2d { window: Window, groups: usize },
    /// `(x, weight, bias?)`, with `weight` as `[in, out / groups, height, width]`.
    ConvTranspose2d {
        window: Window,
        output_padding: [usize; 2],
        groups: usize,
    },
    /// `(x)`
    MaxPool2d {
        kernel_size: [usize; 2],
        window: Window,
        ceil_mode: bool,
    },
    /// `(x)`, with a dilation of 1.
    AvgPool2d {
        kernel_size: [usize; 2],
        window: Window,
        ceil_mode: bool,
        count_include_pad: bool,
    },
    /// `(x, mean, var, weight, bias)`, over dim 1 of any rank from 2.
    BatchNorm { eps: f64 },
}

/// Ops on a packed matrix: a `u8` tensor of `[rows, bytes a row]`, each row whole blocks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum QuantizedOp {
    /// `(x)`: packs an `f32` matrix.
    Quantize { format: QuantFormat },
    /// `(packed)`: the `f32` matrix.
    Dequantize { format: QuantFormat },
    /// `(x, packed)`: `f32` `[..., columns]` times the matrix's transpose.
    Linear {
        format: QuantFormat,
        activations: Activations,
    },
    /// `(x, packed)`: `f32` `[..., rows]` times the matrix itself, as the gradient of `Linear` is.
    Matmul { format: QuantFormat },
    /// `(packed, ids)`: rows of the matrix, in `f32`.
    Embedding { format: QuantFormat },
    /// `(x, packed, bias?)`: as `Linear`, for an `x` and a result of `f16` or `bf16`. The bias is
    /// `f32`, and is added before the one rounding.
    HalfLinear {
        format: QuantFormat,
        activations: Activations,
    },
}

/// How far a packed product may round its activations. A backend is always free to be exact.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Activations {
    /// They keep every bit.
    #[default]
    Exact,
    /// Each run of 32 may be rounded to 8-bit integers under one scale, for an integer dot product.
    /// An activation then moves by at most 1/254 of the largest magnitude in its run. A backend
    /// may instead round in any way that moves no term of a sum further than that would.
    Int8,
}
