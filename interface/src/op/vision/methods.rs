//! The methods of the vision ops.

use smallvec::SmallVec;

use super::VisionOp;
use super::options::{ConvOptions, Pool1dOptions, PoolOptions};
use crate::error::require;
use crate::op::Op;
use crate::{Result, Tensor};

/// Vision ops. Inputs are `[batch, channels, ...]`; convolution and pooling also take no batch dim.
impl Tensor {
    /// Convolves over one axis, with a `weight` of `[out, in / groups, length]`.
    pub fn conv1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<1>,
    ) -> Result<Self> {
        let op = VisionOp::Conv2d {
            window: options.window(),
            groups: options.groups,
        };
        self.on_lines("conv1d", op, Some(weight), bias)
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
        self.on_images(options.max(), None, None)
    }

    /// The mean of each window.
    pub fn avg_pool2d(&self, options: PoolOptions) -> Result<Self> {
        self.on_images(options.average(), None, None)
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

    /// [`batch_norm`](Self::batch_norm) by each channel's own mean and variance, which come after the
    /// result. The variance has no correction.
    pub fn batch_norm_training(&self, weight: &Self, bias: &Self, eps: f64) -> Result<[Self; 3]> {
        let op = VisionOp::BatchNormTraining { eps }.into();
        let results = Self::apply(&op, &[self, weight, bias], self.device())?;
        Ok(core::array::from_fn(|index| results[index].clone()))
    }

    /// Normalizes each of `groups` runs of channels in each example, then scales and shifts each channel.
    pub fn group_norm(
        &self,
        groups: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let ones = bias
            .filter(|_| weight.is_none())
            .map(|it| it.full_like(1))
            .transpose()?;
        let affine: SmallVec<[_; 2]> = weight.or(ones.as_ref()).into_iter().chain(bias).collect();
        self.run(
            VisionOp::GroupNorm {
                num_groups: groups,
                eps,
            },
            &affine,
        )
    }

    /// Convolves over three axes, with a `weight` of `[out, in / groups, depth, height, width]`.
    pub fn conv3d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<3>,
    ) -> Result<Self> {
        if self.rank() == 4 {
            return self.unsqueeze(0)?.conv3d(weight, bias, options)?.squeeze(0);
        }
        let ConvOptions {
            stride,
            padding,
            dilation,
            groups,
        } = options;
        let others: SmallVec<[_; 2]> = [weight].into_iter().chain(bias).collect();
        self.run(
            VisionOp::Conv3d {
                stride,
                padding,
                dilation,
                groups,
            },
            &others,
        )
    }

    /// The transpose of [`conv1d`](Self::conv1d), as [`conv_transpose2d`](Self::conv_transpose2d) over one axis.
    pub fn conv_transpose1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<1>,
        output_padding: usize,
    ) -> Result<Self> {
        let op = VisionOp::ConvTranspose2d {
            window: options.window(),
            output_padding: [0, output_padding],
            groups: options.groups,
        };
        self.on_lines("conv_transpose1d", op, Some(weight), bias)
    }

    /// [`max_pool2d`](Self::max_pool2d) over one axis.
    pub fn max_pool1d(&self, options: Pool1dOptions) -> Result<Self> {
        self.on_lines("max_pool1d", options.0.max(), None, None)
    }

    /// [`avg_pool2d`](Self::avg_pool2d) over one axis.
    pub fn avg_pool1d(&self, options: Pool1dOptions) -> Result<Self> {
        self.on_lines("avg_pool1d", options.0.average(), None, None)
    }

    /// Runs `op` on images of height 1.
    fn on_lines(
        &self,
        name: &str,
        op: VisionOp,
        weight: Option<&Self>,
        bias: Option<&Self>,
    ) -> Result<Self> {
        let shape = self.shape();
        require!(
            matches!(shape.len(), 2 | 3),
            name,
            "expected an input of rank 2 or 3, got {shape:?}"
        );
        if let Some(shape) = weight.map(Self::shape) {
            require!(
                shape.len() == 3,
                name,
                "expected a weight of rank 3, got {shape:?}"
            );
        }
        Self::composed(name, || {
            let weight = weight.map(|it| it.unsqueeze(-2)).transpose()?;
            self.unsqueeze(-2)?
                .on_images(op, weight.as_ref(), bias)?
                .squeeze(-2)
        })
    }

    pub(in crate::op) fn on_images(
        &self,
        op: impl Into<Op>,
        weight: Option<&Self>,
        bias: Option<&Self>,
    ) -> Result<Self> {
        let others: SmallVec<[_; 2]> = weight.into_iter().chain(bias).collect();
        if self.rank() == 3 {
            self.unsqueeze(0)?.run(op, &others)?.squeeze(0)
        } else {
            self.run(op, &others)
        }
    }
}
