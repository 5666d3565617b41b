//! The norms of rows and of channels, and their gradients.

use std::array::from_fn;
use std::iter::once;

use fearless_simd::prelude::*;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::{Result, Spec};

use super::arithmetic::maximum;
use super::copy::dense_f32;
use super::rows::each_row;
use super::{STRIP, around, rows_a_task, vector};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::parallel::{self, Disjoint};
use crate::simd::dispatch;

/// What normalizes some values.
#[derive(Clone, Copy)]
struct Moments {
    /// In two parts: one `f32` is too coarse when the mean is far larger than the spread.
    mean: [f32; 2],
    variance: f64,
    /// The reciprocal of the standard deviation.
    scale: f32,
}

impl Moments {
    /// An RMS norm is not `centred`. `out` is only prefetched.
    #[inline(always)]
    fn of<S: Simd>(simd: S, x: &[f32], out: *const f32, eps: f64, centred: bool) -> Self {
        // The second pass reads the cache alone, so the next row and the result can come from memory.
        Self::of_parts(simd, once((x, [x.as_ptr_range().end, out])), eps, centred)
    }

    /// Each part comes with what to prefetch while it is read again.
    #[inline(always)]
    fn of_parts<'a, S: Simd>(
        simd: S,
        parts: impl Iterator<Item = (&'a [f32], [*const f32; 2])> + Clone,
        eps: f64,
        centred: bool,
    ) -> Self {
        let (mut len, mut total, mut offset, mut squares) = (0, 0.0, 0.0, 0.0);
        for (x, _) in parts.clone() {
            len += x.len();
            total += if centred { vector::sum(simd, x) } else { 0.0 };
        }
        let share = 1.0 / len as f64;
        let mean = if centred { (total * share) as f32 } else { 0.0 };
        for (x, wanted_next) in parts {
            let own = vector::moments_about(simd, x, mean, wanted_next);
            (offset, squares) = (offset + own[0], squares + own[1]);
        }
        let rest = if centred { offset * share } else { 0.0 };
        let variance = maximum(squares * share - rest * rest, 0.0);
        Self {
            mean: [mean, rest as f32],
            variance,
            scale: (1.0 / (variance + eps).sqrt()) as f32,
        }
    }

    #[inline(always)]
    fn normal(self, x: f32) -> f32 {
        (x - self.mean[0] - self.mean[1]) * self.scale
    }

    /// The sums of `g`, and of its products with the normalized `x`. As many floats from `next` are prefetched.
    #[inline(always)]
    fn sums<S: Simd>(
        self,
        simd: S,
        [x, g]: [&[f32]; 2],
        mut next: *const f32,
        room: &mut Scratch,
    ) -> [f64; 2] {
        let mut totals = [0.0; 2];
        for (x, g) in x.chunks(STRIP).zip(g.chunks(STRIP)) {
            let products = room.values::<f32>(x.len());
            products
                .iter_mut()
                .zip(x)
                .zip(g)
                .for_each(|((out, &x), g)| *out = self.normal(x) * g);
            totals = [
                totals[0] + vector::moments_about(simd, g, 0.0, [next; 2])[0],
                totals[1] + vector::sum(simd, products),
            ];
            next = next.wrapping_add(STRIP);
        }
        totals
    }

    /// Writes `factor` times the gradient of `x`, given the means of what [`sums`](Self::sums) adds up.
    #[inline(always)]
    fn gradient(
        self,
        x: &[f32],
        g: &[f32],
        [shift, along]: [f32; 2],
        factor: f32,
        out: &mut [f32],
    ) {
        for ((out, &x), g) in out.iter_mut().zip(x).zip(g) {
            *out = (g - shift - self.normal(x) * along) * self.scale * factor;
        }
    }
}

/// The values of a vector, if there is one.
fn values(cpu: &Cpu, vector: Option<&Operand>) -> Result<Option<Vec<f32>>> {
    let read = |it: &Operand| {
        Ok(Input::new(it)?
            .read(cpu.level, 0, it.shape()[0], &mut Scratch::default())
            .to_vec())
    };
    vector.map(read).transpose()
}

/// The values of vectors that the op's rules require.
fn required<const N: usize>(cpu: &Cpu, vectors: &[Operand]) -> Result<[Vec<f32>; N]> {
    let mut all = from_fn(|_| Vec::new());
    for (out, vector) in all.iter_mut().zip(vectors) {
        *out = values(cpu, Some(vector))?.unwrap_or_default();
    }
    Ok(all)
}

/// Layer norm if `centred`, and RMS norm otherwise.
pub(crate) fn rows(
    cpu: &Cpu,
    x: &Operand,
    affine: [Option<&Operand>; 2],
    eps: f64,
    centred: bool,
    output: &Spec,
) -> Result<Buffer> {
    let len = x.shape()[x.shape().len() - 1];
    let [weight, bias] = affine.map(|operand| operand.map(Input::new).transpose());
    let (weight, bias, [first, second]) = (weight?, bias?, &mut <[Scratch; 2]>::default());
    let weight = weight
        .as_ref()
        .map(|weight| weight.read::<f32>(cpu.level, 0, len, first));
    let bias = bias
        .as_ref()
        .map(|bias| bias.read::<f32>(cpu.level, 0, len, second));
    each_row(cpu, x, len, output, |_, x, out, _| {
        dispatch!(cpu.level, simd => {
            let moments = Moments::of(simd, x, out.as_ptr(), eps, centred);
            let normal = |x: &f32| moments.normal(*x);
            let pairs = out.iter_mut().zip(x);
            match (weight, bias) {
                (Some(weight), Some(bias)) => pairs.zip(weight).zip(bias).for_each(|(((out, x), weight), bias)| *out = normal(x) * weight + bias),
                (Some(weight), None) => pairs.zip(weight).for_each(|((out, x), weight)| *out = normal(x) * weight),
                (None, Some(bias)) => pairs.zip(bias).for_each(|((out, x), bias)| *out = normal(x) + bias),
                (None, None) => pairs.for_each(|(out, x)| *out = normal(x)),
            }
        })
    })
}

pub(crate) fn rows_backward(
    cpu: &Cpu,
    inputs: &[Operand],
    eps: f64,
    centred: bool,
    output: &Spec,
) -> Result<Buffer> {
    let (x, grad, weight) = (
        &inputs[0],
        Input::new(&inputs[1])?,
        values(cpu, inputs.get(2))?,
    );
    let len = x.shape()[x.shape().len() - 1];
    each_row(
        cpu,
        x,
        len,
        output,
        |row, x, out, [read, weighted, room]| {
            let mut g = grad.read::<f32>(cpu.level, row * len, len, read);
            let next = g.as_ptr_range().end;
            dispatch!(cpu.level, simd => {
                if let Some(weight) = &weight {
                    let weighted = weighted.values::<f32>(len);
                    weighted.iter_mut().zip(g).zip(weight).for_each(|((out, g), weight)| *out = g * weight);
                    g = weighted;
                }
                let moments = Moments::of(simd, x, out.as_ptr(), eps, centred);
                let [shift, along] = moments.sums(simd, [x, g], next, room).map(|sum| (sum / len as f64) as f32);
                moments.gradient(x, g, [if centred { shift } else { 0.0 }, along], 1.0, out);
            })
        },
    )
}

pub(crate) fn groups(
    cpu: &Cpu,
    inputs: &[Operand],
    groups: usize,
    eps: f64,
    output: &Spec,
) -> Result<Buffer> {
    let [_, channels, plane] = around(output.shape(), 1);
    let (weight, bias) = (values(cpu, inputs.get(1))?, values(cpu, inputs.get(2))?);
    let len = channels / groups * plane;
    each_row(cpu, &inputs[0], len, output, |row, x, out, _| {
        dispatch!(cpu.level, simd => {
            let moments = Moments::of(simd, x, out.as_ptr(), eps, true);
            let planes = out.chunks_exact_mut(plane).zip(x.chunks_exact(plane));
            for (channel, (out, x)) in (row % groups * (channels / groups)..).zip(planes) {
                let weight = weight.as_ref().map_or(1.0, |it| it[channel]);
                let bias = bias.as_ref().map_or(-0.0, |it| it[channel]);
                out.iter_mut().zip(x).for_each(|(out, &x)| *out = moments.normal(x) * weight + bias);
            }
        })
    })
}

/// Batch norm by given statistics.
pub(crate) fn channels(cpu: &Cpu, inputs: &[Operand], eps: f64, output: &Spec) -> Result<Buffer> {
    let [mean, variance, mut scale, bias] = required(cpu, &inputs[1..])?;
    scale
        .iter_mut()
        .zip(variance)
        .for_each(|(scale, variance)| *scale /= (variance + eps as f32).sqrt());
    let [_, channels, plane] = around(output.shape(), 1);
    // Short planes are taken an example at a time.
    let len = if plane < 64 { channels * plane } else { plane };
    each_row(cpu, &inputs[0], len, output, |row, x, out, _| {
        dispatch!(cpu.level, _ => {
            let planes = out.chunks_exact_mut(plane).zip(x.chunks_exact(plane));
            for (channel, (out, x)) in (row * (len / plane) % channels..).zip(planes) {
                let (mean, scale, bias) = (mean[channel], scale[channel], bias[channel]);
                out.iter_mut().zip(x).for_each(|(out, x)| *out = (x - mean) * scale + bias);
            }
        })
    })
}

/// Some values of one channel of each operand, and their place in the result.
type Part<'a, const N: usize> = ([&'a [f32]; N], &'a mut [f32]);

/// Calls `work(channel, parts, scratch)` with all values of each channel: large planes where they lie,
/// and small ones gathered. The results are what it writes, and then each of the two numbers that it gives.
fn each_channel<const N: usize>(
    cpu: &Cpu,
    inputs: &[Operand],
    outputs: &[Spec],
    work: impl Fn(usize, &mut [Part<'_, N>], &mut Scratch) -> [f32; 2] + Sync,
) -> Result<Vec<Buffer>> {
    let [batch, channels, plane] = around(outputs[0].shape(), 1);
    let dense = inputs[..N]
        .iter()
        .map(|x| dense_f32(cpu, x))
        .collect::<Result<Vec<_>>>()?;
    let dense = dense
        .iter()
        .map(|x| Input::new(x))
        .collect::<Result<Vec<_>>>()?;
    let (mut numbers, len) = (vec![[0.0; 2]; channels], batch * plane);
    // Threads keep to whole cache lines of the result.
    let task = rows_a_task(len).max(32_usize.div_ceil(plane));
    let image = cpu.filled_as_f32(&outputs[0], |out| {
        let out = Disjoint::new(out);
        parallel::chunks(
            &mut numbers,
            task,
            |[gathered, room]: &mut [Scratch; 2], first, chunk| {
                for (channel, numbers) in (first..).zip(chunk) {
                    let starts = || (0..batch).map(|image| (image * channels + channel) * plane);
                    // SAFETY: each channel is in one task, and its planes are its own.
                    let out = |start| unsafe { out.slice(start, plane) };
                    if plane >= STRIP / 2 {
                        let part = |start| {
                            (
                                from_fn(|at| &dense[at].elements()[start..][..plane]),
                                out(start),
                            )
                        };
                        *numbers = work(channel, &mut Vec::from_iter(starts().map(part)), room);
                        continue;
                    }
                    let (result, values) = gathered.values::<f32>((N + 1) * len).split_at_mut(len);
                    for (values, input) in values.chunks_exact_mut(len).zip(&dense) {
                        let all = input.elements();
                        values
                            .chunks_exact_mut(plane)
                            .zip(starts())
                            .for_each(|(out, start)| copy(&all[start..][..plane], out));
                    }
                    let whole = (from_fn(|at| &values[at * len..][..len]), &mut *result);
                    *numbers = work(channel, &mut [whole], room);
                    for (values, start) in result.chunks_exact(plane).zip(starts()) {
                        copy(values, out(start));
                    }
                }
                Ok(())
            },
        )
    })?;
    let vector = |which: usize| {
        cpu.filled_as_f32(&outputs[1 + which], |out| {
            out.iter_mut()
                .zip(&numbers)
                .for_each(|(out, pair)| *out = pair[which]);
            Ok(())
        })
    };
    Ok(vec![image, vector(0)?, vector(1)?])
}

/// With no call for the planes of one value that follow a linear layer.
#[inline(always)]
fn copy(from: &[f32], to: &mut [f32]) {
    match to {
        [only] => *only = from[0],
        _ => to.copy_from_slice(from),
    }
}

pub(crate) fn batch(
    cpu: &Cpu,
    inputs: &[Operand],
    eps: f64,
    outputs: &[Spec],
) -> Result<Vec<Buffer>> {
    let [weight, bias] = required(cpu, &inputs[1..])?;
    each_channel(cpu, inputs, outputs, |channel, parts, _| {
        let (weight, bias) = (weight[channel], bias[channel]);
        dispatch!(cpu.level, simd => {
            let all = parts.iter().map(|([x], out)| (*x, [x.as_ptr_range().end, out.as_ptr()]));
            let moments = Moments::of_parts(simd, all, eps, true);
            for ([x], out) in parts {
                out.iter_mut().zip(*x).for_each(|(out, &x)| *out = moments.normal(x) * weight + bias);
            }
            let [mean, rest] = moments.mean;
            [if mean.is_finite() { mean + rest } else { mean }, moments.variance as f32]
        })
    })
}

pub(crate) fn batch_backward(
    cpu: &Cpu,
    inputs: &[Operand],
    eps: f64,
    outputs: &[Spec],
) -> Result<Vec<Buffer>> {
    let [weight] = required(cpu, &inputs[2..])?;
    each_channel(cpu, inputs, outputs, |channel, parts, room| {
        dispatch!(cpu.level, simd => {
            let all = parts.iter().map(|([x, g], out)| (*x, [g.as_ptr(), out.as_ptr()]));
            let (moments, mut sums) = (Moments::of_parts(simd, all, eps, true), [0.0; 2]);
            for ([x, g], _) in &*parts {
                let own = moments.sums(simd, [x, g], g.as_ptr(), room);
                sums = [sums[0] + own[0], sums[1] + own[1]];
            }
            let len = (parts.len() * parts[0].1.len()) as f64;
            for ([x, g], out) in parts {
                moments.gradient(x, g, sums.map(|sum| (sum / len) as f32), weight[channel], out);
            }
            [sums[1] as f32, sums[0] as f32]
        })
    })
}
