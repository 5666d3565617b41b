//! `tensorjack conform`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tensorjack::Device;
use tensorjack_conformance::{Report, Suite};

use crate::outcome::Outcome;
use crate::{backend, destination, output};

#[derive(clap::Args)]
pub struct Args {
    /// The device to check: auto, cpu, wgpu, cuda, rocm or NAME:INDEX [default: every device found]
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
    /// Leave out the cases whose names contain this; may be repeated
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// Add the cases that take minutes and gigabytes: large models, and positions past 31 bits
    #[arg(long)]
    thorough: bool,
    /// Run the random cases of this seed, in place of the fixed ones [default with --seconds: from the clock]
    #[arg(long, value_name = "N", conflicts_with_all = ["list", "thorough"])]
    seed: Option<u64>,
    /// Run random cases for this long on each device [default with --seed: 60]
    #[arg(long, value_name = "N", conflicts_with_all = ["list", "thorough"], value_parser = clap::value_parser!(u64).range(1..))]
    seconds: Option<u64>,
    /// Cases that are expected to fail: on each line, part of their names, a space and the reason
    #[arg(long, value_name = "FILE")]
    known_failures: Option<PathBuf>,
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
        .with_thorough(args.thorough)
        .with_fail_fast(args.fail_fast)
        .with_failure_folder(&args.failures);
    let mut suite = args.skip.iter().fold(suite, Suite::with_skip);
    if let Some(file) = &args.known_failures {
        let list = tensorjack_nn::read_text(file)?;
        suite = suite
            .with_known_failures(&list)
            .with_context(|| file.display().to_string())?;
    }
    let seed = args.seed.or(args.seconds.map(|_| {
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        now.unwrap_or_default().as_secs()
    }));
    let mut names = Vec::new();
    match seed {
        Some(seed) => {
            output::note(format_args!("random cases of --seed {seed}"));
            suite = suite.with_random(seed, Duration::from_secs(args.seconds.unwrap_or(60)));
        }
        None => {
            names = suite.names();
            ensure!(
                !names.is_empty(),
                "{}; --list --thorough prints them all",
                no_case(&args)
            );
        }
    }
    if args.list {
        return output::line(names.join("\n")).map(|()| Outcome::Success);
    }
    // A mistyped folder should not cost a whole run.
    for file in args.html.iter().chain(&args.junit) {
        destination::check(file, &[])?;
    }

    let mut reports = Vec::new();
    for device in devices(args.backend.as_deref())? {
        let style = ProgressStyle::with_template(match seed {
            Some(_) => "{prefix} {elapsed} {pos} {wide_msg}",
            None => "{prefix} {bar:24} {pos}/{len} {wide_msg}",
        })?;
        let progress = ProgressBar::new(names.len() as u64)
            .with_style(style)
            .with_prefix(device.to_string());
        let (backend, mut started) = (device.to_string(), false);
        let suite = suite
            .clone()
            .with_fresh_replay(move |file| replay_in_new_process(&backend, file));
        let report = suite.run_with_progress(&device, &mut |name| {
            started = true;
            progress.set_message(name.to_string());
            progress.inc(1);
        });
        progress.finish_and_clear();
        ensure!(started, no_case(&args));
        if !args.json {
            output::line(format_args!(
                "{}{report}",
                if reports.is_empty() { "" } else { "\n" }
            ))?;
        }
        reports.push(report);
    }
    if args.json {
        output::json(&json!({"version": 1, "seed": seed, "backends": reports}))?;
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

fn no_case(args: &Args) -> String {
    let skipped = if args.skip.is_empty() {
        ""
    } else {
        " and is not skipped"
    };
    format!("no case's name contains `{}`{skipped}", args.filter)
}

fn replay_in_new_process(backend: &str, file: &Path) -> Option<bool> {
    let mut command = Command::new(std::env::current_exe().ok()?);
    let output = command
        .args(["replay", "--backend", backend])
        .arg(file)
        .output();
    match output.ok()?.status.code()? {
        0 => Some(true),
        1 => Some(false),
        _ => None,
    }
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
