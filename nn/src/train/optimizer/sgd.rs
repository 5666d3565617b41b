//! Stochastic gradient descent.

use tensorjack::{Result, Tensor, ValidatableConfig};

use super::memory::Memories;
use super::rule::{Rule, impl_optimizer, penalized};
use crate::settings::check_amount;

/// Stochastic gradient descent.
#[derive(Debug, Clone)]
#[must_use]
pub struct Sgd {
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
    memories: Memories,
}
impl_optimizer!(Sgd);

impl Default for Sgd {
    fn default() -> Self {
        Self {
            momentum: 0.0,
            nesterov: false,
            weight_decay: 0.0,
            memories: Memories::default(),
        }
    }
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

    /// Whether a step looks ahead along the momentum, as Nesterov's does.
    pub fn with_nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// The multiple of each weight that is added to its gradient.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }
}

impl ValidatableConfig for Sgd {
    fn validate(&self) -> Result<()> {
        check_amount("momentum", self.momentum)?;
        check_amount("weight decay", self.weight_decay)
    }
}

impl Rule for Sgd {
    fn buffers(&self) -> &'static [&'static str] {
        if self.momentum == 0.0 {
            &[]
        } else {
            &["momentum_buffer"]
        }
    }

    fn apply(
        &self,
        weight: &mut Tensor,
        gradient: &Tensor,
        buffers: &mut [Tensor],
        _: u32,
        rate: f64,
    ) -> Result<()> {
        let mut direction = penalized(gradient, weight, self.weight_decay)?;
        if let [velocity] = buffers {
            velocity.mul_assign(self.momentum)?;
            velocity.add_assign(&direction)?;
            direction = match self.nesterov {
                true => direction.add(&velocity.mul(self.momentum)?)?,
                false => velocity.clone(),
            };
        }
        weight.sub_assign(&direction.mul(rate)?)
    }
}
