//! The ways of stretching rotary position embeddings to a longer context.

use std::f64::consts::TAU;

use crate::Rotary;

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
    /// LongRoPE: one such list for a text of up to `threshold` positions, and one for a longer text.
    Long {
        short: Vec<f32>,
        long: Vec<f32>,
        threshold: usize,
    },
}

/// Everything that decides the angles.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Rope {
    pub(super) theta: f64,
    /// How many of a head's first elements are rotated.
    pub(super) width: usize,
    pub(super) scaling: Scaling,
    /// What the cosines and sines are multiplied by.
    pub(super) magnitude: f64,
}

impl Rope {
    pub(super) fn plain(theta: f64, width: usize) -> Self {
        Self {
            theta,
            width,
            scaling: Scaling::None,
            magnitude: 1.0,
        }
    }

    pub(super) fn rotary(&self) -> Rotary {
        let rotary = Rotary::from_frequencies(self.frequencies(), self.magnitude);
        match self.long() {
            Some((threshold, long)) => rotary.with_long(threshold, long.rotary()),
            None => rotary,
        }
    }

    /// What is wrong, in the words of `config.json`.
    pub(super) fn check(&self, head_dim: usize) -> Result<(), String> {
        let (is_positive, pairs) = (
            |value: f64| value.is_finite() && value > 0.0,
            self.width / 2,
        );
        Err(if self.width == head_dim && !head_dim.is_multiple_of(2) {
            format!("head_dim is {head_dim}; expected an even number")
        } else if !(2..=head_dim).contains(&self.width) || !self.width.is_multiple_of(2) {
            let width = self.width;
            format!("partial_rotary_factor rotates {width} of {head_dim}; expected an even share")
        } else if !is_positive(self.theta) {
            format!("rope_theta is {}; expected more than 0", self.theta)
        } else if matches!(&self.scaling, Scaling::Long { short, long, .. } if [short.len(), long.len()] != [pairs; 2])
        {
            format!("short_factor and long_factor need {pairs} numbers each")
        } else if !self.frequencies().chain([self.magnitude]).all(is_positive) {
            "rope_scaling needs factors that are more than 0".into()
        } else {
            return self.long().map_or(Ok(()), |(_, long)| long.check(head_dim));
        })
    }

    fn long(&self) -> Option<(usize, Self)> {
        let Scaling::Long {
            long, threshold, ..
        } = &self.scaling
        else {
            return None;
        };
        let scaling = Scaling::Listed(long.clone());
        Some((*threshold, Self { scaling, ..*self }))
    }

    /// The magnitude that goes with YaRN scaling by `factor`.
    pub(super) fn yarn_magnitude(factor: f64, weight: f64) -> f64 {
        1.0 + 0.1 * weight * factor.max(1.0).ln()
    }

    /// Radians a position, for each pair of a head's elements.
    fn frequencies(&self) -> impl Iterator<Item = f64> {
        (0..self.width / 2).map(|pair| self.unscaled(pair) / self.slowdown(pair))
    }

    fn unscaled(&self, pair: usize) -> f64 {
        self.theta.powf(-2.0 * pair as f64 / self.width as f64)
    }

    /// What scaling divides a pair's frequency by.
    pub(super) fn slowdown(&self, pair: usize) -> f64 {
        let ramp =
            |x: f64, from: f64, to: f64| ((x - from) / (to - from).max(1e-3)).clamp(0.0, 1.0);
        let blend = |factor: f64, kept: f64| 1.0 / (kept + (1.0 - kept) / factor);
        match self.scaling {
            Scaling::None => 1.0,
            Scaling::Linear(factor) => factor,
            Scaling::Listed(ref factors)
            | Scaling::Long {
                short: ref factors, ..
            } => factors.get(pair).map_or(f64::NAN, |&factor| factor.into()),
            Scaling::Llama3 {
                factor,
                trained_context,
                low_turns,
                high_turns,
            } => {
                let turns = trained_context * self.unscaled(pair) / TAU;
                blend(factor, ramp(turns, low_turns, high_turns))
            }
            Scaling::Yarn {
                factor,
                trained_context,
                low_turns,
                high_turns,
                round,
            } => {
                let width = self.width as f64;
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
