//! Adafactor (Shazeer and Stern, 2018), as `torch.optim` has it.

use tensorjack::{DType, Result, Tensor, ValidatableConfig};

use super::memory::Memories;
use super::rule::{Rule, blend, impl_optimizer, shrink};
use crate::settings::check_amount;

/// Remembers the gradient's square only for each row and each column. The learning rate is the most
/// that a step may be, relative to the weights, and is usually 0.01.
#[derive(Debug, Clone)]
#[must_use]
pub struct Adafactor {
    weight_decay: f64,
    memories: Memories,
}
impl_optimizer!(Adafactor);

impl Default for Adafactor {
    fn default() -> Self {
        Self {
            weight_decay: 0.0,
            memories: Memories::default(),
        }
    }
}

impl Adafactor {
    /// PyTorch's defaults, with no weight decay.
    pub fn new() -> Self {
        Self::default()
    }

    /// The share of each weight, times the learning rate, that a step takes off.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }
}

impl ValidatableConfig for Adafactor {
    fn validate(&self) -> Result<()> {
        check_amount("weight decay", self.weight_decay)
    }
}

impl Rule for Adafactor {
    fn buffers(&self) -> &'static [&'static str] {
        &["row_var", "col_var"]
    }

    /// A vector's squares are all in the first.
    fn buffer_shape(&self, index: usize, weight: &[usize]) -> Vec<usize> {
        match (weight, index) {
            ([batch @ .., rows, _], 0) => [batch, &[*rows, 1]].concat(),
            ([batch @ .., _, columns], _) => [batch, &[1, *columns]].concat(),
            (_, 0) => weight.into(),
            _ => vec![0],
        }
    }

    fn apply(
        &self,
        weight: &mut Tensor,
        gradient: &Tensor,
        buffers: &mut [Tensor],
        steps: u32,
        rate: f64,
    ) -> Result<()> {
        let eps = if weight.dtype() == DType::F64 {
            f64::EPSILON
        } else {
            f32::EPSILON.into()
        };
        let (squares, kept) = (gradient.mul(gradient)?, 1.0 - f64::from(steps).powf(-0.8));
        let variance = if weight.rank() < 2 {
            blend(&mut buffers[0], &squares, kept)?;
            buffers[0].clone()
        } else {
            blend(&mut buffers[0], &squares.mean([-1], true)?, kept)?;
            blend(&mut buffers[1], &squares.mean([-2], true)?, kept)?;
            buffers[0]
                .mul(&buffers[1])?
                .div(&buffers[0].mean([-2], true)?.clamp_min(eps)?)?
        };
        let direction = variance.clamp_min(eps * eps)?.rsqrt()?.mul(gradient)?;
        let rms = |x: &Tensor| x.mul(x)?.mean_all()?.sqrt();
        let size = rms(weight)?
            .clamp_min(1e-3)?
            .mul(rate.min(f64::from(steps).sqrt().recip()))?;
        shrink(weight, rate * self.weight_decay)?;
        weight.sub_assign(&direction.mul(&size.div(&rms(&direction)?.clamp_min(1)?)?)?)
    }
}
