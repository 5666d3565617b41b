//! The learning rate over a run.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};
use tensorjack::Result;

use crate::settings::{check_amount, check_share};

/// A learning rate for each step, as `transformers`' and PyTorch's schedules give. The last decay that is set counts.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct Schedule {
    peak: f64,
    warmup_steps: usize,
    decay: Decay,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Decay {
    None,
    Cosine { last_step: usize },
    Steps { every: usize, factor: f64 },
    OneCycle { steps: usize },
}

impl Schedule {
    /// The rate `peak` at every step.
    pub fn new(peak: f64) -> Self {
        Self {
            peak,
            warmup_steps: 0,
            decay: Decay::None,
        }
    }

    /// Starts at zero, and rises in a line to the peak over `steps`.
    pub fn with_warmup(self, steps: usize) -> Self {
        Self {
            warmup_steps: steps,
            ..self
        }
    }

    /// After the warm-up, falls along half a cosine to zero at `total_steps`.
    pub fn with_cosine_decay(self, total_steps: usize) -> Self {
        Self {
            decay: Decay::Cosine {
                last_step: total_steps,
            },
            ..self
        }
    }

    /// After the warm-up, is multiplied by `factor` once in `every` steps. With 1, the decay is exponential.
    #[doc(alias("StepLR", "ExponentialLR"))]
    pub fn with_step_decay(self, every: usize, factor: f64) -> Self {
        Self {
            decay: Decay::Steps { every, factor },
            ..self
        }
    }

    /// After the warm-up, rises from a 25th of the peak for 30% of `steps`, and falls to a 10,000th
    /// of that start, both along cosines. Unlike PyTorch's `OneCycleLR`, it leaves momentum alone.
    pub fn with_one_cycle(self, steps: usize) -> Self {
        Self {
            decay: Decay::OneCycle { steps },
            ..self
        }
    }

    /// The rate of `step`, which counts from 0.
    pub fn rate(&self, step: usize) -> f64 {
        let Some(since_peak) = step.checked_sub(self.warmup_steps) else {
            return self.peak * step as f64 / self.warmup_steps as f64;
        };
        let cosine = |from: f64, to: f64, progress: f64| {
            to + (from - to) * 0.5 * (1.0 + (PI * progress.min(1.0)).cos())
        };
        match self.decay {
            Decay::None => self.peak,
            Decay::Cosine { last_step } => {
                let span = last_step.saturating_sub(self.warmup_steps).max(1);
                cosine(self.peak, 0.0, since_peak as f64 / span as f64)
            }
            Decay::Steps { every, factor } => {
                self.peak * factor.powf(since_peak.checked_div(every).unwrap_or(0) as f64)
            }
            Decay::OneCycle { steps } => {
                let (now, top, start) = (
                    since_peak as f64,
                    0.3 * steps as f64 - 1.0,
                    self.peak / 25.0,
                );
                match now < top {
                    true => cosine(start, self.peak, now / top),
                    false => cosine(self.peak, start / 1e4, (now - top) / (0.7 * steps as f64)),
                }
            }
        }
    }
}

/// Lowers a learning rate when a loss stops falling, as PyTorch's `ReduceLROnPlateau` does.
///
/// It serializes, for a checkpoint.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plateau {
    rate: f64,
    factor: f64,
    patience: usize,
    best: Option<f64>,
    waited: usize,
}

impl Plateau {
    /// Starts at `rate`, which is multiplied by `factor` when more than `patience` losses in a row
    /// are not below the best by a 10,000th.
    pub fn new(rate: f64, factor: f64, patience: usize) -> Result<Self> {
        check_amount("the learning rate", rate)?;
        check_share("a plateau's factor", factor)?;
        Ok(Self {
            rate,
            factor,
            patience,
            best: None,
            waited: 0,
        })
    }

    /// Takes in the latest loss. Negate a metric that should rise.
    pub fn record(&mut self, loss: f64) {
        self.waited += 1;
        if loss.is_finite() && self.best.is_none_or(|best| loss < best - 1e-4 * best.abs()) {
            (self.best, self.waited) = (Some(loss), 0);
        } else if self.waited > self.patience {
            (self.rate, self.waited) = (self.rate * self.factor, 0);
        }
    }

    /// The rate to use now.
    pub fn rate(&self) -> f64 {
        self.rate
    }
}
