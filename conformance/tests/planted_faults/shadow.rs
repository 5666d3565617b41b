//! Shadow runs and profiles of a small model on a faulty backend.

use std::sync::Arc;

use tensorjack::{
    AttentionOptions, ConvOptions, CoreError, DType, Device, PoolOptions, Result, Tensor,
};
use tensorjack_conformance::{CaseFile, Profile, Shadow, ShadowReport};

use crate::faulty::{Faulty, Kernel};
use crate::sound;

fn model(device: &Device) -> Result<Vec<f32>> {
    let random = |shape: &[usize], seed| Tensor::randn(shape, seed, DType::F32, device);
    let image =
        random(&[1, 3, 8, 8], 1)?.conv2d(&random(&[16, 3, 3, 3], 2)?, None, ConvOptions::new())?;
    let patches = image.avg_pool2d(PoolOptions::new([2, 2]))?.flatten(2, 3)?;
    let x = patches
        .transpose(1, 2)?
        .rms_norm(None, 1e-5)?
        .unsqueeze(1)?;
    let x = x.attention(&x, &x, AttentionOptions::new().with_causal(true))?;
    let x = x
        .linear(&random(&[12, 16], 3)?, None)?
        .gelu()?
        .layer_norm(None, None, 1e-5)?;
    let halves = x.narrow(-1, 0, 6)?.add(&x.narrow(-1, 6, 6)?)?;
    let mixed = halves.transpose(2, 3)?.reshape([2, 27])?.tanh()?;
    mixed.softmax(-1)?.cumsum(-1)?.mean([0], false)?.to_vec()
}

fn shadowed<T>(device: &Device, run: impl Fn(&Device) -> Result<T>) -> (Result<T>, ShadowReport) {
    let shadow = Arc::new(Shadow::against(&tensorjack_cpu::device().unwrap()));
    (run(&device.with_interceptor(shadow.clone())), shadow.take())
}

#[track_caller]
fn assert_named_and_replayed(op: &'static str, kernel: Kernel) {
    let device = Faulty::device(op, kernel, &[]);
    let (_, report) = shadowed(&device, model);
    let failure = report
        .first_failure()
        .unwrap_or_else(|| panic!("{op} was missed"));
    assert_eq!((failure.op(), report.passed()), (op, false), "{report}");
    // Later ops get the wrong values, and are not blamed for them.
    let failed_ops = &serde_json::json!(report)["failed_by_op"];
    assert_eq!(failed_ops[op], report.failed(), "{report}");

    let file = tempfile::NamedTempFile::new().unwrap();
    failure.case().save(&file).unwrap();
    let case = CaseFile::open(&file)
        .unwrap()
        .cases()
        .next()
        .unwrap()
        .unwrap();
    assert!(case.replay(&device, None).fault().is_some(), "{report}");
    assert!(case.replay(&sound(), None).passed(), "{report}");
}

#[test]
fn a_sound_backend_passes_and_its_results_are_unchanged() {
    let (result, report) = shadowed(&sound(), model);
    assert!(
        report.passed() && report.ops() > 50 && report.unchecked() == 0,
        "{report}"
    );
    assert_eq!(result.unwrap(), model(&sound()).unwrap());
}

#[test]
fn an_op_that_is_slightly_off_is_named() {
    let ops = "randn conv2d avg_pool2d rms_norm attention linear gelu layer_norm tanh softmax cumsum mean";
    // The last three are never called, but are steps of ops that the backend declines.
    for op in ops.split(' ').chain(["matmul", "exp", "sum"]) {
        assert_named_and_replayed(op, |c| c.right()?.mul(1.0002));
    }
}

#[test]
fn the_saved_case_keeps_the_layout_that_shows_the_fault() {
    assert_named_and_replayed("add", |c| match c.inputs.get(1) {
        Some(second) => c.misread(1, second.layout().strides(), 0),
        None => c.right(),
    });
}

#[test]
fn a_nan_an_error_and_a_panic_are_failures() {
    assert_named_and_replayed("tanh", |c| c.right()?.full_like(f32::NAN));
    assert_named_and_replayed("tanh", |_| Err(CoreError::kernel("lost the device")));
    assert_named_and_replayed("tanh", |_| panic!("out of registers"));
}

#[test]
fn another_order_of_summation_is_no_failure_even_where_it_cancels() {
    let backwards: Kernel = |c| {
        let (a, b) = (c.x().flip([1])?, c.inputs[1].flip([0])?);
        a.mul(&b.transpose(0, 1)?)?.cumsum(1)?.narrow(1, -1, 1)
    };
    let cancelling = |device: &Device| {
        let x = Tensor::randn([1, 500], 1, DType::F32, device)?.mul(1e4)?;
        let row = Tensor::cat(&[x.clone(), x.neg()?], 1)?;
        row.matmul(&Tensor::ones([1000, 1], DType::F32, device)?)?
            .item::<f32>()
    };
    let (result, report) = shadowed(&Faulty::device("matmul", backwards, &[]), cancelling);
    assert_ne!(result.unwrap(), cancelling(&sound()).unwrap());
    assert!(report.passed(), "{report}");
}

#[test]
fn what_the_reference_cannot_run_is_counted_and_passes_nothing() {
    let shadow = Arc::new(Shadow::against(&Faulty::device(
        "",
        |c| c.right(),
        &[DType::F64],
    )));
    Tensor::ones([2], DType::F64, &sound().with_interceptor(shadow.clone())).unwrap();
    let report = shadow.take();
    assert_eq!(
        (report.ops(), report.unchecked(), report.passed()),
        (0, 1, false)
    );
}

#[test]
fn a_profile_counts_calls_decompositions_and_launches() -> Result<()> {
    let profile = Arc::new(Profile::new());
    let x = Tensor::ones([4, 4], DType::F32, &sound())?.with_interceptor(profile.clone());
    x.transpose(0, 1)?.exp()?.exp()?.softmax(-1)?;
    let report = profile.take();
    let counts = |name| {
        let op = report.ops().iter().find(|op| op.name() == name).unwrap();
        (op.calls(), op.decomposed())
    };
    assert_eq!(
        (report.ops().len(), counts("exp"), counts("softmax")),
        (2, (2, 0), (1, 1))
    );
    assert!(report.ops().is_sorted_by(|a, b| a.time() >= b.time()));
    assert!(profile.take().ops().is_empty());

    let x = Tensor::ones([4], DType::F32, &tensorjack_cpu::device()?)?;
    x.with_interceptor(profile.clone()).exp()?;
    assert!(profile.take().ops()[0].launches() >= 1);
    Ok(())
}
