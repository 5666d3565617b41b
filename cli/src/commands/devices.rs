//! `tensorjack devices`.

use anyhow::Result;
use serde_json::{Value, json};
use tensorjack::backend::{DeviceInfo, DeviceKind};
use tensorjack::{BackendStatus, Device};

use crate::backend::BackendArg;
use crate::outcome::Outcome;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    backend: BackendArg,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    // The list is most wanted when selection fails, so it comes before that error.
    let selected = args.backend.open();
    let info = selected.as_ref().ok().map(Device::info);
    let backends = tensorjack::backends();
    if args.json {
        output::json(&json!({
            "selected": info.map(DeviceInfo::backend),
            "selected_device": info.map(ToString::to_string),
            "backends": backends.iter().map(backend_json).collect::<Vec<_>>(),
        }))?;
    } else {
        for backend in &backends {
            print_backend(backend, info)?;
        }
    }
    selected.map(|_| Outcome::Success)
}

fn backend_json(backend: &BackendStatus) -> Value {
    let device_json = |info: &DeviceInfo| {
        json!({
            "name": info.to_string(),
            "description": info.description(),
            "software": info.kind() == DeviceKind::SoftwareGpu,
            "max_buffer_bytes": Some(info.max_buffer_bytes()).filter(|&bytes| bytes < u64::MAX),
        })
    };
    json!({
        "name": backend.name(),
        "available": backend.devices().is_ok(),
        "reason": backend.devices().err(),
        "devices": backend.devices().unwrap_or_default().iter().map(device_json).collect::<Vec<_>>(),
    })
}

fn print_backend(backend: &BackendStatus, selected: Option<&DeviceInfo>) -> Result<()> {
    let devices = match backend.devices() {
        Ok(devices) => devices,
        Err(reason) => {
            return output::line(format_args!("{:<8} unavailable: {reason}", backend.name()));
        }
    };
    for info in devices {
        let name = info.to_string();
        let remark = if selected.is_some_and(|selected| selected.to_string() == name) {
            " (selected)"
        } else if info.kind() == DeviceKind::SoftwareGpu {
            " (software: used only when asked for by name)"
        } else {
            ""
        };
        output::line(format_args!("{name:<8} {}{remark}", info.description()))?;
    }
    Ok(())
}
