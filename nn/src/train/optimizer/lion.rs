//! Lion (Chen and others, 2023).

use tensorjack::{Result, Tensor, ValidatableConfig};

use super::memory::Memories;
use super::rule::{Rule, blend, check_betas, impl_optimizer, shrink};
use crate::settings::check_amount;

/// Steps by the sign of a running mean of the gradient. It wants about a tenth of AdamW's rate.
#[derive(Debug, Clone)]
#[must_use]
pub struct Lion {
    betas: [f64; 2],
    weight_decay: f64,
    memories: Memories,
}
impl_optimizer!(Lion);

impl Default for Lion {
    fn default() -> Self {
        Self {
            betas: [0.9, 0.99],
            weight_decay: 0.0,
            memories: Memories::default(),
        }
    }
}

impl Lion {
    /// Betas of 0.9 and 0.99, and no weight decay.
    pub fn new() -> Self {
        Self::default()
    }

    /// The running mean's share in a step, and how slowly it forgets. Each is below 1.
    pub fn with_betas(self, first: f64, second: f64) -> Self {
        Self {
            betas: [first, second],
            ..self
        }
    }

    /// The share of each weight, times the learning rate, that a step takes off.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }
}

impl ValidatableConfig for Lion {
    fn validate(&self) -> Result<()> {
        check_betas("betas", &self.betas)?;
        check_amount("weight decay", self.weight_decay)
    }
}

impl Rule for Lion {
    fn buffers(&self) -> &'static [&'static str] {
        &["exp_avg"]
    }

    fn apply(
        &self,
        weight: &mut Tensor,
        gradient: &Tensor,
        buffers: &mut [Tensor],
        _: u32,
        rate: f64,
    ) -> Result<()> {
        let direction = gradient.lerp(&buffers[0], self.betas[0])?.sign()?;
        blend(&mut buffers[0], gradient, self.betas[1])?;
        shrink(weight, rate * self.weight_decay)?;
        weight.sub_assign(&direction.mul(rate)?)
    }
}
