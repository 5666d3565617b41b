//! Convolution and pooling, as products and reductions over views of every window.

use super::window::{Window, span};
use crate::op::steps::{block_bytes, join};
use crate::{Result, Scalar, Tensor};

/// The most bytes of windows that a convolution copies out at once, on the host.
pub(super) const PATCH_BYTES: usize = 32 << 20;

pub(super) fn totals(
    x: &Tensor,
    kernel: [usize; 2],
    window: Window,
    size: [usize; 2],
) -> Result<Tensor> {
    windows(x, kernel, window, size, 0.0)?.sum([4, 5], false)
}

/// What average pooling divides each window by, found by pooling an image of ones. What hangs past
/// the padding never counts.
pub(in crate::op) fn divisors(
    image: [usize; 2],
    kernel: [usize; 2],
    window: Window,
    size: [usize; 2],
    count_include_pad: bool,
    like: &Tensor,
) -> Result<Tensor> {
    let counted = if count_include_pad {
        window.padding
    } else {
        [0; 2]
    };
    let [height, width] = [0, 1].map(|axis| image[axis] + 2 * counted[axis]);
    let padding = [0, 1].map(|axis| window.padding[axis] - counted[axis]);
    let ones = Tensor::ones([1, 1, height, width], like.dtype(), like.device())?;
    totals(&ones, kernel, Window { padding, ..window }, size)
}

/// Every window, as `[batch, channels, size[0], size[1], kernel[0], kernel[1]]`.
pub(in crate::op) fn windows(
    x: &Tensor,
    kernel: [usize; 2],
    window: Window,
    size: [usize; 2],
    fill: impl Into<Scalar>,
) -> Result<Tensor> {
    let spans = [0, 1].map(|axis| span(kernel[axis], window.dilation[axis]));
    let [rows, columns] = [0, 1].map(|axis| {
        let (before, reach) = (
            window.padding[axis],
            (size[axis] - 1) * window.stride[axis] + spans[axis],
        );
        [before, reach.saturating_sub(before + x.shape()[2 + axis])]
    });
    let mut view = x.pad([[0, 0], [0, 0], rows, columns], fill)?;
    for axis in 0..2 {
        view = view
            .unfold(2 + axis, spans[axis], window.stride[axis])?
            .narrow(2 + axis, 0, size[axis])?;
        view = view.slice(-1, .., window.dilation[axis])?;
    }
    Ok(view)
}

pub(super) fn convolve(
    x: &Tensor,
    weight: &Tensor,
    window: Window,
    groups: usize,
    size: [usize; 2],
) -> Result<Tensor> {
    let [filters, channels, rows, columns] = weight.sizes()?;
    let (batch, depth, [height, width]) = (x.shape()[0], channels * rows * columns, size);
    let patches = windows(x, [rows, columns], window, size, 0.0)?.permute([0, 1, 4, 5, 2, 3])?;
    let weight = weight.reshape([groups, filters / groups, depth])?;
    let line_bytes = patches.numel() / height * x.dtype().size();
    let band = (block_bytes(x.device(), PATCH_BYTES) / line_bytes.max(1)).max(1);
    let bands = (0..height).step_by(band).map(|start| {
        let lines = band.min(height - start);
        let patches =
            patches
                .narrow(4, start, lines)?
                .reshape([batch, groups, depth, lines * width])?;
        weight
            .matmul(&patches)?
            .reshape([batch, filters, lines, width])
    });
    join(bands.collect::<Result<_>>()?, 2)
}

/// Copies out the windows of a few images at a time, or of a few rows of one.
pub(in crate::op) fn weight_gradient(
    x: &Tensor,
    kernel: [usize; 2],
    window: Window,
    groups: usize,
    grad: &Tensor,
) -> Result<Tensor> {
    let ([batch, filters, height, width], channels) = (grad.sizes()?, x.size(1)? / groups);
    let patches = windows(x, kernel, window, [height, width], 0.0)?.permute([1, 4, 5, 0, 2, 3])?;
    let (grad, depth) = (grad.transpose(0, 1)?, channels * kernel[0] * kernel[1]);
    let line_bytes = (groups * depth).saturating_mul(width * x.dtype().size());
    let lines = (block_bytes(x.device(), PATCH_BYTES) / line_bytes).max(1);
    let images = (lines / height).max(1);
    let mut total = Tensor::zeros([groups, filters / groups, depth], x.dtype(), x.device())?;
    for image in (0..batch).step_by(images) {
        for line in (0..height).step_by(lines) {
            let (images, lines) = (images.min(batch - image), lines.min(height - line));
            let part = |all: &Tensor, rows| {
                all.narrow(-3, image, images)?
                    .narrow(-2, line, lines)?
                    .reshape([groups, rows, images * lines * width])
            };
            let patches = part(&patches, depth)?.transpose(1, 2)?;
            total.add_assign(&part(&grad, filters / groups)?.matmul(&patches)?)?;
        }
    }
    total.reshape([filters, channels, kernel[0], kernel[1]])
}
