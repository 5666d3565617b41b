//! Convolutions.

use tensorjack::{ConvOptions, DType, Result, Tensor};

use super::Lowering::{self, Like, Many};
use super::window::{AutoPad, Axis, each, image_pads};
use super::{along, plus, product};
use crate::call::{Call, counts, invalid};
use crate::value::Value;

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "Conv" => Like(0, |n| {
            convolve(n, &n.image(0)?, &n.image(1)?, n.optional(2)?.as_ref())
        }),
        "ConvTranspose" => Like(0, transposed),
        "CausalConvWithState" => Many(causal),
        "Col2Im" => Like(0, columns_to_image),
        _ => return None,
    })
}

fn options<const N: usize>(axes: &[Axis], groups: usize) -> ConvOptions<N> {
    let options = ConvOptions::new()
        .with_stride(each(axes, |it| it.stride))
        .with_dilation(each(axes, |it| it.dilation));
    options
        .with_padding(each(axes, shared_pad))
        .with_groups(groups)
}

/// What our ops add on both sides.
fn shared_pad(axis: Axis) -> usize {
    axis.pads[0].min(axis.pads[1])
}

pub fn convolve(
    n: &Call<'_>,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let axes = Axis::padded(n, &x.shape()[2..], &weight.shape()[2..])?;
    slide(x, weight, bias, &axes, n.count("group", Some(1))?)
}

fn slide(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    axes: &[Axis],
    groups: usize,
) -> Result<Tensor> {
    let rest = image_pads(
        axes.iter()
            .map(|&axis| axis.pads.map(|pad| pad - shared_pad(axis))),
    );
    let x = if rest.as_flattened().iter().any(|&pad| pad > 0) {
        x.pad(rest, 0)?
    } else {
        x.clone()
    };
    match axes.len() {
        1 => x.conv1d(weight, bias, options(axes, groups)),
        2 => x.conv2d(weight, bias, options(axes, groups)),
        3 => x.conv3d(weight, bias, options(axes, groups)),
        len => Err(invalid(format!(
            "it has {len} axes, and up to 3 are supported"
        ))),
    }
}

fn transposed(n: &Call<'_>) -> Result<Tensor> {
    let (x, weight, bias, groups) = (
        n.image(0)?,
        n.image(1)?,
        n.optional(2)?,
        n.count("group", Some(1))?,
    );
    let (mut axes, auto) = (
        Axis::listed(n, &x.shape()[2..], &weight.shape()[2..])?,
        AutoPad::of(n)?,
    );
    let (more, asked) = (
        n.counts("output_padding", axes.len(), 0)?,
        n.ints("output_shape")?.map(counts).transpose()?,
    );
    ensure!(
        asked.as_ref().is_none_or(|it| it.len() >= axes.len()),
        "output_shape has too few sizes"
    );
    ensure!(!x.shape()[2..].contains(&0), "the image is empty");
    // What to cut from each end of the whole result. A negative count adds zeros.
    let mut cuts = Vec::new();
    for (at, axis) in axes.iter().enumerate() {
        let whole = ((axis.size - 1) * axis.stride + axis.span() + more[at]) as i64;
        let size = asked
            .as_ref()
            .map(|it| it[it.len() - axes.len() + at])
            .or(auto.is_same().then_some(axis.size * axis.stride));
        let [before, after] = match size.map(|size| whole - size as i64) {
            Some(total) if total < 0 => [0, total],
            Some(total) if auto == AutoPad::Upper => [total / 2, total - total / 2],
            Some(total) => [total - total / 2, total / 2],
            None => axis.pads.map(|pad| {
                if auto == AutoPad::Given {
                    pad as i64
                } else {
                    0
                }
            }),
        };
        cuts.push([before, after - more[at] as i64]);
    }
    let is_even = |(axis, [before, after]): (&Axis, &[i64; 2])| {
        (0..axis.stride as i64).contains(&(before - after))
    };
    let is_direct = axes.len() <= 2 && axes.iter().zip(&cuts).all(is_even);
    for (axis, cut) in axes.iter_mut().zip(&cuts) {
        axis.pads = [if is_direct { cut[0] as usize } else { 0 }; 2];
    }
    let extra = |at: usize| {
        if is_direct {
            (cuts[at][0] - cuts[at][1]) as usize
        } else {
            0
        }
    };
    let own_bias = bias.as_ref().filter(|_| is_direct);
    let whole = match axes.len() {
        1 => x.conv_transpose1d(&weight, own_bias, options(&axes, groups), extra(0)),
        2 => x.conv_transpose2d(
            &weight,
            own_bias,
            options(&axes, groups),
            [extra(0), extra(1)],
        ),
        _ => by_spreading(&x, &weight, &axes, groups),
    }?;
    if is_direct {
        return Ok(whole);
    }
    let cut = whole.pad(image_pads(cuts.iter().map(|cut| cut.map(|it| -it))), 0)?;
    plus(cut, bias.map(|bias| along(&bias, 1, x.rank())).transpose()?)
}

/// A transposed convolution as a plain one, over an image with zeros between its pixels.
fn by_spreading(x: &Tensor, weight: &Tensor, axes: &[Axis], groups: usize) -> Result<Tensor> {
    let (mut x, rank) = (x.clone(), x.rank());
    for (dim, axis) in (2..).zip(axes) {
        let gaps = Vec::from_iter(
            (0..=rank).map(|at| [0, if at == dim + 1 { axis.stride - 1 } else { 0 }]),
        );
        x = x
            .unsqueeze(dim + 1)?
            .pad(gaps, 0)?
            .flatten(dim, dim + 1)?
            .narrow(dim, 0, (axis.size - 1) * axis.stride + 1)?;
    }
    let grouped = weight
        .flip(Vec::from_iter(2..rank))?
        .reshape([&[groups, weight.size(0)? / groups], &weight.shape()[1..]].concat())?;
    let axes = Vec::from_iter(axes.iter().map(|&axis| Axis {
        stride: 1,
        pads: [axis.span() - 1; 2],
        ..axis
    }));
    slide(
        &x,
        &grouped.transpose(1, 2)?.flatten(0, 1)?,
        None,
        &axes,
        groups,
    )
}

fn causal(n: &Call<'_>) -> Result<Vec<Value>> {
    let (x, weight) = (n.x(0)?, n.x(1)?);
    let ([_, channels, len], kept) = (x.sizes()?, weight.size(2)?.saturating_sub(1));
    let whole = match n.optional(3)? {
        Some(past) => Tensor::cat(&[past, x], 2)?,
        None => x.pad(image_pads([[kept, 0]]), 0)?,
    };
    let y = whole.conv1d(
        &weight,
        n.optional(2)?.as_ref(),
        ConvOptions::new().with_groups(channels),
    )?;
    let is_gated = n.choice(
        "activation",
        &[("none", false), ("silu", true), ("swish", true)],
    )?;
    n.like(
        0,
        [
            if is_gated { y.silu()? } else { y },
            whole.narrow(2, len, kept)?,
        ],
    )
}

/// Adds each element of each window to the place that it would have been read from.
fn columns_to_image(n: &Call<'_>) -> Result<Tensor> {
    let (x, image, block) = (n.x(0)?, counts(&n.wholes(1)?)?, counts(&n.wholes(2)?)?);
    let ([batch, rows, _], axes) = (x.sizes()?, Axis::listed(n, &image, &block)?);
    let (channels, padded) = (
        rows / product(&block),
        Vec::from_iter(axes.iter().map(|it| it.padded_size())),
    );
    let mut places =
        Tensor::arange(0, product(&padded), 1, DType::U32, n.device)?.reshape(&padded)?;
    for (dim, axis) in axes.iter().enumerate() {
        places = places
            .unfold(dim, axis.span(), axis.stride)?
            .slice(-1, .., axis.dilation)?;
    }
    let places = places
        .permute(Vec::from_iter(
            (axes.len()..2 * axes.len()).chain(0..axes.len()),
        ))?
        .reshape([places.numel()])?;
    let sums = Tensor::zeros([batch, channels, product(&padded)], x.dtype(), n.device)?;
    let sums = sums.index_add(2, &places, &x.reshape([batch, channels, places.numel()])?)?;
    sums.reshape([&[batch, channels], &*padded].concat())?.pad(
        image_pads(axes.iter().map(|it| it.pads.map(|pad| -(pad as i64)))),
        0,
    )
}
