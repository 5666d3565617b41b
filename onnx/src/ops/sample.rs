//! Reading images at computed positions.

use tensorjack::{ConvOptions, GridPadding, Interpolation, Result, Tensor};

use super::Lowering::{self, Like};
use super::window::Axis;
use super::{along, counting, wide};
use crate::call::{Call, counts};

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "GridSample" => Like(0, grid_sample),
        "AffineGrid" => Like(0, affine_grid),
        "DeformConv" => Like(0, deformable),
        _ => return None,
    })
}

fn grid_sample(n: &Call<'_>) -> Result<Tensor> {
    use {GridPadding::*, Interpolation::*};
    let mode = n.choice(
        "mode",
        &[
            ("linear", Linear),
            ("bilinear", Linear),
            ("nearest", Nearest),
            ("cubic", Cubic),
            ("bicubic", Cubic),
        ],
    )?;
    let padding = n.choice(
        "padding_mode",
        &[
            ("zeros", Zeros),
            ("border", Border),
            ("reflection", Reflection),
        ],
    )?;
    let x = wide(&n.x(0)?)?;
    ensure!(
        x.rank() == 4,
        "only images of two axes are supported, got shape {:?}",
        x.shape()
    );
    x.grid_sample(
        &n.x(1)?.cast(x.dtype())?,
        mode,
        padding,
        n.flag("align_corners", false)?,
    )
}

fn affine_grid(n: &Call<'_>) -> Result<Tensor> {
    let (theta, size, is_aligned) = (
        wide(&n.x(0)?)?,
        counts(&n.wholes(1)?)?,
        n.flag("align_corners", false)?,
    );
    ensure!(
        size.len() > 2,
        "{size:?} is not the size of a batch of images"
    );
    let (image, mut columns) = (&size[2..], Vec::new());
    for (dim, &len) in image.iter().enumerate().rev() {
        let (span, first) = if is_aligned {
            (len.max(2) - 1, 0.0)
        } else {
            (len, 0.5)
        };
        let line = counting(len, &theta)?
            .add(first)?
            .mul(2.0 / span as f64)?
            .sub(1)?;
        columns.push(along(&line, dim, image.len())?.expand(image)?);
    }
    columns.push(columns[0].full_like(1)?);
    let points = Tensor::stack(&columns, -1)?
        .flatten(0, -2)?
        .matmul(&theta.transpose(1, 2)?)?;
    points.reshape([&[theta.size(0)?], image, &[image.len()]].concat())
}

/// Samples every tap of every window, and then mixes the taps with a convolution of size 1.
fn deformable(n: &Call<'_>) -> Result<Tensor> {
    let (x, weight, offsets) = (wide(&n.x(0)?)?, wide(&n.x(1)?)?, wide(&n.x(2)?)?);
    let ([batch, channels, height, width], [filters, own, rows, columns]) =
        (x.sizes()?, weight.sizes()?);
    let (axes, groups, [_, _, down, across]) = (
        Axis::listed(n, &[height, width], &[rows, columns])?,
        n.count("offset_group", Some(1))?,
        offsets.sizes()?,
    );
    let offsets =
        offsets.reshape([batch.saturating_mul(groups), rows, columns, 2, down, across])?;
    let coordinate = |at: usize| {
        let axis = axes[at];
        let taps = along(&counting(axis.kernel, &x)?.mul(axis.dilation)?, 1 + at, 5)?;
        let starts = along(
            &counting([down, across][at], &x)?
                .mul(axis.stride)?
                .sub(axis.pads[0])?,
            3 + at,
            5,
        )?;
        offsets
            .select(3, at)?
            .add(&taps.add(&starts)?)?
            .add(0.5)?
            .mul(2.0 / axis.size as f64)?
            .sub(1)?
            .flatten(1, 3)
    };
    let grid = Tensor::stack(&[coordinate(1)?, coordinate(0)?], -1)?;
    let mut taps = x
        .reshape([grid.size(0)?, channels / groups, height, width])?
        .grid_sample(&grid, Interpolation::Linear, GridPadding::Zeros, false)?;
    if let Some(mask) = n.optional(4)? {
        taps = taps.mul(&wide(&mask)?.reshape([grid.size(0)?, 1, grid.size(1)?, across])?)?;
    }
    let (kernel, bias) = (
        rows * columns,
        n.optional(3)?.as_ref().map(wide).transpose()?,
    );
    let (taps, weight) = (
        taps.reshape([batch, channels.saturating_mul(kernel), down, across])?,
        weight.reshape([filters, own.saturating_mul(kernel), 1, 1])?,
    );
    taps.conv2d(
        &weight,
        bias.as_ref(),
        ConvOptions::new().with_groups(n.count("group", Some(1))?),
    )
}
