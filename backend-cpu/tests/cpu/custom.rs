//! Downstream kernels on the backend's own buffers.

use tensorjack::backend::{Backend, Buffer, Operand, Support};
use tensorjack::op::CustomOp;
use tensorjack::{DType, Result, Spec, Tensor};
use tensorjack_cpu::{CpuKernel, device};

/// Its kernel doubles and its portable version does not, so a result shows which one ran.
struct Doubling;

impl CustomOp for Doubling {
    fn name(&self) -> &str {
        "test.doubling"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        Ok(inputs.to_vec())
    }

    fn portable(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(inputs.to_vec())
    }

    fn support(&self, backend: &dyn Backend, _: &[Operand]) -> Support {
        CpuKernel::new(backend).map_or(Support::Declined, |_| Support::Dense)
    }

    fn run_kernel(
        &self,
        backend: &dyn Backend,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        let cpu = CpuKernel::new(backend).unwrap();
        let x = cpu.read::<f32>(&inputs[0])?;
        Ok(vec![cpu.write(&outputs[0], |out: &mut [f32]| {
            out.iter_mut().zip(&*x).for_each(|(out, x)| *out = 2.0 * x);
            Ok(())
        })?])
    }
}

#[test]
fn a_kernel_gets_dense_operands_and_its_element_type_is_checked() {
    let x = Tensor::from_vec(vec![1_f32, 2.0, 3.0, 4.0], [2, 2], &device().unwrap()).unwrap();
    let doubled = Tensor::custom(Doubling, &[&x.transpose(0, 1).unwrap()]).unwrap();
    assert_eq!(doubled[0].to_vec::<f32>().unwrap(), [2.0, 6.0, 4.0, 8.0]);
    let error = Tensor::custom(Doubling, &[&x.cast(DType::F16).unwrap()]).unwrap_err();
    assert_eq!(
        error.to_string(),
        "kernel error: a CPU kernel took f16 elements as f32"
    );
}
