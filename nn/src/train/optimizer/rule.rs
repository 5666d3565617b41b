//! What tells one optimizer from another.

use tensorjack::{CoreError, Result, Tensor};

/// The step of one parameter.
pub(super) trait Rule {
    /// The names of the tensors that it remembers for each. They start at zero.
    fn buffers(&self) -> &'static [&'static str];

    fn buffer_shape(&self, _index: usize, weight: &[usize]) -> Vec<usize> {
        weight.into()
    }

    fn check_shape(&self, _name: &str, _weight: &[usize]) -> Result<()> {
        Ok(())
    }

    /// `weight` is never of a half type, and `steps` counts this one.
    fn apply(
        &self,
        weight: &mut Tensor,
        gradient: &Tensor,
        buffers: &mut [Tensor],
        steps: u32,
        rate: f64,
    ) -> Result<()>;
}

/// Implements `Optimizer` for a [`Rule`] that has the field `memories`.
macro_rules! impl_optimizer {
    ($type:ty) => {
        impl $crate::Optimizer for $type {
            fn step(
                &mut self,
                model: &mut dyn $crate::Module,
                gradients: &$crate::Gradients,
                learning_rate: f64,
            ) -> Result<()> {
                self.validate()?;
                $crate::settings::check_amount("the learning rate", learning_rate)?;
                let mut memories = std::mem::take(&mut self.memories);
                let result = memories.update(model, gradients, self, learning_rate);
                self.memories = memories;
                result
            }

            fn state(&self) -> Result<std::collections::BTreeMap<String, Tensor>> {
                self.memories.to_tensors(self.buffers())
            }

            fn load_state(
                &mut self,
                state: std::collections::BTreeMap<String, Tensor>,
            ) -> Result<()> {
                self.memories = Memories::from_tensors(state, self.buffers())?;
                Ok(())
            }
        }
    };
}
pub(super) use impl_optimizer;

/// Moves a running mean toward `sample`, keeping the share `kept`.
pub(super) fn blend(mean: &mut Tensor, sample: &Tensor, kept: f64) -> Result<()> {
    mean.mul_assign(kept)?;
    mean.add_assign(&sample.mul(1.0 - kept)?)
}

/// Weight decay as a part of the gradient.
pub(super) fn penalized(gradient: &Tensor, weight: &Tensor, decay: f64) -> Result<Tensor> {
    match decay {
        0.0 => Ok(gradient.clone()),
        _ => gradient.add(&weight.mul(decay)?),
    }
}

/// Weight decay apart from the gradient.
pub(super) fn shrink(weight: &mut Tensor, share: f64) -> Result<()> {
    match share {
        0.0 => Ok(()),
        _ => weight.mul_assign(1.0 - share),
    }
}

pub(super) fn check_betas(name: &str, betas: &[f64]) -> Result<()> {
    if !betas.iter().all(|beta| (0.0..1.0).contains(beta)) {
        return Err(CoreError::invalid_config(format!(
            "{name} must be at least 0 and below 1, got {betas:?}"
        )));
    }
    Ok(())
}
