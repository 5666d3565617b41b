//! Fourier transforms, as small matrix products.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::vec::Vec;
use core::f64::consts::FRAC_PI_2;

use serde::{Deserialize, Serialize};

use super::check::{Check, Takes};
use super::steps::{upload, widen};
use crate::error::require;
use crate::shape::with_size;
use crate::{Result, Spec, Tensor};

/// The longest transform, which keeps its tables of roots within reason.
const MAX_LENGTH: usize = 1 << 24;
/// The longest that is one matrix product.
const RADIX: usize = 32;

/// Transforms of length `n`. A complex number is a last dim of 2.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SignalOp {
    /// `(x)`: `[..., n]` to `[..., n / 2 + 1, 2]`.
    Rfft { n: usize },
    /// `(x)`: `[..., n / 2 + 1, 2]` to `[..., n]`.
    Irfft { n: usize },
}

pub(super) fn name(op: &SignalOp) -> &'static str {
    match op {
        SignalOp::Rfft { .. } => "rfft",
        SignalOp::Irfft { .. } => "irfft",
    }
}

pub(super) fn infer(op: &SignalOp, check: Check<'_>) -> Result<Spec> {
    let [x] = check.operands()?;
    let (SignalOp::Rfft { n } | SignalOp::Irfft { n }) = *op;
    check_length(check.op, n)?;
    let (signal, spectrum): (&[_], &[_]) = (&[n], &[n / 2 + 1, 2]);
    let (from, to) = match op {
        SignalOp::Rfft { .. } => (signal, spectrum),
        SignalOp::Irfft { .. } => (spectrum, signal),
    };
    let shape = x.shape();
    require!(
        shape.ends_with(from),
        check.op,
        "the shape must end in {from:?}, got {shape:?}"
    );
    let batch = &shape[..shape.len() - from.len()];
    Ok(Spec::new(
        [batch, to].concat(),
        check.dtype(x.dtype(), Takes::Floats)?,
    ))
}

fn check_length(op: &str, n: usize) -> Result<()> {
    require!(
        (1..=MAX_LENGTH).contains(&n),
        op,
        "the length must be from 1 to {MAX_LENGTH}, got {n}"
    );
    Ok(())
}

pub(super) fn decompose(op: SignalOp, x: &Tensor, output: &Spec) -> Result<Tensor> {
    let x = widen(x)?;
    let result = match op {
        SignalOp::Rfft { n } => {
            let re = x.reshape([x.numel() / n, n])?;
            let Complex { re, im } = Complex {
                im: re.zeros_like()?,
                re,
            }
            .transform()?;
            Tensor::stack(
                &[re.narrow(1, 0, n / 2 + 1)?, im.narrow(1, 0, n / 2 + 1)?],
                2,
            )?
        }
        SignalOp::Irfft { n } => {
            // Each bin but the first and the middle one also stands for its mirror image. The real
            // part of the forward transform of the conjugate is then the signal.
            let (bins, paired) = (n / 2 + 1, |bin: usize| bin > 0 && 2 * bin < n);
            let share = |bin| if paired(bin) { [2.0, -2.0] } else { [1.0, 0.0] };
            let shares = (0..bins).flat_map(share).map(|it| it / n as f64);
            let half = x.mul(&upload(shares, [bins, 2], &x)?)?;
            let whole = half
                .reshape([x.numel() / (2 * bins), bins, 2])?
                .pad([[0, 0], [0, n - bins], [0, 0]], 0)?;
            let (re, im) = (whole.select(2, 0)?, whole.select(2, 1)?);
            Complex { re, im }.transform()?.re
        }
    };
    result.reshape(output.shape())
}

struct Complex {
    re: Tensor,
    im: Tensor,
}

impl Complex {
    /// `exp(-2πi power / n)` for each row and column.
    fn roots(
        shape: [usize; 2],
        n: usize,
        like: &Tensor,
        power: impl Fn(u64, u64) -> u64,
    ) -> Result<Self> {
        let (columns, n) = (shape[1] as u64, n as u64);
        let places = 0..shape[0] as u64 * columns;
        let points: Vec<_> = places
            .map(|at| on_circle(power(at / columns, at % columns) % n, n))
            .collect();
        Ok(Self {
            re: upload(points.iter().map(|point| point[0]), shape, like)?,
            im: upload(points.iter().map(|point| -point[1]), shape, like)?,
        })
    }

    fn map(&self, map: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            re: map(&self.re)?,
            im: map(&self.im)?,
        })
    }

    fn times(&self, other: &Self, product: fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            re: product(&self.re, &other.re)?.sub(&product(&self.im, &other.im)?)?,
            im: product(&self.re, &other.im)?.add(&product(&self.im, &other.re)?)?,
        })
    }

    fn mul(&self, other: &Self) -> Result<Self> {
        self.times(other, |a, b| a.mul(b))
    }

    fn conjugate(&self) -> Result<Self> {
        Ok(Self {
            re: self.re.clone(),
            im: self.im.neg()?,
        })
    }

    /// The transform of each row, by Cooley and Tukey's method.
    fn transform(&self) -> Result<Self> {
        let [rows, n] = self.re.sizes()?;
        let roots = |shape, n| Self::roots(shape, n, &self.re, |row, column| row * column);
        if n <= RADIX {
            return self.times(&roots([n, n], n)?, Tensor::matmul);
        }
        let Some(radix) = (2..=RADIX).rev().find(|&radix| n.is_multiple_of(radix)) else {
            return self.transform_by_chirp();
        };
        let rest = n / radix;
        roots([radix, radix], radix)?
            .times(
                &self.map(|x| x.reshape([rows, radix, rest]))?,
                Tensor::matmul,
            )?
            .mul(&roots([radix, rest], n)?)?
            .map(|x| x.reshape([rows * radix, rest]))?
            .transform()?
            .map(|x| {
                x.reshape([rows, radix, rest])?
                    .transpose(1, 2)?
                    .reshape([rows, n])
            })
    }

    /// Bluestein's method, for a length with no small factor: a convolution of a round length.
    fn transform_by_chirp(&self) -> Result<Self> {
        let n = self.re.size(1)?;
        let padded = (2 * n - 1).next_power_of_two();
        let chirp = Self::roots([1, n], 2 * n, &self.re, |_, place| place * place)?;
        let kernel = chirp.conjugate()?.map(|x| {
            let wrapped = x.narrow(1, 1, n - 1)?.flip([1])?;
            Tensor::cat(&[x.pad([[0, 0], [0, padded + 1 - 2 * n]], 0)?, wrapped], 1)
        })?;
        self.mul(&chirp)?
            .map(|x| x.pad([[0, 0], [0, padded - n]], 0))?
            .transform()?
            .mul(&kernel.transform()?.map(|x| x.div(padded))?)?
            .conjugate()?
            .transform()?
            .map(|x| x.narrow(1, 0, n))?
            .conjugate()?
            .mul(&chirp)
    }
}

/// The cosine and the sine of `part / whole` turns. `core` has neither, and a device's are less exact.
fn on_circle(part: u64, whole: u64) -> [f64; 2] {
    let quarters = (4 * part + whole / 2) / whole;
    let angle = ((4 * part) as i64 - (quarters * whole) as i64) as f64 / whole as f64 * FRAC_PI_2;
    let series = |first: u32| {
        let divisors = (0..9)
            .rev()
            .map(|term| f64::from((first + 2 * term) * (first + 2 * term + 1)));
        divisors.fold(1.0, |sum, divisor| 1.0 - sum * angle * angle / divisor)
    };
    let (cos, sin) = (series(1), angle * series(2));
    [[cos, sin], [-sin, cos], [-cos, -sin], [sin, -cos]][quarters as usize % 4]
}

/// Fourier transforms of real signals along the last dim. A complex number is a further dim of 2.
impl Tensor {
    /// The spectrum, as `[..., n / 2 + 1, 2]`, of the signal cut or padded with zeros to length `n`.
    pub fn rfft(&self, n: Option<usize>) -> Result<Self> {
        require!(
            self.rank() > 0,
            "rfft",
            "expected at least one dim, got shape []"
        );
        let n = n.unwrap_or(self.size(-1)?);
        check_length("rfft", n)?;
        self.with_length(self.rank() - 1, n)?
            .run(SignalOp::Rfft { n }, &[])
    }

    /// The signal of length `n` that has this spectrum. By default its length is even.
    pub fn irfft(&self, n: Option<usize>) -> Result<Self> {
        let shape = self.shape();
        require!(
            matches!(shape, [.., _, 2]),
            "irfft",
            "expected [..., bins, 2], got {shape:?}"
        );
        let n = n.unwrap_or(2 * self.size(-2)?.saturating_sub(1));
        check_length("irfft", n)?;
        self.with_length(self.rank() - 2, n / 2 + 1)?
            .run(SignalOp::Irfft { n }, &[])
    }

    fn with_length(&self, dim: usize, length: usize) -> Result<Self> {
        match length.checked_sub(self.shape()[dim]) {
            Some(more @ 1..) => {
                let zeros = Self::zeros(
                    with_size(self.shape(), dim, more),
                    self.dtype(),
                    self.device(),
                )?;
                Self::cat(&[self, &zeros], dim)
            }
            _ => self.narrow(dim, 0, length),
        }
    }
}
