//! What interceptors see, and what their results inherit.

use std::sync::{Arc, Mutex};

use tensorjack::intercept::{Call, Interceptor};
use tensorjack::op::Op;
use tensorjack::{DType, Result, Tensor};
use tensorjack_cpu::device;

#[derive(Default)]
struct Log {
    decomposes: bool,
    ops: Mutex<Vec<Op>>,
}

impl Interceptor for Log {
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
        self.ops.lock().unwrap().push(call.op().clone());
        if self.decomposes && call.op().is_composite() {
            call.decompose()
        } else {
            call.run()
        }
    }
}

impl Log {
    fn names(&self) -> Vec<String> {
        self.ops
            .lock()
            .unwrap()
            .iter()
            .map(|op| op.name().into())
            .collect()
    }
}

fn ones() -> Result<Tensor> {
    Tensor::ones([2, 2], DType::F32, &device()?)
}

#[test]
fn it_sees_views_and_whole_composites_and_only_on_its_own_tensors() -> Result<()> {
    let (log, plain) = (Arc::new(Log::default()), ones()?);
    let watched = plain.with_interceptor(log.clone());
    assert_eq!(watched.device(), plain.device());
    let result = plain.exp()?.add(&watched)?.transpose(0, 1)?.softplus()?;
    result.zeros_like()?.without_interceptor(&*log).neg()?;
    result.to_bytes()?;
    assert_eq!(log.names(), ["add", "permute", "softplus", "full"]);
    Ok(())
}

#[test]
fn the_steps_of_a_decomposition_reach_inner_interceptors_and_not_outer_ones() -> Result<()> {
    let [inner, splitter, outer] = [false, true, false].map(|decomposes| {
        Arc::new(Log {
            decomposes,
            ..Log::default()
        })
    });
    let x = ones()?
        .mul(4)?
        .with_interceptor(inner.clone())
        .with_interceptor(splitter)
        .with_interceptor(outer.clone());
    assert_eq!(x.reciprocal()?.neg()?.to_vec::<f32>()?, [-0.25; 4]);
    assert_eq!(outer.names(), ["reciprocal", "neg"]);
    assert_eq!(inner.names(), ["full", "div", "neg"]);
    Ok(())
}

#[test]
fn results_inherit_the_first_operands_slot() -> Result<()> {
    let log = Arc::new(Log::default());
    let tagged =
        |tag: u8| Ok::<_, tensorjack::CoreError>(ones()?.with_slot(log.clone(), Arc::new(tag)));
    let result = ones()?.add(&tagged(1)?)?.mul(&tagged(2)?)?;
    assert_eq!(
        result
            .slot(&*log)
            .and_then(|slot| slot.downcast_ref::<u8>()),
        Some(&1)
    );
    assert!(
        result.zeros_like()?.slot(&*log).is_none(),
        "a device carries no slots"
    );
    assert!(result.slot(&Log::default()).is_none());
    Ok(())
}

#[test]
fn an_update_stays_in_place_under_an_interceptor() -> Result<()> {
    let mut x = ones()?.with_interceptor(Arc::new(Log::default()));
    let address = |x: &Tensor| {
        let cpu = tensorjack_cpu::CpuKernel::new(&**x.device().backend()).unwrap();
        cpu.read::<f32>(x.operand()).unwrap().as_ptr()
    };
    let before = address(&x);
    x.slice_assign(&ones()?.narrow(0, 0, 1)?.neg()?, 0, 1)?;
    x.mul_assign(3)?;
    assert_eq!(
        (address(&x), x.to_vec::<f32>()?),
        (before, vec![3.0, 3.0, -3.0, -3.0])
    );
    Ok(())
}

#[test]
fn an_op_survives_json_and_runs_as_data() -> Result<()> {
    let log = Arc::new(Log::default());
    let expected = ones()?
        .with_interceptor(log.clone())
        .pad([[0, 1], [2, 0]], f64::NEG_INFINITY)?;
    let op: Op =
        serde_json::from_str(&serde_json::to_string(&log.ops.lock().unwrap()[0]).unwrap()).unwrap();
    assert_eq!(
        Tensor::apply(&op, &[&ones()?], &device()?)?[0].to_bytes()?,
        expected.to_bytes()?
    );
    let error = Tensor::apply(&op, &[], &device()?).unwrap_err();
    assert_eq!(error.to_string(), "pad: expected at least one tensor");
    Ok(())
}

#[test]
fn a_result_of_the_wrong_shape_is_an_error() -> Result<()> {
    struct Identity;
    impl Interceptor for Identity {
        fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
            Ok(call.inputs().to_vec())
        }
    }
    let error = ones()?
        .with_interceptor(Arc::new(Identity))
        .sum([0], true)
        .unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("sum: an interceptor gave [Tensor([2, 2], f32, cpu:0)]"),
        "{error}"
    );
    Ok(())
}
