//! A step as a file spells it, and the defaults that several ops share.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tensorjack::{CoreError, Tensor};

/// The keys of a step that are for people.
const REMARKS: [&str; 2] = ["comment", "note"];

pub(super) struct Spelled<'a> {
    op: &'a str,
    /// The attributes under the op's name, which is how serde spells a variant.
    tagged: Value,
}

impl<'a> Spelled<'a> {
    pub fn new(op: &'a str, attributes: &Map<String, Value>) -> Self {
        let attributes: Value = attributes
            .iter()
            .filter(|(key, value)| !value.is_null() && !REMARKS.contains(&key.as_str()))
            .map(|(key, value)| (key, value.clone()))
            .collect();
        let tagged = Value::from_iter([(op, attributes)]);
        Self { op, tagged }
    }

    /// The variant of `T` that has the op's name and no fields, if there is one.
    pub fn name<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(Value::from(self.op)).ok()
    }

    pub fn attributes<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        T::deserialize(&self.tagged[self.op])
    }

    /// The variant of `T` that has the op's name, if there is one, with the attributes as its fields.
    pub fn variant<T: DeserializeOwned>(&self) -> Option<serde_json::Result<T>> {
        let unknown = || format!("unknown variant `{}`", self.op);
        match T::deserialize(&self.tagged) {
            Err(error) if error.to_string().starts_with(&unknown()) => None,
            parsed => Some(parsed),
        }
    }
}

/// The attributes of an op that has none.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Nothing {}

pub(super) fn wrong_count(op: &str, args: &[&Tensor]) -> CoreError {
    CoreError::invalid_argument(op, format!("cannot take {} arguments", args.len()))
}

pub(super) fn one() -> usize {
    1
}

pub(super) fn unit() -> f64 {
    1.0
}

pub(super) fn last() -> isize {
    -1
}

pub(super) fn yes() -> bool {
    true
}

pub(super) fn usual_eps() -> f64 {
    1e-5
}
