//! Ops on images and signals, with the line as one axis.

use std::f64::consts::TAU;

use tensorjack::op::{BackwardOp, Window};
use tensorjack::{
    ConvOptions, Device, InterpolateOptions, Interpolation, PoolOptions, Result, Tensor,
};

use super::line::{Line, is_near};
use super::{Check, Takes};
use crate::Tolerance;
use crate::suite::contracts::Breach;

/// Unequal, so that a mirrored kernel shows.
const TAPS: [f32; 3] = [1.0, 2.0, 4.0];

pub(super) const CHECKS: &[(&str, Takes, Check)] = &[
    ("conv2d", Takes::Axis, |line, device| {
        on_each_axis(line, device, |x, axis| {
            let y = x.conv2d(&axis.weight(device)?, None, axis.convolution())?;
            line.near_samples(&y, |i| weighted(around(line, i), TAPS.iter()))
        })
    }),
    ("conv_transpose2d", Takes::Axis, |line, device| {
        on_each_axis(line, device, |x, axis| {
            let y = x.conv_transpose2d(&axis.weight(device)?, None, axis.convolution(), [0, 0])?;
            line.near_samples(&y, |i| weighted(around(line, i), TAPS.iter().rev()))
        })
    }),
    ("conv2d_weight_backward", Takes::Axis, |line, device| {
        on_each_axis(line, device, |x, axis| {
            let op = BackwardOp::Conv2dWeight {
                kernel_size: [1, 1],
                window: axis.window(1, 0),
                groups: 1,
            };
            is_near(&backward(op, &[x, x])?, line.squares(), line)
        })
    }),
    ("max_pool2d", Takes::Axis, |line, device| {
        on_each_axis(line, device, |x, axis| {
            line.samples(&x.max_pool2d(axis.pool())?, |i| {
                around(line, i).into_iter().fold(0.0, f64::max)
            })
        })
    }),
    ("max_pool2d_backward", Takes::Axis, |line, device| {
        on_each_axis(line, device, |x, axis| {
            // Each mark wins a window of its own, and is also that window's gradient.
            let (kernel_size, window, ceil_mode) = (axis.sized(2, 1), axis.window(2, 0), true);
            let peaks = x.max_pool2d(PoolOptions::new(kernel_size).with_ceil_mode(ceil_mode))?;
            let op = BackwardOp::MaxPool2d {
                kernel_size,
                window,
                ceil_mode,
            };
            line.sparse(&backward(op, &[x, &peaks])?, |i| line.at(i))
        })
    }),
    ("avg_pool2d", Takes::Axis, |line, device| {
        on_each_axis(line, device, |x, axis| {
            line.near_samples(&x.avg_pool2d(axis.pool())?, |i| mean(&around(line, i)))
        })
    }),
    ("avg_pool2d_backward", Takes::Axis, |line, device| {
        on_each_axis(line, device, |x, axis| {
            let op = BackwardOp::AvgPool2d {
                input_size: axis.sized(line.length, 1),
                kernel_size: axis.sized(3, 1),
                window: axis.window(1, 1),
                ceil_mode: false,
                count_include_pad: true,
            };
            line.near_samples(&backward(op, &[x])?, |i| mean(&around(line, i)))
        })
    }),
    ("adaptive_avg_pool2d", Takes::ShortAxis, |line, device| {
        on_each_axis(line, device, |x, axis| {
            // A window's ends come from the product of a position and the length.
            let y = x.adaptive_avg_pool2d(axis.sized(line.length - 1, 1))?;
            line.near_samples(&y, |i| mean(&around(line, i)[1..]))
        })
    }),
    ("interpolate", Takes::ShortAxis, |line, device| {
        on_each_axis(line, device, |x, axis| {
            let (half, nearest) = (line.length / 2, Interpolation::NearestExact);
            let x = x.narrow(2 + axis.0, 0, 2 * half)?;
            let y = x.interpolate(axis.sized(half, 1), InterpolateOptions::new(nearest))?;
            let marks = line.marks.iter().map(|mark| mark / 2).collect();
            Line { marks, ..*line }.samples(&y, |i| line.at(2 * i + 1))
        })
    }),
    ("rfft", Takes::ShortAxis, |line, device| {
        let n = line.length / 4 * 4;
        let spectrum = |i: usize| {
            let marks = line.marks.iter().filter(|&&mark| mark < n);
            marks.map(|&mark| line.at(mark) * wave(i, mark, n)).sum()
        };
        let y = line.marked(device)?.rfft(Some(n))?;
        line.windows(&y, spectrum, transform_bound(n, line.total()))
    }),
    ("irfft", Takes::ShortAxis, |line, device| {
        let n = line.length / 4 * 4;
        // Each frequency but the first stands for its conjugate too.
        let size = |mark: usize| line.at(mark) * if mark < 2 { 1.0 } else { 2.0 } / n as f64;
        let marks = || line.marks.iter().filter(|&&mark| mark < n);
        let signal = |i: usize| marks().map(|&mark| size(mark) * wave(mark, i, n)).sum();
        let spectrum = line.marked(device)?.narrow(0, 0, n)?.reshape([n / 2, 2])?;
        let bound = transform_bound(n, marks().map(|&mark| size(mark)).sum());
        line.windows(&spectrum.irfft(Some(n))?, signal, bound)
    }),
];

/// 0 for an image that is one column, and 1 for one that is a row.
#[derive(Clone, Copy)]
struct Axis(usize);

impl Axis {
    fn sized(self, along: usize, across: usize) -> [usize; 2] {
        [[along, across], [across, along]][self.0]
    }

    fn image(self, x: &Tensor) -> Result<Tensor> {
        x.reshape([[1, 1], self.sized(x.numel(), 1)].concat())
    }

    fn weight(self, device: &Device) -> Result<Tensor> {
        self.image(&Tensor::from_vec(TAPS.into(), [TAPS.len()], device)?)
    }

    fn window(self, stride: usize, padding: usize) -> Window {
        Window {
            stride: self.sized(stride, 1),
            padding: self.sized(padding, 0),
            dilation: [1, 1],
        }
    }

    fn convolution(self) -> ConvOptions<2> {
        ConvOptions::new().with_padding(self.sized(1, 0))
    }

    /// A window around each position.
    fn pool(self) -> PoolOptions {
        let sliding = PoolOptions::new(self.sized(3, 1)).with_stride([1, 1]);
        sliding.with_padding(self.sized(1, 0))
    }
}

fn on_each_axis(
    line: &Line,
    device: &Device,
    check: impl Fn(&Tensor, Axis) -> Result<(), Breach>,
) -> Result<(), Breach> {
    let x = line.marked(device)?;
    let axes = [(Axis(0), "in a column"), (Axis(1), "in a row")];
    axes.into_iter().try_for_each(|(axis, words)| {
        check(&axis.image(&x)?, axis).map_err(|breach| breach.within(words))
    })
}

fn backward(op: BackwardOp, inputs: &[&Tensor]) -> Result<Tensor> {
    Ok(Tensor::apply(&op.into(), inputs, inputs[0].device())?.swap_remove(0))
}

/// The values before, at and after a position. Past either end they are zero.
fn around(line: &Line, i: usize) -> [f64; 3] {
    [i.wrapping_sub(1), i, i + 1].map(|i| line.at(i))
}

fn weighted<'a>(values: [f64; 3], taps: impl Iterator<Item = &'a f32>) -> f64 {
    taps.zip(values).map(|(&tap, x)| f64::from(tap) * x).sum()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// What element `part` of a flattened spectrum gets from a 1 at `time` in a signal of length `n`.
fn wave(part: usize, time: usize, n: usize) -> f64 {
    let turns = (part as u64 / 2 * time as u64 % n as u64) as f64 / n as f64;
    match part % 2 {
        0 => libm::cos(TAU * turns),
        _ => -libm::sin(TAU * turns),
    }
}

/// The bound of a transform whose terms' magnitudes add up to `total`.
fn transform_bound(n: usize, total: f64) -> Tolerance {
    let steps = 4.0 + libm::log2(n as f64);
    Tolerance::new(0.0, steps * f64::from(f32::EPSILON) * total)
}
