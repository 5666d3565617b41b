//! The subcommands, one in each file.

mod completions;
mod conform;
mod devices;
mod replay;

use anyhow::Result;

use crate::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List every backend and device, and why any is unavailable
    Devices(devices::Args),
    /// Check backends against the conformance suite
    Conform(conform::Args),
    /// Run a case file, and judge the cases that have answers
    Replay(replay::Args),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Args),
}

impl Command {
    pub fn run(self) -> Result<Outcome> {
        match self {
            Self::Devices(args) => devices::run(args),
            Self::Conform(args) => conform::run(args),
            Self::Replay(args) => replay::run(args),
            Self::Completions(args) => completions::run(args),
        }
    }
}
