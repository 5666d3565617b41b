//! The failures that a backend's author knows of.

use super::plan::{self, Plan};
use crate::Error;
use crate::report::{Failure, Verdict};

#[derive(Clone, Debug, Default)]
pub(super) struct KnownFailures(Vec<Known>);

#[derive(Clone, Debug)]
struct Known {
    /// Part of the names of the cases.
    text: String,
    reason: String,
}

impl KnownFailures {
    pub fn parse(list: &str) -> Result<Self, Error> {
        let lines = list
            .lines()
            .map(|line| line.trim_start_matches('\u{feff}').trim());
        let lines = (1..)
            .zip(lines)
            .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let plans = std::cell::LazyCell::new(plan::all);
        let known = lines.map(|(number, line)| {
            let (text, reason) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
            let problem = match plans.iter().any(|plan| plan.name.contains(text)) {
                false if !text.starts_with("random/") => {
                    format!("no case's name contains `{text}`")
                }
                _ if reason.is_empty() => format!("`{text}` needs a reason after it"),
                _ => {
                    let (text, reason) = (text.into(), reason.trim().into());
                    return Ok(Known { text, reason });
                }
            };
            Err(Error::KnownFailures {
                line: number,
                message: problem,
            })
        });
        known.collect::<Result<_, _>>().map(Self)
    }

    /// A listed case that fails is known, and one that passes fails, so that the list stays true.
    pub fn apply(&self, plan: &Plan, verdict: Verdict) -> Verdict {
        let Some(Known { text, reason }) = self.0.iter().find(|it| plan.name.contains(&it.text))
        else {
            return verdict;
        };
        match verdict {
            Verdict::Failed(failure) => Verdict::Known {
                failure,
                reason: reason.clone(),
            },
            // No list can foresee which random cases meet a fault.
            Verdict::Passed { .. } if !plan.name.starts_with("random/") => {
                let message =
                    format!("it passes, and `{text}` lists it as a known failure: {reason}");
                Verdict::Failed(Box::new(Failure::new(&plan.name, &message)))
            }
            other => other,
        }
    }
}
