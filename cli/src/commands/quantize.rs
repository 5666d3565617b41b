//! `tensorjack quantize`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;
use tensorjack::DType;
use tensorjack::op::Activations;
use tensorjack::quant::QuantFormat;
use tensorjack_nn::WeightFormat;

use crate::backend::BackendArg;
use crate::model::ModelArgs;
use crate::outcome::Outcome;
use crate::{destination, output};

#[derive(clap::Args)]
pub struct Args {
    /// The GGUF file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    backend: BackendArg,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    let weights = args.model.weights;
    ensure!(
        weights != WeightFormat::Quantized(QuantFormat::Nf4),
        "GGUF has no nf4 type; write q4_0, or pass --weights nf4 when you load the model"
    );
    ensure!(
        args.model.dtype == DType::F32,
        "--dtype is not stored in the file; --weights sets the format that is written"
    );
    let device = args.backend.open()?;
    let files = args.model.fetch()?;
    // A single GGUF file is replaced whole, so it may be its own output.
    let inputs = Some(files.files()).filter(|all| all[..] != [files.path()]);
    destination::check(&args.out, &inputs.unwrap_or_default())?;
    crate::model::set_threads(args.model.threads)?;
    files.save_gguf(&args.out, args.model.options(Activations::Exact), &device)?;

    let (out, bytes) = (args.out.display(), args.out.metadata()?.len());
    if args.json {
        output::json(
            &json!({"out": out.to_string(), "weights": weights.to_string(), "bytes": bytes}),
        )?;
    } else {
        output::line(format_args!(
            "wrote {out} ({weights}, {})",
            indicatif::HumanBytes(bytes)
        ))?;
    }
    Ok(Outcome::Success)
}
