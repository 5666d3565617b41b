//! Running a case from a file, and judging it by its own answers.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use tensorjack::{CoreError, Device};

use super::file::write_lines;
use super::run::{Gradients, Stop, attempt};
use super::tiling::tile_position;
use super::{Case, CaseTensor, Script, invariants};
use crate::array::Array;
use crate::compare::{Worst, check_spec};
use crate::{Error, Tolerance};

/// What came of a case, and whether that is what the case expects.
///
/// It serializes as one line of a results file.
#[derive(Clone, Debug, Serialize)]
pub struct Replayed {
    version: u64,
    name: String,
    #[serde(flatten)]
    outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    passed: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fault: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Outputs(BTreeMap<String, CaseTensor>),
    Error(String),
    Unsupported(String),
}

impl Case {
    /// Runs the case on `device`. An error or a panic becomes part of the result.
    ///
    /// Without `gradients`, a case that asks for them ends in an error.
    pub fn replay(&self, device: &Device, gradients: Option<&dyn Gradients>) -> Replayed {
        let case = &self.0;
        let run = attempt(|| {
            let buffers = case.upload(device)?;
            Ok((case.run(&buffers, device, gradients)?, buffers))
        });
        // This also keeps a late failure from being blamed on the next case.
        let settled = attempt(|| device.synchronize());
        let (outcome, verdict) = match run.and_then(|run| settled.map(|()| run)) {
            Ok((outputs, buffers)) => {
                let mut verdict = judge_outputs(case, &outputs);
                if case.contracts && !matches!(verdict, Some(Err(_))) {
                    verdict = Some(
                        invariants::check(case, device, &buffers, &outputs, gradients).map(drop),
                    );
                }
                let tensors = outputs
                    .into_iter()
                    .map(Array::with_plain_nans)
                    .map(CaseTensor::contiguous);
                (
                    Outcome::Outputs(case.outputs.iter().cloned().zip(tensors).collect()),
                    verdict,
                )
            }
            Err(Stop::Error(error @ CoreError::Unsupported { .. })) => {
                (Outcome::Unsupported(error.to_string()), None)
            }
            Err(stop) => (Outcome::Error(stop.to_string()), judge_stop(case, &stop)),
        };
        Replayed {
            version: super::VERSION,
            name: case.name.clone(),
            outcome,
            passed: verdict.as_ref().map(Result::is_ok),
            fault: verdict.and_then(Result::err),
        }
    }
}

fn judge_outputs(case: &Script, outputs: &[Array]) -> Option<Result<(), String>> {
    if case.expect_error.is_some() {
        return Some(Err("expected an error, and got a result".into()));
    }
    let (expect, tolerance) = (case.expect.as_ref()?, case.tolerance.unwrap_or_default());
    Some(
        case.outputs
            .iter()
            .zip(outputs)
            .filter_map(|(name, actual)| Some((name, actual, expect.get(name)?)))
            .try_for_each(|(name, actual, expected)| {
                judge_output(actual, expected, tolerance).map_err(|fault| format!("{name} {fault}"))
            }),
    )
}

fn judge_output(actual: &Array, expected: &CaseTensor, tolerance: Tolerance) -> Result<(), String> {
    let CaseTensor { array, bounds, .. } = expected;
    check_spec(actual, array.dtype, expected.shape())?;
    let in_tile = |position| tile_position(position, &actual.shape, &array.shape);
    let mut worst = Worst::default();
    for (position, value) in actual.iter().enumerate() {
        let at = in_tile(position);
        let bound = bounds.get(at).map_or(0.0, |bound| bound.float());
        worst.add(
            position,
            value,
            tolerance.share(value, array.get(at), bound),
        );
    }
    let verdict = worst.verdict(&actual.shape, |position| array.get(in_tile(position)));
    verdict.map(drop)
}

/// `None` if the case expects nothing. A panic is always a fault.
pub(crate) fn judge_stop(case: &Script, stop: &Stop) -> Option<Result<(), String>> {
    let message = stop.to_string();
    match (stop, &case.expect_error) {
        (Stop::Error(_), Some(words)) => {
            Some(match words.iter().find(|word| !message.contains(*word)) {
                Some(word) => Err(format!("the error does not name `{word}`: {message}")),
                None => Ok(()),
            })
        }
        (Stop::Error(_), None) if case.expect.is_none() && !case.contracts => None,
        _ => Some(Err(message)),
    }
}

impl Replayed {
    /// The result that stands for a line that could not be read as a case.
    pub fn malformed(error: &Error) -> Self {
        let name = match error {
            Error::MalformedCase {
                name: Some(name), ..
            } => name.clone(),
            Error::MalformedCase { line, .. } => format!("line {line}"),
            _ => String::new(),
        };
        Self {
            version: super::VERSION,
            name,
            outcome: Outcome::Error(error.to_string()),
            passed: None,
            fault: None,
        }
    }

    /// Writes a results file, replacing `path` atomically once the last result has come.
    pub fn save_all(
        results: impl IntoIterator<Item = Self>,
        path: impl AsRef<Path>,
    ) -> Result<(), Error> {
        write_lines(path.as_ref(), results)
    }

    /// The case's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the case had answers, and the result agrees with them.
    pub fn passed(&self) -> bool {
        self.passed == Some(true)
    }

    /// How the result differs from the case's answers, if it does.
    pub fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    /// The error that the case ended in, expected or not.
    pub fn error(&self) -> Option<&str> {
        if let Outcome::Error(message) = &self.outcome {
            Some(message)
        } else {
            None
        }
    }

    /// Why the device cannot run the case, if it lacks one of its dtypes.
    pub fn unsupported(&self) -> Option<&str> {
        if let Outcome::Unsupported(message) = &self.outcome {
            Some(message)
        } else {
            None
        }
    }
}
