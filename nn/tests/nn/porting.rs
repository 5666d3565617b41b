//! What a model from outside this crate needs.

use std::sync::Arc;

use tempfile::TempDir;
use tensorjack::intercept::{Call, Interceptor};
use tensorjack::quant::QuantFormat;
use tensorjack::{ConvOptions, DType, Result, Tensor, shape};
use tensorjack_nn::*;

use crate::support::*;

fn root() -> Builder {
    Builder::seeded(0, &device())
}

fn normal(shape: &[usize]) -> Tensor {
    Tensor::randn(shape, 1, DType::F32, &device()).unwrap()
}

struct Watcher;

impl Interceptor for Watcher {
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
        call.run()
    }
}

#[test]
fn watching_one_step_leaves_nothing_on_the_model_its_optimizer_or_its_cache() -> Result<()> {
    let watcher = Arc::new(Watcher);
    let mut net = Sequential::new(&root())
        .then(|it| Linear::new(it, 3, 4, true))?
        .then(|it| BatchNorm::new(it, 4, 1e-5, 0.1))?;
    let (mut gradients, mut optimizer) = (Gradients::new(), AdamW::new());
    train_mode(&mut net, 0, 0);
    gradients.accumulate(&mut net, |net| {
        net.forward(&normal(&[5, 3]).with_interceptor(watcher.clone()))?
            .sin()?
            .sum_all()
    })?;
    optimizer.step(&mut net, &gradients, 0.1)?;
    let (model, mut cache) = (load(tiny_llama())?, KvCache::with_capacity(8));
    model.next_logits(
        &batch_of_one(&[1, 2]).with_interceptor(watcher.clone()),
        &mut cache,
    )?;
    assert_eq!(Arc::strong_count(&watcher), 1);
    Ok(())
}

/// Counts the rows that it sees in training.
#[derive(Debug, Module)]
struct Counter {
    seen: Parameter,
    mode: Mode,
    step: f64,
    #[module(skip)]
    _notes: Vec<String>,
}

impl Layer for Counter {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if self.mode.is_training() {
            self.seen
                .update(|seen| seen + self.step * x.size(0)? as f64)?;
        }
        x + self.seen.tensor()?
    }
}

#[test]
fn a_strangers_statistic_is_updated_saved_and_never_trained() -> Result<()> {
    let counter = |builder: &Builder| -> Result<_> {
        Ok(Counter {
            seen: builder.statistic("seen", [], Init::Constant(0.0))?,
            mode: Mode::default(),
            step: 1.0,
            _notes: Vec::new(),
        })
    };
    let mut net: Vec<Box<dyn Layer>> = vec![
        Box::new(counter(&root())?),
        Box::new(Linear::new(&root(), 3, 1, true)?),
    ];
    let run = |net: &Vec<Box<dyn Layer>>| {
        net[1]
            .forward(&net[0].forward(&normal(&[5, 3]))?)?
            .sum_all()
    };
    let seen = |net: &Vec<Box<dyn Layer>>| net.parameters()[0].tensor()?.item::<f32>();
    run(&net)?;
    net.set_frozen(false);
    train_mode(&mut net, 0, 0);
    let mut gradients = Gradients::new();
    gradients.accumulate(&mut net, |net| run(net)? + run(net)?)?;
    Sgd::new().step(&mut net, &gradients, 1.0)?;
    assert_eq!(seen(&net)?, 10.0);

    run(&net)?;
    let folder = TempDir::new()?;
    net.save_to(folder.path().join("net"))?;
    let saved = Checkpoint::open(folder.path().join("net"))?.tensor("seen", &device())?;
    eval_mode(&mut net);
    assert_eq!((saved.item::<f32>()?, seen(&net)?), (15.0, 15.0));
    assert_refused(
        net.parameters()[1].update(|it| it + 1),
        "weight is not a statistic",
    );
    Ok(())
}

#[derive(Module)]
enum Branch {
    Skipped,
    Taken { layer: Box<Linear> },
}

#[test]
fn a_branch_may_go_unused_and_a_part_may_be_stepped_alone() -> Result<()> {
    let taken = |name| {
        Linear::new(&root().child(name), 3, 3, false).map(|it| Branch::Taken { layer: it.into() })
    };
    let mut net = vec![taken("a")?, Branch::Skipped, taken("b")?, taken("c")?];
    let loss = |net: &Vec<Branch>| {
        let layers = net.find::<Linear>();
        layers[1]
            .forward(&layers[0].forward(&normal(&[2, 3]))?)?
            .sum_all()
    };
    assert_refused(Gradients::new().accumulate(&mut net, loss), "c.weight");
    let mut gradients = Gradients::allowing_unused();
    gradients.accumulate(&mut net, loss)?;
    assert_eq!(
        Vec::from_iter(gradients.iter().map(|it| it.0)),
        ["a.weight", "b.weight"]
    );
    let weights = |net: &Vec<Branch>| {
        Vec::from_iter(
            net.parameters()
                .iter()
                .map(|it| values(it.tensor().unwrap())),
        )
    };
    let (before, own) = (weights(&net), gradients.of(&net[2]));
    Sgd::new().step(&mut net[2], &own, 0.1)?;
    let moved = weights(&net)
        .into_iter()
        .zip(before)
        .map(|(now, before)| now != before);
    assert_eq!(Vec::from_iter(moved), [false, true, false]);
    Ok(())
}

#[test]
fn a_linear_layer_comes_from_a_tensor_a_transposed_file_or_a_new_seed() -> Result<()> {
    let (folder, stored, x) = (TempDir::new()?, normal(&[32, 5]), normal(&[2, 32]));
    let file = folder.path().join("body");
    Parameter::new("body.weight", stored.clone()).save_to(&file)?;
    let (builder, expected) = (
        Builder::from_checkpoint(Checkpoint::open(&file)?, &device()),
        values(&x.matmul(&stored)?),
    );
    let mut body = Linear::transposed(&builder.child("body"), 32, 5, false)?;
    let made = Linear::from_tensors(&root(), stored.transpose(0, 1)?, None)?;
    assert_close(&values(&body.forward(&x)?), &expected, "transposed");
    assert_close(&values(&made.forward(&x)?), &expected, "from a tensor");
    assert_refused(
        Linear::from_tensors(&root(), stored, Some(x.clone())),
        "its bias [outputs]",
    );
    let options = WeightOptions::new().with_format(WeightFormat::Quantized(QuantFormat::Q8_0));
    let packed = Linear::transposed(&builder.with_options(options).child("body"), 32, 5, false)?;
    assert!(matches!(
        packed.weight().value(),
        ParameterValue::Quantized(_)
    ));

    assert_refused(
        Linear::new(&builder.child("head"), 5, 2, true),
        "head.weight is missing",
    );
    let head = Linear::new(&builder.reseeded(3).child("head"), 5, 2, true)?;
    assert_eq!(head.weight().name(), "head.weight");

    LoraConfig::new(2)
        .with_targets(["body"])
        .attach(&mut body, 0)?;
    body.parameters_mut()[2].assign(normal(&[5, 2]))?;
    assert_ne!(values(&body.forward(&x)?), expected);
    assert_eq!(
        values(&body.clone().forward(&x)?),
        values(&body.forward(&x)?)
    );
    Ok(())
}

#[test]
fn half_activations_pass_layers_of_either_precision() -> Result<()> {
    let mut net = Sequential::new(&root())
        .then(|it| Conv1d::new(it, [4, 2, 1], true, ConvOptions::new()))?
        .then(|it| BatchNorm::new(it, 4, 1e-5, 0.1))?
        .then(|it| Linear::new(it, 6, 6, true))?
        .then(|it| LayerNorm::new(it, 6, 1e-5))?;
    let batch: usize = 3;
    let x = normal(&[36]).reshape(shape![batch, 2, -1])?;
    let exact = net.forward(&x)?;
    for dtype in [DType::F32, DType::BF16] {
        net.cast_to(dtype)?;
        let half = net.forward(&x.cast(DType::BF16)?)?;
        assert_eq!(
            (half.dtype(), net.parameters()[0].tensor()?.dtype()),
            (DType::BF16, dtype)
        );
        assert_eq!(
            net.parameter_mut("1.running_var")?.tensor()?.dtype(),
            DType::F32
        );
        assert!(
            (half.cast(DType::F32)? - &exact)?
                .abs()?
                .amax([0, 1, 2], false)?
                .item::<f32>()?
                < 0.1
        );
    }
    Ok(())
}

#[test]
fn errors_name_the_layer_and_the_tensor_that_was_meant() -> Result<()> {
    let net = Sequential::new(&root().child("net"))
        .then(|it| Linear::new(it, 3, 4, true))?
        .then(|it| LayerNorm::new(it, 5, 1e-5))?;
    assert_refused(net.forward(&normal(&[2, 7])), "(in net.0)");
    assert_refused(net.forward(&normal(&[2, 3])), "(in net.1)");
    let checkpoint = Checkpoint::open(tiny_llama())?;
    let hint = |name: &str| {
        let error = checkpoint.tensor(name, &device()).unwrap_err().to_string();
        error
            .split_once("; the file has ")
            .map(|it| it.1.to_owned())
    };
    let meant = Some("model.layers.1.mlp.up_proj.weight".to_owned());
    assert_eq!(hint("layers.1.mlp.up_proj.weight"), meant);
    assert_eq!(hint("model.layer.1.mlp.upproj.weight"), meant);
    assert_eq!(hint("model.layers.7.mlp.up_proj.weight"), None);
    Ok(())
}

#[test]
fn warnings_reach_stderr_when_nothing_subscribes() -> Result<()> {
    if std::env::var_os("WARNING_CHILD").is_some() {
        let options = WeightOptions::new().with_format(WeightFormat::Quantized(QuantFormat::Q8_0));
        return Linear::new(&root().with_options(options).child("odd"), 33, 2, false).map(drop);
    }
    let mut child = std::process::Command::new(std::env::current_exe()?);
    let output = child
        .arg("warnings_reach_stderr")
        .env("WARNING_CHILD", "1")
        .output()?;
    assert!(
        String::from_utf8_lossy(&output.stderr)
            .contains("warning: odd.weight and any like it stay")
    );
    Ok(())
}
