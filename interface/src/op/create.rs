//! Tensors made from attributes alone.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::vec::Vec;
use core::f64::consts::TAU;

use serde::{Deserialize, Serialize};

use super::check::{Check, Takes};
use super::primitive::Primitive;
use crate::error::require;
use crate::{DType, Device, Result, Scalar, Spec, Tensor};

/// Ops with no operands.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CreateOp {
    /// `start + i * step` for `i` in `0..len`.
    Arange {
        start: Scalar,
        step: Scalar,
        len: usize,
        dtype: DType,
    },
    /// The identity matrix.
    Eye { n: usize, dtype: DType },
    /// Uniform in `[0, 1)`.
    Rand {
        shape: Vec<usize>,
        seed: u64,
        dtype: DType,
    },
    /// Standard normal.
    Randn {
        shape: Vec<usize>,
        seed: u64,
        dtype: DType,
    },
}

pub(super) fn name(op: &CreateOp) -> &'static str {
    match op {
        CreateOp::Arange { .. } => "arange",
        CreateOp::Eye { .. } => "eye",
        CreateOp::Rand { .. } => "rand",
        CreateOp::Randn { .. } => "randn",
    }
}

pub(super) fn infer(create: &CreateOp, check: Check<'_>) -> Result<Spec> {
    check.operands::<0>()?;
    Ok(match *create {
        CreateOp::Arange {
            start,
            step,
            len,
            dtype,
        } => {
            check.dtype(dtype, Takes::Numbers)?;
            check.countable(len)?;
            if dtype.is_integer() && len > 0 {
                start.check_fits(check.op, dtype)?;
                step.check_fits(check.op, DType::I64)?;
                let last =
                    i128::from(start.to_i64()) + i128::from(step.to_i64()) * (len as i128 - 1);
                require!(
                    i64::try_from(last).is_ok(),
                    check.op,
                    "{dtype} cannot hold {last}"
                );
                Scalar::Int(last as i64).check_fits(check.op, dtype)?;
            }
            Spec::new([len], dtype)
        }
        CreateOp::Eye { n, dtype } => Spec::new([n, n], dtype),
        CreateOp::Rand {
            ref shape, dtype, ..
        }
        | CreateOp::Randn {
            ref shape, dtype, ..
        } => Spec::new(shape, check.dtype(dtype, Takes::Floats)?),
    })
}

pub(super) fn decompose(op: &CreateOp, output: &Spec, device: &Device) -> Result<Tensor> {
    let (count, dtype) = (output.numel(), output.dtype());
    let wide = dtype.accumulator();
    let words = |len, seed| Tensor::create(Primitive::RandomBits { len, seed }, device);
    match *op {
        CreateOp::Arange { len: 0, .. } => Tensor::zeros([0], dtype, device),
        CreateOp::Arange {
            start, step, len, ..
        } => Tensor::iota(len, device)?
            .cast(wide)?
            .mul(wrapped(step, dtype))?
            .add(start),
        CreateOp::Eye { n, .. } => {
            let positions = Tensor::iota(n, device)?;
            positions.unsqueeze(1)?.eq(&positions)
        }
        CreateOp::Rand { seed, .. } => {
            // No more bits than the dtype holds, so that nothing rounds up to 1.
            let bits = dtype.digits().unwrap_or(0).min(32);
            top_bits(&words(count, seed)?, bits, wide)?.reshape(output.shape())
        }
        CreateOp::Randn { seed, .. } => {
            // Box and Muller's transform. The first number is moved into (0, 1], where log is finite.
            let pairs = top_bits(&words(2 * count, seed)?, 24, wide)?;
            let radius = pairs
                .slice(0, .., 2)?
                .add(1.0 / f64::from(1 << 24))?
                .log()?
                .mul(-2.0)?
                .sqrt()?;
            radius
                .mul(&pairs.slice(0, 1.., 2)?.mul(TAU)?.cos()?)?
                .reshape(output.shape())
        }
    }
}

/// The top `bits` of each word, as a fraction in `[0, 1)`.
fn top_bits(words: &Tensor, bits: u32, dtype: DType) -> Result<Tensor> {
    words
        .bitwise_right_shift(32 - bits)?
        .cast(dtype)?
        .mul(1.0 / (1_u64 << bits) as f64)
}

/// A step that an integer dtype holds and that, with wrapping, reaches the same values.
fn wrapped(step: Scalar, dtype: DType) -> Scalar {
    match dtype {
        DType::U8 => (step.to_i64() as u8).into(),
        DType::U32 => (step.to_i64() as u32).into(),
        DType::I32 => (step.to_i64() as i32).into(),
        _ => step,
    }
}

/// Creating.
impl Tensor {
    /// A tensor with `value` everywhere. An integer dtype must hold it exactly.
    pub fn full(
        shape: impl AsRef<[usize]>,
        value: impl Into<Scalar>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        Self::create(
            Primitive::Fill {
                shape: shape.as_ref().into(),
                value: value.into(),
                dtype,
            },
            device,
        )
    }

    /// A tensor of zeros.
    pub fn zeros(shape: impl AsRef<[usize]>, dtype: DType, device: &Device) -> Result<Self> {
        Self::full(shape, 0, dtype, device)
    }

    /// A tensor of ones.
    pub fn ones(shape: impl AsRef<[usize]>, dtype: DType, device: &Device) -> Result<Self> {
        Self::full(shape, 1, dtype, device)
    }

    /// A tensor of this shape, dtype and device, with `value` everywhere.
    pub fn full_like(&self, value: impl Into<Scalar>) -> Result<Self> {
        Self::full(self.shape(), value, self.dtype(), &self.device)
    }

    /// A tensor of zeros of this shape, dtype and device.
    pub fn zeros_like(&self) -> Result<Self> {
        self.full_like(0)
    }

    /// The values from `start`, `step` apart, that come before `end`.
    pub fn arange(
        start: impl Into<Scalar>,
        end: impl Into<Scalar>,
        step: impl Into<Scalar>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (start, end, step) = (start.into(), end.into(), step.into());
        let steps = (end.to_f64() - start.to_f64()) / step.to_f64();
        let reaches = steps.is_finite() && steps >= 0.0 && step.to_f64().is_finite();
        require!(
            reaches,
            "arange",
            "a step of {step} does not lead from {start} to {end}"
        );
        let len = if let (Scalar::Int(start), Scalar::Int(end), Scalar::Int(step)) =
            (start, end, step)
        {
            usize::try_from(end.abs_diff(start).div_ceil(step.unsigned_abs())).unwrap_or(usize::MAX)
        } else {
            let whole = steps as usize;
            whole.saturating_add(usize::from((whole as f64) < steps))
        };
        Self::create(
            CreateOp::Arange {
                start,
                step,
                len,
                dtype,
            },
            device,
        )
    }

    /// The `n` by `n` identity matrix.
    pub fn eye(n: usize, dtype: DType, device: &Device) -> Result<Self> {
        Self::create(CreateOp::Eye { n, dtype }, device)
    }

    /// Uniform values in `[0, 1)`. A seed gives the same values on every backend.
    pub fn rand(
        shape: impl AsRef<[usize]>,
        seed: u64,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        Self::create(
            CreateOp::Rand {
                shape: shape.as_ref().into(),
                seed,
                dtype,
            },
            device,
        )
    }

    /// Standard normal values. A seed gives the same values, within rounding, on every backend.
    pub fn randn(
        shape: impl AsRef<[usize]>,
        seed: u64,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        Self::create(
            CreateOp::Randn {
                shape: shape.as_ref().into(),
                seed,
                dtype,
            },
            device,
        )
    }

    /// A rank-0 tensor of this dtype and device.
    pub(crate) fn constant(&self, value: impl Into<Scalar>) -> Result<Self> {
        Self::full([], value, self.dtype(), &self.device)
    }

    /// The `u32` values `0..len`.
    pub(crate) fn iota(len: usize, device: &Device) -> Result<Self> {
        Self::create(Primitive::Iota { len }, device)
    }
}
