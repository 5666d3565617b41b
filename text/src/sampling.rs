//! Choosing a token from logits.

use tensorjack::{Result, Tensor};

/// Spreads the steps out, so that runs with neighbouring seeds share no noise.
pub(crate) fn step_seed(seed: u64, step: usize) -> u64 {
    seed.wrapping_add((step as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Chooses on the device, so that only the token comes back. The largest logit after adding
/// Gumbel noise is a sample from their softmax.
pub(crate) fn pick(logits: &Tensor, temperature: f32, seed: u64) -> Result<u32> {
    if temperature == 0.0 {
        return logits.argmax(-1, false)?.item();
    }
    let uniform = Tensor::rand(logits.shape(), seed, logits.dtype(), logits.device())?;
    let noise = uniform
        .clamp_min(f32::MIN_POSITIVE)?
        .log()?
        .neg()?
        .log()?
        .mul(-temperature)?;
    logits.add(&noise)?.argmax(-1, false)?.item()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_follow_the_softmax_at_the_temperature() -> Result<()> {
        // At temperature 2 these have the odds 1 : 2 : 5.
        let logits = Tensor::from_vec(
            [1.0, 4.0, 25.0].map(f32::ln).into(),
            [1, 3],
            &tensorjack_cpu::device()?,
        )?;
        let mut counts = [0_i32; 3];
        for step in 0..4000 {
            counts[pick(&logits, 2.0, step_seed(7, step))? as usize] += 1;
        }
        // Four standard deviations.
        let near = counts
            .iter()
            .zip([500, 1000, 2500])
            .all(|(count, expected)| (count - expected).abs() < 120);
        assert!(near, "{counts:?}");
        Ok(())
    }
}
