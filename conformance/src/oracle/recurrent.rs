//! Recurrent layers, with the bound of each step carried through the next.

use std::ops::{Add, Mul};

use super::bound::{Estimate, Precision, Sum};
use crate::array::Array;

#[derive(Clone, Copy)]
struct Bounded {
    value: f64,
    bound: f64,
    precision: Precision,
}

impl Bounded {
    fn of(x: &Array, position: usize) -> Self {
        Self {
            value: x.get(position).float(),
            bound: 0.0,
            precision: Precision::of(x.dtype),
        }
    }

    fn next(self, value: f64, carried: f64, ulps: f64) -> Self {
        Self {
            value,
            bound: carried + self.precision.ulps(ulps, value),
            ..self
        }
    }

    /// An infinite value amplifies nothing.
    fn sigmoid(self) -> Self {
        let amplified = 2.0 * (-self.value).clamp(0.0, 1000.0);
        let carried = (self.bound / 4.0).min(1.0);
        self.next(
            1.0 / (1.0 + libm::exp(-self.value)),
            carried,
            16.0 + amplified,
        )
    }

    fn tanh(self) -> Self {
        self.next(libm::tanh(self.value), self.bound.min(2.0), 16.0)
    }

    fn complement(self) -> Self {
        self.next(1.0 - self.value, self.bound, 1.0)
    }

    /// Adds the products of `values` with exact `weights`, in any order.
    fn plus_products(self, values: &[Self], weights: impl Iterator<Item = f64>) -> Self {
        let (mut sum, mut carried) = (Sum::of([self.value]), self.bound);
        for (x, weight) in values.iter().zip(weights) {
            sum.add(x.value * weight);
            carried += x.bound * weight.abs();
        }
        let (value, rounding) = sum.estimate(self.precision);
        // An infinite sum is exact, and its activation is finite.
        let bound = if value.is_finite() {
            carried + rounding
        } else {
            0.0
        };
        Self {
            value,
            bound,
            ..self
        }
    }
}

impl Add for Bounded {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.next(self.value + other.value, self.bound + other.bound, 1.0)
    }
}

impl Mul for Bounded {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let carried =
            self.value.abs() * other.bound + self.bound * (other.value.abs() + other.bound);
        self.next(self.value * other.value, carried, 1.0)
    }
}

fn all(x: &Array) -> Vec<Bounded> {
    (0..x.len()).map(|at| Bounded::of(x, at)).collect()
}

fn estimate(like: &Array, shape: &[usize], values: &[Bounded]) -> Estimate {
    let pairs = values.iter().map(|it| (it.value, it.bound));
    Estimate::new(like.dtype, shape, pairs.collect())
}

/// Rows are counted through all the steps, so a row's next state is `batch` rows on.
pub fn lstm([x, weight, hidden, cell]: [&Array; 4]) -> [Estimate; 3] {
    let (steps, batch, units) = (x.shape[0], x.shape[1], weight.shape[1]);
    let (mut hiddens, mut cells, mut gates) = (all(hidden), all(cell), all(x));
    for row in 0..steps * batch {
        for unit in 0..units {
            let lines = [0, 1, 2, 3].map(|gate| gate * units + unit);
            let [i, f, g, o] = lines.map(|line| {
                let weights = (0..units).map(|at| weight.get(line * units + at).float());
                gates[row * 4 * units + line].plus_products(&hiddens[row * units..], weights)
            });
            let activated @ [i, f, g, o] = [i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()];
            for (line, gate) in lines.into_iter().zip(activated) {
                gates[row * 4 * units + line] = gate;
            }
            let next = f * cells[row * units + unit] + i * g;
            cells.push(next);
            hiddens.push(o * next.tanh());
        }
    }
    let states = |values| estimate(x, &[1 + steps, batch, units], values);
    [
        states(&hiddens),
        states(&cells),
        estimate(x, &x.shape, &gates),
    ]
}

pub fn lstm_gradients([gates, weight, cells, by_hiddens, by_cells]: [&Array; 5]) -> [Estimate; 3] {
    let (steps, batch, units) = (gates.shape[0], gates.shape[1], weight.shape[1]);
    let (mut by_hiddens, mut by_cells, mut by_x) = (all(by_hiddens), all(by_cells), all(gates));
    for row in (0..steps * batch).rev() {
        let by_x = &mut by_x[row * 4 * units..][..4 * units];
        for unit in 0..units {
            let (before, after) = (row * units + unit, (row + batch) * units + unit);
            let [i, f, g, o] = [0, 1, 2, 3].map(|gate| by_x[gate * units + unit]);
            let (t, by_hidden) = (Bounded::of(cells, after).tanh(), by_hiddens[after]);
            let by_cell = by_cells[after] + by_hidden * o * (t * t).complement();
            by_x[unit] = by_cell * g * i * i.complement();
            by_x[units + unit] = by_cell * Bounded::of(cells, before) * f * f.complement();
            by_x[2 * units + unit] = by_cell * i * (g * g).complement();
            by_x[3 * units + unit] = by_hidden * t * o * o.complement();
            by_cells[before] = by_cells[before] + by_cell * f;
        }
        for (unit, by_hidden) in by_hiddens[row * units..][..units].iter_mut().enumerate() {
            let weights = (0..4 * units).map(|line| weight.get(line * units + unit).float());
            *by_hidden = by_hidden.plus_products(by_x, weights);
        }
    }
    let first = |all: &[Bounded]| estimate(gates, &[batch, units], &all[..batch * units]);
    [
        estimate(gates, &gates.shape, &by_x),
        first(&by_hiddens),
        first(&by_cells),
    ]
}
