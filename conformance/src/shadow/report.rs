//! What a shadow run found.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::Case;

/// What a [`Shadow`](super::Shadow) has seen. It displays as a summary.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ShadowReport {
    pub(super) ops: usize,
    pub(super) failed: usize,
    pub(super) failed_by_op: BTreeMap<String, usize>,
    pub(super) unchecked: usize,
    /// Why the first of the unchecked ops could not be checked.
    pub(super) unchecked_reason: Option<String>,
    pub(super) first_failure: Option<ShadowFailure>,
}

impl ShadowReport {
    /// How many ops were checked.
    pub fn ops(&self) -> usize {
        self.ops
    }

    /// How many of them failed.
    pub fn failed(&self) -> usize {
        self.failed
    }

    /// How many more could not be checked, since the other device could not run them.
    pub fn unchecked(&self) -> usize {
        self.unchecked
    }

    /// Whether an op was checked, and none failed.
    pub fn passed(&self) -> bool {
        self.ops > 0 && self.failed == 0
    }

    /// The first op that failed.
    pub fn first_failure(&self) -> Option<&ShadowFailure> {
        self.first_failure.as_ref()
    }
}

impl fmt::Display for ShadowReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(failure) = &self.first_failure {
            writeln!(f, "first failure: {failure}")?;
        }
        write!(f, "{} ops checked, {} failed", self.ops, self.failed)?;
        for (op, count) in &self.failed_by_op {
            write!(f, "\n  {op}: {count}")?;
        }
        if let Some(reason) = &self.unchecked_reason {
            let count = self.unchecked;
            write!(
                f,
                "\n{count} more could not be checked; the first: {reason}"
            )?;
        }
        Ok(())
    }
}

/// An op on which the two devices disagree.
#[derive(Clone, Debug, Serialize)]
pub struct ShadowFailure {
    pub(super) op: String,
    /// Its place among the ops that were checked, from 1.
    pub(super) number: usize,
    pub(super) inputs: Vec<String>,
    pub(super) message: String,
    #[serde(skip)]
    pub(super) case: Case,
}

impl ShadowFailure {
    /// The op's name. Within an op that the backend leaves to its decomposition, it is the step's.
    pub fn op(&self) -> &str {
        &self.op
    }

    /// The op alone, with its inputs in their layouts and the other device's results as answers.
    pub fn case(&self) -> &Case {
        &self.case
    }
}

impl fmt::Display for ShadowFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (op, inputs) = (&self.op, self.inputs.join(", "));
        write!(f, "op {}, {op}({inputs})\n  {}", self.number, self.message)
    }
}
