//! Convolution over three axes, as one over two with the depth folded into the channels.

use super::options::ConvOptions;
use super::window::{Window, check_groups, slide, span};
use crate::op::check::{Check, Takes};
use crate::{Result, Spec, Tensor};

impl ConvOptions<3> {
    /// As a window over two of the axes.
    fn over(self, axes: [usize; 2]) -> Window {
        Window {
            stride: axes.map(|axis| self.stride[axis]),
            padding: axes.map(|axis| self.padding[axis]),
            dilation: axes.map(|axis| self.dilation[axis]),
        }
    }
}

pub(super) fn infer(check: Check<'_>, options: ConvOptions<3>) -> Result<Spec> {
    let ([x, weight], bias) = check.operands_and_option()?;
    let [batch, channels, volume @ ..] = check.ranked::<5>("the input", x)?;
    let [filters, per_group, kernel @ ..] = check.ranked::<5>("the weight", weight)?;
    check_groups(
        check,
        options.groups,
        filters,
        per_group.checked_mul(options.groups) == Some(channels),
    )?;
    let sizes = |axes: [usize; 2]| {
        slide(
            check.op,
            axes.map(|it| volume[it]),
            axes.map(|it| kernel[it]),
            options.over(axes),
            false,
        )
    };
    let ([depth, _], [height, width]) = (sizes([0, 1])?, sizes([1, 2])?);
    if let Some(bias) = bias {
        check.shaped("the bias", bias, &[filters])?;
    }
    Ok(Spec::new(
        [batch, filters, depth, height, width],
        check.same_dtype(x, check.inputs, Takes::Floats)?,
    ))
}

pub(super) fn convolve(
    inputs: &[Tensor],
    options: ConvOptions<3>,
    output: &Spec,
) -> Result<Tensor> {
    let (x, weight) = (&inputs[0], &inputs[1]);
    let ([batch, channels, _, height, width], taps) = (x.sizes()?, weight.size(2)?);
    let (shape, dilation) = (output.shape(), options.dilation[0]);
    let slabs = x
        .pad([[0; 2], [0; 2], [options.padding[0]; 2], [0; 2], [0; 2]], 0)?
        .unfold(2, span(taps, dilation), options.stride[0])?
        .slice(-1, .., dilation)?
        .permute([0, 2, 1, 5, 3, 4])?
        .reshape([batch * shape[2], channels * taps, height, width])?;
    let op = super::VisionOp::Conv2d {
        window: options.over([1, 2]),
        groups: options.groups,
    };
    slabs
        .on_images(op, Some(&weight.flatten(1, 2)?), inputs.get(2))?
        .reshape([batch, shape[2], shape[1], shape[3], shape[4]])?
        .transpose(1, 2)?
        .contiguous()
}
