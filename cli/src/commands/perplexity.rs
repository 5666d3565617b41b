//! `tensorjack perplexity`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;
use tensorjack_nn::{Llama, read_text};

use crate::backend::BackendArg;
use crate::model::{ActivationsArg, AdapterArg, ModelArgs, upload_ids};
use crate::tokenizer::Tokenizer;
use crate::{Outcome, output};

const DEFAULT_CONTEXT: usize = 512;
/// 32 MiB of `f32`. A whole window's logits can be more than a GPU takes in one buffer.
const LOGITS_AT_ONCE: usize = 8 << 20;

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
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    let text = read_text(&args.text)?;
    let device = args.backend.open()?;
    let files = args.model.fetch()?;
    let tokenizer = files.tokenizer()?;
    let mut model = args.model.load(&files, args.activations.get(), &device)?;
    args.adapter.attach(&mut model)?;
    let longest = model.config().context_length();
    let context = args
        .context
        .map_or(DEFAULT_CONTEXT.min(longest).max(2), |context| {
            context as usize
        });
    ensure!(
        context <= longest,
        "a --context of {context} is more than the model's context of {longest}"
    );
    let windows = windows(&text, &tokenizer, context)?;
    ensure!(
        !windows.is_empty(),
        "{} is empty or too short: scoring needs two tokens",
        args.text.display()
    );

    let bar = output::progress(
        windows.len() as u64,
        "{wide_bar} {pos}/{len} windows {eta} {msg}",
    );
    let (mut loss, mut tokens) = (0.0, 0);
    for (index, window) in windows.iter().enumerate() {
        loss += summed_loss(&model, window)?;
        tokens += window.len() - 1;
        ensure!(
            loss.is_finite(),
            "the loss is {loss} in window {}; the weights may be damaged",
            index + 1
        );
        bar.set_message(format!("perplexity {:.3}", (loss / tokens as f64).exp()));
        bar.inc(1);
    }
    drop(bar);
    let (perplexity, windows) = ((loss / tokens as f64).exp(), windows.len());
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

/// A model that expects a token at the start of a text gets it at the start of every window.
fn windows(text: &str, tokenizer: &Tokenizer, context: usize) -> Result<Vec<Vec<u32>>> {
    let begin = tokenizer.added_begin_token()?;
    let ids = tokenizer.encode_long(text)?;
    let windows = ids
        .chunks(context - begin.iter().len())
        .map(|ids| [begin.as_slice(), ids].concat());
    Ok(windows.filter(|window| window.len() > 1).collect())
}

/// The negative log-likelihood of every token but the first, given those before it.
fn summed_loss(model: &Llama, window: &[u32]) -> Result<f64> {
    let (ids, scored) = (upload_ids(window, model)?, window.len() - 1);
    let hidden = model
        .hidden_states(&ids.narrow(1, 0, scored)?)?
        .squeeze(0)?;
    let step = (LOGITS_AT_ONCE / model.config().vocab_size()).max(1);
    let mut sum = 0.0;
    for start in (0..scored).step_by(step) {
        let rows = step.min(scored - start);
        let targets = ids.narrow(1, start + 1, rows)?.squeeze(0)?;
        let mean = model
            .logits(&hidden.narrow(0, start, rows)?)?
            .cross_entropy(&targets, None)?;
        sum += f64::from(mean.item::<f32>()?) * rows as f64;
    }
    Ok(sum)
}
