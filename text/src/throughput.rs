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
    /// in that order. Each starts from a cache of `depth` tokens. Each step decodes a `batch` of texts.
    pub fn measure(
        model: &dyn CausalLm,
        prompt_tokens: usize,
        new_tokens: usize,
        depth: usize,
        batch: usize,
    ) -> Result<(Self, Self)> {
        let longest = prompt_tokens.max(new_tokens).saturating_add(depth);
        let (context, vocabulary) = (model.context_length(), model.vocab_size().max(1));
        ensure!(
            prompt_tokens.min(new_tokens).min(batch) > 0,
            "there are no tokens to time"
        );
        ensure!(
            longest <= context,
            "{longest} tokens are more than the model's context of {context}"
        );
        let tokens: Vec<u32> = (0..longest)
            .map(|index| ((100 + 37 * index) % vocabulary) as u32)
            .collect();
        let (past, tokens) = tokens.split_at(depth);
        let prefill = median(model, past, &tokens[..prompt_tokens], [1, prompt_tokens])?;
        Ok((
            prefill,
            median(model, past, &tokens[..new_tokens], [batch, 1])?,
        ))
    }
}

/// Feeds `tokens` after `past`, in steps of `[texts, positions]`.
fn median(
    model: &dyn CausalLm,
    past: &[u32],
    tokens: &[u32],
    [texts, step]: [usize; 2],
) -> Result<Throughput> {
    let mut caches = vec![KvCache::with_capacity(past.len() + tokens.len()); texts];
    let (count, vocabulary) = ((texts * tokens.len()) as f64, model.vocab_size() as u32);
    let mut run = || -> Result<_> {
        for cache in &mut caches {
            cache.truncate(if cache.can_truncate(past.len()) {
                past.len()
            } else {
                0
            });
            if cache.len() < past.len() {
                model.next_logits(&upload_ids(past, model)?, cache)?;
            }
        }
        model.device().synchronize()?;
        let mut caches: Vec<_> = caches.iter_mut().collect();
        let (before, start) = (model.device().counters(), Instant::now());
        for ids in tokens.chunks(step) {
            // The texts differ, so that a mixture takes other experts for each.
            let rows = (0..texts as u32)
                .flat_map(|text| ids.iter().map(move |id| (id + text) % vocabulary));
            let ids = upload_ids(&rows.collect::<Vec<_>>(), model)?.reshape([texts, step])?;
            let logits = model.next_logits_batch(&ids, &mut caches)?;
            logits.argmax(-1, false)?.to_vec::<u32>()?;
        }
        let (seconds, after) = (start.elapsed().as_secs_f64(), model.device().counters());
        Ok(Throughput {
            tokens_per_second: count / seconds,
            launches_per_token: (after.launches - before.launches) as f64 / count,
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
