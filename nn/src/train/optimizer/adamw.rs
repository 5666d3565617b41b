//! AdamW.

use std::collections::BTreeMap;

use tensorjack::{CoreError, Result, Tensor, ValidatableConfig};

use super::memory::Memories;
use crate::settings::check_amount;
use crate::{Gradients, Module, Optimizer};

/// Adam, with weight decay kept apart from the gradient.
#[derive(Debug, Clone)]
#[must_use]
pub struct AdamW {
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
    memories: Memories,
}

impl Default for AdamW {
    fn default() -> Self {
        Self {
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.01,
            memories: Memories::default(),
        }
    }
}

impl AdamW {
    const BUFFERS: &[&str] = &["exp_avg", "exp_avg_sq"];

    /// PyTorch's defaults: betas of 0.9 and 0.999, an epsilon of 1e-8 and a weight decay of 0.01.
    pub fn new() -> Self {
        Self::default()
    }

    /// How slowly the running means of the gradient and of its square forget. Each is below 1.
    pub fn with_betas(self, first: f64, second: f64) -> Self {
        Self {
            betas: [first, second],
            ..self
        }
    }

    /// What is added to the divisor.
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The share of each weight, times the learning rate, that a step takes off.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }
}

impl ValidatableConfig for AdamW {
    fn validate(&self) -> Result<()> {
        if !self.betas.iter().all(|beta| (0.0..1.0).contains(beta)) {
            return Err(CoreError::invalid_config(format!(
                "betas must be at least 0 and below 1, got {:?}",
                self.betas
            )));
        }
        check_amount("eps", self.eps)?;
        check_amount("weight decay", self.weight_decay)
    }
}

impl Optimizer for AdamW {
    fn step(
        &mut self,
        model: &mut dyn Module,
        gradients: &Gradients,
        learning_rate: f64,
    ) -> Result<()> {
        self.validate()?;
        check_amount("the learning rate", learning_rate)?;
        self.memories.update(
            model,
            gradients,
            Self::BUFFERS,
            |weight, gradient, means, steps| {
                for ((mean, beta), sample) in means
                    .iter_mut()
                    .zip(self.betas)
                    .zip([gradient, &gradient.mul(gradient)?])
                {
                    mean.mul_assign(beta)?;
                    mean.add_assign(&sample.mul(1.0 - beta)?)?;
                }
                // Both means start at zero, which this makes up for.
                let [first_share, second_share] =
                    self.betas.map(|beta| 1.0 - beta.powf(steps.into()));
                let mut divisor = means[1].sqrt()?;
                divisor.div_assign(second_share.sqrt())?;
                divisor.add_assign(self.eps)?;
                let mut change = means[0].div(&divisor)?;
                change.mul_assign(learning_rate / first_share)?;
                if self.weight_decay != 0.0 {
                    weight.mul_assign(1.0 - learning_rate * self.weight_decay)?;
                }
                weight.sub_assign(&change)
            },
        )
    }

    fn state(&self) -> Result<BTreeMap<String, Tensor>> {
        self.memories.to_tensors(Self::BUFFERS)
    }

    fn load_state(&mut self, state: BTreeMap<String, Tensor>) -> Result<()> {
        Memories::from_tensors(state, Self::BUFFERS).map(|memories| self.memories = memories)
    }
}
