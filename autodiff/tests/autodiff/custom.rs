//! Custom ops, custom gradients, and the checker.

use tensorjack::op::CustomOp;
use tensorjack::{DType, Result, Spec, Tensor};
use tensorjack_autodiff::{GradientCheck, custom_backward, grad};

use crate::{assert_fails, floats, normal, tracked, values};

/// `a * a * b`, where `b` may go through the host and lose its history.
struct SquareTimes {
    through_host: bool,
}

impl CustomOp for SquareTimes {
    fn name(&self) -> &str {
        "test.square_times"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        Ok(vec![inputs[0].clone()])
    }

    fn portable(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let b = if self.through_host {
            floats(&values(&inputs[1]))
        } else {
            inputs[1].clone()
        };
        Ok(vec![inputs[0].mul(&inputs[0])?.mul(&b)?])
    }
}

#[test]
fn a_custom_op_has_the_gradient_of_its_portable_version_or_an_error() -> Result<()> {
    let (a, b) = (tracked(&[3.0]), tracked(&[5.0]));
    let run = |through_host| {
        Tensor::custom(SquareTimes { through_host }, &[&a, &b]).map(|mut all| all.remove(0))
    };
    let gradients = grad(&run(false)?, &[&a, &b])?;
    assert_eq!(
        [values(&gradients[0]), values(&gradients[1])],
        [[30.0], [9.0]]
    );
    assert_eq!(values(&grad(&run(true)?, &[&a])?[0]), [30.0]);
    assert_fails(
        grad(&run(true)?, &[&b]),
        "test.square_times has no gradient for its operand 1",
    );
    Ok(())
}

/// `[sin(x), cos(x)]`, whose gradient is off by the factor `error`.
fn sin_cos(x: &Tensor, error: f64) -> Result<Vec<Tensor>> {
    custom_backward("sin_cos", &[x], |inputs| {
        let (sin, cos) = (inputs[0].sin()?, inputs[0].cos()?);
        let results = vec![sin.clone(), cos.clone()];
        let backward = move |g: &[Tensor]| {
            Ok(vec![Some(
                g[0].mul(&cos)?.sub(&g[1].mul(&sin)?)?.mul(error)?,
            )])
        };
        Ok((results, backward))
    })
}

#[test]
fn the_checker_passes_a_right_backward_and_fails_a_wrong_one() -> Result<()> {
    for (dtype, error) in [
        (DType::F64, 1.0001),
        (DType::F32, 1.02),
        (DType::F64, f64::NAN),
    ] {
        let x = normal(&[6], 1, dtype);
        GradientCheck::new().run(&[&x], |x| Tensor::cat(&sin_cos(&x[0], 1.0)?, 0))?;
        GradientCheck::new().run(&[&x], |x| Ok(sin_cos(&x[0], 1.0)?.remove(1)))?;
        assert_fails(
            GradientCheck::new().run(&[&x], |x| Ok(sin_cos(&x[0], error)?.remove(0))),
            "of input 0 has a gradient of",
        );
    }
    Ok(())
}

#[test]
fn a_custom_backward_cannot_lose_or_misshape_a_gradient() {
    let x = tracked(&[1.5]);
    let with = |result: Option<&Tensor>, gradients: Vec<Option<Tensor>>| {
        let results = custom_backward("mine", &[&x], |inputs| {
            Ok((
                vec![result.unwrap_or(&inputs[0]).round()?],
                move |_: &[Tensor]| Ok(gradients.clone()),
            ))
        })?;
        grad(&results[0], &[&x])
    };
    assert_eq!(
        values(&with(None, vec![Some(floats(&[7.0]))]).unwrap()[0]),
        [7.0]
    );
    assert_fails(
        with(None, vec![None]),
        "mine has no gradient for its operand 0",
    );
    assert_fails(with(None, vec![]), "the backward of mine gave");
    assert_fails(
        with(None, vec![Some(floats(&[1.0, 2.0]))]),
        "the backward of mine gave",
    );
    assert_fails(with(Some(&x), vec![None]), "not among its inputs");
}

#[test]
fn a_check_that_could_not_fail_or_pass_is_refused() {
    let run = |check: GradientCheck| check.run(&[&floats(&[1.0])], |x| x[0].exp());
    let check = GradientCheck::new();
    assert_fails(
        run(check.with_tolerance(f64::INFINITY)),
        "tolerance must be",
    );
    assert_fails(run(check.with_step(0.0)), "step must be");
    run(check.with_step(0.02).with_tolerance(1e-3)).unwrap();
}
