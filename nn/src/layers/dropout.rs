//! Dropout whose masks follow from a seed.

use std::sync::atomic::{AtomicU64, Ordering};

use tensorjack::{CoreError, DType, Result, Tensor};

use crate::random::derive;
use crate::{Builder, Module, impl_module};

/// Zeroes a random share of its input and scales up the rest, once [`train_mode`] has turned it on.
#[derive(Debug)]
pub struct Dropout {
    path: String,
    probability: f64,
    /// `None` while it is off.
    seed: Option<u64>,
    masks_drawn: AtomicU64,
}
impl_module!(Dropout {});

impl Dropout {
    /// A layer that drops each element with a `probability` below 1. It starts turned off.
    pub fn new(builder: &Builder, probability: f64) -> Result<Self> {
        Self::check(probability)?;
        Ok(Self {
            path: builder.path().into(),
            probability,
            seed: None,
            masks_drawn: AtomicU64::new(0),
        })
    }

    /// Applies a new mask, or while turned off, gives `x` back.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.mask(x)?.observe(&self.path)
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
        let Some(seed) = self.seed.filter(|_| self.probability > 0.0) else {
            return Ok(x.clone());
        };
        let seed = derive(seed, self.masks_drawn.fetch_add(1, Ordering::Relaxed));
        let dropped = Tensor::rand(x.shape(), seed, DType::F32, x.device())?.lt(self.probability)?;
        x.masked_fill(&dropped, 0)?.div(1.0 - self.probability)
    }

    pub(crate) fn probability(&self) -> f64 {
        self.probability
    }
}

/// Turns on every [`Dropout`] in `model`, with masks that depend only on `seed` and `step`.
///
/// Call it before each step, and a run resumed at any step draws the masks it would have drawn.
pub fn train_mode(model: &mut impl Module, seed: u64, step: u64) {
    for (index, layer) in (0..).zip(model.find_mut::<Dropout>()) {
        layer.seed = Some(derive(derive(seed, step), index));
        *layer.masks_drawn.get_mut() = 0;
    }
}

/// Turns off every [`Dropout`] in `model`.
pub fn eval_mode(model: &mut impl Module) {
    for layer in model.find_mut::<Dropout>() {
        layer.seed = None;
    }
}
