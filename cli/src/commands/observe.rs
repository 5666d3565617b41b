//! `tensorjack observe`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use tensorjack::observation::{
    Capture, ObservationRequest, ObservationSelector, ObservationValue, TensorObservationData,
};
use tensorjack::op::Activations;
use tensorjack::{Device, Tensor};
use tensorjack_conformance::ObservationFile;

use crate::backend::BackendArg;
use crate::outcome::Outcome;
use crate::workload::{Workload, WorkloadArgs};
use crate::{destination, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workload: WorkloadArgs,
    /// The .json or .safetensors file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Save only the paths under this prefix, such as model.layers.3; may be repeated
    #[arg(long, value_name = "PREFIX")]
    select: Vec<String>,
    /// Save each tensor's min, max, mean and NaN count in place of its values
    #[arg(long)]
    summaries: bool,
    /// Leave out the values that would take the total past this many bytes
    #[arg(long, value_name = "N")]
    max_bytes: Option<usize>,
    /// Go on from the reference's value at this path, so that later layers inherit no error; may be repeated
    #[arg(long, value_name = "PATH", requires = "reference")]
    replace: Vec<String>,
    /// The observation file that --replace takes its values from
    #[arg(long, value_name = "FILE", requires = "replace")]
    reference: Option<PathBuf>,
    #[command(flatten)]
    backend: BackendArg,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    let out = args.out.display();
    let extension = args
        .out
        .extension()
        .unwrap_or_default()
        .to_ascii_lowercase();
    ensure!(
        extension == "json" || extension == "safetensors",
        "--out {out} must end in .json or .safetensors"
    );
    let device = args.backend.open()?;
    let references = references(&args, &device)?;
    let mut inputs = args.workload.files()?;
    inputs.extend(args.reference.clone());
    destination::check(&args.out, &inputs)?;

    let mut workload = args.workload.load(Activations::Exact, &device)?;
    let capture = Arc::new(capture(&args, &workload, &references));
    workload.watch(&capture)?;
    workload.forward()?;

    let report = capture.take();
    let (saved, over_budget) = (report.observations().len(), report.over_budget());
    let unmatched: Vec<_> = report.unmatched().iter().map(|it| it.path()).collect();
    for selector in report.unmatched() {
        match selector {
            ObservationSelector::Prefix(prefix) => {
                tracing::warn!("--select {prefix} matches no path of this model");
            }
            _ => bail!("--replace {} is not a path of this model", selector.path()),
        }
    }
    if let Some(first) = over_budget.first() {
        let count = over_budget.len();
        tracing::warn!("{count} values do not fit --max-bytes; the first is {first}");
    }
    ensure!(saved > 0, "nothing was observed, so {out} was not written");
    ObservationFile::save(report.observations(), &args.out)?;
    if args.json {
        output::json(&json!({
            "saved": saved,
            "unmatched": unmatched,
            "over_budget": over_budget,
            "device": device.to_string(),
        }))?;
    } else {
        output::line(format_args!("saved {saved} values from {device} to {out}"))?;
    }
    Ok(Outcome::Success)
}

fn capture(args: &Args, workload: &Workload, references: &[Tensor]) -> Capture {
    let prefixes = args
        .select
        .iter()
        .flat_map(|prefix| workload.prefixes(prefix));
    let mut request = ObservationRequest::selected(prefixes.map(ObservationSelector::Prefix));
    if args.summaries {
        request = request.with_summaries();
    }
    if let Some(bytes) = args.max_bytes {
        request = request.with_byte_budget(bytes);
    }
    let replaced = args.replace.iter().zip(references);
    replaced.fold(Capture::new(request), |capture, (path, value)| {
        capture.replace(path, value)
    })
}

/// One for each `--replace`.
fn references(args: &Args, device: &Device) -> Result<Vec<Tensor>> {
    let mut references = Vec::new();
    if let Some(name) = &args.reference {
        let mut file = ObservationFile::open(name)?;
        for path in &args.replace {
            let parts = match file.read(path)? {
                ObservationValue::Tensor(tensor) => Some(tensor.into_parts()),
                _ => None,
            };
            let Some((shape, TensorObservationData::F32(values))) = parts else {
                bail!("{}: `{path}` is not a tensor of floats", name.display());
            };
            references.push(Tensor::from_vec(values, shape, device)?);
        }
    }
    Ok(references)
}
