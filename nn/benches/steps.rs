//! Times one training step of a named model on the CPU, for `docs/scripts/compare_steps.py`.

use std::time::Instant;

use tensorjack::{AttentionOptions, CoreError, DType, Device, Result, Tensor};
use tensorjack_nn::{
    AdamW, BatchNorm, Builder, Embedding, Gradients, Linear, Lstm, Module, Optimizer,
    RecurrentOptions, ResNet, ResNetConfig, Sgd, TransformerEncoder, TransformerOptions,
    train_mode,
};

const CLASSES: usize = 1000;
const WIDTH: usize = 256;

fn main() -> Result<()> {
    let name = std::env::args().nth(1).unwrap_or_default();
    let device = tensorjack_cpu::device()?;
    let builder = Builder::seeded(0, &device);
    let seconds = match &*name {
        "resnet18" => resnet(&builder, [8, 3, 224, 224], &device),
        "resnet18-small" => resnet(&builder, [64, 3, 32, 32], &device),
        "lstm" => {
            let options = RecurrentOptions::new(WIDTH, WIDTH).with_layers(2);
            let body = Lstm::new(&builder.child("body"), options)?;
            language_model(&builder, body, [32, 64], &device, |body, x| {
                Ok(body.forward(x, None)?.0)
            })
        }
        "transformer" | "transformer-dropout" => {
            let dropout = if name == "transformer" { 0.0 } else { 0.1 };
            let options = TransformerOptions::new(WIDTH, 4, 4 * WIDTH).with_dropout(dropout);
            let body = TransformerEncoder::new(&builder.child("body"), options, 4, false)?;
            language_model(&builder, body, [16, 128], &device, |body, x| {
                body.forward(x, AttentionOptions::new().with_causal(true))
            })
        }
        _ => Err(CoreError::invalid_config(format!("no model `{name}`"))),
    }?;
    println!("{seconds}");
    Ok(())
}

fn classes(shape: &[usize], device: &Device) -> Result<Tensor> {
    Tensor::rand(shape, 1, DType::F32, device)?
        .mul(CLASSES)?
        .cast(DType::U32)
}

fn resnet(builder: &Builder, shape: [usize; 4], device: &Device) -> Result<f64> {
    let config = r#"{"model_type": "resnet", "layer_type": "basic", "num_labels": 1000,
        "hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]}"#;
    let mut model = ResNet::new(ResNetConfig::from_json(config)?, builder)?;
    for norm in model.find_mut::<BatchNorm>() {
        norm.set_fixed_statistics(false);
    }
    let images = Tensor::randn(shape, 0, DType::F32, device)?;
    let labels = classes(&shape[..1], device)?;
    median_step(model, Sgd::new().with_momentum(0.9), |model| {
        model.forward(&images)?.cross_entropy(&labels, None)
    })
}

struct LanguageModel<M> {
    embedding: Embedding,
    body: M,
    head: Linear,
}

impl<M: Module> Module for LanguageModel<M> {
    fn children(&self) -> Vec<&dyn Module> {
        vec![&self.embedding, &self.body, &self.head]
    }

    fn children_mut(&mut self) -> Vec<&mut dyn Module> {
        vec![&mut self.embedding, &mut self.body, &mut self.head]
    }
}

fn language_model<M: Module>(
    builder: &Builder,
    body: M,
    shape: [usize; 2],
    device: &Device,
    forward: impl Fn(&M, &Tensor) -> Result<Tensor>,
) -> Result<f64> {
    let model = LanguageModel {
        embedding: Embedding::new(&builder.child("embedding"), CLASSES, WIDTH)?,
        body,
        head: Linear::new(&builder.child("head"), WIDTH, CLASSES, true)?,
    };
    let ids = classes(&shape, device)?;
    let targets = ids.flatten(0, 1)?.flip([0])?;
    median_step(model, AdamW::new(), |model| {
        let hidden = forward(&model.body, &model.embedding.forward(&ids)?)?;
        let logits = model.head.forward(&hidden)?;
        logits.flatten(0, 1)?.cross_entropy(&targets, None)
    })
}

/// The median of five steps, after two.
fn median_step<M: Module>(
    mut model: M,
    mut optimizer: impl Optimizer,
    loss: impl Fn(&M) -> Result<Tensor>,
) -> Result<f64> {
    let mut seconds = Vec::new();
    for step in 0..7 {
        let start = Instant::now();
        train_mode(&mut model, 0, step);
        let mut gradients = Gradients::new();
        gradients.accumulate(&mut model, &loss)?.item::<f32>()?;
        optimizer.step(&mut model, &gradients, 1e-3)?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds[2..].sort_by(f64::total_cmp);
    Ok(seconds[4])
}
