//! The flags that say how text is generated.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use indicatif::ProgressBar;
use tensorjack_collective::Communicator;
use tensorjack_text::{CausalLm, Generator, Tokenizer};

use crate::output;

#[derive(clap::Args)]
pub struct GenerationArgs {
    /// Sample at this temperature; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true, value_parser = within(0.0, 1e6))]
    temperature: f32,
    /// Sample from the K likeliest tokens; 0 takes all
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: usize,
    /// Sample from the fewest likeliest tokens whose probabilities reach P
    #[arg(long, value_name = "P", default_value_t = 1.0, allow_negative_numbers = true, value_parser = within(0.0, 1.0))]
    top_p: f32,
    /// Sample from the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", default_value_t = 0.0, allow_negative_numbers = true, value_parser = within(0.0, 1.0))]
    min_p: f32,
    /// Above 1, makes the tokens of the prompt and of the text so far less likely
    #[arg(long, value_name = "R", default_value_t = 1.0, allow_negative_numbers = true, value_parser = within(1e-3, 1e6))]
    repetition_penalty: f32,
    /// Stop where the new text has this, which is left out of it; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Makes sampling repeatable [default: a new seed each run]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

fn within(least: f32, most: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|it| (least..=most).contains(it));
        number.ok_or_else(|| format!("expected a number from {least} to {most}"))
    }
}

impl GenerationArgs {
    pub fn generator<'a>(
        &self,
        model: &'a dyn CausalLm,
        tokenizer: &'a Tokenizer,
        ranks: &Communicator,
    ) -> Result<Generator<'a>> {
        if self.temperature == 0.0 && (self.top_k > 1 || self.top_p < 1.0 || self.min_p > 0.0) {
            tracing::warn!(
                "--top-k, --top-p and --min-p change nothing without a --temperature above 0"
            );
        }
        let generator = Generator::new(model, tokenizer)
            .with_repetition_penalty(self.repetition_penalty)
            .with_temperature(self.temperature)
            .with_top_k(self.top_k)
            .with_top_p(self.top_p)
            .with_min_p(self.min_p)
            .with_progress(prompt_progress());
        let mut seed = self.seed;
        if seed.is_none() && ranks.size() > 1 {
            // Every rank must pick the same tokens.
            let drawn = ranks.all_gather_bytes(&RandomState::new().hash_one(()).to_le_bytes())?;
            seed = Some(u64::from_le_bytes(drawn[0][..].try_into()?));
        }
        let generator = seed.into_iter().fold(generator, Generator::with_seed);
        Ok(self.stop.iter().fold(generator, Generator::with_stop))
    }
}

/// Shows how far a long prompt has been read: as a bar, or in a log as lines.
fn prompt_progress() -> impl Fn(usize, usize) + Send + Sync {
    const LONG: usize = 1024;
    let shown = Mutex::new(None::<ProgressBar>);
    move |done, total| {
        let mut shown = shown.lock().unwrap_or_else(PoisonError::into_inner);
        if done == total {
            *shown = None;
        } else if let Some(bar) = &*shown {
            bar.set_position(done as u64);
            if bar.is_hidden() {
                output::note(format_args!("read {done} of the prompt's {total} tokens"));
            }
        } else if total - done > LONG {
            let bar = output::progress(total as u64, "prompt {wide_bar} {pos}/{len} {eta}");
            shown.insert(bar).set_position(done as u64);
        }
    }
}
