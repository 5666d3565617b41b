//! Comparing a result with what was expected.

use serde::{Deserialize, Serialize};

use crate::array::{Array, index_of};
use crate::number::Number;

/// How far a float may be from the expected one: `atol + rtol * |expected|`.
///
/// NaN matches only NaN, an infinity only itself, and an integer or a bool only its equal.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Tolerance {
    rtol: f64,
    atol: f64,
}

impl Tolerance {
    /// A relative and an absolute tolerance.
    pub const fn new(rtol: f64, atol: f64) -> Self {
        Self { rtol, atol }
    }

    pub(crate) fn validate(self) -> Result<(), String> {
        let parts = [("rtol", self.rtol), ("atol", self.atol)];
        match parts
            .iter()
            .find(|(_, value)| !(0.0..f64::INFINITY).contains(value))
        {
            Some((name, value)) => Err(format!(
                "{name} is {value}; expected a finite number that is not negative"
            )),
            None => Ok(()),
        }
    }

    /// The error as a share of what is allowed, which `extra` adds to. Above 1 is a failure.
    pub(crate) fn share(self, actual: Number, expected: Number, extra: f64) -> f64 {
        match (actual, expected) {
            _ if actual == expected || (actual.is_nan() && expected.is_nan()) => 0.0,
            (Number::Float(actual), Number::Float(expected)) => {
                let allowed = self.atol + self.rtol * expected.abs() + extra;
                let share = (actual - expected).abs() / allowed;
                if share >= 0.0 { share } else { f64::INFINITY }
            }
            _ => f64::INFINITY,
        }
    }

    /// See [`compare`].
    pub(crate) fn compare(self, actual: &Array, expected: &Array) -> Result<f64, String> {
        compare(actual, expected, |position, value| {
            self.share(value, expected.get(position), 0.0)
        })
    }
}

/// The greatest `share(position, actual element)`, or if that is above 1, words on the worst element.
pub(crate) fn compare(
    actual: &Array,
    expected: &Array,
    share: impl Fn(usize, Number) -> f64,
) -> Result<f64, String> {
    if (actual.dtype, &actual.shape) != (expected.dtype, &expected.shape) {
        return Err(format!(
            "is {} {:?}, expected {} {:?}",
            actual.dtype, actual.shape, expected.dtype, expected.shape
        ));
    }
    let (mut worst, mut worst_position, mut wrong) = (0.0, 0, 0);
    for (position, value) in actual.iter().enumerate() {
        let share = share(position, value);
        wrong += usize::from(share > 1.0);
        if share > worst {
            (worst, worst_position) = (share, position);
        }
    }
    if wrong == 0 {
        return Ok(worst);
    }
    let ratio = match worst {
        ..1e6 => format!(" ({worst:.2} times the bound)"),
        _ => String::new(),
    };
    Err(format!(
        "at {:?} is {}, expected {}{ratio}; {wrong} of {} elements are wrong",
        index_of(worst_position, &actual.shape),
        actual.get(worst_position),
        expected.get(worst_position).cast(expected.dtype),
        actual.len()
    ))
}
