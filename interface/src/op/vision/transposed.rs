//! Transposed convolution, as plain ones that multiply no inserted zeros.
//!
//! The results at one offset from a multiple of the stride, a *phase*, all come from the same taps.
//! So each phase is a plain convolution, and phases with as many taps are filters of the same one.

use alloc::vec;
use alloc::vec::Vec;

use super::VisionOp;
use super::window::Window;
use crate::op::steps::join;
use crate::{Result, Tensor};

/// The phases along one axis that have `taps` taps, `dilation` strides apart.
struct Run {
    /// The first tap of each phase. The rest follow `step` apart.
    firsts: core::ops::Range<usize>,
    taps: usize,
    step: usize,
    dilation: usize,
}

fn runs(kernel: usize, stride: usize, dilation: usize) -> Vec<Run> {
    let common = gcd(stride, dilation);
    let (step, dilation) = (stride / common, dilation / common);
    let (taps, longer) = (kernel / step, kernel % step);
    let runs = [(0..longer, taps + 1), (longer..step, taps)].into_iter();
    let runs = runs.filter(|(firsts, taps)| !firsts.is_empty() && *taps > 0);
    runs.map(|(firsts, taps)| Run {
        firsts,
        taps,
        step,
        dilation,
    })
    .collect()
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

pub(super) fn convolve_transposed(
    x: &Tensor,
    weight: &Tensor,
    window: Window,
    groups: usize,
    size: [usize; 2],
) -> Result<Tensor> {
    let ([batch, channels, ..], [_, filters, rows, columns]) = (x.sizes::<4>()?, weight.sizes()?);
    let by_filter = weight
        .reshape([groups, channels / groups, filters, rows, columns])?
        .transpose(1, 2)?
        .reshape([groups * filters, channels / groups, rows, columns])?;
    let [down, across] = [0, 1].map(|axis| {
        runs(
            weight.shape()[2 + axis],
            window.stride[axis],
            window.dilation[axis],
        )
    });
    // Every phase gets the length of the longest, and one more position, which is zero.
    let lengths = [(0, &down[0]), (1, &across[0])]
        .map(|(axis, run)| x.shape()[2 + axis] + (run.taps - 1) * run.dilation + 1);
    let phases = |vertical: &Run, horizontal: &Run| {
        let pair = [vertical, horizontal];
        let mut kernels = by_filter.clone();
        for (dim, run) in [(2, vertical), (3, horizontal)] {
            let (start, count) = (run.firsts.start, run.firsts.len());
            kernels = kernels
                .narrow(dim, start, (run.taps - 1) * run.step + count)?
                .unfold(dim, count, run.step)?;
        }
        let kernels = kernels
            .flip([2, 3])?
            .permute([0, 4, 5, 1, 2, 3])?
            .flatten(0, 2)?;
        let window = Window {
            stride: [1; 2],
            padding: pair.map(|run| (run.taps - 1) * run.dilation),
            dilation: pair.map(|run| run.dilation),
        };
        let planes = x.run(VisionOp::Conv2d { window, groups }, &[&kernels])?;
        let [_, _, height, width] = planes.sizes()?;
        planes
            .pad(
                [
                    [0, 0],
                    [0, 0],
                    [0, lengths[0] - height],
                    [0, lengths[1] - width],
                ],
                0,
            )?
            .reshape([
                batch * groups * filters,
                vertical.firsts.len(),
                horizontal.firsts.len(),
                lengths[0],
                lengths[1],
            ])
    };
    let band = |vertical| {
        join(
            across
                .iter()
                .map(|it| phases(vertical, it))
                .collect::<Result<_>>()?,
            2,
        )
    };
    let planes = join(down.iter().map(band).collect::<Result<_>>()?, 1)?;
    let mut image = planes.permute([0, 3, 1, 4, 2])?;
    // From here on the two axes are each one dim, of the positions of all phases in turn.
    let counts = [planes.size(1)?, planes.size(2)?];
    image = image.reshape([
        batch,
        groups * filters,
        lengths[0] * counts[0],
        lengths[1] * counts[1],
    ])?;
    for axis in 0..2 {
        image = place(&image, axis, counts[axis], window, size[axis])?;
    }
    image.contiguous()
}

/// Puts the phases along one axis where they belong in the result, and crops it.
fn place(
    image: &Tensor,
    axis: usize,
    phases: usize,
    window: Window,
    size: usize,
) -> Result<Tensor> {
    let (dim, stride, dilation, crop) = (
        2 + axis,
        window.stride[axis],
        window.dilation[axis],
        window.padding[axis],
    );
    let len = image.shape()[dim];
    if phases == stride && dilation == 1 && crop + size <= len {
        return image.narrow(dim, crop, size);
    }
    let mut sources = vec![len as u32 - 1; size];
    for source in 0..len {
        let position = source / phases * stride + source % phases * dilation;
        if let Some(slot) = position
            .checked_sub(crop)
            .and_then(|at| sources.get_mut(at))
        {
            *slot = source as u32;
        }
    }
    image.index_select(dim, &Tensor::from_vec(sources, [size], image.device())?)
}
