//! Kernels that downstream crates write for the CPU.

use std::any::Any;

use bytemuck::Pod;
use tensorjack::backend::{Backend, Buffer, Operand};
use tensorjack::{CoreError, Result, Spec};

use crate::cpu::Cpu;
use crate::input::Input;

/// The CPU backend, as the kernel of a [`CustomOp`](tensorjack::op::CustomOp) uses it.
///
/// In `support`, answer `Support::Dense` if [`CpuKernel::new`] gives one. In `run_kernel`,
/// [`read`](Self::read) the operands and [`write`](Self::write) each result. Nothing is copied.
/// Elements are any plain type of the dtype's size, such as `f32` or `half::bf16`.
#[derive(Clone, Copy)]
pub struct CpuKernel<'a>(&'a Cpu);

impl<'a> CpuKernel<'a> {
    /// `None` unless `backend` is the CPU backend.
    pub fn new(backend: &'a dyn Backend) -> Option<Self> {
        (backend as &dyn Any).downcast_ref().map(Self)
    }

    /// The elements of a contiguous operand, in its own buffer.
    pub fn read<T: Pod>(self, operand: &Operand) -> Result<HostSlice<'_, T>> {
        check_size::<T>(operand.dtype())?;
        if !operand.layout().is_contiguous() {
            return Err(CoreError::kernel(
                "a CPU kernel read an operand that is not contiguous; ask for Support::Dense",
            ));
        }
        Ok(HostSlice {
            input: Input::new(operand)?,
            element: std::marker::PhantomData,
        })
    }

    /// Makes a result. Its elements start out arbitrary, so `fill` must write every one.
    pub fn write<T: Pod>(
        self,
        output: &Spec,
        fill: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<Buffer> {
        check_size::<T>(output.dtype())?;
        self.0.meter.count_launch();
        self.0.filled(output.byte_len(), |bytes| {
            fill(bytemuck::cast_slice_mut(bytes))
        })
    }
}

fn check_size<T>(dtype: tensorjack::DType) -> Result<()> {
    if size_of::<T>() == dtype.size() {
        return Ok(());
    }
    Err(CoreError::kernel(format!(
        "a CPU kernel took {dtype} elements as {}",
        std::any::type_name::<T>()
    )))
}

/// An operand's elements. It dereferences to a slice.
pub struct HostSlice<'a, T> {
    input: Input<'a>,
    element: std::marker::PhantomData<T>,
}

impl<T: Pod> std::ops::Deref for HostSlice<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.input.all()[self.input.layout.offset()..][..self.input.layout.numel()]
    }
}
