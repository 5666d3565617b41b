//! Gradients that are ops of their own, so that a backend can compute them without the large
//! intermediates that simpler ops would store.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::vec;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::broadcast::Broadcast;
use super::check::{Check, Specs};
use super::primitive::ScatterMode;
use super::steps::widen;
use super::transformer::{TransformerOp, ignored};
use super::vision::patches::{divisors, weight_gradient, windows};
use super::vision::{VisionOp, Window};
use super::{attention_backward, recurrent, transformer, vision};
use crate::backend::{Buffer, Operand};
use crate::error::require;
use crate::shape::{checked_numel, with_size};
use crate::{DType, Layout, Result, Spec, Tensor};

/// The gradients of an op's operands, from `grad`, the gradient of its result.
///
/// The attributes and the other operands are that op's. `grad` has their dtype or its
/// [accumulator](crate::DType::accumulator), and the results have the dtype of `grad`. These ops
/// have no method: run them with [`Tensor::apply`](crate::Tensor::apply).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BackwardOp {
    /// `(q, k, v, grad, mask?)`: the gradients of `q`, `k` and `v`.
    Attention { causal: bool, scale: f64 },
    /// `(logits, target, grad)`: the gradient of the logits.
    CrossEntropy { ignore_index: Option<i64> },
    /// `(x, grad, weight?)`: the gradient of `x`.
    LayerNorm { eps: f64 },
    /// `(x, grad, weight?)`: the gradient of `x`.
    RmsNorm { eps: f64 },
    /// `(x, grad)`: each window's gradient goes to its first NaN, or else its first largest element.
    MaxPool2d {
        kernel_size: [usize; 2],
        window: Window,
        ceil_mode: bool,
    },
    /// `(grad)`: the gradient of images whose height and width are `input_size`.
    AvgPool2d {
        input_size: [usize; 2],
        kernel_size: [usize; 2],
        window: Window,
        ceil_mode: bool,
        count_include_pad: bool,
    },
    /// `(x, grad)`: the gradient of the weight. That of `x` is a transposed convolution.
    Conv2dWeight {
        kernel_size: [usize; 2],
        window: Window,
        groups: usize,
    },
    /// `(x, grad, weight)`: the gradients of `x`, the weight and the bias, from that of the first result.
    BatchNormTraining { eps: f64 },
    /// `(gates, weight, cells, grad_hiddens, grad_cells)`, all of one dtype: the gradients of `x` and
    /// of the first two states, from those of all the states. `gates` and `cells` are the op's results.
    Lstm,
}

pub(super) fn name(op: &BackwardOp) -> &'static str {
    match op {
        BackwardOp::Attention { .. } => "attention_backward",
        BackwardOp::CrossEntropy { .. } => "cross_entropy_backward",
        BackwardOp::LayerNorm { .. } => "layer_norm_backward",
        BackwardOp::RmsNorm { .. } => "rms_norm_backward",
        BackwardOp::MaxPool2d { .. } => "max_pool2d_backward",
        BackwardOp::AvgPool2d { .. } => "avg_pool2d_backward",
        BackwardOp::Conv2dWeight { .. } => "conv2d_weight_backward",
        BackwardOp::BatchNormTraining { .. } => "batch_norm_training_backward",
        BackwardOp::Lstm => "lstm_backward",
    }
}

pub(super) fn infer(backward: &BackwardOp, check: Check<'_>) -> Result<Specs> {
    let op = check.op;
    let forward = |inputs| Check { op, inputs };
    match *backward {
        BackwardOp::Attention { causal, scale } => {
            let ([q, k, v, grad], mask) = check.operands_and_option()?;
            let inputs: Vec<_> = [q, k, v].into_iter().chain(mask).cloned().collect();
            let attention = TransformerOp::Attention { causal, scale };
            let result = transformer::infer(&attention, forward(&inputs))?;
            gradients(check, &inputs[..3], &result, grad)
        }
        BackwardOp::CrossEntropy { ignore_index } => {
            let [.., grad] = check.operands::<3>()?;
            let loss = TransformerOp::CrossEntropy { ignore_index };
            let result = transformer::infer(&loss, forward(&check.inputs[..2]))?;
            gradients(check, &check.inputs[..1], &result, grad)
        }
        BackwardOp::LayerNorm { eps } | BackwardOp::RmsNorm { eps } => {
            let ([x, grad], weight) = check.operands_and_option()?;
            let inputs: Vec<_> = [x].into_iter().chain(weight).cloned().collect();
            let result = transformer::norm(forward(&inputs), eps)?;
            gradients(check, &inputs[..1], &result, grad)
        }
        BackwardOp::MaxPool2d {
            kernel_size,
            window,
            ceil_mode,
        } => {
            let ([_, grad], x) = (check.operands()?, &check.inputs);
            let result = vision::window::pool(forward(&x[..1]), kernel_size, window, ceil_mode)?;
            gradients(check, &x[..1], &result, grad)
        }
        BackwardOp::AvgPool2d {
            input_size: [height, width],
            kernel_size,
            window,
            ceil_mode,
            count_include_pad,
        } => {
            let [grad] = check.operands()?;
            let [batch, channels, ..] = check.ranked::<4>("the gradient", grad)?;
            let x = [stand_in(op, &[batch, channels, height, width], grad)?];
            let pool = VisionOp::AvgPool2d {
                kernel_size,
                window,
                ceil_mode,
                count_include_pad,
            };
            gradients(check, &x, &vision::infer(&pool, forward(&x))?[0], grad)
        }
        BackwardOp::Conv2dWeight {
            kernel_size: [rows, columns],
            window,
            groups,
        } => {
            let [x, grad] = check.operands()?;
            let [_, channels, ..] = check.ranked::<4>("the input", x)?;
            let [_, filters, ..] = check.ranked::<4>("the gradient", grad)?;
            let shape = [filters, channels / groups.max(1), rows, columns];
            let inputs = [x.clone(), stand_in(op, &shape, x)?];
            let result = vision::infer(&VisionOp::Conv2d { window, groups }, forward(&inputs))?;
            gradients(check, &inputs[1..], &result[0], grad)
        }
        BackwardOp::BatchNormTraining { eps } => {
            let [x, grad, weight] = check.operands()?;
            let inputs = [x, weight, weight].map(Clone::clone);
            let results = vision::infer(&VisionOp::BatchNormTraining { eps }, forward(&inputs))?;
            gradients(check, &inputs, &results[0], grad)
        }
        BackwardOp::Lstm => recurrent::infer_lstm_gradients(check),
    }
}

/// An operand of the forward op that the backward one lacks, in the dtype of `like`.
fn stand_in(op: &str, shape: &[usize], like: &Operand) -> Result<Operand> {
    checked_numel(op, shape)?;
    Ok(Operand::new(
        Buffer::NONE,
        Layout::dense(shape),
        like.dtype(),
    ))
}

/// The gradients of `operands`, if `grad` can be that of `result`.
fn gradients(
    check: Check<'_>,
    operands: &[Operand],
    result: &Spec,
    grad: &Operand,
) -> Result<Specs> {
    check.shaped("the gradient", grad, result.shape())?;
    let (given, own) = (grad.dtype(), result.dtype());
    require!(
        given == own || given == own.accumulator(),
        check.op,
        "a gradient in {given} does not suit operands in {own}"
    );
    let like = |operand: &Operand| Spec::new(operand.shape(), given);
    Ok(Specs::More(operands.iter().map(like).collect()))
}

pub(super) fn broadcast(op: &BackwardOp, call: &mut Broadcast<'_>) {
    match op {
        BackwardOp::Attention { .. } => {
            let keys = call.operands[1].shape()[2];
            call.rest(4, &with_size(call.result, 3, keys));
        }
        BackwardOp::CrossEntropy { .. }
        | BackwardOp::LayerNorm { .. }
        | BackwardOp::RmsNorm { .. }
        | BackwardOp::MaxPool2d { .. }
        | BackwardOp::AvgPool2d { .. }
        | BackwardOp::Conv2dWeight { .. }
        | BackwardOp::BatchNormTraining { .. }
        | BackwardOp::Lstm => {}
    }
}

pub(super) fn decompose(op: &BackwardOp, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let last = || widen(&inputs[inputs.len() - 1]);
    let gradient = match *op {
        BackwardOp::Attention { causal, scale } => {
            return Ok(attention_backward::run(inputs, causal, scale)?.into());
        }
        BackwardOp::CrossEntropy { ignore_index } => {
            cross_entropy(&widen(&inputs[0])?, &inputs[1], ignore_index, &last()?)
        }
        BackwardOp::LayerNorm { eps } => norm(inputs, eps, true),
        BackwardOp::RmsNorm { eps } => norm(inputs, eps, false),
        BackwardOp::MaxPool2d {
            kernel_size,
            window,
            ceil_mode,
        } => max_pool(
            &widen(&inputs[0])?,
            kernel_size,
            window,
            ceil_mode,
            &last()?,
        ),
        BackwardOp::AvgPool2d {
            input_size,
            kernel_size,
            window,
            count_include_pad,
            ..
        } => avg_pool(input_size, kernel_size, window, count_include_pad, &last()?),
        BackwardOp::Conv2dWeight {
            kernel_size,
            window,
            groups,
        } => weight_gradient(&widen(&inputs[0])?, kernel_size, window, groups, &last()?),
        BackwardOp::BatchNormTraining { eps } => return vision::batch::gradients(inputs, eps),
        BackwardOp::Lstm => return recurrent::lstm_gradients(inputs),
    };
    Ok(vec![gradient?])
}

fn cross_entropy(
    logits: &Tensor,
    target: &Tensor,
    ignore_index: Option<i64>,
    g: &Tensor,
) -> Result<Tensor> {
    let target = target.unsqueeze(1)?;
    let ignored = ignored(&target, ignore_index)?;
    let count = ignored.logical_not()?.cast(g.dtype())?.sum_all()?;
    let share = g
        .div(&count)?
        .expand(target.shape())?
        .masked_fill(&ignored, 0)?;
    let mut gradient = logits.softmax(1)?;
    gradient.mul_assign(&share)?;
    gradient.scatter_with(
        "cross_entropy_backward",
        ScatterMode::Add,
        1,
        &target.masked_fill(&ignored, 0)?,
        &share.neg()?,
    )
}

fn norm(inputs: &[Tensor], eps: f64, centred: bool) -> Result<Tensor> {
    let (x, mut g) = (widen(&inputs[0])?, widen(&inputs[1])?);
    if let Some(weight) = inputs.get(2) {
        g.mul_assign(&widen(weight)?)?;
    }
    let mean = |x: &Tensor| x.mean([-1], true);
    let (spread, mut along_x) = if centred {
        (x.var([-1], true, 0)?, x.layer_norm(None, None, eps)?)
    } else {
        (mean(&x.mul(&x)?)?, x.rms_norm(None, eps)?)
    };
    along_x.mul_assign(&mean(&g.mul(&along_x)?)?)?;
    if centred {
        along_x.add_assign(&mean(&g)?)?;
    }
    g.sub_assign(&along_x)?;
    g.mul_assign(&spread.add(eps)?.rsqrt()?)?;
    Ok(g)
}

fn positions(len: usize, like: &Tensor) -> Result<Tensor> {
    Tensor::arange(0, len, 1, DType::U32, like.device())
}

/// Goes through the kernel's elements one at a time, so that the windows are never copied out.
fn max_pool(
    x: &Tensor,
    kernel_size: [usize; 2],
    window: Window,
    ceil_mode: bool,
    g: &Tensor,
) -> Result<Tensor> {
    let [batch, channels, height, width] = x.sizes()?;
    let pool = VisionOp::MaxPool2d {
        kernel_size,
        window,
        ceil_mode,
    };
    let (peaks, size) = (x.run(pool, &[])?, [g.size(2)?, g.size(3)?]);
    // Padding has the position one past the image.
    let outside = height * width;
    let places = positions(outside, g)?.reshape([1, 1, height, width])?;
    let places = windows(&places, kernel_size, window, size, outside)?;
    let values = windows(x, kernel_size, window, size, 0)?;
    let mut winners = Tensor::full(g.shape(), outside, DType::U32, g.device())?;
    for element in (0..kernel_size[0] * kernel_size[1]).rev() {
        let (row, column) = (element / kernel_size[1], element % kernel_size[1]);
        let tap = |all: &Tensor| all.select(5, column)?.select(4, row);
        let (value, place) = (tap(&values)?, tap(&places)?);
        let wins = value
            .eq(&peaks)?
            .logical_or(&value.isnan()?)?
            .logical_and(&place.ne(outside)?)?;
        winners = wins.where_cond(&place, &winners)?;
    }
    Tensor::zeros([batch, channels, outside + 1], g.dtype(), g.device())?
        .scatter_add(2, &winners.flatten(2, 3)?, &g.flatten(2, 3)?)?
        .narrow(2, 0, outside)?
        .reshape(x.shape())
}

/// Spreads each window's share along one axis and then along the other.
fn avg_pool(
    image: [usize; 2],
    kernel: [usize; 2],
    window: Window,
    count_include_pad: bool,
    g: &Tensor,
) -> Result<Tensor> {
    let size = [g.size(2)?, g.size(3)?];
    let mut shares = g.div(&divisors(
        image,
        kernel,
        window,
        size,
        count_include_pad,
        g,
    )?)?;
    for axis in [1, 0] {
        let (dim, stride, before) = (2 + axis, window.stride[axis], window.padding[axis]);
        let padded = ((size[axis] - 1) * stride + kernel[axis]).max(before + image[axis]);
        let covered =
            positions(padded, g)?.as_strided([size[axis], kernel[axis]], [stride, 1], 0)?;
        let single = shares.unsqueeze(dim + 1)?;
        let repeated = single.expand(with_size(single.shape(), dim + 1, kernel[axis]))?;
        shares = Tensor::zeros(
            with_size(shares.shape(), dim, padded),
            g.dtype(),
            g.device(),
        )?
        .index_add(
            dim,
            &covered.flatten(0, 1)?,
            &repeated.flatten(dim, dim + 1)?,
        )?
        .narrow(dim, before, image[axis])?;
    }
    Ok(shares)
}
