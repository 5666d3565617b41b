//! A classifier that learns to tell two spirals apart. It names no backend.

use tensorjack::{DType, Device, Result, Tensor};
use tensorjack_nn::{AdamW, Batcher, Builder, Gradients, Linear, Optimizer, Schedule, impl_module};

/// Two hidden layers, from a point to a score for each spiral.
pub struct Classifier {
    hidden: Vec<Linear>,
    output: Linear,
}
impl_module!(Classifier { hidden, output });

impl Classifier {
    /// Maps `[points, 2]` to logits of `[points, 2]`.
    pub fn forward(&self, points: &Tensor) -> Result<Tensor> {
        let step = |x: Tensor, layer: &Linear| layer.forward(&x)?.gelu();
        let features = self.hidden.iter().try_fold(points.clone(), step)?;
        self.output.forward(&features)
    }
}

/// `count` points, and the spiral that each lies on.
pub fn spirals(count: usize, seed: u64, device: &Device) -> Result<(Tensor, Tensor)> {
    let labels = Tensor::arange(0, count, 1, DType::U32, device)?.remainder(2)?;
    let radius = Tensor::rand([count], seed, DType::F32, device)?.add(0.1)?;
    let half_turns = radius.mul(2)?.add(&labels.cast(DType::F32)?)?;
    let angle = half_turns.mul(std::f64::consts::PI)?;
    let directions = Tensor::stack(&[angle.cos()?, angle.sin()?], 1)?;
    Ok((directions.mul(&radius.mul(3)?.unsqueeze(1)?)?, labels))
}

/// Trains a new classifier on the device that the data is on.
pub fn train(points: &Tensor, labels: &Tensor, steps: usize) -> Result<Classifier> {
    let root = Builder::seeded(0, points.device());
    let hidden = |index, inputs| Linear::new(&root.child("hidden").child(index), inputs, 32, true);
    let mut model = Classifier {
        hidden: vec![hidden(0, 2)?, hidden(1, 32)?],
        output: Linear::new(&root.child("output"), 32, 2, true)?,
    };
    let mut batcher = Batcher::new(labels.numel(), 32, Some(0))?;
    let schedule = Schedule::new(0.02).with_warmup(10).with_cosine_decay(steps);
    let mut optimizer = AdamW::new();
    for step in 0..steps {
        let rows = batcher.next_batch().into_iter().map(|row| row as u32);
        let rows = Tensor::from_vec(rows.collect(), [32], points.device())?;
        let mut gradients = Gradients::new();
        gradients.accumulate(&mut model, |model| {
            let logits = model.forward(&points.index_select(0, &rows)?)?;
            logits.cross_entropy(&labels.index_select(0, &rows)?, None)
        })?;
        gradients.clip_norm(1.0)?;
        optimizer.step(&mut model, &gradients, schedule.rate(step))?;
    }
    Ok(model)
}
