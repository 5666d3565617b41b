//! Stochastic gradient descent.

use std::collections::BTreeMap;

use tensorjack::{Result, Tensor, ValidatableConfig};

use super::memory::Memories;
use crate::settings::check_amount;
use crate::{Gradients, Module, Optimizer};

/// Stochastic gradient descent.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Sgd {
    momentum: f64,
    weight_decay: f64,
    memories: Memories,
}

impl Sgd {
    /// No momentum and no weight decay.
    pub fn new() -> Self {
        Self::default()
    }

    /// The share of the last step's direction that is added to the next.
    pub fn with_momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The multiple of each weight that is added to its gradient.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }

    fn buffers(&self) -> &'static [&'static str] {
        if self.momentum == 0.0 {
            &[]
        } else {
            &["momentum_buffer"]
        }
    }
}

impl ValidatableConfig for Sgd {
    fn validate(&self) -> Result<()> {
        check_amount("momentum", self.momentum)?;
        check_amount("weight decay", self.weight_decay)
    }
}

impl Optimizer for Sgd {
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
            self.buffers(),
            |weight, gradient, buffers, _| {
                let mut direction = gradient.clone();
                if self.weight_decay != 0.0 {
                    direction.add_assign(&weight.mul(self.weight_decay)?)?;
                }
                if let [velocity] = buffers {
                    velocity.mul_assign(self.momentum)?;
                    velocity.add_assign(&direction)?;
                    direction = velocity.clone();
                }
                weight.sub_assign(&direction.mul(learning_rate)?)
            },
        )
    }

    fn state(&self) -> Result<BTreeMap<String, Tensor>> {
        self.memories.to_tensors(self.buffers())
    }

    fn load_state(&mut self, state: BTreeMap<String, Tensor>) -> Result<()> {
        Memories::from_tensors(state, self.buffers()).map(|memories| self.memories = memories)
    }
}
