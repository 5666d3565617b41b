//! Choosing a token from logits. It is all done on the device, so that only the token comes back.

use std::collections::BTreeSet;

use tensorjack::{Result, Tensor};

use crate::error::ensure;

const MAX_TEMPERATURE: f32 = 1e6;

/// Spreads the steps out, so that runs with neighbouring seeds share no noise.
pub(super) fn step_seed(seed: u64, step: usize) -> u64 {
    seed.wrapping_add((step as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

#[derive(Clone, Copy)]
pub(super) struct Sampling {
    pub(super) repetition_penalty: f32,
    pub(super) temperature: f32,
    pub(super) top_k: usize,
    pub(super) top_p: f32,
    pub(super) min_p: f32,
    pub(super) seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            repetition_penalty: 1.0,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: None,
        }
    }
}

impl Sampling {
    pub(super) fn check(&self) -> crate::Result<()> {
        for (name, value, least, most) in [
            ("the temperature", self.temperature, 0.0, MAX_TEMPERATURE),
            ("top-p", self.top_p, 0.0, 1.0),
            ("min-p", self.min_p, 0.0, 1.0),
            ("the repetition penalty", self.repetition_penalty, 1e-3, 1e6),
        ] {
            ensure!(
                (least..=most).contains(&value),
                "{name} is {value}; expected a number from {least} to {most}"
            );
        }
        Ok(())
    }

    /// From `[1, vocabulary]`, an id of `[1]`.
    pub(super) fn pick(&self, logits: &Tensor, seen: &BTreeSet<u32>, seed: u64) -> Result<Tensor> {
        let logits = self.penalize(logits, seen)?;
        if self.temperature == 0.0 {
            return logits.argmax(-1, false);
        }
        let (logits, ids) = match (self.top_k, logits.size(-1)?) {
            (k, all) if (1..all).contains(&k) => logits.topk(k, -1, true)?,
            _ if self.top_p < 1.0 => logits.sort(-1, true)?,
            _ => return self.sample(&logits, seed),
        };
        let place = self.sample(&self.keep_top_p(logits)?, seed)?;
        ids.squeeze(0)?.index_select(0, &place)
    }

    fn penalize(&self, logits: &Tensor, seen: &BTreeSet<u32>) -> Result<Tensor> {
        let penalty = self.repetition_penalty;
        if penalty == 1.0 {
            return Ok(logits.clone());
        }
        let ids = Tensor::from_vec(
            seen.iter().copied().collect(),
            [1, seen.len()],
            logits.device(),
        )?;
        let old = logits.gather(1, &ids)?;
        let new = old
            .lt(0.0)?
            .where_cond(&old.mul(penalty)?, &old.div(penalty)?)?;
        logits.scatter(1, &ids, &new)
    }

    fn keep_top_p(&self, descending: Tensor) -> Result<Tensor> {
        if self.top_p == 1.0 {
            return Ok(descending);
        }
        // Taking the highest away first keeps a tiny temperature from overflowing.
        let gaps = descending.sub(&descending.narrow(1, 0, 1)?)?;
        let odds = gaps.div(self.temperature.max(1e-20))?.softmax(-1)?;
        let likelier = odds.cumsum(-1)?.sub(&odds)?;
        descending.masked_fill(&likelier.ge(self.top_p.max(1e-20))?, f32::NEG_INFINITY)
    }

    /// The largest logit after adding Gumbel noise is a sample from their softmax.
    fn sample(&self, logits: &Tensor, seed: u64) -> Result<Tensor> {
        let mut logits = logits.clone();
        if self.min_p > 0.0 {
            let floor = logits
                .amax([-1], true)?
                .add(self.temperature * self.min_p.ln())?;
            logits = logits.masked_fill(&logits.lt(&floor)?, f32::NEG_INFINITY)?;
        }
        let uniform = Tensor::rand(logits.shape(), seed, logits.dtype(), logits.device())?;
        let noise = uniform
            .clamp_min(f32::MIN_POSITIVE)?
            .log()?
            .neg()?
            .log()?
            .mul(-self.temperature)?;
        logits.add(&noise)?.argmax(-1, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_follow_the_softmax_of_what_each_setting_leaves() -> Result<()> {
        // At temperature 2 these have the odds 2 : 1/2 : 8 : 4 : 1, which sum to 15.5.
        let logits = [4.0, 0.25, 64.0, 16.0, 1.0].map(f32::ln);
        let logits = Tensor::from_vec(logits.into(), [1, 5], &tensorjack_cpu::device()?)?;
        for ((top_k, top_p, min_p, repetition_penalty), odds) in [
            ((0, 1.0, 0.0, 1.0), [2.0, 0.5, 8.0, 4.0, 1.0]),
            ((3, 1.0, 0.0, 1.0), [2.0, 0.0, 8.0, 4.0, 0.0]),
            ((9, 0.8, 0.0, 1.0), [2.0, 0.0, 8.0, 4.0, 0.0]),
            // Top-p counts within the top k.
            ((3, 0.8, 0.0, 1.0), [0.0, 0.0, 8.0, 4.0, 0.0]),
            ((0, 0.0, 0.0, 1.0), [0.0, 0.0, 1.0, 0.0, 0.0]),
            ((0, 1.0, 0.1, 1.0), [2.0, 0.0, 8.0, 4.0, 1.0]),
            ((0, 1.0, 0.0, 3.0), [2.0, 0.125, 2.0, 4.0, 1.0]),
        ] {
            let sampling = Sampling {
                repetition_penalty,
                temperature: 2.0,
                top_k,
                top_p,
                min_p,
                seed: None,
            };
            let mut counts = [0.0_f64; 5];
            for step in 0..4000 {
                let id: u32 = sampling
                    .pick(&logits, &[1, 2].into(), step_seed(7, step))?
                    .item()?;
                counts[id as usize] += 1.0;
            }
            let expected = odds.map(|it| 4000.0 * it / odds.iter().sum::<f64>());
            let deviation = |mean: f64| (mean * (1.0 - mean / 4000.0)).sqrt();
            let is_near =
                |(count, mean): (&f64, f64)| (count - mean).abs() <= 4.0 * deviation(mean);
            assert!(
                counts.iter().zip(expected).all(is_near),
                "{counts:?} for {odds:?}"
            );
        }
        Ok(())
    }
}
