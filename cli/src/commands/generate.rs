//! `tensorjack generate`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::json;
use tensorjack_text::{Generator, Message};

use crate::backend::BackendArg;
use crate::model::{ActivationsArg, AdapterArg, ModelArgs};
use crate::outcome::Outcome;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The text to continue, or with --chat, the message to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Stop after this many new tokens, if the model has not ended its text before
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_tokens: usize,
    /// Put the prompt in the model's chat template, as a user's message
    #[arg(long)]
    chat: bool,
    /// Sample at this temperature; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true, value_parser = parse_temperature)]
    temperature: f32,
    /// Makes sampling repeatable [default: a new seed each run]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    adapter: AdapterArg,
    #[command(flatten)]
    activations: ActivationsArg,
    #[command(flatten)]
    backend: BackendArg,
    /// Print one JSON object at the end, in place of the text
    #[arg(long)]
    json: bool,
}

fn parse_temperature(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..=1e6).contains(value))
        .ok_or("expected a number from 0 to 1000000")
}

pub fn run(args: Args) -> Result<Outcome> {
    let device = args.backend.open()?;
    let files = args.model.fetch()?;
    let tokenizer = files.tokenizer()?;
    let mut model = args.model.load(&files, args.activations.get(), &device)?;
    args.adapter.attach(&mut model)?;
    let mut generator = Generator::new(&model, &tokenizer)
        .with_max_tokens(args.max_tokens)
        .with_temperature(args.temperature);
    if let Some(seed) = args.seed {
        generator = generator.with_seed(seed);
    }
    let mut generation = if args.chat {
        generator.reply(&[Message::new("user", args.prompt)])?
    } else {
        generator.complete(&args.prompt)?
    };
    if args.json {
        let tokens = generation.by_ref().collect::<Result<Vec<_>, _>>()?;
        output::json(&json!({
            "prompt_tokens": generation.prompt(),
            "tokens": Vec::from_iter(tokens.iter().map(|token| token.id)),
            "text": String::from_iter(tokens.into_iter().map(|token| token.text)),
            "backend": device.info().backend(),
            "device": device.to_string(),
            "top_logits": BTreeMap::from_iter(generation.top_logits(5)),
        }))?;
        return Ok(Outcome::Success);
    }
    for token in generation {
        if !output::stream(token?.text)? {
            break;
        }
    }
    output::line("").map(|()| Outcome::Success)
}
