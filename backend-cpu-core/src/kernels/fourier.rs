//! Real Fourier transforms by Stockham's algorithm, with a signal in each lane of a vector.

use std::f64::consts::TAU;

use bytemuck::Zeroable;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::{Result, Spec};

use super::rows_a_task;
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::parallel;
use crate::simd::{array, dispatch};

const LANES: usize = 8;
const RADICES: [usize; 7] = [4, 2, 3, 5, 7, 11, 13];
/// A thread's room is 128 bytes for each sample.
const MAX_LENGTH: usize = 1 << 18;

/// Real parts, and imaginary parts.
type Complex = [[f32; LANES]; 2];

/// The radix of each pass, unless `n` is too long or has a large prime factor.
pub(crate) fn radices(n: usize) -> Option<Vec<usize>> {
    let (mut radices, mut left) = (Vec::new(), Some(n).filter(|&n| n <= MAX_LENGTH)?);
    while left > 1 {
        let radix = RADICES.into_iter().find(|&it| left.is_multiple_of(it))?;
        radices.push(radix);
        left /= radix;
    }
    Some(radices)
}

#[inline(always)]
fn times([re, im]: Complex, [cos, sin]: [f32; 2]) -> Complex {
    [
        array(|at| re[at] * cos - im[at] * sin),
        array(|at| re[at] * sin + im[at] * cos),
    ]
}

#[inline(always)]
fn plus(a: Complex, sign: f32, b: Complex) -> Complex {
    array(
        #[inline(always)]
        |part| array(|at| a[part][at] + sign * b[part][at]),
    )
}

/// One pass, after others whose radices multiply to `stride`.
#[inline(always)]
fn pass(from: &[Complex], to: &mut [Complex], roots: &[[f32; 2]], radix: usize, stride: usize) {
    let part = from.len() / radix;
    for (first, out) in (0..part)
        .step_by(stride)
        .zip(to.chunks_exact_mut(radix * stride))
    {
        for offset in 0..stride {
            let x = |term: usize| from[first + offset + term * part];
            let mut put =
                |bin: usize, sum| out[offset + bin * stride] = times(sum, roots[first * bin]);
            if radix == 4 {
                let (even, odd) = (plus(x(0), 1.0, x(2)), plus(x(1), 1.0, x(3)));
                let (rest, [re, im]) = (plus(x(0), -1.0, x(2)), plus(x(1), -1.0, x(3)));
                let turned = [im, array(|at| -re[at])];
                put(0, plus(even, 1.0, odd));
                put(1, plus(rest, 1.0, turned));
                put(2, plus(even, -1.0, odd));
                put(3, plus(rest, -1.0, turned));
                continue;
            }
            for bin in 0..radix {
                let (mut sum, mut power) = (x(0), 0);
                for term in 1..radix {
                    power += bin;
                    power -= if power >= radix { radix } else { 0 };
                    sum = plus(sum, 1.0, times(x(term), roots[power * part]));
                }
                put(bin, sum);
            }
        }
    }
}

/// `rfft`, or `irfft` if `inverse`.
pub(crate) fn transform(
    cpu: &Cpu,
    x: &Operand,
    n: usize,
    radices: &[usize],
    inverse: bool,
    output: &Spec,
) -> Result<Buffer> {
    let root = |power: usize| (-TAU * power as f64 / n as f64).sin_cos();
    let roots: Vec<_> = (0..n)
        .map(root)
        .map(|(sin, cos)| [cos as f32, sin as f32])
        .collect();
    let (input, spectrum) = (Input::new(x)?, 2 * (n / 2 + 1));
    let (read, written) = if inverse {
        (spectrum, n)
    } else {
        (n, spectrum)
    };
    let task = rows_a_task(n).next_multiple_of(LANES) * written;
    cpu.filled_as_f32(output, |out| {
        parallel::chunks(
            out,
            task,
            |[rows, room]: &mut [Scratch; 2], first, chunk| {
                for (row, out) in (first / written..)
                    .step_by(LANES)
                    .zip(chunk.chunks_mut(LANES * written))
                {
                    let rows =
                        input.read::<f32>(cpu.level, row * read, out.len() / written * read, rows);
                    let (mut values, mut other) = room.values::<Complex>(2 * n).split_at_mut(n);
                    values.fill(Complex::zeroed());
                    for (lane, row) in rows.chunks_exact(read).enumerate() {
                        if !inverse {
                            values
                                .iter_mut()
                                .zip(row)
                                .for_each(|(value, &x)| value[0][lane] = x);
                            continue;
                        }
                        // A bin also stands for its mirror image. The signal is then the real part of the
                        // forward transform of the conjugate.
                        for (bin, (value, &[re, im])) in
                            values.iter_mut().zip(row.as_chunks().0).enumerate()
                        {
                            let is_paired = bin > 0 && 2 * bin < n;
                            let share = if is_paired { 2.0 } else { 1.0 } / n as f32;
                            value[0][lane] = re * share;
                            value[1][lane] = if is_paired { -im * share } else { 0.0 };
                        }
                    }
                    let mut stride = 1;
                    for &radix in radices {
                        dispatch!(cpu.level, _ => pass(values, other, &roots, radix, stride));
                        (values, other, stride) = (other, values, stride * radix);
                    }
                    for (lane, out) in out.chunks_exact_mut(written).enumerate() {
                        match inverse {
                            true => out
                                .iter_mut()
                                .zip(&*values)
                                .for_each(|(out, value)| *out = value[0][lane]),
                            false => out
                                .as_chunks_mut()
                                .0
                                .iter_mut()
                                .zip(&*values)
                                .for_each(|(out, [re, im])| *out = [re[lane], im[lane]]),
                        }
                    }
                }
                Ok(())
            },
        )
    })
}
