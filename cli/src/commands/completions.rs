//! `tensorjack completions`.

use anyhow::Result;
use clap::CommandFactory;

use crate::outcome::Outcome;
use crate::{Cli, output};

#[derive(clap::Args)]
pub struct Args {
    /// The shell to write the script for
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> Result<Outcome> {
    // Given stdout itself, the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "tensorjack", &mut script);
    output::stream(String::from_utf8_lossy(&script))?;
    Ok(Outcome::Success)
}
