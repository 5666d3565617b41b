//! The subcommands, one in each file.

mod bench;
mod chat;
mod completions;
mod conform;
mod devices;
mod diff;
mod finetune;
mod generate;
mod observe;
mod perplexity;
mod profile;
mod quantize;
mod replay;
mod run;
mod shadow;

use anyhow::Result;

use crate::outcome::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List every backend and device, and why any is unavailable
    Devices(devices::Args),
    /// Check backends against the conformance suite
    Conform(conform::Args),
    /// Run a case file, and judge the cases that have answers
    Replay(replay::Args),
    /// Continue a text, or answer a message, with a language model
    Generate(generate::Args),
    /// Hold a conversation with a language model, a line of stdin a turn
    Chat(chat::Args),
    /// Time a language model's prefill and decode
    Bench(bench::Args),
    /// Save a model's activations
    Observe(observe::Args),
    /// Compare two observation files, and name the first path that diverges
    Diff(diff::Args),
    /// Run a model, checking each op against another backend
    Shadow(shadow::Args),
    /// Run a model, counting and timing each op
    Profile(profile::Args),
    /// Write a model as a GGUF file
    Quantize(quantize::Args),
    /// Score a text with a language model
    Perplexity(perplexity::Args),
    /// Train a LoRA adapter for a language model, or all its weights
    Finetune(Box<finetune::Args>),
    /// Run an ONNX model, or describe it
    Run(run::Args),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Args),
}

impl Command {
    pub fn run(self) -> Result<Outcome> {
        match self {
            Self::Devices(args) => devices::run(args),
            Self::Conform(args) => conform::run(args),
            Self::Replay(args) => replay::run(args),
            Self::Generate(args) => generate::run(args),
            Self::Chat(args) => chat::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Observe(args) => observe::run(args),
            Self::Diff(args) => diff::run(args),
            Self::Shadow(args) => shadow::run(args),
            Self::Profile(args) => profile::run(args),
            Self::Quantize(args) => quantize::run(args),
            Self::Perplexity(args) => perplexity::run(args),
            Self::Finetune(args) => finetune::run(*args),
            Self::Run(args) => run::run(args),
            Self::Completions(args) => completions::run(args),
        }
    }
}
