//! The learning rate over a run.

use std::f64::consts::PI;

/// A learning rate for each step, as `transformers`' schedules with warm-up give.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct Schedule {
    peak: f64,
    warmup_steps: usize,
    last_step: Option<usize>,
}

impl Schedule {
    /// The rate `peak` at every step.
    pub fn new(peak: f64) -> Self {
        Self {
            peak,
            warmup_steps: 0,
            last_step: None,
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
            last_step: Some(total_steps),
            ..self
        }
    }

    /// The rate of `step`, which counts from 0.
    pub fn rate(&self, step: usize) -> f64 {
        let Some(since_peak) = step.checked_sub(self.warmup_steps) else {
            return self.peak * step as f64 / self.warmup_steps as f64;
        };
        self.last_step.map_or(self.peak, |last_step| {
            let progress =
                since_peak as f64 / last_step.saturating_sub(self.warmup_steps).max(1) as f64;
            self.peak * 0.5 * (1.0 + (PI * progress.min(1.0)).cos())
        })
    }
}
