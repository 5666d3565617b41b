//! `tensorjack diff`.

use std::path::PathBuf;

use anyhow::Result;
use tensorjack_conformance::{Diff, ObservationFile};

use crate::outcome::Outcome;
use crate::{destination, output};

#[derive(clap::Args)]
pub struct Args {
    /// The reference: a .json or .safetensors file of observations, or any safetensors file
    expected: PathBuf,
    /// The file to check against it
    actual: PathBuf,
    /// A float may be off by atol + rtol * |expected| [default: 0.002]
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    rtol: Option<f64>,
    /// The absolute tolerance [default: rtol times the size of an ordinary value in the row]
    #[arg(long, value_name = "A", allow_negative_numbers = true)]
    atol: Option<f64>,
    /// Read the prefix FROM as TO, in both files; FROM= drops it; may be repeated
    #[arg(long, value_name = "FROM=TO", value_parser = parse_rename)]
    rename: Vec<(String, String)>,
    /// Write a page that plots the error by layer
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn parse_rename(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(from, _)| !from.is_empty());
    pair.map(|(from, to)| (from.into(), to.into()))
        .ok_or("expected FROM=TO, or FROM= to drop a prefix")
}

pub fn run(args: Args) -> Result<Outcome> {
    let mut diff = Diff::new();
    if let Some(rtol) = args.rtol {
        diff = diff.with_rtol(rtol);
    }
    if let Some(atol) = args.atol {
        diff = diff.with_atol(atol);
    }
    for (from, to) in &args.rename {
        diff = diff.with_rename(from, to);
    }
    let files = [args.expected, args.actual];
    if let Some(html) = &args.html {
        destination::check(html, &files)?;
    }
    let mut expected = ObservationFile::open(&files[0])?;
    let mut actual = ObservationFile::open(&files[1])?;
    let report = diff.compare_files(&mut expected, &mut actual)?;
    if args.json {
        output::json(&report)?;
    } else {
        output::line(&report)?;
    }
    if let Some(html) = &args.html {
        report.save_html(html)?;
    }
    Ok(if report.passed() {
        Outcome::Success
    } else {
        Outcome::Different
    })
}
