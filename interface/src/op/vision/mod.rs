//! Convolution, pooling and batch norm.
#![allow(missing_docs, reason = "each variant documents its fields")]

mod options;
pub(super) mod patches;
pub(super) mod window;

use alloc::vec::Vec;

pub use options::{ConvOptions, PoolOptions};
use patches::{convolve, convolve_transposed, divisors, totals, windows};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
pub use window::Window;
use window::{check_groups, filtered, pool, slide, spread};

use super::broadcast::Broadcast;
use super::check::{Check, Takes};
use super::steps::{along_dim, widen};
use crate::error::require;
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
}

pub(super) fn name(op: &VisionOp) -> &'static str {
    match op {
        VisionOp::Conv2d { .. } => "conv2d",
        VisionOp::ConvTranspose2d { .. } => "conv_transpose2d",
        VisionOp::MaxPool2d { .. } => "max_pool2d",
        VisionOp::AvgPool2d { .. } => "avg_pool2d",
        VisionOp::BatchNorm { .. } => "batch_norm",
    }
}

pub(super) fn infer(vision: &VisionOp, check: Check<'_>) -> Result<Spec> {
    let op = check.op;
    match *vision {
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
            let [x, statistics @ ..] = check.operands::<5>()?;
            check.same_dtype(x, statistics, Takes::Floats)?;
            check.eps(eps)?;
            let channels = check.size(x, 1)?;
            for (role, vector) in ["the mean", "the variance", "the weight", "the bias"]
                .into_iter()
                .zip(statistics)
            {
                check.shaped(role, vector, &[channels])?;
            }
            Ok(x.spec())
        }
    }
}

pub(super) fn broadcast(op: &VisionOp, _call: &mut Broadcast<'_>) {
    match op {
        VisionOp::Conv2d { .. }
        | VisionOp::ConvTranspose2d { .. }
        | VisionOp::MaxPool2d { .. }
        | VisionOp::AvgPool2d { .. }
        | VisionOp::BatchNorm { .. } => {}
    }
}

pub(super) fn decompose(op: &VisionOp, inputs: &[Tensor], output: &Spec) -> Result<Tensor> {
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
    match *op {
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
    }
}

/// Vision ops. Inputs are `[batch, channels, ...]`; convolution and pooling also take no batch dim.
impl Tensor {
    /// Convolves over one axis, with a `weight` of `[out, in / groups, length]`.
    pub fn conv1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<1>,
    ) -> Result<Self> {
        let (shape, filters) = (self.shape(), weight.shape());
        let ranked = matches!(shape.len(), 2 | 3) && filters.len() == 3;
        require!(
            ranked,
            "conv1d",
            "expected an input of rank 2 or 3 and a weight of rank 3, got {shape:?} and {filters:?}"
        );
        let op = VisionOp::Conv2d {
            window: options.window(),
            groups: options.groups,
        };
        let image = self
            .unsqueeze(-2)?
            .on_images(op, Some(&weight.unsqueeze(-2)?), bias);
        image.map_err(|error| error.within("conv1d"))?.squeeze(-2)
    }

    /// Convolves over two axes, with a `weight` of `[out, in / groups, height, width]`.
    pub fn conv2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<2>,
    ) -> Result<Self> {
        self.on_images(
            VisionOp::Conv2d {
                window: options.window(),
                groups: options.groups,
            },
            Some(weight),
            bias,
        )
    }

    /// The transpose of [`conv2d`](Self::conv2d), with a `weight` of `[in, out / groups, height, width]`.
    ///
    /// `output_padding` lengthens the result, to choose among the sizes that convolve to this one.
    pub fn conv_transpose2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<2>,
        output_padding: [usize; 2],
    ) -> Result<Self> {
        let op = VisionOp::ConvTranspose2d {
            window: options.window(),
            output_padding,
            groups: options.groups,
        };
        self.on_images(op, Some(weight), bias)
    }

    /// The largest element of each window, or NaN if it has one.
    pub fn max_pool2d(&self, options: PoolOptions) -> Result<Self> {
        let PoolOptions {
            kernel_size,
            window,
            ceil_mode,
            ..
        } = options;
        self.on_images(
            VisionOp::MaxPool2d {
                kernel_size,
                window,
                ceil_mode,
            },
            None,
            None,
        )
    }

    /// The mean of each window.
    pub fn avg_pool2d(&self, options: PoolOptions) -> Result<Self> {
        let PoolOptions {
            kernel_size,
            window,
            ceil_mode,
            count_include_pad,
        } = options;
        self.on_images(
            VisionOp::AvgPool2d {
                kernel_size,
                window,
                ceil_mode,
                count_include_pad,
            },
            None,
            None,
        )
    }

    /// `(x - mean) / sqrt(var + eps) * weight + bias`, with the given value of each for each channel.
    pub fn batch_norm(
        &self,
        mean: &Self,
        var: &Self,
        weight: &Self,
        bias: &Self,
        eps: f64,
    ) -> Result<Self> {
        self.run(VisionOp::BatchNorm { eps }, &[mean, var, weight, bias])
    }

    fn on_images(&self, op: VisionOp, weight: Option<&Self>, bias: Option<&Self>) -> Result<Self> {
        let others: SmallVec<[_; 2]> = weight.into_iter().chain(bias).collect();
        if self.rank() == 3 {
            self.unsqueeze(0)?.run(op, &others)?.squeeze(0)
        } else {
            self.run(op, &others)
        }
    }
}
