//! A fused SwiGLU, `silu(gate) * up`, as a custom op.
//!
//! It runs on any backend through its portable version. In `f32` it also has a kernel for the CPU,
//! and one for every CubeCL device, CUDA and wgpu alike, with no `cfg` and no copy to the host.

use cubecl::prelude::*;
use tensorjack::backend::{Backend, Buffer, Operand, Support};
use tensorjack::op::CustomOp;
use tensorjack::{CoreError, DType, Device, GpuDispatchable, Result, Spec, Tensor};
use tensorjack_cpu::CpuKernel;
use tensorjack_cubecl::cubecl;
use tensorjack_cubecl::custom::{self, Definition, GpuKernel};

/// `silu(gate) * up`, for two float tensors of one shape.
pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    Ok(Tensor::custom(SwiGlu, &[gate, up])?.remove(0))
}

/// The op behind [`swiglu`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SwiGlu;

impl CustomOp for SwiGlu {
    fn name(&self) -> &str {
        "custom_kernel.swiglu"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        match inputs {
            [gate, up] if gate == up && gate.dtype().is_float() => Ok(vec![gate.clone()]),
            _ => {
                let message = format!("expected two float tensors that match, got {inputs:?}");
                Err(CoreError::invalid_argument(self.name(), message))
            }
        }
    }

    fn portable(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![inputs[0].silu()?.mul(&inputs[1])?])
    }

    fn support(&self, backend: &dyn Backend, inputs: &[Operand]) -> Support {
        let has_kernel = custom::runs_on(backend) || CpuKernel::new(backend).is_some();
        if has_kernel && inputs[0].dtype() == DType::F32 {
            Support::Dense
        } else {
            Support::Declined
        }
    }

    fn run_kernel(
        &self,
        backend: &dyn Backend,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        let Some(cpu) = CpuKernel::new(backend) else {
            return custom::launch(backend, Self, outputs[0].numel(), inputs, &[], outputs);
        };
        let (gate, up) = (cpu.read::<f32>(&inputs[0])?, cpu.read::<f32>(&inputs[1])?);
        let result = cpu.write(&outputs[0], |results: &mut [f32]| {
            for (result, (gate, up)) in results.iter_mut().zip(gate.iter().zip(up.iter())) {
                *result = gate / (1.0 + (-gate).exp()) * up;
            }
            Ok(())
        })?;
        Ok(vec![result])
    }
}

#[cube]
fn swiglu_kernel(gate: &Array<f32>, up: &Array<f32>, result: &mut Array<f32>) {
    if ABSOLUTE_POS < result.len() {
        let x = gate[ABSOLUTE_POS];
        // WGSL promises nothing about overflow, so the exponent is never positive.
        let small = f32::exp(-f32::abs(x));
        result[ABSOLUTE_POS] = x * select(x < 0.0, small, 1.0) / (1.0 + small) * up[ABSOLUTE_POS];
    }
}

impl GpuKernel for SwiGlu {
    fn define(&self, kernel: &mut Definition) {
        let (gate, up, result) = (kernel.input(), kernel.input(), kernel.output());
        swiglu_kernel::expand(kernel.scope(), gate, up, result);
    }
}

/// The plain form, which only picks a function by the kind of device.
impl GpuDispatchable for SwiGlu {
    type Input = (Tensor, Tensor);
    type Output = Tensor;

    fn dispatch_gpu(&self, (gate, up): &Self::Input, device: &Device) -> Result<Tensor> {
        swiglu(&gate.to_device(device)?, &up.to_device(device)?)
    }

    fn dispatch_cpu(&self, (gate, up): &Self::Input, device: &Device) -> Result<Tensor> {
        gate.to_device(device)?.silu()?.mul(&up.to_device(device)?)
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/custom-ops.md")]
struct CustomOpsPage;
