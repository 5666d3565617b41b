//! `tensorjack perplexity`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;
use tensorjack_nn::read_text;
use tensorjack_text::Perplexity;

use crate::backend::BackendArg;
use crate::model::{ActivationsArg, AdapterArg, ModelArgs};
use crate::outcome::Outcome;
use crate::output;
use crate::parallel::{ParallelArgs, Rank};

#[derive(clap::Args)]
pub struct Args {
    /// The text file to score
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Tokens in each window [default: 512, or the model's context if that is less]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    context: Option<u32>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    adapter: AdapterArg,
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
    let text = read_text(&args.text)?;
    let files = args.model.fetch()?;
    let tokenizer = files.tokenizer()?;
    let mut model = args.model.load(&files, args.activations.get(), rank)?;
    args.adapter.attach(&mut model)?;
    let bar = output::progress(0, "{wide_bar} {pos}/{len} windows {eta} {msg}");
    let context = args.context.map(|context| context as usize);
    let score = Perplexity::measure(&model, &tokenizer, &text, context, |so_far| {
        bar.set_length(so_far.windows as u64);
        bar.set_message(format!("perplexity {:.3}", so_far.perplexity));
        bar.inc(1);
    });
    drop(bar);
    let Perplexity {
        perplexity,
        tokens,
        windows,
        context,
        ..
    } = score.with_context(|| format!("cannot score {}", args.text.display()))?;
    if args.json {
        output::json(
            &json!({"perplexity": perplexity, "tokens": tokens, "windows": windows, "context": context}),
        )?;
    } else {
        output::line(format_args!(
            "perplexity {perplexity:.4} over {tokens} tokens, in {windows} windows of up to {context}"
        ))?;
    }
    Ok(Outcome::Success)
}
