//! `tensorjack shadow`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::json;
use tensorjack::op::Activations;
use tensorjack_conformance::Shadow;

use crate::backend::{self, BackendArg};
use crate::outcome::Outcome;
use crate::parallel::Rank;
use crate::workload::WorkloadArgs;
use crate::{destination, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workload: WorkloadArgs,
    #[command(flatten)]
    backend: BackendArg,
    /// The backend whose results count as right
    #[arg(long, value_name = "BACKEND", default_value = "cpu")]
    against: String,
    /// With a Llama, also decode this many tokens after the prompt
    #[arg(long, value_name = "N", default_value_t = 1)]
    new_tokens: usize,
    /// Where to save the first failing op, for `replay`
    #[arg(long, value_name = "FILE", default_value = "shadow-failure.jsonl")]
    out: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    let (device, reference) = (args.backend.open()?, backend::open(Some(&args.against))?);
    if device == reference {
        tracing::warn!("{device} is checked against itself, which shows only that it repeats");
    }
    destination::check(&args.out, &args.workload.files()?)?;
    let shadow = Arc::new(Shadow::against(&reference));
    // On the device, it also sees the ops that convert the weights.
    let watched = device.with_interceptor(shadow.clone());
    let workload = args
        .workload
        .load(Activations::Exact, &Rank::alone(watched));
    let run = workload.and_then(|workload| workload.infer(args.new_tokens));

    let report = shadow.take();
    let failure = report.first_failure();
    match run {
        Err(error) if failure.is_none() => return Err(error),
        Err(error) => output::note(format_args!("the run stopped: {}", output::explain(&error))),
        Ok(()) => ensure!(report.ops() > 0, "{report}"),
    }
    let saved = failure.map(|failure| failure.case().save(&args.out));
    let case = matches!(saved, Some(Ok(()))).then(|| args.out.to_string_lossy());
    if args.json {
        let mut summary = json!(report);
        summary["backend"] = device.to_string().into();
        summary["against"] = reference.to_string().into();
        summary["case"] = json!(case);
        output::json(&summary)?;
    } else {
        output::line(format_args!("{device} against {reference}\n{report}"))?;
        if let Some(case) = case {
            output::line(format_args!(
                "to run the first again: tensorjack replay {case:?} --backend {device}"
            ))?;
        }
    }
    saved.transpose()?;
    Ok(if report.passed() {
        Outcome::Success
    } else {
        Outcome::Different
    })
}
