//! `tensorjack profile`.

use std::sync::Arc;

use anyhow::Result;
use serde_json::json;
use tensorjack_conformance::Profile;

use crate::backend::BackendArg;
use crate::model::ActivationsArg;
use crate::outcome::Outcome;
use crate::output;
use crate::parallel::Rank;
use crate::workload::WorkloadArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workload: WorkloadArgs,
    /// With a Llama, also decode this many tokens after the prompt
    #[arg(long, value_name = "N", default_value_t = 0)]
    new_tokens: usize,
    #[command(flatten)]
    activations: ActivationsArg,
    #[command(flatten)]
    backend: BackendArg,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    let profile = Arc::new(Profile::new());
    let device = args.backend.open()?.with_interceptor(profile.clone());
    let workload = args
        .workload
        .load(args.activations.get(), &Rank::alone(device.clone()))?;
    // The first run compiles kernels and brings the weights into memory.
    workload.infer(args.new_tokens)?;
    profile.take();
    workload.infer(args.new_tokens)?;
    let report = profile.take();
    if args.json {
        output::json(
            &json!({"device": device.to_string(), "ops": report.ops(), "variants": report.variants()}),
        )?;
    } else {
        output::line(format_args!("{device}\n{report}"))?;
    }
    Ok(Outcome::Success)
}
