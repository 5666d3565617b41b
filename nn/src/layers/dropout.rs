//! Dropout whose masks follow from a seed.

use tensorjack::{CoreError, DType, Result, Tensor};

use super::layer::{impl_layer, run_layer};
use crate::{Builder, Mode, impl_module};

/// Zeroes a random share of its input and scales up the rest, once [`train_mode`](crate::train_mode) has turned it on.
#[derive(Debug, Clone)]
pub struct Dropout {
    path: String,
    probability: f64,
    mode: Mode,
}
impl_module!(Dropout {});
impl_layer!(Dropout);

impl Dropout {
    /// A layer that drops each element with a `probability` below 1. It starts turned off.
    pub fn new(builder: &Builder, probability: f64) -> Result<Self> {
        Self::check(probability)?;
        Ok(Self {
            path: builder.path().into(),
            probability,
            mode: Mode::default(),
        })
    }

    /// Applies a new mask, or while turned off, gives `x` back.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        run_layer(&self.path, || self.mask(x))
    }

    pub(crate) fn check(probability: f64) -> Result<()> {
        if !(0.0..1.0).contains(&probability) {
            return Err(CoreError::invalid_config(format!(
                "dropout must be at least 0 and below 1, got {probability}"
            )));
        }
        Ok(())
    }

    pub(crate) fn mask(&self, x: &Tensor) -> Result<Tensor> {
        let Some(seed) = self.mode.next_seed().filter(|_| self.probability > 0.0) else {
            return Ok(x.clone());
        };
        let dropped = Tensor::rand(x.shape(), seed, DType::F32, x.device())?.lt(self.probability)?;
        x.masked_fill(&dropped, 0)?.div(1.0 - self.probability)
    }

    pub(crate) fn probability(&self) -> f64 {
        self.probability
    }

    pub(super) fn mode_mut(&mut self) -> &mut Mode {
        &mut self.mode
    }
}
