//! Muon (Jordan and others, 2024), as `torch.optim` has it, but in `f32` throughout.

use tensorjack::{CoreError, Result, Tensor, ValidatableConfig};

use super::memory::Memories;
use super::rule::{Rule, blend, check_betas, impl_optimizer, shrink};
use crate::settings::check_amount;

/// Steps along the momentum made orthogonal. It takes only matrices, and a convolution's filters as
/// one; give the other parameters to another optimizer, through [`Groups`](crate::Groups).
#[derive(Debug, Clone)]
#[must_use]
pub struct Muon {
    momentum: f64,
    weight_decay: f64,
    memories: Memories,
}
impl_optimizer!(Muon);

impl Default for Muon {
    fn default() -> Self {
        Self {
            momentum: 0.95,
            weight_decay: 0.1,
            memories: Memories::default(),
        }
    }
}

impl Muon {
    /// PyTorch's defaults: Nesterov's momentum of 0.95, and a weight decay of 0.1.
    pub fn new() -> Self {
        Self::default()
    }

    /// How slowly the running mean of the gradient forgets. It is below 1.
    pub fn with_momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The share of each weight, times the learning rate, that a step takes off.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }
}

impl ValidatableConfig for Muon {
    fn validate(&self) -> Result<()> {
        check_betas("momentum", &[self.momentum])?;
        check_amount("weight decay", self.weight_decay)
    }
}

impl Rule for Muon {
    fn buffers(&self) -> &'static [&'static str] {
        &["momentum_buffer"]
    }

    fn check_shape(&self, name: &str, weight: &[usize]) -> Result<()> {
        if weight.len() < 2 {
            return Err(CoreError::invalid_config(format!(
                "Muon takes matrices, and {name} is {weight:?}; give it to another optimizer with `Groups`"
            )));
        }
        Ok(())
    }

    fn apply(
        &self,
        weight: &mut Tensor,
        gradient: &Tensor,
        buffers: &mut [Tensor],
        _: u32,
        rate: f64,
    ) -> Result<()> {
        blend(&mut buffers[0], gradient, self.momentum)?;
        let ahead = gradient.lerp(&buffers[0], self.momentum)?.flatten(1, -1)?;
        let [rows, columns] = ahead.sizes()?;
        let direction = match rows > columns {
            true => orthogonalize(&ahead.transpose(0, 1)?)?.transpose(0, 1)?,
            false => orthogonalize(&ahead)?,
        };
        let gain = (rows as f64 / columns.max(1) as f64).max(1.0).sqrt();
        shrink(weight, rate * self.weight_decay)?;
        weight.sub_assign(&direction.reshape(gradient.shape())?.mul(rate * gain)?)
    }
}

/// Five steps of Newton and Schulz's iteration, which bring a wide matrix's singular values near 1.
fn orthogonalize(matrix: &Tensor) -> Result<Tensor> {
    let mut x = matrix.div(&matrix.vector_norm(2.0, [0, 1], true)?.clamp_min(1e-7)?)?;
    for _ in 0..5 {
        let gram = x.matmul(&x.transpose(0, 1)?)?;
        let polynomial = gram.matmul(&gram)?.mul(2.0315)?.sub(&gram.mul(4.775)?)?;
        x = polynomial.matmul(&x)?.add(&x.mul(3.4445)?)?;
    }
    Ok(x)
}
