//! Convolution, pooling and batch norm.
#![allow(missing_docs, reason = "each variant documents its fields")]

pub(super) mod batch;
mod methods;
mod options;
pub(super) mod patches;
mod transposed;
mod volume;
pub(super) mod window;

use alloc::vec;
use alloc::vec::Vec;
use core::ops::RangeInclusive;

pub use options::{ConvOptions, Pool1dOptions, PoolOptions};
use patches::{convolve, divisors, totals, windows};
use serde::{Deserialize, Serialize};
use transposed::convolve_transposed;
pub use window::Window;
use window::{check_groups, filtered, pool, slide, spread};

use super::broadcast::Broadcast;
use super::check::{Check, Specs, Takes, one};
use super::steps::{along_dim, widen};
use crate::error::require;
use crate::op::ElementwiseOp;
use crate::{Result, Spec, Tensor};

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
    /// `(x, weight, bias?)`, as `Conv2d` with a depth before the height.
    Conv3d {
        stride: [usize; 3],
        padding: [usize; 3],
        dilation: [usize; 3],
        groups: usize,
    },
    /// `(x, weight?, bias?)`, of any rank from 2. There is no bias without a weight.
    GroupNorm { num_groups: usize, eps: f64 },
    /// `(x, weight, bias)`, of any rank from 2: the result, and each channel's mean and variance.
    BatchNormTraining { eps: f64 },
    /// `(x, weight, bias, residual?)`: `Conv2d`, plus a residual of the result's shape, and then
    /// `relu`. The replay of a recorded graph joins those into this.
    Conv2dRelu { window: Window, groups: usize },
}

pub(super) fn name(op: &VisionOp) -> &'static str {
    match op {
        VisionOp::Conv2d { .. } => "conv2d",
        VisionOp::ConvTranspose2d { .. } => "conv_transpose2d",
        VisionOp::MaxPool2d { .. } => "max_pool2d",
        VisionOp::AvgPool2d { .. } => "avg_pool2d",
        VisionOp::BatchNorm { .. } => "batch_norm",
        VisionOp::Conv3d { .. } => "conv3d",
        VisionOp::GroupNorm { .. } => "group_norm",
        VisionOp::BatchNormTraining { .. } => "batch_norm_training",
        VisionOp::Conv2dRelu { .. } => "conv2d_relu",
    }
}

pub(super) fn infer(vision: &VisionOp, check: Check<'_>) -> Result<Specs> {
    let op = check.op;
    let result = match *vision {
        VisionOp::Conv2d { window, groups } => {
            let ([x, weight], bias) = check.operands_and_option()?;
            let [batch, channels, height, width] = check.ranked("the input", x)?;
            let [filters, per_group, rows, columns] = check.ranked("the weight", weight)?;
            check_groups(
                check,
                groups,
                filters,
                per_group.checked_mul(groups) == Some(channels),
            )?;
            let [height, width] = slide(op, [height, width], [rows, columns], window, false)?;
            filtered(check, x, bias, [batch, filters, height, width])
        }
        VisionOp::ConvTranspose2d {
            window,
            output_padding,
            groups,
        } => {
            let ([x, weight], bias) = check.operands_and_option()?;
            let [batch, channels, height, width] = check.ranked("the input", x)?;
            let [inputs, per_group, rows, columns] = check.ranked("the weight", weight)?;
            check_groups(check, groups, inputs, inputs == channels)?;
            let [height, width] =
                spread(op, [height, width], [rows, columns], window, output_padding)?;
            filtered(
                check,
                x,
                bias,
                [batch, per_group.saturating_mul(groups), height, width],
            )
        }
        VisionOp::MaxPool2d {
            kernel_size,
            window,
            ceil_mode,
        } => pool(check, kernel_size, window, ceil_mode),
        VisionOp::AvgPool2d {
            kernel_size,
            window,
            ceil_mode,
            ..
        } => {
            require!(
                window.dilation == [1, 1],
                op,
                "the dilation must be 1, got {:?}",
                window.dilation
            );
            pool(check, kernel_size, window, ceil_mode)
        }
        VisionOp::BatchNorm { eps } => {
            let roles = ["the mean", "the variance", "the weight", "the bias"];
            check_norm(check, eps, &roles, 5..=5).map(|(x, _)| x)
        }
        VisionOp::Conv2dRelu { window, groups } => {
            let ([x, ..], residual) = check.operands_and_option::<3>()?;
            let inputs = &check.inputs[..3];
            let results = infer(
                &VisionOp::Conv2d { window, groups },
                Check { inputs, ..check },
            )?;
            if let Some(residual) = residual {
                check.shaped("the residual", residual, results[0].shape())?;
                check.same_dtype(x, check.inputs, Takes::Floats)?;
            }
            return Ok(results);
        }
        VisionOp::BatchNormTraining { eps } => {
            let (x, channels) = check_norm(check, eps, AFFINE, 3..=3)?;
            let statistic = Spec::new([channels], x.dtype());
            return Ok(Specs::More(vec![x, statistic.clone(), statistic]));
        }
        VisionOp::Conv3d {
            stride,
            padding,
            dilation,
            groups,
        } => volume::infer(
            check,
            ConvOptions {
                stride,
                padding,
                dilation,
                groups,
            },
        ),
        VisionOp::GroupNorm { num_groups, eps } => {
            let (x, channels) = check_norm(check, eps, AFFINE, 1..=3)?;
            let divides = num_groups > 0 && channels.is_multiple_of(num_groups);
            require!(
                divides,
                op,
                "{channels} channels do not make {num_groups} groups"
            );
            Ok(x)
        }
    };
    result.map(one)
}

const AFFINE: &[&str] = &["the weight", "the bias"];

/// The first operand and its channels, for each of which the other operands have a value.
fn check_norm(
    check: Check<'_>,
    eps: f64,
    roles: &[&str],
    operands: RangeInclusive<usize>,
) -> Result<(Spec, usize)> {
    let given = check.inputs.len();
    if !operands.contains(&given) {
        return Err(check.wrong_count(given.clamp(*operands.start(), *operands.end())));
    }
    let (x, vectors) = (&check.inputs[0], &check.inputs[1..]);
    check.same_dtype(x, vectors, Takes::Floats)?;
    check.eps(eps)?;
    let channels = check.size(x, 1)?;
    for (role, vector) in roles.iter().zip(vectors) {
        check.shaped(role, vector, &[channels])?;
    }
    Ok((x.spec(), channels))
}

pub(super) fn broadcast(op: &VisionOp, _call: &mut Broadcast<'_>) {
    match op {
        VisionOp::Conv2d { .. }
        | VisionOp::ConvTranspose2d { .. }
        | VisionOp::MaxPool2d { .. }
        | VisionOp::AvgPool2d { .. }
        | VisionOp::BatchNorm { .. }
        | VisionOp::Conv3d { .. }
        | VisionOp::GroupNorm { .. }
        | VisionOp::BatchNormTraining { .. }
        | VisionOp::Conv2dRelu { .. } => {}
    }
}

pub(super) fn decompose(op: &VisionOp, inputs: &[Tensor], output: &Spec) -> Result<Vec<Tensor>> {
    let inputs = inputs.iter().map(widen).collect::<Result<Vec<_>>>()?;
    let x = &inputs[0];
    let per_channel = |position: usize| along_dim(&inputs[position], 1, x.rank());
    let with_bias = |image: Tensor| {
        if inputs.len() > 2 {
            image.add(&per_channel(2)?)
        } else {
            Ok(image)
        }
    };
    let size = || [output.shape()[2], output.shape()[3]];
    let result = match *op {
        VisionOp::Conv2d { window, groups } => {
            with_bias(convolve(x, &inputs[1], window, groups, size())?)
        }
        VisionOp::ConvTranspose2d { window, groups, .. } => {
            with_bias(convolve_transposed(x, &inputs[1], window, groups, size())?)
        }
        VisionOp::MaxPool2d {
            kernel_size,
            window,
            ..
        } => windows(x, kernel_size, window, size(), f64::NEG_INFINITY)?.amax([4, 5], false),
        VisionOp::AvgPool2d {
            kernel_size,
            window,
            count_include_pad,
            ..
        } => {
            let image = [x.shape()[2], x.shape()[3]];
            let divisors = divisors(image, kernel_size, window, size(), count_include_pad, x)?;
            totals(x, kernel_size, window, size())?.div(&divisors)
        }
        VisionOp::BatchNorm { eps } => {
            let scale = per_channel(3)?.div(&per_channel(2)?.add(eps)?.sqrt()?)?;
            x.sub(&per_channel(1)?)?.mul(&scale)?.add(&per_channel(4)?)
        }
        VisionOp::Conv3d {
            stride,
            padding,
            dilation,
            groups,
        } => volume::convolve(
            &inputs,
            ConvOptions {
                stride,
                padding,
                dilation,
                groups,
            },
            output,
        ),
        VisionOp::GroupNorm { num_groups, eps } => {
            let groups = x.shape()[0] * num_groups;
            let rows = x.reshape([groups, x.numel() / groups])?;
            let mut normal = rows.layer_norm(None, None, eps)?.reshape(x.shape())?;
            if inputs.len() > 1 {
                normal.mul_assign(&per_channel(1)?)?;
            }
            with_bias(normal)
        }
        VisionOp::BatchNormTraining { eps } => return batch::normalize(&inputs, eps),
        VisionOp::Conv2dRelu { window, groups } => {
            let mut sum = x.run(
                VisionOp::Conv2d { window, groups },
                &[&inputs[1], &inputs[2]],
            )?;
            if let Some(residual) = inputs.get(3) {
                sum.add_assign(residual)?;
            }
            sum.update(ElementwiseOp::Relu, &[]).map(|()| sum)
        }
    };
    Ok(vec![result?])
}
