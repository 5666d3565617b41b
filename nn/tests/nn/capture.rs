//! Capturing a model's points. The interface cannot test this itself, as it has no backend.

use std::sync::Arc;

use tensorjack::observation::ObservationSelector::{Exact, Prefix};
use tensorjack::observation::{
    Capture, CaptureReport, ObservationRequest, ObservationValue, TensorObservation,
    TensorObservationData,
};
use tensorjack::{DType, Result, Tensor};

use crate::support::*;

fn floats(values: &[f32]) -> Tensor {
    Tensor::from_vec(values.to_vec(), [values.len()], &device()).unwrap()
}

/// Three points, of which the first is passed twice.
fn model(x: &Tensor) -> Result<Tensor> {
    x.add(1)?
        .observe("a")?
        .mul(2)?
        .observe("b.out")?
        .add(1)?
        .observe("a")
}

fn run(capture: Capture, x: &Tensor) -> Result<(Vec<f32>, CaptureReport)> {
    let capture = Arc::new(capture);
    Ok((
        model(&x.with_interceptor(capture.clone()))?.to_vec()?,
        capture.take(),
    ))
}

fn paths(report: &CaptureReport) -> Vec<&str> {
    report
        .observations()
        .iter_in_execution_order()
        .map(|(path, _)| path)
        .collect()
}

fn recorded(values: &[f32]) -> ObservationValue {
    ObservationValue::Tensor((&floats(values)).try_into().unwrap())
}

#[test]
fn capturing_a_model_changes_no_bit_of_its_result() -> Result<()> {
    let (llama, capture) = (
        load(tiny_llama())?,
        Arc::new(Capture::new(ObservationRequest::all())),
    );
    let watched =
        llama.forward(&batch_of_one(&expected().ids).with_interceptor(capture.clone()))?;
    assert_eq!(watched.to_vec::<f32>()?, logits(&llama));
    let report = capture.take();
    assert_eq!(
        paths(&report)[..2],
        ["model.embed_tokens", "model.layers.0.input_layernorm"]
    );
    assert_eq!(
        report.observations().get("model.logits"),
        Some(&ObservationValue::Tensor((&watched).try_into()?))
    );
    assert!(capture.take().observations().is_empty());
    Ok(())
}

#[test]
fn only_requested_points_are_recorded_and_idle_selectors_are_reported() -> Result<()> {
    let x = floats(&[1.0]);
    let capture = Arc::new(Capture::new(ObservationRequest::selected([
        Prefix("b".into()),
        Exact("b".into()),
    ])));
    let watched = x.with_interceptor(capture.clone());
    assert!(watched.is_observed("b.out") && !watched.is_observed("a") && !x.is_observed("b.out"));
    model(&watched)?;
    let report = capture.take();
    assert_eq!(
        (paths(&report), report.unmatched()),
        (vec!["b.out"], &[Exact("b".into())][..])
    );
    Ok(())
}

#[test]
fn points_past_the_budget_are_listed() -> Result<()> {
    let (_, report) = run(
        Capture::new(ObservationRequest::all().with_byte_budget(16)),
        &floats(&[1.0, 2.0]),
    )?;
    assert_eq!(
        (paths(&report), report.over_budget()),
        (vec!["a", "b.out"], &["a#2".into()][..])
    );
    Ok(())
}

#[test]
fn summaries_count_nan_and_leave_it_out() -> Result<()> {
    let (_, report) = run(
        Capture::new(ObservationRequest::all().with_summaries()),
        &floats(&[-4.0, f32::NAN, 6.0]),
    )?;
    let summary = ["min", "max", "mean", "nan_count"]
        .map(|name| report.observations().get(&format!("a.{name}")).cloned());
    let float = ObservationValue::Float;
    assert_eq!(
        summary,
        [
            float(-3.0),
            float(7.0),
            float(2.0),
            ObservationValue::Unsigned(1)
        ]
        .map(Some)
    );
    Ok(())
}

#[test]
fn a_reference_takes_over_after_the_points_own_value_is_recorded() -> Result<()> {
    let all = || Capture::new(ObservationRequest::all());
    let reference = floats(&[10.0]).cast(DType::BF16)?;
    let (result, report) = run(
        all().replace("a", &reference).replace("c", &reference),
        &floats(&[1.0]),
    )?;
    assert_eq!(
        (result, report.unmatched()),
        (vec![21.0], &[Exact("c".into())][..])
    );
    let values: Vec<_> = report
        .observations()
        .iter_in_execution_order()
        .map(|(_, value)| value.clone())
        .collect();
    assert_eq!(values, [2.0, 20.0, 21.0].map(|value| recorded(&[value])));
    assert_refused(
        run(all().replace("a#2", &reference), &floats(&[1.0, 2.0])),
        "`a#2` has shape [2], and its reference [1]",
    );
    Ok(())
}

#[test]
fn each_dtype_is_observed_as_its_widest_kind() -> Result<()> {
    use TensorObservationData::*;
    for (dtype, data) in [
        (DType::F16, F32(vec![3.0])),
        (DType::U8, U64(vec![3])),
        (DType::I32, I64(vec![3])),
        (DType::Bool, Bool(vec![true])),
    ] {
        assert_eq!(
            TensorObservation::try_from(&floats(&[3.0]).cast(dtype)?)?.data(),
            &data
        );
    }
    Ok(())
}

#[test]
fn a_summary_of_many_pieces_weighs_each_by_its_numbers() -> Result<()> {
    let mut values = vec![1.0; 5 << 19];
    values[..1 << 20].fill(f32::NAN);
    values[1 << 21..].fill(4.0);
    let capture = Capture::new(ObservationRequest::all().with_summaries());
    let (_, report) = run(capture, &floats(&values))?;
    let get = |name| report.observations().get(&format!("a.{name}")).cloned();
    assert_eq!(
        ["min", "max", "mean"].map(get),
        [2.0, 5.0, 3.0].map(|it| Some(ObservationValue::Float(it)))
    );
    assert_eq!(get("nan_count"), Some(ObservationValue::Unsigned(1 << 20)));
    Ok(())
}
