//! Convolution with few filters or windows, as a product whose right matrix is read straight from
//! the image's windows.

use tensorjack::backend::Operand;
use tensorjack::op::Window;
use tensorjack::{Result, Spec};

use super::blocked::{self, Right, Sizes};
use super::tile::Rows;
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::kernels::copy::dense_f32;
use crate::kernels::pool::within_image;
use crate::walk::copy_run;

/// For each image and group, a row for each channel and kernel tap, and a column for each window.
struct Patches<'a> {
    pixels: &'a [f32],
    /// Channels in a group, and the height and the width of the image.
    size: [usize; 3],
    kernel: [usize; 2],
    window: Window,
    /// The height and the width of the result.
    windows: [usize; 2],
}

impl Right for Patches<'_> {
    fn along_depth(&self) -> bool {
        false
    }

    fn line<'s>(
        &'s self,
        matrix: usize,
        line: usize,
        start: usize,
        len: usize,
        scratch: &'s mut Scratch,
    ) -> &'s [f32] {
        let ([channels, height, width], [_, across], window) =
            (self.size, self.windows, self.window);
        let taps = self.kernel[0] * self.kernel[1];
        let plane =
            &self.pixels[(matrix * channels + line / taps) * height * width..][..height * width];
        if taps == 1 && window.stride == [1, 1] && window.padding == [0, 0] {
            return &plane[start..start + len];
        }
        let (rows, top) = within_image(
            window,
            0,
            line % taps / self.kernel[1],
            height,
            self.windows[0],
        );
        let (columns, left) = within_image(window, 1, line % self.kernel[1], width, across);
        let out = scratch.values::<f32>(len);
        out.fill(0.0);
        for row in (start / across).max(rows.start)..(start + len).div_ceil(across).min(rows.end) {
            let (first, end) = (
                (row * across + columns.start).max(start),
                (row * across + columns.end).min(start + len),
            );
            if first < end {
                let y = top + (row - rows.start) * window.stride[0];
                let x = left + (first - row * across - columns.start) * window.stride[1];
                copy_run(
                    &plane[y * width + x..],
                    window.stride[1],
                    &mut out[first - start..end - start],
                );
            }
        }
        out
    }
}

pub(super) fn conv2d(
    cpu: &Cpu,
    inputs: &[Operand],
    window: Window,
    groups: usize,
    output: &Spec,
    out: &mut [f32],
) -> Result<()> {
    let (x, weight) = (dense_f32(cpu, &inputs[0])?, dense_f32(cpu, &inputs[1])?);
    let (x, weight) = (Input::new(&x)?, Input::new(&weight)?);
    let (image, filters, windows) = (
        x.shape(),
        weight.shape(),
        [output.shape()[2], output.shape()[3]],
    );
    let patches = Patches {
        pixels: x.elements(),
        size: [filters[1], image[2], image[3]],
        kernel: [filters[2], filters[3]],
        window,
        windows,
    };
    let depth = filters[1..].iter().product();
    let sizes = Sizes {
        batch: image[0] * groups,
        rows: filters[0] / groups,
        depth,
        columns: windows[0] * windows[1],
    };
    let filters = Rows {
        values: weight.elements(),
        stride: depth,
    };
    let left = |matrix| filters.from(matrix % groups * sizes.rows, 0);
    blocked::multiply(cpu.level, sizes, left, &patches, out)
}
