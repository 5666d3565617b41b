//! Models that are not wholly on one device give what resident ones do.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tensorjack::observation::{Capture, ObservationRequest};
use tensorjack::{CoreError, DType, Device, Result};
use tensorjack_collective::{Communicator, run_threads};
use tensorjack_nn::{Decoder, Gradients, KvCache, LoraConfig, Module, Placement, WeightOptions};

use crate::families::{FAMILIES, folder, ids};
use crate::support::{assert_refused, batch_of_one, device, tiny_llama};

/// The CPU again, as a device with counters and a limit of its own.
fn another() -> Device {
    Device::new(tensorjack_cpu::provider().open(0).unwrap())
}

fn on_ranks<T: Send>(
    size: usize,
    work: impl Fn(Communicator) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    run_threads(size, Duration::from_secs(300), work)
}

/// The logits of a whole text, and then through a cache.
fn logits(model: &Decoder) -> Result<Vec<f32>> {
    let (ids, mut cache) = (
        batch_of_one(&ids(20)).to_device(model.device())?,
        KvCache::default(),
    );
    let mut all = model.forward(&ids)?.to_vec()?;
    for (start, len) in [(0, 17), (17, 1), (18, 2)] {
        all.extend(
            model
                .next_logits(&ids.narrow(1, start, len)?, &mut cache)?
                .to_vec::<f32>()?,
        );
    }
    Ok(all)
}

#[track_caller]
fn assert_near(found: &[f32], expected: &[f32], case: &str) {
    let is_near = found
        .iter()
        .zip(expected)
        .all(|(a, b)| (a - b).abs() <= 1e-5 * (1.0 + b.abs()));
    assert!(found.len() == expected.len() && is_near, "{case}");
}

fn check_each(
    path: &Path,
    options: WeightOptions,
    run: impl Fn(Decoder) -> Result<Vec<f32>> + Sync,
) {
    let run = |device: &Device, placement: Placement| {
        run(Decoder::load_placed(path, options, device, &placement)?)
    };
    let expected = run(&device(), Placement::Resident).unwrap();
    let check =
        |found: &[f32], mode: &str| assert_near(found, &expected, &format!("{path:?} {mode}"));
    check(&run(&device(), Placement::Layerwise).unwrap(), "layerwise");
    for size in [2, 3] {
        check(
            &run(
                &device(),
                Placement::Pipeline((1..size).map(|_| another()).collect()),
            )
            .unwrap(),
            "pipeline",
        );
        for (mode, place) in [
            ("stages", Placement::PipelineOverRanks as fn(_) -> _),
            ("tensor", Placement::Tensor),
        ] {
            let all = on_ranks(size, |ranks| run(&device(), place(ranks))).unwrap();
            all.iter()
                .for_each(|found| check(found, &format!("{mode} on {size}")));
        }
    }
}

#[test]
fn every_family_gives_the_same_logits() {
    for path in FAMILIES.map(folder).into_iter().chain([tiny_llama()]) {
        check_each(&path, WeightOptions::new(), |model| logits(&model));
    }
}

#[test]
fn quantized_weights_and_adapters_give_the_same_logits() {
    let options = WeightOptions::new().with_format("q4_0".parse().unwrap());
    for path in [tiny_llama(), folder("phi3")] {
        check_each(&path, options, |mut model| {
            LoraConfig::new(2).attach(&mut model, 1)?;
            for parameter in model
                .parameters_mut()
                .into_iter()
                .filter(|it| it.name().contains("lora_B"))
            {
                let shape = parameter.value().shape();
                parameter.assign(
                    tensorjack::Tensor::randn(shape, 3, DType::F32, parameter.value().device())?
                        .mul(0.1)?,
                )?;
            }
            logits(&model)
        });
    }
}

#[test]
fn split_matrices_are_observed_whole() {
    for family in FAMILIES {
        let observe = |placement| {
            let model =
                Decoder::load_placed(folder(family), WeightOptions::new(), &device(), &placement)?;
            let capture = Arc::new(Capture::new(ObservationRequest::all().with_summaries()));
            model.forward(&batch_of_one(&ids(9)).with_interceptor(capture.clone()))?;
            let all = capture.take().into_observations();
            let values = all.iter_in_execution_order().map(|(path, value)| {
                let number = serde_json::to_value(value).unwrap()["value"]
                    .as_f64()
                    .unwrap();
                (path.to_owned(), number as f32)
            });
            Ok::<(Vec<_>, Vec<_>), CoreError>(values.unzip())
        };
        let (paths, values) = observe(Placement::Resident).unwrap();
        let mut others = on_ranks(3, |ranks| observe(Placement::Tensor(ranks))).unwrap();
        others.push(observe(Placement::Layerwise).unwrap());
        for other in others {
            assert_eq!(other.0, paths, "{family}");
            assert_near(&other.1, &values, family);
        }
    }
}

#[test]
fn a_device_holds_only_its_part() {
    let peak = |placement, limit| {
        let device = another();
        device.set_memory_limit(limit)?;
        let model = Decoder::load_placed(tiny_llama(), WeightOptions::new(), &device, &placement)?;
        model.forward(&batch_of_one(&[5]).to_device(&device)?)?;
        Ok(device.counters().peak_bytes.unwrap())
    };
    let whole = peak(Placement::Resident, None).unwrap();
    assert!(matches!(
        peak(Placement::Resident, Some(whole / 4)),
        Err(CoreError::OutOfMemory { .. })
    ));
    peak(Placement::Layerwise, Some(whole / 4)).unwrap();
    let halves = on_ranks(2, |ranks| peak(Placement::Tensor(ranks), None)).unwrap();
    assert!(
        halves.iter().all(|it| it * 100 < whole * 60),
        "{halves:?} of {whole}"
    );
    let stages = on_ranks(2, |ranks| peak(Placement::PipelineOverRanks(ranks), None)).unwrap();
    assert!(
        stages.iter().sum::<usize>() * 100 < whole * 115,
        "{stages:?} of {whole}"
    );
}

#[test]
fn an_adapter_trains_layerwise_and_in_a_pipeline() {
    let gradients = |placement| {
        let mut model =
            Decoder::load_placed(tiny_llama(), WeightOptions::new(), &device(), &placement)?;
        LoraConfig::new(2).attach(&mut model, 1)?;
        let mut gradients = Gradients::new();
        gradients.accumulate(&mut model, |it| {
            it.loss(&batch_of_one(&[3, 9, 4]), &[Some(9), Some(4), Some(1)])
        })?;
        Ok(gradients
            .iter()
            .flat_map(|it| it.1.to_vec::<f32>().unwrap())
            .collect::<Vec<_>>())
    };
    let expected = gradients(Placement::Resident).unwrap();
    assert_near(
        &gradients(Placement::Layerwise).unwrap(),
        &expected,
        "layerwise",
    );
    assert_near(
        &gradients(Placement::Pipeline(vec![another()])).unwrap(),
        &expected,
        "pipeline",
    );
    assert_refused(
        on_ranks(2, |ranks| gradients(Placement::Tensor(ranks))),
        "split over ranks",
    );
}

#[test]
fn bad_ids_and_too_many_ranks_are_refused() {
    let run = |placement| {
        let model =
            Decoder::load_placed(tiny_llama(), WeightOptions::new(), &device(), &placement)?;
        model.forward(&batch_of_one(&[1, 70_000])).map(drop)
    };
    assert_refused(run(Placement::Layerwise), "out of range");
    assert_refused(
        on_ranks(2, |ranks| run(Placement::Tensor(ranks))),
        "out of range",
    );
    assert_refused(
        on_ranks(17, |ranks| run(Placement::Tensor(ranks))),
        "too few rows or heads",
    );
}
