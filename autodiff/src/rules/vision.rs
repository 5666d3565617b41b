//! Gradients of convolution, pooling and batch norm.

use std::sync::Arc;

use tensorjack::op::{BackwardOp, VisionOp, Window};
use tensorjack::{ConvOptions, Result, Tensor};

use super::call::{Call, partial};
use super::{Backward, decomposed};
use crate::sums::Gradient;

pub(super) fn composite(op: &VisionOp, call: &Call<'_>) -> Option<Backward> {
    let (x, from) = (call.input(0), call.shape(0));
    let by_bias = partial(|g, _| g.sum([0, 2, 3], false));
    Some(match *op {
        VisionOp::Conv2d { window, groups } => {
            let (weight, filters) = (call.input(1), Filters::of(call, window, groups));
            // The last positions may lie past every window.
            let unseen = [0, 1].map(|axis| {
                (from[2 + axis] + 2 * window.padding[axis] - filters.span(axis))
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
        VisionOp::BatchNormTraining { eps } => {
            let (general, weight) = (decomposed::rule(call), call.input(1));
            let backward = BackwardOp::BatchNormTraining { eps }.into();
            Arc::new(move |arriving, wanted, at| {
                // The statistics seldom have a gradient of their own.
                let [Some(g), None, None] = &*arriving else {
                    return general(arriving, wanted, at);
                };
                let operands = [&x.get(at)?, g, &weight.get(at)?];
                let gradients = Tensor::apply(&backward, &operands, g.device())?;
                Ok(gradients
                    .into_iter()
                    .map(Gradient::Whole)
                    .map(Some)
                    .collect())
            })
        }
        _ => return None,
    })
}

#[derive(Clone, Copy)]
struct Filters {
    kernel_size: [usize; 2],
    window: Window,
    groups: usize,
}

impl Filters {
    fn of(call: &Call<'_>, window: Window, groups: usize) -> Self {
        let shape = call.inputs[1].shape();
        Self {
            kernel_size: [shape[2], shape[3]],
            window,
            groups,
        }
    }

    fn span(self, axis: usize) -> usize {
        (self.kernel_size[axis] - 1) * self.window.dilation[axis] + 1
    }

    fn options(self) -> ConvOptions<2> {
        ConvOptions::new()
            .with_stride(self.window.stride)
            .with_padding(self.window.padding)
            .with_dilation(self.window.dilation)
            .with_groups(self.groups)
    }

    /// The gradient of the weight, from the side that the kernel slides over and the side that has
    /// a position for each window. A transposed convolution swaps the two.
    fn gradient(self, image: &Tensor, responses: &Tensor) -> Result<Tensor> {
        let Self {
            kernel_size,
            window,
            groups,
        } = self;
        // A transposed one's output padding may make room for more windows.
        let [rows, columns] = [0, 1].map(|axis| {
            let room = image.shape()[2 + axis] + 2 * window.padding[axis] - self.span(axis);
            [
                0,
                room / window.stride[axis] + 1 - responses.shape()[2 + axis],
            ]
        });
        let responses = match rows[1] + columns[1] {
            0 => responses.clone(),
            _ => responses.pad([[0; 2], [0; 2], rows, columns], 0)?,
        };
        let op = BackwardOp::Conv2dWeight {
            kernel_size,
            window,
            groups,
        };
        Ok(Tensor::apply(&op.into(), &[image, &responses], image.device())?.swap_remove(0))
    }
}
