//! `tensorjack generate`.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use anyhow::{Result, bail, ensure};
use serde_json::json;
use tensorjack::Tensor;
use tensorjack_nn::KvCache;

use crate::backend::BackendArg;
use crate::model::{ActivationsArg, AdapterArg, ModelArgs, upload_ids};
use crate::tokenizer::{TextStream, Tokenizer};
use crate::{Outcome, output};

/// Room is made for at most this many new tokens at first, since a generation may end early.
const RESERVED_TOKENS: usize = 1024;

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
    let prompt = encode_prompt(&args, &tokenizer)?;
    let mut model = args.model.load(&files, args.activations.get(), &device)?;
    args.adapter.attach(&mut model)?;
    let context = model.config().context_length();
    ensure!(
        prompt.len() <= context,
        "the prompt is too long: it has {} tokens, and the model's context is {context}",
        prompt.len()
    );

    let mut cache = KvCache::with_capacity(prompt.len() + args.max_tokens.min(RESERVED_TOKENS));
    let mut logits = model.next_logits(&upload_ids(&prompt, &model)?, &mut cache)?;
    let top_logits = top_five(&logits)?;
    let seed = args.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
    let mut stream = TextStream::new(&tokenizer, if args.chat { &[] } else { &prompt });
    let (mut tokens, mut text) = (Vec::new(), String::new());
    while tokens.len() < args.max_tokens {
        if let Some(&last) = tokens.last() {
            if cache.len() == context {
                tracing::warn!("stopped at the end of the model's context of {context} tokens");
                break;
            }
            logits = model.next_logits(&upload_ids(&[last], &model)?, &mut cache)?;
        }
        let token = pick(&logits, args.temperature, step_seed(seed, tokens.len()))?;
        tokens.push(token);
        let piece = stream.push(token)?;
        if args.json {
            text += &piece;
        } else if !output::stream(piece)? {
            return Ok(Outcome::Success);
        }
        if tokenizer.end_tokens().contains(&token) {
            break;
        }
    }
    text += &stream.held_back()?;
    if args.json {
        output::json(&json!({
            "prompt_tokens": prompt,
            "tokens": tokens,
            "text": text,
            "backend": device.info().backend(),
            "device": device.to_string(),
            "top_logits": top_logits,
        }))?;
    } else {
        output::line(text)?;
    }
    Ok(Outcome::Success)
}

fn encode_prompt(args: &Args, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let ids = if args.chat {
        let message = json!({"role": "user", "content": args.prompt});
        tokenizer.encode(&tokenizer.chat(&[message], true)?, false)?
    } else {
        tokenizer.encode(&args.prompt, true)?
    };
    ensure!(
        !ids.is_empty(),
        "the prompt is empty, and this model needs at least one token to continue"
    );
    Ok(ids)
}

/// The five highest logits, by id.
fn top_five(logits: &Tensor) -> Result<BTreeMap<u32, f32>> {
    let mut logits: Vec<(u32, f32)> = (0..).zip(logits.to_vec()?).collect();
    if let Some((id, logit)) = logits.iter().find(|(_, logit)| !logit.is_finite()) {
        bail!("the logit of token {id} is {logit}; the weights may be damaged");
    }
    logits.sort_by(|a, b| b.1.total_cmp(&a.1));
    Ok(logits.into_iter().take(5).collect())
}

/// Spreads the steps out, so that runs with neighbouring seeds share no noise.
fn step_seed(seed: u64, step: usize) -> u64 {
    seed.wrapping_add((step as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Chooses on the device, so that only the token comes back. The largest logit after adding
/// Gumbel noise is a sample from their softmax.
fn pick(logits: &Tensor, temperature: f32, seed: u64) -> Result<u32> {
    if temperature == 0.0 {
        return Ok(logits.argmax(-1, false)?.item()?);
    }
    let uniform = Tensor::rand(logits.shape(), seed, logits.dtype(), logits.device())?;
    let noise = uniform
        .clamp_min(f32::MIN_POSITIVE)?
        .log()?
        .neg()?
        .log()?
        .mul(-temperature)?;
    Ok(logits.add(&noise)?.argmax(-1, false)?.item()?)
}

#[cfg(all(test, feature = "cpu"))]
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
