//! The ways of stretching rotary position embeddings to a longer context.

use std::f64::consts::TAU;

/// A way to slow the rotations down.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Scaling {
    None,
    /// Every pair is slowed by this factor.
    Linear(f64),
    /// Slow pairs are slowed by `factor`, fast ones are kept, and those between are blended by how
    /// many turns they make in the context that the model was first trained on.
    Llama3 {
        factor: f64,
        trained_context: f64,
        low_turns: f64,
        high_turns: f64,
    },
    /// The same idea, blended by the pair's index.
    Yarn {
        factor: f64,
        trained_context: f64,
        low_turns: f64,
        high_turns: f64,
        round: bool,
    },
    /// A factor for each pair, as GGUF files have it.
    Listed(Vec<f32>),
}

/// Everything that decides the angles.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Rope {
    pub(super) theta: f64,
    pub(super) scaling: Scaling,
    /// What the cosines and sines are multiplied by.
    pub(super) magnitude: f64,
}

impl Rope {
    /// The magnitude that goes with YaRN scaling by `factor`.
    pub(super) fn yarn_magnitude(factor: f64, weight: f64) -> f64 {
        1.0 + 0.1 * weight * factor.max(1.0).ln()
    }

    /// Radians a position, for each pair of a head's elements.
    pub(super) fn frequencies(&self, head_dim: usize) -> impl Iterator<Item = f64> {
        (0..head_dim / 2)
            .map(move |pair| self.unscaled(pair, head_dim) / self.slowdown(pair, head_dim))
    }

    fn unscaled(&self, pair: usize, head_dim: usize) -> f64 {
        self.theta.powf(-2.0 * pair as f64 / head_dim as f64)
    }

    /// What scaling divides a pair's frequency by.
    pub(super) fn slowdown(&self, pair: usize, head_dim: usize) -> f64 {
        let ramp =
            |x: f64, from: f64, to: f64| ((x - from) / (to - from).max(1e-3)).clamp(0.0, 1.0);
        let blend = |factor: f64, kept: f64| 1.0 / (kept + (1.0 - kept) / factor);
        match self.scaling {
            Scaling::None => 1.0,
            Scaling::Linear(factor) => factor,
            Scaling::Listed(ref factors) => {
                factors.get(pair).map_or(f64::NAN, |&factor| factor.into())
            }
            Scaling::Llama3 {
                factor,
                trained_context,
                low_turns,
                high_turns,
            } => {
                let turns = trained_context * self.unscaled(pair, head_dim) / TAU;
                blend(factor, ramp(turns, low_turns, high_turns))
            }
            Scaling::Yarn {
                factor,
                trained_context,
                low_turns,
                high_turns,
                round,
            } => {
                let width = head_dim as f64;
                let pair_making =
                    |turns: f64| width / 2.0 * (trained_context / (turns * TAU)).log(self.theta);
                let (mut first, mut last) = (pair_making(high_turns), pair_making(low_turns));
                if round {
                    (first, last) = (first.floor(), last.ceil());
                }
                blend(
                    factor,
                    1.0 - ramp(pair as f64, first.max(0.0), last.min(width - 1.0)),
                )
            }
        }
    }
}
