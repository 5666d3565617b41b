//! Tensors made from attributes alone.

use super::Tensor;
use crate::error::require;
use crate::op::{CreateOp, Primitive};
use crate::{DType, Device, Result, Scalar};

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
