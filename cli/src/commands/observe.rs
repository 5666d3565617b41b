//! `tensorjack observe`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tensorjack::observation::{
    Capture, CaptureReport, ObservationRequest, ObservationSelector, ObservationSet,
    ObservationValue, TensorObservationData,
};
use tensorjack::op::Activations;
use tensorjack::{Device, Tensor};
use tensorjack_conformance::ObservationFile;
use tensorjack_nn::Placement;

use crate::backend::BackendArg;
use crate::outcome::Outcome;
use crate::parallel::{ParallelArgs, Rank};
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
    #[command(flatten)]
    parallel: ParallelArgs,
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
    args.parallel
        .launch(&args.backend, false, args.workload.model.threads, |rank| {
            run_on(&args, rank)
        })
}

fn run_on(args: &Args, rank: &Rank) -> Result<Outcome> {
    let (device, out) = (&rank.device, args.out.display());
    let references = references(args, device)?;
    let mut inputs = args.workload.files()?;
    inputs.extend(args.reference.clone());
    if rank.ranks.rank() == 0 {
        destination::check(&args.out, &inputs)?;
    }

    let mut workload = args.workload.load(Activations::Exact, rank)?;
    let capture = Arc::new(capture(args, &workload, &references));
    workload.watch(&capture)?;
    workload.forward()?;

    let mut report = Report::from(capture.take());
    if let Placement::PipelineOverRanks(ranks) = &rank.placement {
        let own = if ranks.rank() == 0 {
            Vec::new()
        } else {
            serde_json::to_vec(&report)?
        };
        let others = ranks.all_gather_bytes(&own)?;
        for other in others.iter().skip(1).filter(|_| ranks.rank() == 0) {
            report.merge(serde_json::from_slice(other)?)?;
        }
    }
    if rank.ranks.rank() > 0 {
        return Ok(Outcome::Success);
    }
    let (saved, over_budget) = (report.observations.len(), &report.over_budget);
    let unmatched: Vec<_> = report.unmatched.iter().map(|it| it.path()).collect();
    for selector in &report.unmatched {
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
    ObservationFile::save(&report.observations, &args.out)?;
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

/// A capture's report, in a form that can go between ranks.
#[derive(Serialize, Deserialize)]
struct Report {
    observations: ObservationSet,
    unmatched: Vec<ObservationSelector>,
    over_budget: Vec<String>,
}

impl From<CaptureReport> for Report {
    fn from(report: CaptureReport) -> Self {
        Self {
            unmatched: report.unmatched().into(),
            over_budget: report.over_budget().into(),
            observations: report.into_observations(),
        }
    }
}

impl Report {
    /// Adds the layers of a pipeline's next stage, before what every stage sees after its layers.
    fn merge(&mut self, next: Self) -> Result<()> {
        let earlier = std::mem::take(&mut self.observations);
        let is_new = |(path, _): &(&str, _)| earlier.get(path).is_none();
        let theirs = || next.observations.iter_in_execution_order();
        let after = theirs()
            .skip_while(|it| !is_new(it))
            .find(|it| !is_new(it))
            .map(|it| it.0);
        let ours = Vec::from_iter(earlier.iter_in_execution_order());
        let (before, after) =
            ours.split_at(ours.iter().take_while(|it| Some(it.0) != after).count());
        for (path, value) in before
            .iter()
            .copied()
            .chain(theirs().filter(is_new))
            .chain(after.iter().copied())
        {
            self.observations.insert(path, value.clone())?;
        }
        self.unmatched.retain(|it| next.unmatched.contains(it));
        self.over_budget.extend(next.over_budget);
        Ok(())
    }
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
