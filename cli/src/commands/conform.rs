//! `tensorjack conform`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tensorjack::Device;
use tensorjack_conformance::{Report, Suite};

use crate::{Outcome, backend, destination, output};

#[derive(clap::Args)]
pub struct Args {
    /// The device to check: auto, cpu, wgpu, cuda or NAME:INDEX [default: every device found]
    #[arg(long, value_name = "BACKEND")]
    backend: Option<String>,
    /// Run only the cases whose names contain this, such as /matmul/ or /bf16/offset/
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true
    )]
    filter: String,
    /// Print the names of the cases, and run none
    #[arg(long, conflicts_with_all = ["json", "html", "junit"])]
    list: bool,
    /// Stop each device's run at its first failure
    #[arg(long)]
    fail_fast: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Write a page with a matrix of op, dtype and device
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Where to save shrunk failures, for `replay`
    #[arg(long, value_name = "DIR", default_value = "conformance-failures")]
    failures: PathBuf,
}

pub fn run(args: Args) -> Result<Outcome> {
    let suite = Suite::new()
        .with_filter(&args.filter)
        .with_fail_fast(args.fail_fast)
        .with_failure_folder(&args.failures);
    let names = suite.names();
    ensure!(
        !names.is_empty(),
        "no case's name contains `{}`; --list prints them all",
        args.filter
    );
    if args.list {
        return output::line(names.join("\n")).map(|()| Outcome::Success);
    }
    // A mistyped folder should not cost a whole run.
    for file in args.html.iter().chain(&args.junit) {
        destination::check(file, &[])?;
    }

    let mut reports = Vec::new();
    for device in devices(args.backend.as_deref())? {
        let style = ProgressStyle::with_template("{prefix} {bar:24} {pos}/{len} {wide_msg}")?;
        let progress = ProgressBar::new(names.len() as u64)
            .with_style(style)
            .with_prefix(device.to_string());
        let report = suite.run_with_progress(&device, &mut |name| {
            progress.set_message(name.to_string());
            progress.inc(1);
        });
        progress.finish_and_clear();
        if !args.json {
            output::line(format_args!(
                "{}{report}",
                if reports.is_empty() { "" } else { "\n" }
            ))?;
        }
        reports.push(report);
    }
    if args.json {
        output::json(&json!({"version": 1, "backends": reports}))?;
    }
    if let Some(file) = &args.html {
        Report::save_html(&reports, file)?;
    }
    if let Some(file) = &args.junit {
        Report::save_junit(&reports, file)?;
    }
    let failed = reports
        .iter()
        .any(|report| report.failures().next().is_some());
    Ok(if failed {
        Outcome::Different
    } else {
        Outcome::Success
    })
}

/// The device that was named, or else every device of every backend.
fn devices(name: Option<&str>) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    if name.is_none() {
        for status in tensorjack::backends() {
            match status.devices() {
                Ok(found) => {
                    for info in found {
                        devices.push(backend::open(Some(&info.to_string()))?);
                    }
                }
                Err(reason) => {
                    output::note(format_args!("{} is not checked: {reason}", status.name()))
                }
            }
        }
    }
    // With nothing found, this fails with the usual advice.
    if devices.is_empty() {
        devices.push(backend::open(name)?);
    }
    Ok(devices)
}
