//! Exact results with the error that a backend may add to them.

use tensorjack::DType;

use crate::array::{Array, for_each_index};
use crate::number::{FloatFormat, Number};

/// What an op should give. A backend is right if each of its elements is the rounding, to the
/// dtype, of some real number within the bound of the exact value.
#[derive(Clone, Debug)]
pub(crate) struct Estimate {
    /// Not yet rounded to its dtype.
    pub exact: Array,
    /// One for each element, or none if all are zero.
    bounds: Vec<f64>,
}

impl Estimate {
    /// `element` gives an exact value and its bound.
    pub fn from_fn(
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(&[usize]) -> (f64, f64),
    ) -> Self {
        let mut pairs = Vec::new();
        for_each_index(shape, |index| pairs.push(element(index)));
        Self::new(dtype, shape, pairs)
    }

    pub fn new(dtype: DType, shape: &[usize], pairs: Vec<(f64, f64)>) -> Self {
        let exact = Array::new(dtype, shape, pairs.iter().map(|pair| Number::Float(pair.0)));
        // An infinite intermediate, as in 1 / inf, must not excuse every answer.
        let finite = |&(value, bound): &(f64, f64)| {
            if value.is_finite() && bound.is_finite() {
                bound
            } else {
                0.0
            }
        };
        Self {
            exact,
            bounds: pairs.iter().map(finite).collect(),
        }
    }

    pub fn bound(&self, position: usize) -> f64 {
        self.bounds.get(position).copied().unwrap_or(0.0)
    }

    /// The nearest values that the dtype holds.
    pub fn rounded(&self) -> Array {
        self.exact.cast(self.exact.dtype)
    }

    /// The least and the greatest values that a backend may give.
    pub fn ends(&self) -> [Array; 2] {
        let dtype = self.exact.dtype;
        [-1.0, 1.0].map(|side| {
            let values = self
                .exact
                .iter()
                .enumerate()
                .map(|(position, value)| match value {
                    Number::Float(exact) => {
                        Number::Float(exact + side * self.bound(position)).cast(dtype)
                    }
                    whole => whole,
                });
            Array::new(dtype, &self.exact.shape, values)
        })
    }

    /// The [`ends`](Self::ends), unless the value is known exactly.
    pub fn range(&self) -> Option<[Array; 2]> {
        (!self.bounds.is_empty()).then(|| self.ends())
    }

    /// Adds `extra(position, exact value)` to each bound.
    pub fn widened(self, extra: impl Fn(usize, f64) -> f64) -> Self {
        let values = self.exact.iter().map(Number::float).enumerate();
        let pairs =
            values.map(|(position, value)| (value, self.bound(position) + extra(position, value)));
        Self::new(self.exact.dtype, &self.exact.shape, pairs.collect())
    }

    /// Widens the bounds to take in whatever `other` allows.
    pub fn cover(&mut self, other: &Self) {
        if !self.exact.is_float() {
            return;
        }
        self.bounds.resize(self.exact.len(), 0.0);
        for (position, bound) in self.bounds.iter_mut().enumerate() {
            let shift = self.exact.get(position).float() - other.exact.get(position).float();
            if shift.is_finite() {
                *bound = bound.max(shift.abs() + other.bound(position));
            }
        }
    }

    /// How much of its bound the element `actual` uses, beyond the rounding to its dtype.
    /// Above 1 is a failure.
    pub fn share(&self, position: usize, actual: Number) -> f64 {
        let verdict = |right| if right { 0.0 } else { f64::INFINITY };
        let Some(format) = FloatFormat::of(self.exact.dtype) else {
            return verdict(actual == self.exact.get(position));
        };
        let (exact, actual) = (self.exact.get(position).float(), actual.float());
        if actual == format.round(exact) {
            return 0.0;
        }
        if !exact.is_finite() || actual.is_nan() {
            return verdict(exact.is_nan() && actual.is_nan());
        }
        let bound = self.bound(position);
        let tiny = Precision::of(self.exact.dtype).0.min_normal();
        if actual == 0.0 && exact.abs() < tiny + bound {
            return 0.0;
        }
        let (low, high) = (format.round(exact - bound), format.round(exact + bound));
        let distance = (actual.clamp(-format.max(), format.max()) - exact).abs();
        let excess = distance - format.ulp(actual.abs().min(format.max())) / 2.0;
        match (low..=high).contains(&actual) {
            true => (excess / bound).clamp(0.0, 1.0),
            false if bound == 0.0 || actual.is_infinite() => f64::INFINITY,
            false => (excess / bound).max(1.0f64.next_up()),
        }
    }
}

impl From<Array> for Estimate {
    fn from(exact: Array) -> Self {
        Self {
            exact,
            bounds: Vec::new(),
        }
    }
}

/// The arithmetic in which a dtype is computed: f64 for f64, and f32 for the rest.
#[derive(Clone, Copy)]
pub(crate) struct Precision(FloatFormat);

impl Precision {
    pub fn of(dtype: DType) -> Self {
        Self(if dtype == DType::F64 {
            FloatFormat::F64
        } else {
            FloatFormat::F32
        })
    }

    pub fn epsilon(self) -> f64 {
        self.0.epsilon()
    }

    /// `count` units in the last place of `value`.
    pub fn ulps(self, count: f64, value: f64) -> f64 {
        count * self.0.ulp(value) + self.underflow()
    }

    /// The relative error allowed in a sum of `terms` terms. Rounding errors add up like a random
    /// walk, so this is about eight standard deviations for a plain loop, and more for a tree.
    pub fn gamma(self, terms: usize) -> f64 {
        (4.0 + (terms as f64).sqrt()) * self.epsilon()
    }

    /// What flushing a subnormal intermediate to zero can cost.
    pub fn underflow(self) -> f64 {
        1024.0 * self.0.min_normal()
    }
}

/// A compensated sum, so that the oracle's own error is negligible for f64 too.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sum {
    rounded: f64,
    lost: f64,
    /// The sum of the terms' absolute values.
    pub magnitude: f64,
    pub terms: usize,
}

impl Sum {
    pub fn of(terms: impl IntoIterator<Item = f64>) -> Self {
        let mut sum = Self::default();
        terms.into_iter().for_each(|term| sum.add(term));
        sum
    }

    pub fn add(&mut self, term: f64) {
        let next = self.rounded + term;
        self.lost += if self.rounded.abs() >= term.abs() {
            (self.rounded - next) + term
        } else {
            (term - next) + self.rounded
        };
        self.rounded = next;
        self.magnitude += term.abs();
        self.terms += 1;
    }

    pub fn value(&self) -> f64 {
        if self.rounded.is_finite() {
            self.rounded + self.lost
        } else {
            self.rounded
        }
    }

    /// The sum and its bound.
    pub fn estimate(&self, precision: Precision) -> (f64, f64) {
        (self.value(), precision.gamma(self.terms) * self.magnitude)
    }

    /// The sum over `divisor`, and its bound.
    pub fn mean(&self, divisor: usize, precision: Precision) -> (f64, f64) {
        let (sum, bound) = self.estimate(precision);
        let mean = sum / divisor as f64;
        (mean, bound / divisor as f64 + precision.ulps(4.0, mean))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(dtype: DType, exact: f64, bound: f64, actual: f64) -> f64 {
        Estimate::new(dtype, &[], vec![(exact, bound)]).share(0, Number::Float(actual))
    }

    #[test]
    fn no_bound_allows_only_the_nearest_value() {
        assert_eq!(share(DType::F16, 2049.0, 0.0, 2048.0), 0.0);
        assert!(share(DType::F16, 2049.0, 0.0, 2050.0) > 1.0);
        assert_eq!(share(DType::F16, 70000.0, 0.0, f64::INFINITY), 0.0);
        assert!(share(DType::F16, 70000.0, 0.0, 65504.0) > 1.0);
    }

    #[test]
    fn the_share_leaves_out_the_last_rounding() {
        assert_eq!(share(DType::F16, 2048.5, 2.0, 2050.0), 0.25);
        assert_eq!(share(DType::F16, 2048.5, 2.0, 2054.0), 2.25);
    }

    #[test]
    fn no_bound_excuses_a_nan_or_the_loss_of_one() {
        assert!(share(DType::F32, 1.0, 1e30, f64::NAN) > 1.0);
        assert!(share(DType::F32, f64::NAN, 1e30, 1.0) > 1.0);
        assert!(share(DType::F32, 0.0, f64::INFINITY, 1.0) > 1.0);
        assert_eq!(share(DType::F32, f64::NAN, 0.0, f64::NAN), 0.0);
    }

    #[test]
    fn only_what_is_subnormal_in_the_accumulator_may_be_flushed() {
        assert_eq!(share(DType::F32, 1e-40, 0.0, 0.0), 0.0);
        assert!(share(DType::F16, 1e-6, 0.0, 0.0) > 1.0);
    }
}
