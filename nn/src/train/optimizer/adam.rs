//! Adam and AdamW, which differ in their weight decay.

use tensorjack::{Result, Tensor, ValidatableConfig};

use super::memory::Memories;
use super::rule::{Rule, blend, check_betas, impl_optimizer, penalized, shrink};
use crate::settings::check_amount;

const MEANS: &[&str] = &["exp_avg", "exp_avg_sq"];

/// Adam, with weight decay kept apart from the gradient.
#[derive(Debug, Clone)]
#[must_use]
pub struct AdamW {
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
    memories: Memories,
}
impl_optimizer!(AdamW);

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
        check_betas("betas", &self.betas)?;
        check_amount("eps", self.eps)?;
        check_amount("weight decay", self.weight_decay)
    }
}

impl Rule for AdamW {
    fn buffers(&self) -> &'static [&'static str] {
        MEANS
    }

    fn apply(
        &self,
        weight: &mut Tensor,
        gradient: &Tensor,
        means: &mut [Tensor],
        steps: u32,
        rate: f64,
    ) -> Result<()> {
        shrink(weight, rate * self.weight_decay)?;
        weight.sub_assign(&change(gradient, means, self.betas, self.eps, steps, rate)?)
    }
}

/// Adam, with weight decay as a part of the gradient.
#[derive(Debug, Clone)]
#[must_use]
pub struct Adam {
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
    memories: Memories,
}
impl_optimizer!(Adam);

impl Default for Adam {
    fn default() -> Self {
        Self {
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.0,
            memories: Memories::default(),
        }
    }
}

impl Adam {
    /// PyTorch's defaults: betas of 0.9 and 0.999, an epsilon of 1e-8 and no weight decay.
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

    /// The multiple of each weight that is added to its gradient.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }
}

impl ValidatableConfig for Adam {
    fn validate(&self) -> Result<()> {
        check_betas("betas", &self.betas)?;
        check_amount("eps", self.eps)?;
        check_amount("weight decay", self.weight_decay)
    }
}

impl Rule for Adam {
    fn buffers(&self) -> &'static [&'static str] {
        MEANS
    }

    fn apply(
        &self,
        weight: &mut Tensor,
        gradient: &Tensor,
        means: &mut [Tensor],
        steps: u32,
        rate: f64,
    ) -> Result<()> {
        let gradient = penalized(gradient, weight, self.weight_decay)?;
        weight.sub_assign(&change(
            &gradient, means, self.betas, self.eps, steps, rate,
        )?)
    }
}

fn change(
    gradient: &Tensor,
    means: &mut [Tensor],
    betas: [f64; 2],
    eps: f64,
    steps: u32,
    rate: f64,
) -> Result<Tensor> {
    blend(&mut means[0], gradient, betas[0])?;
    blend(&mut means[1], &gradient.mul(gradient)?, betas[1])?;
    // Both means start at zero, which this makes up for.
    let [first_share, second_share] = betas.map(|beta| 1.0 - beta.powf(steps.into()));
    let mut divisor = means[1].sqrt()?;
    divisor.div_assign(second_share.sqrt())?;
    divisor.add_assign(eps)?;
    let mut change = means[0].div(&divisor)?;
    change.mul_assign(rate / first_share)?;
    Ok(change)
}
