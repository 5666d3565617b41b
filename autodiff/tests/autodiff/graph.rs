//! What is tracked, what is refused, and what it costs.

use std::sync::{Arc, Mutex};

use tensorjack::intercept::{Call, Interceptor};
use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Device, Quantize, Result, Tensor};
use tensorjack_autodiff::{backward, grad, is_tracked, named_variable, variable};

use crate::{assert_fails, cpu, floats, normal, tracked, values};

#[test]
fn an_input_that_the_loss_does_not_reach_is_named() -> Result<()> {
    let (x, spare) = (
        tracked(&[1.0, 2.0]),
        named_variable("spare", &floats(&[3.0]))?,
    );
    assert_fails(
        grad(&x.sum_all()?, &[&x, &spare]),
        "does not reach the input `spare`",
    );
    assert_fails(
        grad(&x.detach()?.sum_all()?, &[&x]),
        "does not reach input 0",
    );
    assert_fails(
        grad(&x.sum_all()?, &[&x, &floats(&[1.0])]),
        "input 1, Tensor([1], f32",
    );
    assert_fails(grad(&x, &[&x]), "must be a float scalar");
    assert_fails(variable(&x.cast(DType::I32)?), "only floats");
    Ok(())
}

#[test]
fn an_op_with_no_gradient_is_named() -> Result<()> {
    let x = variable(&normal(&[1, 64], 1, DType::F32))?;
    // The second path would hide a gradient that was dropped on the first.
    let beside_x = |y: Tensor| grad(&y.sum_all()?.add(&x.sum_all()?)?, &[&x]);
    assert_fails(
        beside_x(x.bitcast(DType::I32)?.reshape([64])?.bitcast(DType::F32)?),
        "through bitcast",
    );
    assert_fails(
        beside_x(QuantFormat::Nf4.quantize(&x, &cpu())?.dequantize()?),
        "through quantize",
    );
    assert_fails(
        grad(&x.argmax(1, false)?.cast(DType::F32)?, &[&x]),
        "argmax",
    );
    Ok(())
}

#[test]
fn masks_and_detached_values_are_constants() -> Result<()> {
    let x = tracked(&[-1.0, 3.0]);
    let mask = x.gt(0)?.cast(DType::F32)?;
    assert!(!is_tracked(&mask) && !is_tracked(&x.detach()?) && !is_tracked(&x.zeros_like()?));
    let loss = x.mul(&mask)?.mul(&x.detach()?)?.sum_all()?;
    assert_eq!(values(&grad(&loss, &[&x])?[0]), [0.0, 3.0]);
    Ok(())
}

#[test]
fn grad_keeps_the_graph_and_backward_frees_it() -> Result<()> {
    let x = tracked(&[3.0]);
    let square = x.mul(&x)?;
    let loss = square.mul(5)?.add(&x)?;
    for pass in [grad, backward] {
        let gradients = pass(&loss, &[&square, &x, &x])?;
        assert_eq!(
            gradients.iter().flat_map(values).collect::<Vec<_>>(),
            [5.0, 31.0, 31.0]
        );
        assert!(!gradients.iter().any(is_tracked));
    }
    assert_fails(grad(&loss, &[&x]), "freed by an earlier `backward`");
    Ok(())
}

#[test]
fn a_gradient_goes_back_to_its_device_and_dtype() -> Result<()> {
    let (x, other) = (tracked(&[3.0]), Device::new(cpu().backend().clone()));
    let gradient = &grad(&x.to_device(&other)?.cast(DType::F64)?.pow(2)?, &[&x])?[0];
    assert_eq!(
        (gradient.device(), gradient.to_vec::<f32>()?),
        (x.device(), vec![6.0])
    );
    Ok(())
}

#[test]
fn a_chain_of_100_000_ops_needs_no_deep_stack() {
    let work = || -> Result<()> {
        let x = tracked(&[0.0]);
        let y = (0..100_000).try_fold(x.clone(), |y, _| y.add(&x))?;
        assert_eq!(values(&grad(&y, &[&x])?[0]), [100_001.0]);
        Ok(())
    };
    let thread = std::thread::Builder::new()
        .stack_size(256 << 10)
        .spawn(work);
    thread.unwrap().join().unwrap().unwrap();
}

#[derive(Default)]
struct OpLog(Mutex<Vec<String>>);

impl Interceptor for OpLog {
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
        self.0.lock().unwrap().push(call.op().name().into());
        call.run()
    }
}

#[test]
fn the_forward_pass_stays_fused_and_frozen_weights_get_no_gradient() -> Result<()> {
    let log = Arc::new(OpLog::default());
    let take = || std::mem::take(&mut *log.0.lock().unwrap());
    let x = variable(&normal(&[1, 4], 1, DType::F32).with_interceptor(log.clone()))?;
    x.rms_norm(None, 1e-5)?.softmax(1)?;
    assert_eq!(take(), ["rms_norm", "softmax"]);

    backward(&x.linear(&normal(&[1, 4], 2, DType::F32), None)?, &[&x])?;
    assert_eq!(take(), ["linear", "full", "linear"]);
    Ok(())
}
