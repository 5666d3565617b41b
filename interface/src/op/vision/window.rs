//! How a kernel slides over an image, and the sizes that follow.
#![allow(missing_docs, reason = "each variant documents its fields")]

use serde::{Deserialize, Serialize};

use crate::backend::Operand;
use crate::error::require;
use crate::op::check::{Check, Takes};
use crate::{Result, Spec};

/// How a kernel slides over the `[height, width]` of an image.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub stride: [usize; 2],
    /// Added on both sides.
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

/// Far above real use, and low enough that the sums and products below fit an `i128`.
pub(super) const MAX_ATTRIBUTE: usize = 1 << 24;

pub(super) fn check_groups(
    check: Check<'_>,
    groups: usize,
    divided: usize,
    channels_agree: bool,
) -> Result<()> {
    let (x, weight) = (check.inputs[0].shape(), check.inputs[1].shape());
    require!(
        groups > 0 && divided.is_multiple_of(groups) && channels_agree,
        check.op,
        "an input of shape {x:?} and a weight of shape {weight:?} do not agree in {groups} groups"
    );
    Ok(())
}

pub(super) fn filtered(
    check: Check<'_>,
    x: &Operand,
    bias: Option<&Operand>,
    shape: [usize; 4],
) -> Result<Spec> {
    if let Some(bias) = bias {
        check.shaped("the bias", bias, &shape[1..2])?;
    }
    Ok(Spec::new(
        shape,
        check.same_dtype(x, check.inputs, Takes::Floats)?,
    ))
}

pub(in crate::op) fn pool(
    check: Check<'_>,
    kernel: [usize; 2],
    window: Window,
    ceil_mode: bool,
) -> Result<Spec> {
    let [x] = check.operands()?;
    let [batch, channels, height, width] = check.ranked("the input", x)?;
    let [height, width] = slide(check.op, [height, width], kernel, window, ceil_mode)?;
    let padding = window.padding;
    let small = padding[0] <= kernel[0] / 2 && padding[1] <= kernel[1] / 2;
    require!(
        small,
        check.op,
        "padding {padding:?} is more than half of the kernel {kernel:?}"
    );
    Ok(Spec::new(
        [batch, channels, height, width],
        check.dtype(x.dtype(), Takes::Floats)?,
    ))
}

pub(super) fn check_window(
    op: &str,
    image: [usize; 2],
    kernel: [usize; 2],
    window: Window,
) -> Result<()> {
    require!(!image.contains(&0), op, "an image of {image:?} is empty");
    for (name, pair, least) in [
        ("kernel size", kernel, 1),
        ("stride", window.stride, 1),
        ("dilation", window.dilation, 1),
        ("padding", window.padding, 0),
    ] {
        let valid = pair
            .iter()
            .all(|value| (least..=MAX_ATTRIBUTE).contains(value));
        require!(
            valid,
            op,
            "the {name} must be from {least} to {MAX_ATTRIBUTE}, got {pair:?}"
        );
    }
    Ok(())
}

/// The positions that a dilated kernel spans.
pub(super) fn span(kernel: usize, dilation: usize) -> usize {
    (kernel - 1).saturating_mul(dilation).saturating_add(1)
}

/// How many times the kernel fits along each axis.
pub(super) fn slide(
    op: &str,
    image: [usize; 2],
    kernel: [usize; 2],
    window: Window,
    ceil_mode: bool,
) -> Result<[usize; 2]> {
    check_window(op, image, kernel, window)?;
    let counts = [0, 1].map(|axis| {
        let [size, stride, padding] =
            [image, window.stride, window.padding].map(|pair| pair[axis] as i128);
        let room = size + 2 * padding - span(kernel[axis], window.dilation[axis]) as i128;
        let count = (room + if ceil_mode { stride - 1 } else { 0 }).div_euclid(stride) + 1;
        // Rounding up must not add a window that starts past the image.
        count - i128::from(ceil_mode && (count - 1) * stride >= size + padding)
    });
    positive(op, counts, image, kernel, window)
}

/// The size of a transposed convolution's result.
pub(super) fn spread(
    op: &str,
    image: [usize; 2],
    kernel: [usize; 2],
    window: Window,
    extra: [usize; 2],
) -> Result<[usize; 2]> {
    check_window(op, image, kernel, window)?;
    let small = (0..2).all(|axis| extra[axis] < window.stride[axis].max(window.dilation[axis]));
    require!(
        small,
        op,
        "output padding {extra:?} must be less than the stride or the dilation"
    );
    let sizes = [0, 1].map(|axis| {
        let [size, stride, padding, extra] =
            [image, window.stride, window.padding, extra].map(|pair| pair[axis] as i128);
        (size - 1) * stride - 2 * padding
            + span(kernel[axis], window.dilation[axis]) as i128
            + extra
    });
    positive(op, sizes, image, kernel, window)
}

pub(super) fn positive(
    op: &str,
    sizes: [i128; 2],
    image: [usize; 2],
    kernel: [usize; 2],
    window: Window,
) -> Result<[usize; 2]> {
    require!(
        sizes[0] > 0 && sizes[1] > 0,
        op,
        "a kernel of {kernel:?} with {window:?} leaves nothing of an image of {image:?}"
    );
    Ok(sizes.map(|size| usize::try_from(size).unwrap_or(usize::MAX)))
}
