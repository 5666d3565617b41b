//! Convolution, pooling and batch norm.

use smallvec::SmallVec;

use super::Tensor;
use crate::Result;
use crate::error::require;
use crate::op::{VisionOp, Window};

/// The attributes of a convolution over `AXES` spatial dims.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct ConvOptions<const AXES: usize> {
    stride: [usize; AXES],
    padding: [usize; AXES],
    dilation: [usize; AXES],
    groups: usize,
}

impl<const AXES: usize> Default for ConvOptions<AXES> {
    fn default() -> Self {
        Self {
            stride: [1; AXES],
            padding: [0; AXES],
            dilation: [1; AXES],
            groups: 1,
        }
    }
}

impl<const AXES: usize> ConvOptions<AXES> {
    /// A stride and a dilation of 1, no padding, and one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between windows.
    pub fn with_stride(self, stride: [usize; AXES]) -> Self {
        Self { stride, ..self }
    }

    /// The zeros added on both sides.
    pub fn with_padding(self, padding: [usize; AXES]) -> Self {
        Self { padding, ..self }
    }

    /// The distance between a window's elements.
    pub fn with_dilation(self, dilation: [usize; AXES]) -> Self {
        Self { dilation, ..self }
    }

    /// How many separate convolutions the channels are split into.
    pub fn with_groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// As a window over an image, whose height is 1 if there is one axis.
    fn window(self) -> Window {
        let pair = |values: [usize; AXES], neutral| {
            [
                if AXES == 1 { neutral } else { values[0] },
                values[AXES - 1],
            ]
        };
        Window {
            stride: pair(self.stride, 1),
            padding: pair(self.padding, 0),
            dilation: pair(self.dilation, 1),
        }
    }
}

/// The attributes of pooling.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct PoolOptions {
    kernel_size: [usize; 2],
    window: Window,
    ceil_mode: bool,
    count_include_pad: bool,
}

impl PoolOptions {
    /// Windows of `kernel_size`, side by side, with no padding.
    pub fn new(kernel_size: [usize; 2]) -> Self {
        let window = Window {
            stride: kernel_size,
            padding: [0; 2],
            dilation: [1; 2],
        };
        Self {
            kernel_size,
            window,
            ceil_mode: false,
            count_include_pad: true,
        }
    }

    /// The distance between windows.
    pub fn with_stride(mut self, stride: [usize; 2]) -> Self {
        self.window.stride = stride;
        self
    }

    /// The positions added on both sides: at most half of the kernel.
    pub fn with_padding(mut self, padding: [usize; 2]) -> Self {
        self.window.padding = padding;
        self
    }

    /// The distance between a window's elements. Only max pooling takes one above 1.
    pub fn with_dilation(mut self, dilation: [usize; 2]) -> Self {
        self.window.dilation = dilation;
        self
    }

    /// Whether to keep a last window that hangs over the edge.
    pub fn with_ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Whether padding counts in an average's divisor, as it does by default.
    pub fn with_count_include_pad(self, count_include_pad: bool) -> Self {
        Self {
            count_include_pad,
            ..self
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
