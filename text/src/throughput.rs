//! How fast a model reads and writes.

use std::time::Instant;

use tensorjack::backend::KernelVariant;
use tensorjack_nn::{CausalLm, KvCache};

use crate::error::{Result, ensure};
use crate::ids::upload_ids;

const TIMED_RUNS: usize = 3;

/// The speed of prefill or of decode: the median of three runs, after one to warm up.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Throughput {
    /// With the read of each step's likeliest token, as in generation.
    pub tokens_per_second: f64,
    /// Kernel launches, if the device counts them.
    pub launches_per_token: f64,
    /// The share of multiply-adds that ran on tensor cores, from 0 to 1.
    pub tensor_core_share: f64,
}

impl Throughput {
    /// Times one pass over `prompt_tokens`, and `new_tokens` steps of one token, and gives the two
    /// in that order. Each starts from a cache of `depth` tokens.
    pub fn measure(
        model: &dyn CausalLm,
        prompt_tokens: usize,
        new_tokens: usize,
        depth: usize,
    ) -> Result<(Self, Self)> {
        let longest = prompt_tokens.max(new_tokens).saturating_add(depth);
        let (context, vocabulary) = (model.context_length(), model.vocab_size().max(1));
        ensure!(
            prompt_tokens.min(new_tokens) > 0,
            "there are no tokens to time"
        );
        ensure!(
            longest <= context,
            "{longest} tokens are more than the model's context of {context}"
        );
        let tokens: Vec<u32> = (0..longest)
            .map(|index| ((100 + 37 * index) % vocabulary) as u32)
            .collect();
        let ((past, tokens), mut cache) = (tokens.split_at(depth), KvCache::with_capacity(longest));
        if !past.is_empty() {
            model.next_logits(&upload_ids(past, model)?, &mut cache)?;
        }
        let prefill = median(model, &mut cache, &tokens[..prompt_tokens], prompt_tokens)?;
        Ok((
            prefill,
            median(model, &mut cache, &tokens[..new_tokens], 1)?,
        ))
    }
}

/// Feeds `tokens`, `step` at a time, and leaves `cache` at its length.
fn median(
    model: &dyn CausalLm,
    cache: &mut KvCache,
    tokens: &[u32],
    step: usize,
) -> Result<Throughput> {
    let depth = cache.len();
    let mut run = || -> Result<_> {
        let (before, start) = (model.device().counters(), Instant::now());
        for ids in tokens.chunks(step) {
            model
                .next_logits(&upload_ids(ids, model)?, cache)?
                .argmax(-1, false)?
                .item::<u32>()?;
        }
        let (seconds, after) = (start.elapsed().as_secs_f64(), model.device().counters());
        cache.truncate(depth);
        Ok(Throughput {
            tokens_per_second: tokens.len() as f64 / seconds,
            launches_per_token: (after.launches - before.launches) as f64 / tokens.len() as f64,
            tensor_core_share: tensor_core_share(&after.variants_since(&before)),
        })
    };
    run()?;
    let mut runs = (0..TIMED_RUNS).map(|_| run()).collect::<Result<Vec<_>>>()?;
    runs.sort_by(|a, b| a.tokens_per_second.total_cmp(&b.tokens_per_second));
    Ok(runs.swap_remove(TIMED_RUNS / 2))
}

fn tensor_core_share(variants: &[KernelVariant]) -> f64 {
    let total: u64 = variants.iter().map(|it| it.multiply_adds).sum();
    let on_cores = variants.iter().filter(|it| it.tensor_cores);
    on_cores.map(|it| it.multiply_adds).sum::<u64>() as f64 / total.max(1) as f64
}
