//! `check_custom_op`, on a sound kernel and on faulty ones.

use tensorjack::backend::{Backend, Buffer, Operand, Support};
use tensorjack::op::{BinaryOp, CustomOp, Primitive};
use tensorjack::{Layout, Result, Spec, Tensor};
use tensorjack_conformance::{Tolerance, check_custom_op};

/// Doubles a tensor. Its kernel combines the operand, as read through `layout`, with itself.
struct Double {
    support: Support,
    combine: BinaryOp,
    layout: fn(&Layout) -> Layout,
}

const SOUND: Double = Double {
    support: Support::Strided,
    combine: BinaryOp::Add,
    layout: Layout::clone,
};

impl CustomOp for Double {
    fn name(&self) -> &str {
        "test.double"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        Ok(inputs.to_vec())
    }

    fn portable(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![inputs[0].mul(2)?])
    }

    fn support(&self, _backend: &dyn Backend, _inputs: &[Operand]) -> Support {
        self.support
    }

    fn run_kernel(
        &self,
        backend: &dyn Backend,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        let x = Operand::new(
            inputs[0].buffer().clone(),
            (self.layout)(inputs[0].layout()),
            inputs[0].dtype(),
        );
        backend.run_primitive(
            &Primitive::Binary(self.combine),
            &mut [x.clone(), x],
            outputs,
        )
    }
}

#[test]
fn only_a_right_kernel_passes() {
    let x = Tensor::randn(
        [5, 7],
        1,
        tensorjack::DType::F32,
        &tensorjack_cpu::device().unwrap(),
    )
    .unwrap();
    let check = |op| {
        check_custom_op(op, &[&x], Tolerance::new(1e-6, 0.0)).map_err(|error| error.to_string())
    };
    let fails = |op, words: &str| {
        assert!(
            check(op).is_err_and(|error| error.contains(words)),
            "{words}"
        )
    };
    check(SOUND).unwrap();
    fails(
        Double {
            combine: BinaryOp::Mul,
            ..SOUND
        },
        "test.double: with contiguous inputs on cpu:0, result 0 at",
    );
    fails(
        Double {
            layout: |layout| Layout::dense(layout.shape()),
            ..SOUND
        },
        "with transposed inputs",
    );
    fails(
        Double {
            layout: |layout| Layout::strided(layout.dims(), 0),
            ..SOUND
        },
        "with offset inputs",
    );
    fails(
        Double {
            support: Support::Declined,
            ..SOUND
        },
        "no kernel runs",
    );
}
