use std::sync::Arc;

use tensorjack::backend::{Backend, Buffer, DeviceInfo, DeviceKind, Operand};
use tensorjack::observation::{Capture, ObservationRequest};
use tensorjack::op::Primitive;
use tensorjack::{DType, Device, HostBytes, Result, Spec, Tensor};
use tensorjack_nn::{Gradients, Module, Optimizer, Sgd};
use tensorjack_onnx::{ElementType, Model};

use crate::write::*;
use crate::{assert_fails, cpu};

/// The CPU's primitives, in the mandatory dtypes alone, with counters of its own.
struct Minimal(Arc<dyn Backend>);

impl Backend for Minimal {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("minimal", 0, DeviceKind::Gpu)
    }

    fn supports_dtype(&self, dtype: DType) -> bool {
        matches!(dtype, DType::F32 | DType::I32 | DType::U32 | DType::Bool)
    }

    fn upload(&self, bytes: HostBytes, dtype: DType) -> Result<Buffer> {
        self.0.upload(bytes, dtype)
    }

    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        self.0.download(operand)
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        self.0.run_primitive(op, inputs, outputs)
    }
}

fn minimal() -> Device {
    Device::new(Arc::new(Minimal(cpu().backend().clone())))
}

fn vector<T: tensorjack::Element>(values: &[T], device: &Device) -> Tensor {
    Tensor::from_vec(values.to_vec(), [values.len()], device).unwrap()
}

/// Looks up rows, and lays them out by arithmetic on their count.
fn lookup(device: &Device) -> Result<Model> {
    let initializers = vec![
        floats("table", &[3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]),
        ints("two", &[2]),
        floats("half", &[], &[0.5]),
    ];
    let nodes = [
        "len = Shape ids",
        "flat = Mul len two",
        "scaled = Mul table half",
        "rows = Gather scaled ids",
        "y = Reshape rows flat",
    ];
    load(&model(graph(&[("ids", I64)], initializers, &nodes)), device)
}

#[test]
fn shapes_may_change_and_nothing_is_read_back() -> Result<()> {
    let device = minimal();
    let model = lookup(&device)?;
    for (ids, expected) in [
        (&[2][..], &[2.5, 3.0][..]),
        (&[-2, 0], &[1.5, 2.0, 0.5, 1.0]),
        (&[0], &[0.5, 1.0]),
        (&[], &[]),
    ] {
        let before = device.counters().downloads;
        let y = &model.run([("ids", &vector::<i32>(ids, &device))])?["y"];
        assert_eq!(device.counters().downloads, before);
        assert_eq!(y.to_vec::<f32>()?, expected);
    }
    assert_fails(
        ElementType::I64.upload((1_i64 << 31).to_le_bytes().to_vec(), &[], &device),
        "does not fit the i32",
    );
    Ok(())
}

#[test]
fn bad_inputs_are_named() -> Result<()> {
    let (model, ids) = (lookup(&cpu())?, vector(&[3_i64], &cpu()));
    assert_fails(model.run([("ids", &ids)]), "Gather node \"rows\"");
    assert_fails(
        model.run([("idz", &ids)]),
        "no input \"idz\"; the model takes ids: i64[...]",
    );
    assert_fails(model.run([("ids", &ids); 2]), "given twice");
    assert_fails(model.run([("ids", &ids); 0]), "\"ids\" is missing");
    assert_fails(
        model.run([("ids", &ids.cast(DType::F32)?)]),
        "takes ids: i64[...]",
    );
    assert_fails(
        model
            .run([("ids", &ids.expand([2, 1])?.zeros_like()?)])
            .and(model.run([("ids", &ids.expand([2, 2])?.zeros_like()?)])),
        "Reshape node \"y\"",
    );
    Ok(())
}

#[test]
fn a_branch_or_a_size_may_depend_on_the_data() -> Result<()> {
    let mut main = graph(
        &[("x", F32)],
        vec![],
        &["least = ReduceMin x", "flag = Cast least to=9"],
    );
    let places = graph(&[], vec![], &["at = NonZero x", "y = Cast at to=1"]);
    main.nodes.push(branch(
        node("y = If flag"),
        [graph(&[], vec![], &["y = Neg x"]), places],
    ));
    let model = load(&model(main), &cpu())?;
    // The short inputs are read before the run, and the long ones within it.
    for len in [2, 40, 2] {
        let run = |first: f32| {
            model.run([(
                "x",
                &vector(&[vec![first], vec![5.0; len - 1]].concat(), &cpu()),
            )])?["y"]
                .to_vec::<f32>()
        };
        assert_eq!(
            [&run(1.0)?[..2], &run(2.0)?[..2]],
            [[-1.0, -5.0], [-2.0, -5.0]]
        );
        assert_eq!(run(0.0)?, Vec::from_iter((1..len).map(|it| it as f32)));
    }
    Ok(())
}

#[test]
fn weights_train_and_later_runs_see_them() -> Result<()> {
    let (mut model, ids) = (lookup(&cpu())?, vector(&[2_i64, 2], &cpu()));
    assert_eq!(
        Vec::from_iter(model.parameters().iter().map(|it| it.name())),
        ["table"]
    );
    let run =
        |model: &Model| Ok::<_, tensorjack::CoreError>(model.run([("ids", &ids)])?["y"].clone());
    assert_eq!(run(&model)?.to_vec::<f32>()?, [2.5, 3.0, 2.5, 3.0]);
    let mut gradients = Gradients::new();
    gradients.accumulate(&mut model, |model| run(model)?.sum_all())?;
    Sgd::new().step(&mut model, &gradients, 2.0)?;
    assert_eq!(run(&model)?.to_vec::<f32>()?, [1.5, 2.0, 1.5, 2.0]);
    Ok(())
}

#[test]
fn each_result_is_observed_and_may_be_replaced() -> Result<()> {
    let (model, ids) = (lookup(&cpu())?, vector(&[1_i64], &cpu()));
    let ones = Tensor::ones([3, 2], DType::F32, &cpu())?;
    let capture = Arc::new(Capture::new(ObservationRequest::selected([])).replace("scaled", &ones));
    assert_eq!(
        model.run([("ids", &ids.with_interceptor(capture.clone()))])?["y"].to_vec::<f32>()?,
        [1.0, 1.0]
    );
    let report = capture.take();
    assert_eq!(
        Vec::from_iter(
            report
                .observations()
                .iter_in_execution_order()
                .map(|it| it.0)
        ),
        ["len", "flat", "scaled", "rows", "y"]
    );
    assert_eq!(
        model.run([("ids", &ids)])?["y"].to_vec::<f32>()?,
        [1.5, 2.0]
    );
    Ok(())
}

#[test]
fn noise_is_new_on_each_run() -> Result<()> {
    let (model, x) = (
        load(
            &model(graph(&[("x", F32)], vec![], &["y = RandomNormalLike x"])),
            &cpu(),
        )?,
        vector(&[0.0_f32; 4], &cpu()),
    );
    let draw = || model.run([("x", &x)])?["y"].to_vec::<f32>();
    assert_ne!(draw()?, draw()?);
    Ok(())
}
