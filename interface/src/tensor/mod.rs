//! The tensor handle. Most of its ops are in `op`, each beside its rules.

mod composed;
mod einsum;
mod elementwise;
mod operators;
mod print;
mod rearrange;
mod statistics;
mod transfer;
mod view;

use alloc::sync::Arc;
use alloc::vec::Vec;

pub use elementwise::Argument;
pub(crate) use elementwise::{binary, unary};
pub use rearrange::PadMode;
use smallvec::SmallVec;
pub use statistics::LossReduction;

use crate::backend::{Buffer, Operand};
use crate::error::require;
use crate::intercept::Slots;
use crate::op::{CustomCall, CustomOp, Op};
use crate::shape::{checked_numel, resolve_dim};
use crate::{CoreError, DType, Device, Dim, Layout, Result, Spec, dispatch};

/// An array of any rank on a [`Device`]. Cloning is cheap and shares the data.
///
/// Tensors are values: no op changes what another handle sees. Methods have PyTorch's names and
/// meanings, broadcast, and take negative dims. They differ from PyTorch's in these ways:
///
/// - Dtypes never promote. Mixed operands are an error, and integer results wrap.
/// - `f16` and `bf16` compute in `f32` and round once.
/// - Indices may be `u32`, `i32` or `i64`, and come back as `u32`. A negative one is an error.
/// - Ties go to the lowest index.
///
/// A backend may run late, so an error can surface when a result is read rather than at the call.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) operand: Operand,
    pub(crate) device: Device,
    pub(crate) slots: Slots,
}

/// Facts about a tensor. None of them touches the device.
impl Tensor {
    /// The size of each dim.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.operand.shape()
    }

    /// The number of dims.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The size of one dim.
    pub fn size(&self, dim: impl Dim) -> Result<usize> {
        Ok(self.shape()[resolve_dim("size", dim, self.rank())?])
    }

    /// The shape as an array, as in `let [batch, width] = x.sizes()?`.
    pub fn sizes<const RANK: usize>(&self) -> Result<[usize; RANK]> {
        let wrong_rank = |_| {
            CoreError::dim_mismatch(alloc::format!(
                "expected rank {RANK}, got shape {:?}",
                self.shape()
            ))
        };
        self.shape().try_into().map_err(wrong_rank)
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.layout().numel()
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.operand.dtype
    }

    /// The shape and the dtype.
    #[inline]
    pub fn spec(&self) -> Spec {
        self.operand.spec()
    }

    /// The device, carrying this tensor's interceptors.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Where the elements lie in the buffer.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.operand.layout
    }
}

/// For backends and tools.
impl Tensor {
    /// Runs an op given as data, with its results on `device`.
    pub fn apply(op: &Op, inputs: &[&Self], device: &Device) -> Result<Vec<Self>> {
        Ok(dispatch::run(op, device, inputs)?.into_vec())
    }

    /// As [`apply`](Self::apply), giving up the operands, so that a result may take the buffer of
    /// one that no other handle holds.
    pub fn apply_owned(op: &Op, mut inputs: Vec<Self>, device: &Device) -> Result<Vec<Self>> {
        Ok(dispatch::run_lent(op, device, &mut inputs)?.into_vec())
    }

    /// Runs an op of your own, on the device of its operands.
    pub fn custom(op: impl CustomOp, inputs: &[&Self]) -> Result<Vec<Self>> {
        require!(
            !inputs.is_empty(),
            op.name(),
            "expected at least one operand"
        );
        Self::apply(
            &Op::Custom(CustomCall::new(Arc::new(op))),
            inputs,
            &inputs[0].device,
        )
    }

    /// The tensor as its backend sees it. An empty tensor has no storage in its buffer.
    pub fn operand(&self) -> &Operand {
        &self.operand
    }

    /// Adopts a buffer that the backend of `device` made, holding `spec` in row-major order.
    pub fn from_buffer(buffer: Buffer, spec: &Spec, device: &Device) -> Result<Self> {
        checked_numel("from_buffer", spec.shape())?;
        device.check_holds("from_buffer", spec.dtype(), spec.byte_len())?;
        Ok(Self {
            device: device.clone(),
            ..Self::dense(buffer, spec, device)
        })
    }

    /// A handle with no interceptors.
    #[inline]
    pub(crate) fn from_operand(operand: Operand, device: &Device) -> Self {
        Self {
            operand,
            device: device.without_interceptors(),
            slots: Slots::default(),
        }
    }

    #[inline]
    pub(crate) fn dense(buffer: Buffer, spec: &Spec, device: &Device) -> Self {
        Self::from_operand(
            Operand::new(buffer, Layout::dense(spec.shape()), spec.dtype()),
            device,
        )
    }

    /// Runs an op with no operands.
    pub(crate) fn create(op: impl Into<Op>, device: &Device) -> Result<Self> {
        Ok(dispatch::run(&op.into(), device, &[])?.into_first())
    }

    /// Runs an op with one result, on this tensor and then `others`.
    #[inline]
    pub(crate) fn run(&self, op: impl Into<Op>, others: &[&Self]) -> Result<Self> {
        let (op, device) = (op.into(), &self.device);
        match *others {
            [] => dispatch::run(&op, device, &[self]),
            [other] => dispatch::run(&op, device, &[self, other]),
            _ => {
                let inputs: SmallVec<[_; 5]> = [self].iter().chain(others).copied().collect();
                dispatch::run(&op, device, &inputs)
            }
        }
        .map(dispatch::Results::into_first)
    }

    /// Runs an op that gives values and their positions.
    pub(crate) fn run_pair(&self, op: impl Into<Op>) -> Result<(Self, Self)> {
        let mut results = dispatch::run(&op.into(), &self.device, &[self])?.into_vec();
        Ok((results.swap_remove(0), results.swap_remove(0)))
    }

    /// Replaces this tensor with the op's result. The op gets this handle's buffer rather than a
    /// share of it, so the backend can write in place. On an error the tensor is as it was.
    pub(crate) fn update(&mut self, op: impl Into<Op>, others: &[&Self]) -> Result<()> {
        let lent = Self {
            operand: self.operand.take(),
            device: self.device.clone(),
            slots: self.slots.clone(),
        };
        let mut inputs: SmallVec<[Self; 2]> = [lent]
            .into_iter()
            .chain(others.iter().copied().cloned())
            .collect();
        let results = dispatch::run_lent(&op.into(), &self.device, &mut inputs);
        *self = inputs.swap_remove(0);
        *self = results?.into_first();
        Ok(())
    }
}
