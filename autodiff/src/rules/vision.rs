//! Gradients of convolution and pooling. None of them copies out every window.

use tensorjack::op::{BackwardOp, VisionOp, Window};
use tensorjack::{ConvOptions, Result, Tensor};

use super::Backward;
use super::call::{Call, partial};

pub(super) fn composite(op: &VisionOp, call: &Call<'_>) -> Option<Backward> {
    let (x, from) = (call.input(0), call.shape(0));
    let by_bias = partial(|g, _| g.sum([0, 2, 3], false));
    Some(match *op {
        VisionOp::Conv2d { window, groups } => {
            let (weight, filters) = (call.input(1), Filters::of(call, window, groups));
            // The last positions may lie past every window.
            let unseen = [0, 1].map(|axis| {
                (from[2 + axis] + 2 * window.padding[axis] - filters.slide.span(axis))
                    % window.stride[axis]
            });
            call.each([
                partial(move |g, at| {
                    g.conv_transpose2d(&weight.get(at)?, None, filters.options(), unseen)
                }),
                partial(move |g, at| filters.gradient(&x.get(at)?, g)),
                by_bias,
            ])
        }
        VisionOp::ConvTranspose2d { window, groups, .. } => {
            let (weight, filters) = (call.input(1), Filters::of(call, window, groups));
            call.each([
                partial(move |g, at| {
                    g.conv2d(&weight.get(at)?, None, filters.options())?
                        .narrow(2, 0, from[2])?
                        .narrow(3, 0, from[3])
                }),
                partial(move |g, at| filters.gradient(g, &x.get(at)?)),
                by_bias,
            ])
        }
        VisionOp::MaxPool2d {
            kernel_size,
            window,
            ceil_mode,
        } => {
            let backward = BackwardOp::MaxPool2d {
                kernel_size,
                window,
                ceil_mode,
            };
            call.through(backward, 1)
        }
        VisionOp::AvgPool2d {
            kernel_size,
            window,
            ceil_mode,
            count_include_pad,
        } => {
            let backward = BackwardOp::AvgPool2d {
                input_size: [from[2], from[3]],
                kernel_size,
                window,
                ceil_mode,
                count_include_pad,
            };
            call.through(backward, 0)
        }
        _ => return None,
    })
}

/// A kernel's way over an image.
#[derive(Clone, Copy)]
struct Slide {
    kernel: [usize; 2],
    window: Window,
}

impl Slide {
    fn span(self, axis: usize) -> usize {
        (self.kernel[axis] - 1) * self.window.dilation[axis] + 1
    }

    /// For each element of the kernel in row-major order, a view of what it meets in each window.
    /// `like` has one position for each window.
    fn taps(self, image: &Tensor, like: &Tensor) -> Result<Vec<Tensor>> {
        let Window {
            stride,
            padding,
            dilation,
        } = self.window;
        let counts = [like.size(2)?, like.size(3)?];
        let [rows, columns] = [0, 1].map(|axis| {
            let reach = (counts[axis] - 1) * stride[axis] + self.span(axis);
            [
                padding[axis],
                reach.saturating_sub(padding[axis] + image.shape()[2 + axis]),
            ]
        });
        let padded = image.pad([[0, 0], [0, 0], rows, columns], 0)?;
        let tap = |element: usize| {
            let offsets = [element / self.kernel[1], element % self.kernel[1]];
            (0..2).try_fold(padded.clone(), |view, axis| {
                let first = (offsets[axis] * dilation[axis]) as i64;
                view.slice(2 + axis, first.., stride[axis])?
                    .narrow(2 + axis, 0, counts[axis])
            })
        };
        (0..self.kernel[0] * self.kernel[1]).map(tap).collect()
    }
}

#[derive(Clone, Copy)]
struct Filters {
    slide: Slide,
    groups: usize,
}

impl Filters {
    fn of(call: &Call<'_>, window: Window, groups: usize) -> Self {
        let shape = call.inputs[1].shape();
        Self {
            slide: Slide {
                kernel: [shape[2], shape[3]],
                window,
            },
            groups,
        }
    }

    fn options(self) -> ConvOptions<2> {
        let Window {
            stride,
            padding,
            dilation,
        } = self.slide.window;
        ConvOptions::new()
            .with_stride(stride)
            .with_padding(padding)
            .with_dilation(dilation)
            .with_groups(self.groups)
    }

    /// The gradient of the weight, from the side that the kernel slides over and the side that has
    /// a position for each window. A transposed convolution swaps the two.
    fn gradient(self, image: &Tensor, responses: &Tensor) -> Result<Tensor> {
        let [batch, filters, height, width] = responses.sizes()?;
        let by_group = |x: &Tensor| {
            x.transpose(0, 1)?.reshape([
                self.groups,
                x.size(1)? / self.groups,
                batch * height * width,
            ])
        };
        let grouped = by_group(responses)?;
        let taps = self.slide.taps(image, responses)?;
        let products = taps
            .iter()
            .map(|tap| grouped.matmul(&by_group(tap)?.transpose(1, 2)?));
        let [rows, columns] = self.slide.kernel;
        Tensor::stack(&products.collect::<Result<Vec<_>>>()?, -1)?.reshape([
            filters,
            image.size(1)? / self.groups,
            rows,
            columns,
        ])
    }
}
