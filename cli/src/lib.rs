//! The `tensorjack` command, for every backend that a program links.
//!
//! ```no_run
//! // use your_backend as _;
//!
//! fn main() -> std::process::ExitCode {
//!     tensorjack_cli::main()
//! }
//! ```
//!
//! The features `cpu`, `wgpu` and `cuda` link our own. `shadow` compares with `cpu` by default.

mod backend;
mod commands;
mod destination;
mod generation;
mod model;
mod onnx;
mod outcome;
mod output;
mod parallel;
mod workload;

use std::process::ExitCode;

use clap::Parser;

/// Runs models and checks backends on tensorjack.
#[derive(Parser)]
#[command(name = "tensorjack", version, after_help = EXIT_STATUSES)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

const EXIT_STATUSES: &str = "Exit status: 0 success; 1 a check found a difference; \
    2 bad usage, bad input or a missing device.";

/// Runs the command that the process's arguments name, and gives its exit status.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    output::start_logging();
    match cli.command.run() {
        Ok(outcome) => ExitCode::from(outcome as u8),
        Err(error) => {
            output::note(format_args!("error: {}", output::explain(&error)));
            ExitCode::from(2)
        }
    }
}
