//! `tensorjack bench`.

#[path = "../../../../conformance/src/timing.rs"]
mod ops;

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;
use tensorjack::backend::KernelVariant;
use tensorjack_nn::{KvCache, Llama};

use crate::backend::BackendArg;
use crate::model::{ActivationsArg, ModelArgs, upload_ids};
use crate::{Outcome, output};

const TIMED_RUNS: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// Time single ops in f32 instead of a model: all of them, or those whose names contain TEXT.
    /// bf16_matmul_N times one product of two N by N matrices in bf16
    #[arg(
        long,
        value_name = "TEXT",
        num_args = 0..=1,
        default_missing_value = "",
        conflicts_with_all = ["model", "weights", "dtype", "prompt_tokens", "new_tokens", "depth", "exact_activations"]
    )]
    ops: Option<String>,
    /// Time one pass over this many tokens, with logits for the last only
    #[arg(long, value_name = "N", default_value = "512")]
    prompt_tokens: NonZeroUsize,
    /// Time this many steps of one token
    #[arg(long, value_name = "N", default_value = "128")]
    new_tokens: NonZeroUsize,
    /// Start prefill and decode each from a cache of this many tokens
    #[arg(long, value_name = "N", default_value = "0")]
    depth: usize,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    activations: ActivationsArg,
    #[command(flatten)]
    backend: BackendArg,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    let device = args.backend.open()?;
    if let Some(filter) = &args.ops {
        args.model.set_threads()?;
        ops::run(&device, filter, args.json)?;
        return Ok(Outcome::Success);
    }
    let model = args
        .model
        .load(&args.model.fetch()?, args.activations.get(), &device)?;
    let (prompt_tokens, new_tokens) = (args.prompt_tokens.get(), args.new_tokens.get());
    let (longest, context) = (
        prompt_tokens.max(new_tokens).saturating_add(args.depth),
        model.config().context_length(),
    );
    ensure!(
        longest <= context,
        "{longest} tokens are more than the model's context of {context}"
    );
    let vocabulary = model.config().vocab_size();
    let tokens: Vec<u32> = (0..longest)
        .map(|index| ((100 + 37 * index) % vocabulary) as u32)
        .collect();

    let ((past, tokens), mut cache) =
        (tokens.split_at(args.depth), KvCache::with_capacity(longest));
    if !past.is_empty() {
        model.next_logits(&upload_ids(past, &model)?, &mut cache)?;
    }
    let prefill = measure(&model, &mut cache, &tokens[..prompt_tokens], prompt_tokens)?;
    let decode = measure(&model, &mut cache, &tokens[..new_tokens], 1)?;
    if args.json {
        let mut report = json!({
            "backend": device.info().backend(),
            "device": device.to_string(),
            "prefill_tokens_per_s": prefill.tokens_per_second,
            "decode_tokens_per_s": decode.tokens_per_second,
        });
        if !device.is_cpu() {
            report["launches_per_token"] = decode.launches_per_token.into();
            report["tensor_core_share"] = prefill.tensor_core_share.into();
        }
        output::json(&report)?;
    } else {
        output::line(format_args!("{device}  {}", device.info().description()))?;
        output::line(format_args!(
            "prefill  {:>9.1} tokens/s",
            prefill.tokens_per_second
        ))?;
        output::line(format_args!(
            "decode   {:>9.1} tokens/s",
            decode.tokens_per_second
        ))?;
        if !device.is_cpu() {
            output::line(format_args!(
                "launches {:>9.1} a token",
                decode.launches_per_token
            ))?;
            output::line(format_args!(
                "tensor cores {:>5.1}% of prefill's multiply-adds",
                100.0 * prefill.tensor_core_share
            ))?;
        }
    }
    Ok(Outcome::Success)
}

struct Speed {
    tokens_per_second: f64,
    launches_per_token: f64,
    tensor_core_share: f64,
}

fn tensor_core_share(variants: &[KernelVariant]) -> f64 {
    let total: u64 = variants.iter().map(|it| it.multiply_adds).sum();
    let on_cores = variants.iter().filter(|it| it.tensor_cores);
    on_cores.map(|it| it.multiply_adds).sum::<u64>() as f64 / total.max(1) as f64
}

/// Feeds `tokens`, `step` at a time, and reads each step's likeliest token as generation does.
/// Gives the median run after a warm-up, and leaves `cache` at its length.
fn measure(model: &Llama, cache: &mut KvCache, tokens: &[u32], step: usize) -> Result<Speed> {
    let depth = cache.len();
    let mut run = || {
        let (before, start) = (model.device().counters(), Instant::now());
        for ids in tokens.chunks(step) {
            model
                .next_logits(&upload_ids(ids, model)?, cache)?
                .argmax(-1, false)?
                .item::<u32>()?;
        }
        let (seconds, after) = (start.elapsed().as_secs_f64(), model.device().counters());
        cache.truncate(depth);
        anyhow::Ok(Speed {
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
