//! Adagrad.

use tensorjack::{Result, Tensor, ValidatableConfig};

use super::memory::Memories;
use super::rule::{Rule, impl_optimizer, penalized};
use crate::settings::check_amount;

/// Divides the gradient by the root of the sum of all its squares so far.
#[derive(Debug, Clone)]
#[must_use]
pub struct Adagrad {
    eps: f64,
    weight_decay: f64,
    memories: Memories,
}
impl_optimizer!(Adagrad);

impl Default for Adagrad {
    fn default() -> Self {
        Self {
            eps: 1e-10,
            weight_decay: 0.0,
            memories: Memories::default(),
        }
    }
}

impl Adagrad {
    /// PyTorch's defaults: an epsilon of 1e-10 and no weight decay.
    pub fn new() -> Self {
        Self::default()
    }

    /// What is added to the divisor.
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The multiple of each weight that is added to its gradient.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }
}

impl ValidatableConfig for Adagrad {
    fn validate(&self) -> Result<()> {
        check_amount("eps", self.eps)?;
        check_amount("weight decay", self.weight_decay)
    }
}

impl Rule for Adagrad {
    fn buffers(&self) -> &'static [&'static str] {
        &["sum"]
    }

    fn apply(
        &self,
        weight: &mut Tensor,
        gradient: &Tensor,
        buffers: &mut [Tensor],
        _: u32,
        rate: f64,
    ) -> Result<()> {
        let gradient = penalized(gradient, weight, self.weight_decay)?;
        buffers[0].add_assign(&gradient.mul(&gradient)?)?;
        weight.sub_assign(
            &gradient
                .div(&buffers[0].sqrt()?.add(self.eps)?)?
                .mul(rate)?,
        )
    }
}
