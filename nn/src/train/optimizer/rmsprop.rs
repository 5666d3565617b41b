//! RMSprop.

use tensorjack::{Result, Tensor, ValidatableConfig};

use super::memory::Memories;
use super::rule::{Rule, blend, check_betas, impl_optimizer, penalized};
use crate::settings::check_amount;

/// Divides the gradient by the root of a running mean of its square.
#[derive(Debug, Clone)]
#[must_use]
pub struct RmsProp {
    alpha: f64,
    eps: f64,
    momentum: f64,
    centered: bool,
    weight_decay: f64,
    memories: Memories,
}
impl_optimizer!(RmsProp);

impl Default for RmsProp {
    fn default() -> Self {
        Self {
            alpha: 0.99,
            eps: 1e-8,
            momentum: 0.0,
            centered: false,
            weight_decay: 0.0,
            memories: Memories::default(),
        }
    }
}

impl RmsProp {
    /// PyTorch's defaults: an alpha of 0.99, an epsilon of 1e-8, and nothing else.
    pub fn new() -> Self {
        Self::default()
    }

    /// How slowly the running mean forgets. It is below 1.
    pub fn with_alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// What is added to the divisor.
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The share of the last step's direction that is added to the next.
    pub fn with_momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Whether to divide by the standard deviation instead.
    pub fn with_centered(self, centered: bool) -> Self {
        Self { centered, ..self }
    }

    /// The multiple of each weight that is added to its gradient.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }
}

impl ValidatableConfig for RmsProp {
    fn validate(&self) -> Result<()> {
        check_betas("alpha", &[self.alpha])?;
        check_amount("momentum", self.momentum)?;
        check_amount("eps", self.eps)?;
        check_amount("weight decay", self.weight_decay)
    }
}

impl Rule for RmsProp {
    fn buffers(&self) -> &'static [&'static str] {
        match (self.centered, self.momentum > 0.0) {
            (false, false) => &["square_avg"],
            (false, true) => &["square_avg", "momentum_buffer"],
            (true, false) => &["square_avg", "grad_avg"],
            (true, true) => &["square_avg", "grad_avg", "momentum_buffer"],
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
        let gradient = penalized(gradient, weight, self.weight_decay)?;
        blend(&mut buffers[0], &gradient.mul(&gradient)?, self.alpha)?;
        let mut spread = buffers[0].clone();
        if self.centered {
            blend(&mut buffers[1], &gradient, self.alpha)?;
            spread.sub_assign(&buffers[1].mul(&buffers[1])?)?;
        }
        let mut direction = gradient.div(&spread.sqrt()?.add(self.eps)?)?;
        if let Some(velocity) = buffers.last_mut().filter(|_| self.momentum > 0.0) {
            velocity.mul_assign(self.momentum)?;
            velocity.add_assign(&direction)?;
            direction = velocity.clone();
        }
        weight.sub_assign(&direction.mul(rate)?)
    }
}
