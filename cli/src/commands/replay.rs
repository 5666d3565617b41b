//! `tensorjack replay`.

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::Serialize;
use tensorjack::Tensor;
use tensorjack_conformance::{CaseFile, Gradients, Replayed};

use crate::backend::BackendArg;
use crate::outcome::Outcome;
use crate::{destination, output};

#[derive(clap::Args)]
pub struct Args {
    /// A case file: one JSON object a line
    file: PathBuf,
    #[command(flatten)]
    backend: BackendArg,
    /// Write each case's outputs or error to this file, one JSON object a line
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print the counts as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Tally {
    passed: usize,
    failed: usize,
    unsupported: usize,
    /// Cases that ran and have no answers to be judged by.
    unjudged: usize,
    /// Cases that have no answers and ended in an error.
    errors: usize,
    malformed: usize,
}

struct Autodiff;

impl Gradients for Autodiff {
    fn track(&self, name: &str, input: &Tensor) -> tensorjack::Result<Tensor> {
        tensorjack_autodiff::named_variable(name, input)
    }

    fn grad(&self, loss: &Tensor, inputs: &[&Tensor]) -> tensorjack::Result<Vec<Tensor>> {
        tensorjack_autodiff::grad(loss, inputs)
    }

    fn tracked_grad(&self, loss: &Tensor, inputs: &[&Tensor]) -> tensorjack::Result<Vec<Tensor>> {
        tensorjack_autodiff::tracked_grad(loss, inputs)
    }
}

pub fn run(args: Args) -> Result<Outcome> {
    let file = CaseFile::open(&args.file)?;
    if let Some(out) = &args.out {
        destination::check(out, std::slice::from_ref(&args.file))?;
    }
    let device = args.backend.open()?;

    let mut tally = Tally::default();
    let mut printed = Ok(());
    let results = file.cases().map(|case| match case {
        Ok(case) => {
            let result = case.replay(&device, Some(&Autodiff));
            if let Some(line) = tally.count(&result, args.out.is_none()) {
                if args.json {
                    output::note(line);
                } else if printed.is_ok() {
                    printed = output::line(line);
                }
            }
            result
        }
        Err(error) => {
            const SHOWN: usize = 10;
            tally.malformed += 1;
            if tally.malformed <= SHOWN {
                output::note(&error);
            }
            Replayed::malformed(&error)
        }
    });
    match &args.out {
        Some(out) => Replayed::save_all(results, out)?,
        None => results.for_each(drop),
    }
    printed?;

    let Tally {
        passed,
        failed,
        unsupported,
        unjudged,
        errors,
        malformed,
    } = tally;
    if args.json {
        output::json(&tally)?;
    } else {
        output::line(format_args!(
            "{device}: {passed} passed, {failed} failed, {unsupported} unsupported; \
             with no answers to check, {unjudged} ran and {errors} gave an error"
        ))?;
    }
    match malformed {
        0 if failed == 0 => Ok(Outcome::Success),
        0 => Ok(Outcome::Different),
        1 => bail!("1 line of {} is not a case", args.file.display()),
        _ => bail!("{malformed} lines of {} are not cases", args.file.display()),
    }
}

impl Tally {
    /// Counts a result, and gives what there is to say about it.
    fn count<'a>(
        &mut self,
        result: &'a Replayed,
        show_outputs: bool,
    ) -> Option<Box<dyn Display + 'a>> {
        let name = result.name();
        let (count, line) = if result.passed() {
            (&mut self.passed, None)
        } else if let Some(fault) = result.fault() {
            (&mut self.failed, Some(format!("FAIL {name}: {fault}")))
        } else if let Some(reason) = result.unsupported() {
            (
                &mut self.unsupported,
                Some(format!("UNSUPPORTED {name}: {reason}")),
            )
        } else if let Some(error) = result.error() {
            (&mut self.errors, Some(format!("ERROR {name}: {error}")))
        } else {
            self.unjudged += 1;
            return show_outputs.then(|| Box::new(output::Json(result)) as _);
        };
        *count += 1;
        line.map(|line| Box::new(line) as _)
    }
}
