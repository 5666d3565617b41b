//! Comparing a result with what was expected.

use serde::{Deserialize, Serialize};
use tensorjack::DType;

use crate::array::{Array, count, index_of};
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

pub(crate) fn check_spec(actual: &Array, dtype: DType, shape: &[usize]) -> Result<(), String> {
    if actual.dtype == dtype && actual.shape == shape {
        return Ok(());
    }
    Err(format!(
        "is {} {:?}, expected {dtype} {shape:?}",
        actual.dtype, actual.shape
    ))
}

/// The greatest `share(position, actual element)`, or if that is above 1, words on the worst element.
pub(crate) fn compare(
    actual: &Array,
    expected: &Array,
    share: impl Fn(usize, Number) -> f64,
) -> Result<f64, String> {
    check_spec(actual, expected.dtype, &expected.shape)?;
    let mut worst = Worst::default();
    for (position, value) in actual.iter().enumerate() {
        worst.add(position, value, share(position, value));
    }
    worst.verdict(&actual.shape, |position| {
        expected.get(position).cast(expected.dtype)
    })
}

/// The element that uses the greatest share of its bound, and a count of those that are over it.
#[derive(Default)]
pub(crate) struct Worst {
    share: f64,
    element: Option<(usize, Number)>,
    wrong: usize,
    first_wrong: usize,
}

impl Worst {
    pub fn add(&mut self, position: usize, value: Number, share: f64) {
        if share > 1.0 {
            if self.wrong == 0 {
                self.first_wrong = position;
            }
            self.wrong += 1;
        }
        if share > self.share {
            (self.share, self.element) = (share, Some((position, value)));
        }
    }

    pub fn wrong(&self) -> usize {
        self.wrong
    }

    pub fn first_wrong(&self) -> usize {
        self.first_wrong
    }

    /// See [`compare`]. `expected` gives the right element at a position.
    pub fn verdict(
        &self,
        shape: &[usize],
        expected: impl Fn(usize) -> Number,
    ) -> Result<f64, String> {
        let Some((position, value)) = self.element.filter(|_| self.wrong > 0) else {
            return Ok(self.share);
        };
        let ratio = match self.share {
            share @ ..1e6 => format!(" ({share:.2} times the bound)"),
            _ => String::new(),
        };
        Err(format!(
            "at {:?} is {value}, expected {}{ratio}; {} of {} elements are wrong",
            index_of(position, shape),
            expected(position),
            self.wrong,
            count(shape)
        ))
    }
}
