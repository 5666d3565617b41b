//! Convolution and pooling.

use std::cmp::Ordering;

use super::arguments::unknown;
use super::bound::{Estimate, Precision, Sum};
use super::channel_norm::{batch_norm, batch_norm_training, group_norm};
use super::elementwise::extreme;
use crate::array::{Array, for_each_index};
use crate::case::call::vision::{Call, Convolution, Pooling, Sizes};
use crate::number::Number;

pub fn apply(call: &Call, args: &[&Array]) -> Result<Vec<Estimate>, String> {
    let optional = |place: usize| args.get(place).copied();
    let result: Estimate = match (call, args) {
        (Call::Conv1d(conv), [x, weight, ..]) => conv1d(x, weight, optional(2), conv)?,
        (Call::Conv2d(conv), [x, weight, ..]) => conv2d(x, weight, optional(2), conv)?,
        (Call::Conv2dRelu(conv), [x, weight, bias, ..]) => {
            rectified(&conv2d(x, weight, Some(bias), conv)?, optional(3))
        }
        (Call::ConvTranspose2d(conv), [x, weight, ..]) => {
            conv_transpose2d(x, weight, optional(2), conv)?
        }
        (Call::MaxPool2d(pool), [x]) => max_pool2d(x, pool)?.into(),
        (Call::AvgPool2d(pool), [x]) => avg_pool2d(x, pool)?,
        (&Call::BatchNorm { eps }, &[x, mean, var, weight, bias]) => {
            batch_norm(x, [mean, var, weight, bias], eps)
        }
        (&Call::BatchNormTraining { eps }, [x, weight, bias]) => {
            return Ok(batch_norm_training(x, weight, bias, eps).into());
        }
        (Call::Conv3d(conv), [x, weight, ..]) => conv3d(x, weight, optional(2), conv)?,
        (Call::ConvTranspose1d(conv), [x, weight, ..]) => {
            let conv = Convolution {
                stride: beside(&conv.stride, 1)?,
                padding: beside(&conv.padding, 0)?,
                output_padding: beside(&conv.output_padding, 0)?,
                dilation: beside(&conv.dilation, 1)?,
                groups: conv.groups,
            };
            as_line(conv_transpose2d(
                &as_column(x),
                &as_column(weight),
                optional(2),
                &conv,
            )?)
        }
        (Call::MaxPool1d(pool), [x]) => {
            as_line(max_pool2d(&as_column(x), &over_columns(pool)?)?.into())
        }
        (Call::AvgPool1d(pool), [x]) => as_line(avg_pool2d(&as_column(x), &over_columns(pool)?)?),
        (&Call::GroupNorm { num_groups, eps }, [x, ..]) => {
            group_norm(x, num_groups, [optional(1), optional(2)], eps)
        }
        _ => return Err(unknown(call, args)),
    };
    Ok(vec![result])
}

/// A window sliding along one axis.
#[derive(Clone, Copy)]
pub(super) struct Window {
    input: usize,
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

impl Window {
    /// One window for each of the two spatial axes.
    pub fn pair(
        shape: &[usize],
        kernel: [usize; 2],
        [stride, padding, dilation]: [[usize; 2]; 3],
    ) -> [Self; 2] {
        [0, 1].map(|i| Self {
            input: shape[2 + i],
            kernel: kernel[i],
            stride: stride[i],
            padding: padding[i],
            dilation: dilation[i],
        })
    }

    fn span(self) -> usize {
        self.dilation * (self.kernel - 1) + 1
    }

    fn outputs(self, ceil_mode: bool) -> usize {
        let slack = if ceil_mode { self.stride - 1 } else { 0 };
        let steps = (self.input + 2 * self.padding + slack - self.span()) / self.stride;
        // A window that starts in the trailing padding does not count.
        if ceil_mode && steps * self.stride >= self.input + self.padding {
            steps
        } else {
            steps + 1
        }
    }

    /// The input position under a tap, unless that is padding.
    pub fn source(self, output: usize, tap: usize) -> Option<usize> {
        let padded = output * self.stride + tap * self.dilation;
        padded.checked_sub(self.padding).filter(|&i| i < self.input)
    }

    /// The input position that a tap of a transposed convolution carries to `output`.
    fn transposed_source(self, output: usize, tap: usize) -> Option<usize> {
        let distance = (output + self.padding).checked_sub(tap * self.dilation)?;
        Some(distance / self.stride).filter(|&i| distance % self.stride == 0 && i < self.input)
    }
}

fn pairs([stride, padding, dilation]: [&Sizes; 3]) -> Result<[[usize; 2]; 3], String> {
    Ok([stride.get()?, padding.get()?, dilation.get()?])
}

pub fn conv1d(
    x: &Array,
    weight: &Array,
    bias: Option<&Array>,
    conv: &Convolution,
) -> Result<Estimate, String> {
    let ([stride], [padding], [dilation]) = (
        conv.stride.get()?,
        conv.padding.get()?,
        conv.dilation.get()?,
    );
    let sizes = [[stride, 1], [padding, 0], [dilation, 1]];
    Ok(as_line(convolve(
        &as_column(x),
        &as_column(weight),
        bias,
        sizes,
        conv.groups,
    )))
}

/// Ops over one axis are those over images of width 1.
fn as_column(x: &Array) -> Array {
    x.clone().reshaped(&[&x.shape[..], &[1]].concat())
}

fn as_line(mut column: Estimate) -> Estimate {
    column.exact.shape.pop();
    column
}

fn beside(sizes: &Sizes, across: usize) -> Result<Sizes, String> {
    sizes.get().map(|[down]| Sizes::Each(vec![down, across]))
}

fn over_columns(pool: &Pooling) -> Result<Pooling, String> {
    Ok(Pooling {
        kernel_size: beside(&pool.kernel_size, 1)?,
        stride: Some(beside(pool.stride(), 1)?),
        padding: beside(&pool.padding, 0)?,
        dilation: beside(&pool.dilation, 1)?,
        ..*pool
    })
}

fn conv3d(
    x: &Array,
    weight: &Array,
    bias: Option<&Array>,
    conv: &Convolution,
) -> Result<Estimate, String> {
    let [stride, padding, dilation]: [[_; 3]; 3] = [
        conv.stride.get()?,
        conv.padding.get()?,
        conv.dilation.get()?,
    ];
    let windows = [0, 1, 2].map(|i| Window {
        input: x.shape[2 + i],
        kernel: weight.shape[2 + i],
        stride: stride[i],
        padding: padding[i],
        dilation: dilation[i],
    });
    let [depth, height, width] = windows.map(|window| window.outputs(false));
    let shape = [x.shape[0], weight.shape[0], depth, height, width];
    Ok(Estimate::from_fn(x.dtype, &shape, |at| {
        let first_channel = at[1] / (weight.shape[0] / conv.groups) * weight.shape[1];
        let mut sum = Sum::of(bias.map(|bias| bias.get(at[1]).float()));
        for_each_index(&weight.shape[1..], |tap| {
            let input = match [0, 1, 2].map(|i| windows[i].source(at[2 + i], tap[1 + i])) {
                [Some(d), Some(h), Some(w)] => {
                    x.at(&[at[0], first_channel + tap[0], d, h, w]).float()
                }
                _ => 0.0,
            };
            sum.add(input * weight.at(&[at[1], tap[0], tap[1], tap[2], tap[3]]).float());
        });
        sum.estimate(Precision::of(x.dtype))
    }))
}

pub fn conv2d(
    x: &Array,
    weight: &Array,
    bias: Option<&Array>,
    conv: &Convolution,
) -> Result<Estimate, String> {
    Ok(convolve(
        x,
        weight,
        bias,
        pairs([&conv.stride, &conv.padding, &conv.dilation])?,
        conv.groups,
    ))
}

fn rectified(image: &Estimate, residual: Option<&Array>) -> Estimate {
    let (exact, precision) = (&image.exact, Precision::of(image.exact.dtype));
    let pairs = (0..exact.len()).map(|at| {
        let sum = exact.get(at).float() + residual.map_or(0.0, |it| it.get(at).float());
        let bound = image.bound(at) + precision.ulps(1.0, sum);
        // What is surely below zero gives exactly zero.
        if sum < 0.0 {
            (0.0, (bound + sum).max(0.0))
        } else {
            (sum, bound)
        }
    });
    Estimate::new(exact.dtype, &exact.shape, pairs.collect())
}

fn convolve(
    x: &Array,
    weight: &Array,
    bias: Option<&Array>,
    sizes: [[usize; 2]; 3],
    groups: usize,
) -> Estimate {
    let [rows, columns] = Window::pair(&x.shape, [weight.shape[2], weight.shape[3]], sizes);
    let shape = [
        x.shape[0],
        weight.shape[0],
        rows.outputs(false),
        columns.outputs(false),
    ];
    Estimate::from_fn(x.dtype, &shape, |at| {
        let first_channel = at[1] / (weight.shape[0] / groups) * weight.shape[1];
        let mut sum = Sum::of(bias.map(|bias| bias.get(at[1]).float()));
        let taps: Vec<_> = (0..rows.kernel * columns.kernel)
            .map(|tap| {
                let row = rows.source(at[2], tap / columns.kernel)?;
                Some(row * columns.input + columns.source(at[3], tap % columns.kernel)?)
            })
            .collect();
        for channel in 0..weight.shape[1] {
            let plane = x.position(&[at[0], first_channel + channel, 0, 0]);
            let kernel = weight.position(&[at[1], channel, 0, 0]);
            for (tap, place) in taps.iter().enumerate() {
                let input = place.map_or(0.0, |place| x.get(plane + place).float());
                sum.add(input * weight.get(kernel + tap).float());
            }
        }
        sum.estimate(Precision::of(x.dtype))
    })
}

pub fn conv_transpose2d(
    x: &Array,
    weight: &Array,
    bias: Option<&Array>,
    conv: &Convolution,
) -> Result<Estimate, String> {
    let sizes = pairs([&conv.stride, &conv.padding, &conv.dilation])?;
    let [rows, columns] = Window::pair(&x.shape, [weight.shape[2], weight.shape[3]], sizes);
    let [more_rows, more_columns] = conv.output_padding.get()?;
    let size = |w: Window, more: usize| (w.input - 1) * w.stride + w.span() + more - 2 * w.padding;
    let (group_inputs, group_outputs) = (weight.shape[0] / conv.groups, weight.shape[1]);
    let shape = [
        x.shape[0],
        group_outputs * conv.groups,
        size(rows, more_rows),
        size(columns, more_columns),
    ];
    Ok(Estimate::from_fn(x.dtype, &shape, |at| {
        let mut sum = Sum::of(bias.map(|bias| bias.get(at[1]).float()));
        let taps: Vec<_> = (0..rows.kernel * columns.kernel)
            .filter_map(|tap| {
                let row = rows.transposed_source(at[2], tap / columns.kernel)?;
                let column = columns.transposed_source(at[3], tap % columns.kernel)?;
                Some((tap, row * columns.input + column))
            })
            .collect();
        for channel in (at[1] / group_outputs * group_inputs..).take(group_inputs) {
            let plane = x.position(&[at[0], channel, 0, 0]);
            let kernel = weight.position(&[channel, at[1] % group_outputs, 0, 0]);
            for (tap, place) in &taps {
                sum.add(x.get(plane + place).float() * weight.get(kernel + tap).float());
            }
        }
        sum.estimate(Precision::of(x.dtype))
    }))
}

/// The windows of a pooling op, and the shape of its result.
fn pool_windows(x: &Array, pool: &Pooling) -> Result<([Window; 2], [usize; 4]), String> {
    let windows = Window::pair(
        &x.shape,
        pool.kernel_size.get()?,
        pairs([pool.stride(), &pool.padding, &pool.dilation])?,
    );
    let [rows, columns] = windows.map(|window| window.outputs(pool.ceil_mode));
    Ok((windows, [x.shape[0], x.shape[1], rows, columns]))
}

/// The indices under the window at `at`, in row-major order, padding left out.
pub(super) fn places([rows, columns]: [Window; 2], at: &[usize]) -> Vec<[usize; 4]> {
    let mut places = Vec::new();
    for_each_index(&[rows.kernel, columns.kernel], |tap| {
        let source = rows
            .source(at[2], tap[0])
            .zip(columns.source(at[3], tap[1]));
        places.extend(source.map(|(row, column)| [at[0], at[1], row, column]));
    });
    places
}

fn covered(x: &Array, windows: [Window; 2], at: &[usize]) -> Vec<Number> {
    places(windows, at)
        .iter()
        .map(|place| x.at(place))
        .collect()
}

/// The size of the window at `at` with its padding. What `ceil_mode` lets hang over that is left out.
pub(super) fn padded_size(windows: [Window; 2], at: &[usize]) -> usize {
    let padded =
        |w: Window, output: usize| w.kernel.min(w.input + 2 * w.padding - output * w.stride);
    padded(windows[0], at[2]) * padded(windows[1], at[3])
}

pub fn max_pool2d(x: &Array, pool: &Pooling) -> Result<Array, String> {
    let (windows, shape) = pool_windows(x, pool)?;
    Ok(Array::from_fn(x.dtype, &shape, |at| {
        let greatest = covered(x, windows, at)
            .into_iter()
            .reduce(|a, b| extreme(a, b, Ordering::Greater));
        greatest.unwrap_or(Number::Float(f64::NEG_INFINITY).cast(x.dtype))
    }))
}

pub fn avg_pool2d(x: &Array, pool: &Pooling) -> Result<Estimate, String> {
    let (windows, shape) = pool_windows(x, pool)?;
    Ok(Estimate::from_fn(x.dtype, &shape, |at| {
        let sum = Sum::of(covered(x, windows, at).into_iter().map(Number::float));
        let divisor = match pool.count_include_pad {
            true => padded_size(windows, at),
            false => sum.terms,
        };
        sum.mean(divisor, Precision::of(x.dtype))
    }))
}
