//! Reading an image at other positions than its own.
#![allow(missing_docs, reason = "each variant documents its fields")]

mod grid;
mod taps;

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use taps::Taps;

use super::check::{Check, Takes};
use super::steps::widen;
use crate::error::require;
use crate::{PoolOptions, Result, Spec, Tensor};

/// The longest axis, past which `f32` cannot tell positions apart.
const MAX_AXIS: usize = 1 << 24;

/// Ops on `[batch, channels, ...]`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ResampleOp {
    /// `(x)`, with a size for each dim after the channels.
    Interpolate {
        size: Vec<usize>,
        mode: Interpolation,
        align_corners: bool,
        antialias: bool,
    },
    /// `(x)`, of rank 4.
    AdaptiveAvgPool2d { output_size: [usize; 2] },
    /// `(x, grid)`, both of rank 4.
    GridSample {
        mode: Interpolation,
        padding_mode: GridPadding,
        align_corners: bool,
    },
}

/// How a value between pixels is found.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Interpolation {
    /// From one pixel. In `interpolate` it is the one that the new pixel starts in.
    Nearest,
    /// From the pixel under the new one's centre. Only `interpolate` takes it.
    NearestExact,
    /// From two along each axis.
    #[doc(alias = "bilinear")]
    #[serde(alias = "bilinear", alias = "trilinear")]
    Linear,
    /// From four along each axis.
    #[doc(alias = "bicubic")]
    #[serde(alias = "bicubic")]
    Cubic,
}

/// What [`Tensor::grid_sample`] finds outside the image.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GridPadding {
    /// Zeros.
    Zeros,
    /// The nearest edge.
    Border,
    /// The mirror image.
    Reflection,
}

/// The attributes of [`Tensor::interpolate`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct InterpolateOptions {
    mode: Interpolation,
    align_corners: bool,
    antialias: bool,
}

impl InterpolateOptions {
    /// The two images' outer edges line up, and there is no antialiasing.
    pub fn new(mode: Interpolation) -> Self {
        Self {
            mode,
            align_corners: false,
            antialias: false,
        }
    }

    /// Lines up the centres of the corner pixels instead. The nearest modes do not take it.
    pub fn with_align_corners(self, align_corners: bool) -> Self {
        Self {
            align_corners,
            ..self
        }
    }

    /// Widens the filter when shrinking, as Pillow does. The nearest modes do not take it.
    pub fn with_antialias(self, antialias: bool) -> Self {
        Self { antialias, ..self }
    }
}

pub(super) fn name(op: &ResampleOp) -> &'static str {
    match op {
        ResampleOp::Interpolate { .. } => "interpolate",
        ResampleOp::AdaptiveAvgPool2d { .. } => "adaptive_avg_pool2d",
        ResampleOp::GridSample { .. } => "grid_sample",
    }
}

pub(super) fn infer(resample: &ResampleOp, check: Check<'_>) -> Result<Spec> {
    let op = check.op;
    let (x, size) = match resample {
        ResampleOp::Interpolate {
            size,
            mode,
            align_corners,
            antialias,
        } => {
            let is_smooth = matches!(mode, Interpolation::Linear | Interpolation::Cubic);
            require!(
                is_smooth || !(align_corners | antialias),
                op,
                "{mode:?} takes neither align_corners nor antialias"
            );
            (&check.operands::<1>()?[0], &size[..])
        }
        ResampleOp::AdaptiveAvgPool2d { output_size } => {
            (&check.operands::<1>()?[0], &output_size[..])
        }
        ResampleOp::GridSample { mode, .. } => {
            let [x, grid] = check.operands()?;
            require!(
                *mode != Interpolation::NearestExact,
                op,
                "the mode must be Nearest, Linear or Cubic"
            );
            let [batch, _, height, width] = check.ranked("the input", x)?;
            check.countable(height.saturating_mul(width))?;
            let [_, rows, columns, _] = check.ranked("the grid", grid)?;
            check.shaped("the grid", grid, &[batch, rows, columns, 2])?;
            (x, &grid.shape()[1..3])
        }
    };
    let shape = x.shape();
    require!(
        !size.is_empty() && shape.len() == 2 + size.len(),
        op,
        "expected [batch, channels] and a dim for each of {size:?}, got {shape:?}"
    );
    let is_valid = shape[2..].iter().all(|it| (1..=MAX_AXIS).contains(it))
        && size.iter().all(|&it| it <= MAX_AXIS);
    require!(
        is_valid,
        op,
        "an axis must have from 1 to {MAX_AXIS} pixels, got {shape:?} and {size:?}"
    );
    Ok(Spec::new(
        [&shape[..2], size].concat(),
        check.same_dtype(x, check.inputs, Takes::Floats)?,
    ))
}

pub(super) fn decompose(op: &ResampleOp, inputs: &[Tensor], output: &Spec) -> Result<Tensor> {
    let x = widen(&inputs[0])?;
    let by_axis = |taps: &dyn Fn(usize, usize) -> Taps| {
        (2..x.rank()).rev().try_fold(x.clone(), |x, dim| {
            match (x.shape()[dim], output.shape()[dim]) {
                (from, to) if from == to => Ok(x),
                (from, to) => taps(from, to).apply(&x, dim),
            }
        })
    };
    match *op {
        ResampleOp::Interpolate {
            mode,
            align_corners,
            antialias,
            ..
        } => by_axis(&|from, to| match antialias {
            true => Taps::antialiased(from, to, mode, align_corners),
            false => Taps::interpolating(from, to, mode, align_corners),
        }),
        ResampleOp::AdaptiveAvgPool2d { output_size } => {
            let kernel = [0, 1].map(|axis| x.shape()[2 + axis] / output_size[axis]);
            if (0..2).all(|axis| kernel[axis] * output_size[axis] == x.shape()[2 + axis]) {
                return x.avg_pool2d(PoolOptions::new(kernel));
            }
            by_axis(&Taps::averaging)
        }
        ResampleOp::GridSample {
            mode,
            padding_mode,
            align_corners,
        } => grid::sample(&x, &widen(&inputs[1])?, mode, padding_mode, align_corners),
    }
}

/// Resampling `[batch, channels, ...]`.
impl Tensor {
    /// Resizes the dims after the channels to `size`.
    #[doc(alias = "upsample")]
    pub fn interpolate(
        &self,
        size: impl AsRef<[usize]>,
        options: InterpolateOptions,
    ) -> Result<Self> {
        let InterpolateOptions {
            mode,
            align_corners,
            antialias,
        } = options;
        let size = size.as_ref().into();
        self.run(
            ResampleOp::Interpolate {
                size,
                mode,
                align_corners,
                antialias,
            },
            &[],
        )
    }

    /// Averages over windows that are as even as can be, to an image of `output_size`. It also takes no batch dim.
    pub fn adaptive_avg_pool2d(&self, output_size: [usize; 2]) -> Result<Self> {
        self.on_images(ResampleOp::AdaptiveAvgPool2d { output_size }, None, None)
    }

    /// Reads these images at the points of `grid`, which is `[batch, height, width, 2]`.
    ///
    /// A point is `x` and then `y`, from -1 to 1: the images' outer edges, or with `align_corners`
    /// the centres of their corner pixels.
    pub fn grid_sample(
        &self,
        grid: &Self,
        mode: Interpolation,
        padding_mode: GridPadding,
        align_corners: bool,
    ) -> Result<Self> {
        self.run(
            ResampleOp::GridSample {
                mode,
                padding_mode,
                align_corners,
            },
            &[grid],
        )
    }
}
