//! Reductions, scans and sorts.

use std::cmp::Ordering;

use tensorjack::DType;

use super::arguments::axis;
use super::arguments::unknown;
use super::bound::{Estimate, Precision, Sum};
use super::elementwise::{compare, extreme};
use super::movement;
use crate::array::{Array, count, for_each_index};
use crate::case::call::reduce::{Call, Reduction};
use crate::number::{Number, wrap};

pub fn apply(call: &Call, args: &[&Array]) -> Result<Vec<Estimate>, String> {
    let result: Estimate = match (call, args) {
        (Call::Reduce(kind, over), [x]) => reduce(*kind, x, &over.dims, over.keepdim),
        (
            Call::Var {
                dims,
                keepdim,
                correction,
            },
            [x],
        ) => var(x, dims, *keepdim, *correction),
        (&Call::Argmax { dim, keepdim }, [x]) => arg_extreme(x, dim, keepdim, Ordering::Greater),
        (&Call::Argmin { dim, keepdim }, [x]) => arg_extreme(x, dim, keepdim, Ordering::Less),
        (&Call::Cumsum { dim }, [x]) => cumsum(x, dim),
        (&Call::Cumprod { dim }, [x]) => cumprod(x, dim),
        (&Call::Sort { dim, descending }, [x]) => {
            return Ok(sort(x, dim, descending).map(Into::into).into());
        }
        (&Call::Topk { k, dim, largest }, [x]) => {
            return Ok(sort(x, dim, largest)
                .map(|sorted| movement::narrow(&sorted, dim, 0, k).into())
                .into());
        }
        _ => return Err(unknown(call, args)),
    };
    Ok(vec![result])
}

/// An array cut into the groups of elements that a reduction over some dims would combine.
pub struct Lanes<'a> {
    x: &'a Array,
    positions: Vec<Vec<usize>>,
    reduced_shape: Vec<usize>,
}

impl<'a> Lanes<'a> {
    pub fn new(x: &'a Array, dims: &[isize], keepdim: bool) -> Self {
        let reduced = |dim| dims.is_empty() || dims.iter().any(|&d| axis(d, x.rank()) == dim);
        let kept: Vec<_> = (0..x.rank()).filter(|&dim| !reduced(dim)).collect();
        let size = |dim| {
            if reduced(dim) {
                keepdim.then_some(1)
            } else {
                Some(x.shape[dim])
            }
        };
        let reduced_shape: Vec<_> = (0..x.rank()).filter_map(size).collect();
        let mut positions = vec![Vec::new(); count(&reduced_shape)];
        for_each_index(&x.shape, |index| {
            let lane = kept
                .iter()
                .fold(0, |lane, &dim| lane * x.shape[dim] + index[dim]);
            positions[lane].push(x.position(index));
        });
        Self {
            x,
            positions,
            reduced_shape,
        }
    }

    fn numbers(&self) -> impl Iterator<Item = Vec<Number>> {
        self.positions
            .iter()
            .map(|lane| lane.iter().map(|&at| self.x.get(at)).collect())
    }

    fn floats(&self) -> impl Iterator<Item = Vec<f64>> {
        self.positions
            .iter()
            .map(|lane| lane.iter().map(|&at| self.x.get(at).float()).collect())
    }

    fn fold_exact(&self, dtype: DType, fold: impl Fn(&[Number]) -> Number) -> Estimate {
        Array::new(
            dtype,
            &self.reduced_shape,
            self.numbers().map(|lane| fold(&lane)),
        )
        .into()
    }

    pub fn fold(&self, fold: impl Fn(&[f64]) -> (f64, f64)) -> Estimate {
        let pairs = self.floats().map(|lane| fold(&lane)).collect();
        Estimate::new(self.x.dtype, &self.reduced_shape, pairs)
    }

    fn map_exact(&self, dtype: DType, map: impl Fn(&[Number]) -> Vec<Number>) -> Array {
        let values = self.put_back(self.numbers().map(|lane| map(&lane)), Number::Int(0));
        Array::new(dtype, &self.x.shape, values)
    }

    /// The running combination of each lane's integers.
    fn scan_wrapping(&self, identity: i64, combine: fn(i64, i64) -> i64) -> Estimate {
        let running = |total: &mut i64, value: &Number| {
            *total = combine(*total, value.int());
            Some(Number::Int(wrap(*total, self.x.dtype)))
        };
        self.map_exact(self.x.dtype, |lane| {
            lane.iter().scan(identity, running).collect()
        })
        .into()
    }

    /// Replaces each lane with as many values and bounds.
    pub fn map(&self, map: impl Fn(&[f64]) -> Vec<(f64, f64)>) -> Estimate {
        let pairs = self.put_back(self.floats().map(|lane| map(&lane)), (0.0, 0.0));
        Estimate::new(self.x.dtype, &self.x.shape, pairs)
    }

    fn put_back<T: Clone>(&self, lanes: impl Iterator<Item = Vec<T>>, blank: T) -> Vec<T> {
        let mut values = vec![blank; self.x.len()];
        for (&position, value) in self.positions.iter().flatten().zip(lanes.flatten()) {
            values[position] = value;
        }
        values
    }
}

pub fn reduce(kind: Reduction, x: &Array, dims: &[isize], keepdim: bool) -> Estimate {
    let (lanes, precision) = (Lanes::new(x, dims, keepdim), Precision::of(x.dtype));
    let wrapping = |identity, combine: fn(i64, i64) -> i64| {
        lanes.fold_exact(x.dtype, |lane| {
            Number::Int(wrap(
                lane.iter().map(|v| v.int()).fold(identity, combine),
                x.dtype,
            ))
        })
    };
    let outermost = |side| {
        lanes.fold_exact(x.dtype, |lane| {
            lane.iter().fold(lane[0], |a, &b| extreme(a, b, side))
        })
    };
    let sum = |lane: &[f64]| Sum::of(lane.iter().copied());
    match kind {
        Reduction::Sum if !x.is_float() => wrapping(0, i64::wrapping_add),
        Reduction::Prod if !x.is_float() => wrapping(1, i64::wrapping_mul),
        Reduction::Sum => lanes.fold(|lane| sum(lane).estimate(precision)),
        Reduction::Mean => lanes.fold(|lane| sum(lane).mean(lane.len(), precision)),
        Reduction::Prod => lanes.fold(|lane| {
            let product: f64 = lane.iter().product();
            (product, 2.0 * precision.gamma(lane.len()) * product.abs())
        }),
        Reduction::Amax => outermost(Ordering::Greater),
        Reduction::Amin => outermost(Ordering::Less),
        Reduction::Any => lanes.fold_exact(DType::Bool, |l| l.iter().any(|v| v.is_true()).into()),
        Reduction::All => lanes.fold_exact(DType::Bool, |l| l.iter().all(|v| v.is_true()).into()),
        Reduction::Logsumexp => lanes.fold(|lane| {
            let softmax = Exponentials::of(lane, precision);
            if softmax.peak.is_infinite() && !lane.iter().any(|value| value.is_nan()) {
                return (softmax.peak, 0.0);
            }
            let (log_total, bound) = softmax.log_total(precision);
            let value = softmax.peak + log_total;
            (value, bound + precision.ulps(2.0, value))
        }),
    }
}

/// The sum of exp(x - peak) over a lane.
pub struct Exponentials {
    pub peak: f64,
    pub total: f64,
    pub relative_error: f64,
}

impl Exponentials {
    pub fn of(lane: &[f64], precision: Precision) -> Self {
        let peak = lane.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total = Sum::of(lane.iter().map(|x| libm::exp(x - peak))).value();
        // One gamma for the sum, and one for the errors of its terms and for rescaling them.
        let relative_error = 2.0 * precision.gamma(lane.len()) + 16.0 * precision.epsilon();
        Self {
            peak,
            total,
            relative_error,
        }
    }

    pub fn log_total(&self, precision: Precision) -> (f64, f64) {
        let value = libm::log(self.total);
        (
            value,
            self.relative_error + precision.ulps(4.0, value.max(1.0)),
        )
    }

    /// The softmax of the element `x`, and its bound.
    pub fn weight(&self, x: f64, precision: Precision) -> (f64, f64) {
        let weight = libm::exp(x - self.peak) / self.total;
        let own_error = (12.0 + 4.0 * (self.peak - x).min(1000.0)) * precision.epsilon();
        (
            weight,
            weight * (self.relative_error + own_error) + precision.underflow(),
        )
    }
}

/// A lane's mean and variance, each with its bound.
pub fn moments(lane: &[f64], correction: usize, precision: Precision) -> [(f64, f64); 2] {
    let (mean, drift) = Sum::of(lane.iter().copied()).mean(lane.len(), precision);
    let squares = Sum::of(lane.iter().map(|x| (x - mean) * (x - mean)));
    let divisor = lane.len().saturating_sub(correction);
    let (variance, bound) = squares.mean(divisor, precision);
    // Each deviation may be taken from a mean that is off by `drift`, as in Welford's method.
    let drifted: f64 = lane
        .iter()
        .map(|x| drift * (2.0 * (x - mean).abs() + drift))
        .sum();
    [(mean, drift), (variance, bound + drifted / divisor as f64)]
}

pub fn var(x: &Array, dims: &[isize], keepdim: bool, correction: usize) -> Estimate {
    Lanes::new(x, dims, keepdim).fold(|lane| moments(lane, correction, Precision::of(x.dtype))[1])
}

/// The first NaN, or else the first of the greatest or least.
pub fn arg_extreme(x: &Array, dim: Option<isize>, keepdim: bool, side: Ordering) -> Estimate {
    Lanes::new(x, dim.as_slice(), keepdim).fold_exact(DType::U32, |lane| {
        let better = |best, i| {
            if compare(lane[i], lane[best]) == Some(side) {
                i
            } else {
                best
            }
        };
        let first_nan = lane.iter().position(|value| value.is_nan());
        Number::Int(first_nan.unwrap_or_else(|| (0..lane.len()).fold(0, better)) as i64)
    })
}

pub fn cumsum(x: &Array, dim: isize) -> Estimate {
    let lanes = Lanes::new(x, &[dim], false);
    if !x.is_float() {
        return lanes.scan_wrapping(0, i64::wrapping_add);
    }
    let running = |sum: &mut Sum, &value: &f64| {
        sum.add(value);
        Some(sum.estimate(Precision::of(x.dtype)))
    };
    lanes.map(|lane| lane.iter().scan(Sum::default(), running).collect())
}

fn cumprod(x: &Array, dim: isize) -> Estimate {
    let lanes = Lanes::new(x, &[dim], false);
    if !x.is_float() {
        return lanes.scan_wrapping(1, i64::wrapping_mul);
    }
    let running = |product: &mut f64, (before, value): (usize, &f64)| {
        *product *= value;
        Some((
            *product,
            2.0 * Precision::of(x.dtype).gamma(before + 1) * product.abs(),
        ))
    };
    lanes.map(|lane| lane.iter().enumerate().scan(1.0, running).collect())
}

/// The values and their indices. The sort is stable, and NaN is the greatest value.
pub fn sort(x: &Array, dim: isize, descending: bool) -> [Array; 2] {
    let order = |lane: &[Number]| {
        let mut order: Vec<_> = (0..lane.len()).collect();
        order.sort_by(|&i, &j| {
            let (a, b) = if descending {
                (lane[j], lane[i])
            } else {
                (lane[i], lane[j])
            };
            compare(a, b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
        });
        order.into_iter()
    };
    let lanes = Lanes::new(x, &[dim], false);
    [
        lanes.map_exact(x.dtype, |lane| order(lane).map(|i| lane[i]).collect()),
        lanes.map_exact(DType::U32, |lane| {
            order(lane).map(|i| Number::Int(i as i64)).collect()
        }),
    ]
}
