//! Max pooling.

use std::ops::Range;

use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::Window;
use tensorjack::{Result, Spec};

use super::arithmetic::maximum;
use super::rows_a_task;
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::parallel;
use crate::simd::dispatch;
use crate::walk::copy_run;

/// Of `count` windows along `axis`, those whose `tap`-th element lies in an image of `size`, and
/// where that element lies for the first of them.
pub(crate) fn within_image(
    window: Window,
    axis: usize,
    tap: usize,
    size: usize,
    count: usize,
) -> (Range<usize>, usize) {
    let (stride, padding, reach) = (
        window.stride[axis],
        window.padding[axis],
        tap * window.dilation[axis],
    );
    let first = padding.saturating_sub(reach).div_ceil(stride);
    let end = (size + padding)
        .saturating_sub(reach)
        .div_ceil(stride)
        .min(count);
    (first.min(end)..end, first * stride + reach - padding)
}

pub(crate) fn max_pool(
    cpu: &Cpu,
    x: &Operand,
    kernel: [usize; 2],
    window: Window,
    output: &Spec,
) -> Result<Buffer> {
    let (level, input) = (cpu.level, Input::new(x)?);
    let ([height, width], [rows, columns]) = (
        [x.shape()[2], x.shape()[3]],
        [output.shape()[2], output.shape()[3]],
    );
    cpu.filled_as_f32(output, |out| {
        parallel::chunks(
            out,
            rows_a_task(4 * columns) * columns,
            |[read, tallest, taken]: &mut [Scratch; 3], first, chunk| {
                for (row, out) in (first / columns..).zip(chunk.chunks_exact_mut(columns)) {
                    // The rows of the windows are combined first, while they are still contiguous.
                    let tallest = tallest.values::<f32>(width);
                    tallest.fill(f32::NEG_INFINITY);
                    let lines = (0..kernel[0])
                        .map(|tap| row % rows * window.stride[0] + tap * window.dilation[0]);
                    for line in lines
                        .filter_map(|line| line.checked_sub(window.padding[0]))
                        .filter(|&line| line < height)
                    {
                        raise(
                            cpu,
                            tallest,
                            input.read(level, (row / rows * height + line) * width, width, read),
                        );
                    }
                    out.fill(f32::NEG_INFINITY);
                    for (reached, start) in
                        (0..kernel[1]).map(|tap| within_image(window, 1, tap, width, columns))
                    {
                        if !reached.is_empty() {
                            let taken = taken.values(reached.len());
                            copy_run(&tallest[start..], window.stride[1], taken);
                            raise(cpu, &mut out[reached], taken);
                        }
                    }
                }
                Ok(())
            },
        )
    })
}

fn raise(cpu: &Cpu, peaks: &mut [f32], values: &[f32]) {
    dispatch!(cpu.level, _ => peaks.iter_mut().zip(values).for_each(|(peak, &x)| *peak = maximum(*peak, x)));
}
