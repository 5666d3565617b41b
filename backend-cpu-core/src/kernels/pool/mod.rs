//! Pooling, and its gradients.

mod halving;
mod winners;

use std::ops::Range;

use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::Window;
use tensorjack::{Result, Spec};

pub(crate) use self::winners::max_pool_backward;
use super::arithmetic::maximum;
use super::phases::within_image;
use super::rows_a_task;
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::parallel;
use crate::simd::dispatch;
use crate::walk::copy_run;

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

/// A pool's windows over one image.
pub(crate) struct Windows {
    kernel: [usize; 2],
    window: Window,
    image: [usize; 2],
    counts: [usize; 2],
}

impl Windows {
    /// From the shapes of the pool's operand and of its result.
    pub(crate) fn new(kernel: [usize; 2], window: Window, x: &[usize], y: &[usize]) -> Self {
        Self {
            kernel,
            window,
            image: [x[2], x[3]],
            counts: [y[2], y[3]],
        }
    }

    /// Calls `visit(windows, start)` for each tap in order and each row of windows: for those whose
    /// tap lies in the image, with where it lies for the first.
    #[inline(always)]
    fn each_tap(&self, mut visit: impl FnMut(Range<usize>, usize)) {
        let within =
            |axis, tap| within_image(self.window, axis, tap, self.image[axis], self.counts[axis]);
        for (rows, top) in (0..self.kernel[0]).map(|tap| within(0, tap)) {
            for (columns, left) in (0..self.kernel[1])
                .map(|tap| within(1, tap))
                .filter(|it| !it.0.is_empty())
            {
                for row in rows.clone() {
                    let (first, line) = (
                        row * self.counts[1],
                        top + (row - rows.start) * self.window.stride[0],
                    );
                    visit(
                        first + columns.start..first + columns.end,
                        line * self.image[1] + left,
                    );
                }
            }
        }
    }

    /// What each window's sum is divided by. What hangs past the padding never counts.
    fn divisors(&self, count_include_pad: bool) -> Vec<f32> {
        let [down, across] = [0, 1].map(|axis| {
            let (padding, size) = (self.window.padding[axis], self.image[axis]);
            let counted = if count_include_pad {
                0..size + 2 * padding
            } else {
                padding..padding + size
            };
            let starts = (0..self.counts[axis]).map(|index| index * self.window.stride[axis]);
            Vec::from_iter(starts.map(|start| {
                (start + self.kernel[axis]).min(counted.end) - start.max(counted.start)
            }))
        });
        down.iter()
            .flat_map(|rows| across.iter().map(move |columns| (rows * columns) as f32))
            .collect()
    }
}

/// Calls `work(planes, out, scratch)` with the same plane of each of `inputs`, and that of the result.
pub(super) fn each_plane<const N: usize>(
    cpu: &Cpu,
    inputs: &[Operand],
    output: &Spec,
    work: impl Fn([&[f32]; N], &mut [f32], &mut [Scratch; 3]) + Sync,
) -> Result<Buffer> {
    let inputs = inputs.iter().map(Input::new).collect::<Result<Vec<_>>>()?;
    let area = |shape: &[usize]| shape[2..].iter().product::<usize>();
    let len = area(output.shape());
    cpu.filled_as_f32(output, |out| {
        let task = rows_a_task(len + area(inputs[0].shape())) * len;
        parallel::chunks(
            out,
            task,
            |(reads, room): &mut ([Scratch; 2], _), first, chunk| {
                for (plane, out) in (first / len..).zip(chunk.chunks_exact_mut(len)) {
                    let mut planes = [&[][..]; N];
                    for ((values, input), read) in planes.iter_mut().zip(&inputs).zip(&mut *reads) {
                        let len = area(input.shape());
                        *values = input.read(cpu.level, plane * len, len, read);
                    }
                    work(planes, out, room);
                }
                Ok(())
            },
        )
    })
}

pub(crate) fn avg_pool(
    cpu: &Cpu,
    inputs: &[Operand],
    windows: Windows,
    count_include_pad: bool,
    output: &Spec,
) -> Result<Buffer> {
    let (divisors, stride) = (
        windows.divisors(count_include_pad),
        windows.window.stride[1],
    );
    each_plane(cpu, inputs, output, |[x], out, [taken, ..]| {
        let taken = taken.values::<f32>(windows.counts[1]);
        out.fill(0.0);
        windows.each_tap(|range, start| {
            copy_run(&x[start..], stride, &mut taken[..range.len()]);
            out[range]
                .iter_mut()
                .zip(&*taken)
                .for_each(|(sum, x)| *sum += x);
        });
        out.iter_mut()
            .zip(&divisors)
            .for_each(|(sum, divisor)| *sum /= divisor);
    })
}

pub(crate) fn avg_pool_backward(
    cpu: &Cpu,
    inputs: &[Operand],
    windows: Windows,
    count_include_pad: bool,
    output: &Spec,
) -> Result<Buffer> {
    let (divisors, stride) = (
        windows.divisors(count_include_pad),
        windows.window.stride[1],
    );
    each_plane(cpu, inputs, output, |[g], out, [shares, ..]| {
        let shares = shares.values::<f32>(g.len());
        shares
            .iter_mut()
            .zip(g)
            .zip(&divisors)
            .for_each(|((share, g), divisor)| *share = g / divisor);
        out.fill(0.0);
        windows.each_tap(|range, start| {
            (0..)
                .zip(&shares[range])
                .for_each(|(index, share)| out[start + index * stride] += share);
        });
    })
}
