//! Fused ops that work on one row at a time: softmax and rotary embeddings.

use fearless_simd::prelude::*;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::{Result, Spec};

use super::copy::untransposed;
use super::vector::{self, load_partial, splat};
use super::{STRIP, math, task_len};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::parallel;
use crate::simd::dispatch;

/// Calls `work(row, x, out, scratch)` on each row of `len` elements.
pub(super) fn each_row(
    cpu: &Cpu,
    x: &Operand,
    len: usize,
    output: &Spec,
    work: impl Fn(usize, &[f32], &mut [f32], &mut [Scratch; 3]) + Sync,
) -> Result<Buffer> {
    let x = untransposed(cpu, x)?;
    let (input, dtype, row_bytes) = (Input::new(&x)?, output.dtype(), len * output.dtype().size());
    cpu.filled(output.byte_len(), |out| {
        parallel::chunks(
            out,
            (task_len(output.numel()) / 2).div_ceil(len) * row_bytes,
            |([read, write], extra): &mut ([Scratch; 2], _), first, chunk| {
                for (row, out) in (first / row_bytes..).zip(chunk.chunks_exact_mut(row_bytes)) {
                    let values = input.read(cpu.level, row * len, len, read);
                    write.write(cpu.level, dtype, out, |out| work(row, values, out, extra));
                }
                Ok(())
            },
        )
    })
}

/// Replaces each value with `exp(value - peak)`, and gives their sum. None may be above `peak`.
#[inline(always)]
pub(crate) fn exponentiate<S: Simd>(simd: S, values: &mut [f32], peak: f32) -> f32 {
    let mut total = 0.0;
    for strip in values.chunks_mut(STRIP) {
        let mut sums = splat(simd, 0.0);
        let mut parts = strip.chunks_exact_mut(S::f32s::LEN);
        for part in &mut parts {
            let weights = math::exp_of_negative(simd, S::f32s::from_slice(simd, part) - peak);
            weights.store_slice(part);
            sums += weights;
        }
        let rest = parts.into_remainder();
        if !rest.is_empty() {
            let weights =
                math::exp_of_negative(simd, load_partial(simd, rest, f32::NEG_INFINITY) - peak);
            rest.copy_from_slice(&weights.as_slice()[..rest.len()]);
            sums += weights;
        }
        total += f64::from(sums.reduce_sum());
    }
    total as f32
}

/// Writes `factor` times the softmax of `x`.
#[inline(always)]
pub(super) fn scaled_softmax<S: Simd>(simd: S, x: &[f32], factor: f32, out: &mut [f32]) {
    out.copy_from_slice(x);
    let scale = factor / exponentiate(simd, out, vector::peak(simd, x));
    out.iter_mut().for_each(|out| *out *= scale);
}

pub(crate) fn softmax(
    cpu: &Cpu,
    x: &Operand,
    dim: usize,
    log: bool,
    output: &Spec,
) -> Result<Buffer> {
    each_row(cpu, x, x.shape()[dim], output, |_, x, out, _| {
        dispatch!(cpu.level, simd => if log {
            out.copy_from_slice(x);
            let peak = vector::peak(simd, x);
            let log_total = exponentiate(simd, out, peak).ln();
            out.iter_mut().zip(x).for_each(|(out, x)| *out = x - peak - log_total);
        } else {
            scaled_softmax(simd, x, 1.0, out);
        })
    })
}

pub(crate) fn rope(
    cpu: &Cpu,
    inputs: &[Operand],
    interleaved: bool,
    output: &Spec,
) -> Result<Buffer> {
    let (cos, sin) = (Input::new(&inputs[1])?, Input::new(&inputs[2])?);
    let (level, half) = (cpu.level, cos.shape()[cos.shape().len() - 1]);
    each_row(
        cpu,
        &inputs[0],
        2 * half,
        output,
        |row, x, out, [first, second, _]| {
            let angles = cos
                .read::<f32>(level, row * half, half, first)
                .iter()
                .zip(sin.read::<f32>(level, row * half, half, second));
            dispatch!(level, _ => if interleaved {
                for ((out, [a, b]), (cos, sin)) in out.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0).zip(angles) {
                    *out = [a * cos - b * sin, a * sin + b * cos];
                }
            } else {
                let ((a, b), (low, high)) = (x.split_at(half), out.split_at_mut(half));
                for (((low, high), (a, b)), (cos, sin)) in low.iter_mut().zip(high).zip(a.iter().zip(b)).zip(angles) {
                    (*low, *high) = (a * cos - b * sin, a * sin + b * cos);
                }
            });
        },
    )
}
