//! `tensorjack bench`.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use serde_json::json;
use tensorjack::Device;
use tensorjack_conformance::time_ops;
use tensorjack_text::Throughput;

use crate::backend::BackendArg;
use crate::model::{ActivationsArg, ModelArgs};
use crate::outcome::Outcome;
use crate::output;
use crate::parallel::{ParallelArgs, Rank};

#[derive(clap::Args)]
pub struct Args {
    /// Time single ops in f32 instead of a model: all of them, or those whose names contain TEXT.
    /// bf16_matmul_N times one product of two N by N matrices in bf16
    #[arg(
        long,
        value_name = "TEXT",
        num_args = 0..=1,
        default_missing_value = "",
        conflicts_with_all = ["model", "weights", "dtype", "prompt_tokens", "new_tokens", "depth", "batch", "exact_activations", "parallel"]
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
    /// Decode this many texts at once, and count the tokens of all
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=4096))]
    batch: u16,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    activations: ActivationsArg,
    #[command(flatten)]
    backend: BackendArg,
    #[command(flatten)]
    parallel: ParallelArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    args.parallel
        .launch(&args.backend, false, args.model.threads, |rank| {
            run_on(&args, rank)
        })
}

fn run_on(args: &Args, rank: &Rank) -> Result<Outcome> {
    let device = &rank.device;
    if let Some(filter) = &args.ops {
        crate::model::set_threads(args.model.threads)?;
        run_ops(device, filter, args.json)?;
        return Ok(Outcome::Success);
    }
    let model = args
        .model
        .load(&args.model.fetch()?, args.activations.get(), rank)?;
    let (prompt_tokens, new_tokens) = (args.prompt_tokens.get(), args.new_tokens.get());
    let (prefill, decode) = Throughput::measure(
        &model,
        prompt_tokens,
        new_tokens,
        args.depth,
        args.batch.into(),
    )?;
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

fn run_ops(device: &Device, filter: &str, as_json: bool) -> Result<()> {
    let mut rows = Vec::new();
    for row in time_ops(device, filter) {
        let row = row?;
        if !as_json {
            let (op, micros, shapes) = (&row.op, row.seconds * 1e6, &row.shapes);
            output::line(format_args!("{op:<19}{micros:>12.2} µs  {shapes:?}"))?;
        }
        rows.push(row);
    }
    ensure!(!rows.is_empty(), "no op's name contains `{filter}`");
    if as_json {
        let info = device.info();
        output::json(
            &json!({ "backend": info.backend(), "description": info.description(), "ops": rows }),
        )?;
    }
    Ok(())
}
