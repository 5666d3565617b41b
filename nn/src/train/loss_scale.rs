//! Dynamic loss scaling.

use serde::{Deserialize, Serialize};
use tensorjack::{Result, Tensor};

use crate::Gradients;

/// Steps without an overflow after which the scale doubles.
const GROWTH_INTERVAL: u32 = 2000;

/// Multiplies the loss so that small gradients survive `f16`, as PyTorch's `GradScaler` does.
///
/// Gradients travel in `f32` between the built-in ops, so only a backward pass of your own that
/// rounds them needs it. It serializes, for a checkpoint.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[doc(alias = "GradScaler")]
pub struct LossScale {
    scale: f64,
    good_steps: u32,
}

impl Default for LossScale {
    fn default() -> Self {
        Self {
            scale: 65536.0,
            good_steps: 0,
        }
    }
}

impl LossScale {
    /// The loss to differentiate. That of a half type is `f32`.
    pub fn scale(&self, loss: &Tensor) -> Result<Tensor> {
        loss.cast(loss.dtype().accumulator())?.mul(self.scale)
    }

    /// Undoes the scale, and says whether the gradients are finite. If not, skip the step: the scale
    /// has been halved. Waits for the device.
    pub fn unscale(&mut self, gradients: &mut Gradients) -> Result<bool> {
        gradients.scale(self.scale.recip())?;
        let is_finite = gradients.norm()?.is_finite();
        (self.scale, self.good_steps) = match self.good_steps.saturating_add(1) {
            _ if !is_finite => (self.scale / 2.0, 0),
            GROWTH_INTERVAL.. => (self.scale * 2.0, 0),
            steps => (self.scale, steps),
        };
        Ok(is_finite)
    }
}
