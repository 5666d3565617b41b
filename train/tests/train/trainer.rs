use std::cell::Cell;
use std::fs;
use std::path::Path;

use tempfile::tempdir;
use tensorjack::{CoreError, DType, Tensor};
use tensorjack_nn::{AdamW, BatchNorm, Builder, Checkpoint, Dropout, Gradients, Linear, Module};
use tensorjack_nn::{Optimizer, Parameter, Plateau, Schedule, Sequential, Sgd, train_mode};
use tensorjack_train::{Error, Event, History, Loader, Score, Trainer, TrainerOptions};

use crate::{Result, assert_fails, cpu};

fn net() -> Sequential {
    let net = || {
        Sequential::new(&Builder::seeded(0, &cpu()))
            .then(|it| Linear::new(it, 3, 8, false))?
            .then(|it| BatchNorm::new(it, 8, 1e-5, 0.1))?
            .then(|it| Dropout::new(it, 0.2))?
            .then(|it| Linear::new(it, 8, 3, true))
    };
    net().unwrap()
}

/// Rows whose class is the place of their largest value.
pub fn rows(count: u64, batch_size: usize) -> Loader<Tensor> {
    let row = |seed| Tensor::randn([3], seed, DType::F32, &cpu()).unwrap();
    Loader::new(
        Vec::from_iter((0..count).map(row)),
        batch_size,
        |rows, _| Tensor::stack(&rows, 0),
    )
    .unwrap()
}

pub fn classify(net: &Sequential, x: &Tensor) -> tensorjack::Result<Score> {
    let (logits, classes) = (net.forward(x)?, x.argmax(1, false)?);
    Score::new(logits.cross_entropy(&classes, None)?, x.size(0)?).with_accuracy(&logits, &classes)
}

pub fn options(out: &Path, steps: usize) -> TrainerOptions {
    let mut options = TrainerOptions::new(out, steps, Schedule::new(0.05));
    options.progress = false;
    options
}

pub fn values(model: &impl Module) -> Vec<f32> {
    let each = |it: &Parameter| it.tensor().unwrap().to_vec::<f32>().unwrap();
    model.parameters().into_iter().flat_map(each).collect()
}

#[test]
fn it_takes_the_steps_of_a_plain_loop_over_unequal_batches() -> Result {
    let (out, mut trained, mut plain) = (tempdir()?, net(), net());
    let mut options = options(out.path(), 5);
    (
        options.accumulate,
        options.clip,
        options.seed,
        options.log_every,
    ) = (2, Some(0.9), 7, 3);
    let mut steps = Vec::new();
    Trainer::new(&mut trained, Sgd::new(), rows(10, 4), options)?
        .with_listener(|event| {
            if let Event::Step(step) = event {
                steps.push(step.clone());
            }
        })
        .fit(classify)?;

    let batches: Vec<_> = rows(10, 4)
        .batches(0..10)?
        .collect::<tensorjack::Result<_>>()?;
    for (number, pair) in batches.chunks(2).enumerate() {
        train_mode(&mut plain, 7, number as u64);
        let (mut gradients, mut loss, count) =
            (Gradients::new(), 0.0, pair[0].size(0)? + pair[1].size(0)?);
        for x in pair {
            let share = x.size(0)? as f64 / count as f64;
            let part = |net: &Sequential| {
                net.forward(x)?
                    .cross_entropy(&x.argmax(1, false)?, None)?
                    .mul(share)
            };
            loss += gradients.accumulate(&mut plain, part)?.item::<f32>()?;
        }
        let (norm, step) = (gradients.clip_norm(0.9)? as f32, &steps[number]);
        Sgd::new().step(&mut plain, &gradients, 0.05)?;
        assert!(
            (step.loss - loss).abs() + (step.gradient_norm - norm).abs() < 1e-5,
            "{step:?}, not {loss} and {norm}"
        );
    }
    assert!(steps.iter().any(|it| it.gradient_norm > 1.0));
    assert!(
        values(&trained)
            .iter()
            .zip(values(&plain))
            .all(|(a, b)| (a - b).abs() < 1e-5)
    );
    Ok(())
}

/// A run that fails at its `limit`th batch.
fn interrupted(options: &TrainerOptions, limit: usize) -> std::result::Result<History, Error> {
    let (mut net, calls) = (net(), Cell::new(0));
    Trainer::new(
        &mut net,
        AdamW::new(),
        rows(14, 4).with_shuffle(1),
        options.clone(),
    )?
    .with_validation(rows(5, 3))
    .fit(|net, x| match calls.replace(calls.get() + 1) < limit {
        true => classify(net, x),
        false => Err(CoreError::oom("full")),
    })
}

#[test]
fn a_run_that_stops_anywhere_resumes_to_the_same_files() -> Result {
    let settings = |out: &Path| {
        let mut options = options(out, 14);
        (options.save_every, options.validate_every, options.resume) = (3, Some(4), true);
        options.plateau = Plateau::new(1.0, 0.5, 0).ok();
        (options.monitor, options.maximize) = ("accuracy".into(), true);
        options
    };
    let whole = tempdir()?;
    let expected = interrupted(&settings(whole.path()), usize::MAX)?;
    assert_eq!(
        Vec::from_iter(expected.validations.iter().map(|it| it.step)),
        [0, 4, 8, 12, 14]
    );
    for limit in 0..24 {
        let out = tempdir()?;
        let error = interrupted(&settings(out.path()), limit).unwrap_err();
        assert!(
            matches!(error.core_error(), Some(CoreError::OutOfMemory { .. })),
            "{error}"
        );
        // As after a kill between the checkpoint and the models.
        fs::remove_file(out.path().join("model.safetensors")).ok();
        assert_eq!(
            interrupted(&settings(out.path()), usize::MAX)?,
            expected,
            "{limit}"
        );
        for name in [
            "checkpoint.safetensors",
            "model.safetensors",
            "best/model.safetensors",
        ] {
            assert!(
                fs::read(out.path().join(name))? == fs::read(whole.path().join(name))?,
                "{name}, {limit}"
            );
        }
    }
    Ok(())
}

/// One weight, which starts at 0 and rises by the rate at each step. Validation wants it at `target`.
fn climb(options: TrainerOptions, target: f64) -> std::result::Result<History, Error> {
    let mut weight = Parameter::new("w", Tensor::zeros([], DType::F32, &cpu())?);
    let targets = |target| Loader::new(vec![target], 1, |it, _| Ok(it[0]));
    Trainer::new(&mut weight, Sgd::new(), targets(99.0)?, options)?
        .with_validation(targets(target)?)
        .fit(|weight, &target| {
            let distance = weight.tensor()?.sub(target)?.abs()?;
            Score::new(distance, 1).with_mean("weight", weight.tensor()?)
        })
}

fn weight_in(folder: &Path) -> f32 {
    Checkpoint::open(folder)
        .unwrap()
        .tensor("w", &cpu())
        .unwrap()
        .item()
        .unwrap()
}

#[test]
fn validations_pick_the_best_lower_the_rate_and_end_the_run() -> Result {
    let out = tempdir()?;
    let mut options = options(out.path(), 8);
    (options.schedule, options.patience, options.overwrite) = (Schedule::new(1.0), Some(3), true);
    options.plateau = Some(Plateau::new(1.0, 0.5, 0)?);
    let history = climb(options.clone(), 2.0)?;
    let weights = Vec::from_iter(history.validations.iter().map(|it| it.metrics["weight"]));
    assert_eq!(
        (weights, history.best_step),
        (vec![0.0, 1.0, 2.0, 3.0, 3.5, 3.75], Some(2))
    );
    assert_eq!(
        [weight_in(&out.path().join("best")), weight_in(out.path())],
        [2.0, 3.75]
    );

    (options.resume, options.overwrite) = (true, false);
    assert_eq!(climb(options.clone(), 2.0)?, history);
    (
        options.resume,
        options.overwrite,
        options.monitor,
        options.maximize,
    ) = (false, true, "weight".into(), true);
    assert_eq!(climb(options.clone(), 2.0)?.best_step, Some(8));
    options.monitor = "weihgt".into();
    assert_fails(
        climb(options.clone(), 2.0),
        r#"no metric "weihgt" to monitor, only ["loss", "weight"]"#,
    );

    options.plateau = None;
    options.patience = None;
    Trainer::new(&mut net(), Sgd::new(), rows(4, 4), options)?.fit(classify)?;
    assert!(!out.path().join("best").exists());
    Ok(())
}

#[test]
fn metrics_are_ratios_over_all_batches() -> Result {
    let (out, mut weight) = (
        tempdir()?,
        Parameter::new("w", Tensor::zeros([], DType::F32, &cpu())?),
    );
    let numbers = || {
        Loader::new(vec![1.0_f32, 2.0, 3.0, 10.0], 3, |it, _| {
            Tensor::from_vec(it.clone(), [it.len()], &cpu())
        })
    };
    let history = Trainer::new(&mut weight, Sgd::new(), numbers()?, options(out.path(), 1))?
        .with_validation(numbers()?)
        .fit(|weight, x| {
            Score::new(x.add(weight.tensor()?)?.mean_all()?, x.numel())
                .with_mean("large", &x.gt(2.5)?)?
                .with_ratio("ratio", x, &x.gt(2.5)?)?
                .with_ratio("undefined", &x.lt(0)?, &x.lt(0)?)
        })?;
    let first = &history.validations[0];
    assert_eq!(
        (first.loss, &first.metrics),
        (4.0, &[("large".into(), 0.5), ("ratio".into(), 8.0)].into())
    );
    Ok(())
}

#[test]
fn a_loss_that_is_not_finite_leaves_the_last_good_checkpoint() -> Result {
    // The loss is that of a square root, at a weight that falls by 1 a step from 4.5.
    for (steps, save_every, log_every, words) in [
        (9, 1, 1, "holds step 4: the loss at step 6 is NaN"),
        (9, 3, 100, "holds step 3: the loss at step 6 is NaN"),
        (5, 2, 100, "holds step 4: the loss after step 5 is NaN"),
        (9, 5, 100, "before its first checkpoint: the loss at step 6"),
    ] {
        let (out, mut weight) = (
            tempdir()?,
            Parameter::new("w", Tensor::full([], 4.5, DType::F32, &cpu())?),
        );
        let mut options = options(out.path(), steps);
        (options.schedule, options.save_every, options.log_every) =
            (Schedule::new(1.0), save_every, log_every);
        let result =
            Trainer::new(&mut weight, Sgd::new(), rows(1, 1), options)?.fit(|weight, _| {
                Ok(Score::new(
                    weight.tensor()?.add(&weight.tensor()?.detach()?.sqrt()?)?,
                    1,
                ))
            });
        assert_fails(result, words);
        match save_every {
            5 => assert!(!out.path().join("model.safetensors").exists()),
            _ => assert_eq!(
                weight_in(out.path()),
                4.5 - (4 / save_every * save_every) as f32
            ),
        }
    }
    Ok(())
}

#[test]
fn earlier_work_is_neither_replaced_nor_mixed_with_another_run() -> Result {
    let out = tempdir()?;
    let mut options = options(out.path(), 2);
    fs::write(out.path().join("model.safetensors"), "precious")?;
    assert_fails(
        interrupted(&options, 99),
        "holds `model.safetensors` and no checkpoint",
    );
    fs::remove_file(out.path().join("model.safetensors"))?;
    interrupted(&options, 99)?;
    assert_fails(interrupted(&options, 99), "holds an earlier run");

    options.resume = true;
    let mut model = net();
    let mut resume =
        |loader| Trainer::new(&mut model, AdamW::new(), loader, options.clone()).map(drop);
    assert_fails(
        resume(rows(14, 2).with_shuffle(1)),
        "had batch-size 4, and this one has 2",
    );
    assert_fails(resume(rows(15, 4).with_shuffle(1)), "had examples 14");
    assert_fails(resume(rows(14, 4)), "had shuffle 1");
    let same = || rows(14, 4).with_shuffle(1);
    assert_fails(
        Trainer::new(
            &mut model,
            Sgd::new().with_momentum(0.9),
            same(),
            options.clone(),
        ),
        "optimizer's state lacks",
    );
    model.parameter_mut("3.bias")?.set_frozen(true);
    assert_fails(
        Trainer::new(&mut model, AdamW::new(), same(), options),
        "it has 3.bias, which this model does not train",
    );
    assert_eq!(values(&model), values(&net()));
    Ok(())
}
