//! `tensorjack run`.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tensorjack::Device;
use tensorjack_nn::Module;
use tensorjack_onnx::{Model, Port, Size};

use crate::backend::BackendArg;
use crate::outcome::Outcome;
use crate::{destination, model, onnx, output};

#[derive(clap::Args)]
pub struct Args {
    /// An ONNX file
    #[arg(long, value_name = "FILE")]
    model: PathBuf,
    /// A safetensors file with each input, by name. Without it, the model is described
    #[arg(long, value_name = "FILE")]
    inputs: Option<PathBuf>,
    /// The safetensors file to write the outputs to
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Time this many runs after a warm-up
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroU16>,
    /// Threads for the cpu backend [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    #[command(flatten)]
    backend: BackendArg,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    let device = args.backend.open()?;
    model::set_threads(args.threads)?;
    let model = Model::load(&args.model, &device)?;
    if args.inputs.is_none() && args.out.is_none() && args.repeat.is_none() {
        return describe(&model, &device, args.json).map(|()| Outcome::Success);
    }
    ensure!(
        args.inputs.is_some() || model.inputs().is_empty(),
        "the model has inputs; pass --inputs"
    );
    if let Some(out) = &args.out {
        destination::check(out, &[model.files(), args.inputs.as_slice()].concat())?;
    }
    let inputs = args
        .inputs
        .as_ref()
        .map(|path| onnx::read_inputs(path, &model, &device));
    let inputs = inputs.transpose()?.unwrap_or_default();

    let (mut seconds, mut outputs) = (Vec::new(), onnx::Tensors::new());
    for _ in 0..=args.repeat.map_or(0, NonZeroU16::get) {
        outputs.clear();
        let start = Instant::now();
        outputs = model.run(&inputs)?;
        device.synchronize()?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    let timed = &mut seconds[args.repeat.is_some().into()..];
    timed.sort_by(f64::total_cmp);
    let seconds = (timed[timed.len() / 2] + timed[(timed.len() - 1) / 2]) / 2.0;
    if let Some(out) = &args.out {
        onnx::write_outputs(out, &model, &outputs)?;
    }

    let made = model.outputs().iter().map(|port| {
        (
            port.name(),
            port.element_type(),
            outputs[port.name()].shape(),
        )
    });
    if args.json {
        let made = made
            .map(|(name, kind, shape)| (name, json!({"dtype": kind.to_string(), "shape": shape})));
        output::json(
            &json!({"outputs": BTreeMap::from_iter(made), "backend": device.to_string(), "seconds": seconds}),
        )?;
    } else {
        let lines = made.map(|(name, kind, shape)| format!("{name}: {kind}{shape:?}\n"));
        output::line(format_args!(
            "{}{:.2} ms on {device}",
            String::from_iter(lines),
            seconds * 1e3
        ))?;
    }
    Ok(Outcome::Success)
}

fn declared(ports: &[Port]) -> Value {
    let size = |size: &Size| match size {
        Size::Fixed(size) => json!(size),
        other => json!(other.to_string()),
    };
    let entry = |port: &Port| {
        let shape = port
            .shape()
            .map(|shape| Vec::from_iter(shape.iter().map(size)));
        (
            port.name().to_owned(),
            json!({"dtype": port.element_type().to_string(), "shape": shape}),
        )
    };
    Value::Object(ports.iter().map(entry).collect())
}

fn describe(model: &Model, device: &Device, as_json: bool) -> Result<()> {
    let sizes = model
        .parameters()
        .into_iter()
        .map(|it| it.value().shape().iter().product::<usize>());
    let (weights, opset, operators) = (sizes.sum::<usize>(), model.opset(), model.operators());
    if as_json {
        return output::json(&json!({
            "inputs": declared(model.inputs()),
            "outputs": declared(model.outputs()),
            "opset": opset,
            "parameters": weights,
            "operators": operators,
            "backend": device.to_string(),
        }));
    }
    let lines = |ports: &[Port]| String::from_iter(ports.iter().map(|port| format!("  {port}\n")));
    let counts = Vec::from_iter(
        operators
            .iter()
            .map(|(name, count)| format!("{name} {count}")),
    );
    output::line(format_args!(
        "opset {opset}, with {weights} trainable weights\ninputs\n{}outputs\n{}nodes\n  {}",
        lines(model.inputs()),
        lines(model.outputs()),
        counts.join(", ")
    ))
}
