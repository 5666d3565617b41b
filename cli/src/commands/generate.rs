//! `tensorjack generate`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::json;
use tensorjack_text::Message;

use crate::backend::BackendArg;
use crate::generation::GenerationArgs;
use crate::model::{ActivationsArg, AdapterArg, ModelArgs};
use crate::outcome::Outcome;
use crate::output;
use crate::parallel::{ParallelArgs, Rank};

#[derive(clap::Args)]
pub struct Args {
    /// The text to continue, or with --chat, the message to answer. Several are decoded as one batch
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required = true)]
    prompt: Vec<String>,
    /// Stop after this many new tokens, if the model has not ended its text before
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_tokens: usize,
    /// Put the prompt in the model's chat template, as a user's message
    #[arg(long)]
    chat: bool,
    #[command(flatten)]
    generation: GenerationArgs,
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
    /// Print one JSON object for each prompt at the end, in place of the text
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
    let files = args.model.fetch()?;
    let tokenizer = files.tokenizer()?;
    let mut model = args.model.load(&files, args.activations.get(), rank)?;
    args.adapter.attach(&mut model)?;
    let generator = args.generation.generator(&model, &tokenizer, &rank.ranks)?;
    let generator = generator.with_max_tokens(args.max_tokens);
    let mut batch = if args.chat {
        let chats = args.prompt.iter().map(|it| [Message::new("user", it)]);
        generator.reply_batch(&chats.collect::<Vec<_>>())?
    } else {
        generator.complete_batch(&args.prompt)?
    };
    // The first text streams, and the others follow it.
    let mut results = vec![(Vec::new(), String::new()); args.prompt.len()];
    for token in batch.by_ref() {
        let (index, token) = token?;
        results[index].0.push(token.id);
        if index > 0 || args.json {
            results[index].1 += &token.text;
        } else if !output::stream(token.text)? && rank.ranks.size() == 1 {
            return Ok(Outcome::Success);
        }
    }
    let prompts = batch.prompts().into_iter().zip(batch.top_logits(5));
    for ((tokens, text), (prompt, top_logits)) in results.into_iter().zip(prompts) {
        if args.json {
            output::json(&json!({
                "prompt_tokens": prompt,
                "tokens": tokens,
                "text": text,
                "backend": device.info().backend(),
                "device": device.to_string(),
                "top_logits": BTreeMap::from_iter(top_logits),
            }))?;
        } else {
            output::line(text)?;
        }
    }
    Ok(Outcome::Success)
}
