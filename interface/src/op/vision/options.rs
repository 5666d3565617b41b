//! The options of convolution and pooling.

use super::VisionOp;
use super::window::Window;

/// The attributes of a convolution over `AXES` spatial dims.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct ConvOptions<const AXES: usize> {
    pub(super) stride: [usize; AXES],
    pub(super) padding: [usize; AXES],
    pub(super) dilation: [usize; AXES],
    pub(super) groups: usize,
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

    /// The number of groups.
    pub fn groups(self) -> usize {
        self.groups
    }

    /// As a window over an image, whose height is 1 if there is one axis.
    pub(super) fn window(self) -> Window {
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
    pub(super) kernel_size: [usize; 2],
    pub(super) window: Window,
    pub(super) ceil_mode: bool,
    pub(super) count_include_pad: bool,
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

    pub(super) fn max(self) -> VisionOp {
        let Self {
            kernel_size,
            window,
            ceil_mode,
            ..
        } = self;
        VisionOp::MaxPool2d {
            kernel_size,
            window,
            ceil_mode,
        }
    }

    pub(super) fn average(self) -> VisionOp {
        let Self {
            kernel_size,
            window,
            ceil_mode,
            count_include_pad,
        } = self;
        VisionOp::AvgPool2d {
            kernel_size,
            window,
            ceil_mode,
            count_include_pad,
        }
    }
}

/// The attributes of pooling over one axis. Each means what it does in [`PoolOptions`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Pool1dOptions(pub(super) PoolOptions);

impl Pool1dOptions {
    /// Windows of `kernel_size`, side by side, with no padding.
    pub fn new(kernel_size: usize) -> Self {
        Self(PoolOptions::new([1, kernel_size]))
    }

    /// The distance between windows.
    pub fn with_stride(self, stride: usize) -> Self {
        Self(self.0.with_stride([1, stride]))
    }

    /// The positions added on both sides.
    pub fn with_padding(self, padding: usize) -> Self {
        Self(self.0.with_padding([0, padding]))
    }

    /// The distance between a window's elements.
    pub fn with_dilation(self, dilation: usize) -> Self {
        Self(self.0.with_dilation([1, dilation]))
    }

    /// Whether to keep a last window that hangs over the edge.
    pub fn with_ceil_mode(self, ceil_mode: bool) -> Self {
        Self(self.0.with_ceil_mode(ceil_mode))
    }

    /// Whether padding counts in an average's divisor.
    pub fn with_count_include_pad(self, count_include_pad: bool) -> Self {
        Self(self.0.with_count_include_pad(count_include_pad))
    }
}
