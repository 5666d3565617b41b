//! Cases: inputs, steps and what they should give, as lines of JSON.

pub(crate) mod call;
pub(crate) mod dry_run;
pub(crate) mod file;
mod guards;
pub(crate) mod invariants;
pub(crate) mod replay;
pub(crate) mod run;
mod tensor;
#[cfg(test)]
mod tests;
pub(crate) mod tiling;
pub(crate) mod wrapper;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tensorjack::op::Op;

use self::call::Call;
pub(crate) use self::tensor::{CaseTensor, MAX_ELEMENTS, row_major_strides};
use crate::Tolerance;

const VERSION: u64 = 1;

/// One line of a case file: some inputs, the ops to run on them, and perhaps the answers.
#[derive(Clone, Debug)]
pub struct Case(pub(crate) Script);

/// A case's contents. Only [`Script::validate`] vouches for them.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(expecting = "a case, which is a JSON object")]
pub(crate) struct Script {
    version: u64,
    pub name: String,
    #[serde(default)]
    pub inputs: BTreeMap<String, CaseTensor>,
    pub steps: Vec<Step>,
    pub outputs: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expect: Option<BTreeMap<String, CaseTensor>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tolerance: Option<Tolerance>,
    /// Words that the error must contain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expect_error: Option<Vec<String>>,
    /// Whether to check also that inputs stay unchanged and that results repeat.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub contracts: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Step {
    pub op: String,
    #[serde(default)]
    pub args: Vec<String>,
    pub out: Vec<String>,
    #[serde(flatten)]
    pub attributes: Map<String, Value>,
}

impl Case {
    /// The case's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }
}

impl Script {
    pub fn named(name: &str) -> Self {
        Self {
            version: VERSION,
            name: name.into(),
            inputs: BTreeMap::new(),
            steps: Vec::new(),
            outputs: Vec::new(),
            expect: None,
            tolerance: None,
            expect_error: None,
            contracts: false,
        }
    }

    pub fn is_tiled(&self) -> bool {
        self.inputs.values().any(CaseTensor::is_tiled)
    }

    /// Checks all that can be checked without running anything.
    fn validate(&self) -> Result<(), String> {
        let mut known: BTreeSet<_> = self.inputs.keys().collect();
        for step in &self.steps {
            step.call()?;
            if let Some(name) = step.args.iter().find(|name| !known.contains(name)) {
                return Err(format!(
                    "{}: no input or earlier step gives `{name}`",
                    step.op
                ));
            }
            known.extend(&step.out);
        }
        if let Some(name) = self.outputs.iter().find(|name| !known.contains(name)) {
            return Err(format!("no input or step gives the output `{name}`"));
        }
        self.tolerance.unwrap_or_default().validate()?;
        match (&self.expect, &self.expect_error) {
            (Some(_), Some(_)) => {
                return Err("a case takes `expect` or `expect_error`, not both".into());
            }
            (Some(expect), None) if expect.is_empty() => {
                return Err("`expect` is empty, so any result would pass".into());
            }
            _ => {}
        }
        let mut expected = self.expect.iter().flat_map(BTreeMap::keys);
        match expected.find(|name| !self.outputs.contains(name)) {
            Some(name) => Err(format!(
                "`{name}` is expected, and is not among the outputs"
            )),
            None => Ok(()),
        }
    }
}

impl Step {
    /// The attributes of an `apply` step, which runs `op`.
    pub fn applying(op: &Op) -> Map<String, Value> {
        Map::from_iter([("spec".into(), serde_json::json!(op))])
    }

    pub fn call(&self) -> Result<Call, String> {
        Call::parse(&self.op, &self.attributes)
    }
}
