//! Recurrent cells, with the bound of each step carried through the next.

use std::ops::{Add, Mul};

use super::bound::{Estimate, Precision};
use crate::array::Array;

#[derive(Clone, Copy)]
struct Bounded {
    value: f64,
    bound: f64,
    precision: Precision,
}

impl Bounded {
    fn of(x: &Array, index: [usize; 2]) -> Self {
        Self {
            value: x.at(&index).float(),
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

    /// Of an exact value. An infinite one amplifies nothing.
    fn sigmoid(self) -> Self {
        let amplified = 2.0 * (-self.value).clamp(0.0, 1000.0);
        self.next(1.0 / (1.0 + libm::exp(-self.value)), 0.0, 16.0 + amplified)
    }

    fn tanh(self) -> Self {
        self.next(libm::tanh(self.value), self.bound, 16.0)
    }

    fn complement(self) -> Self {
        self.next(1.0 - self.value, self.bound, 1.0)
    }

    fn pair(self) -> (f64, f64) {
        (self.value, self.bound)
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

/// One unit's activated gates, and its next cell state.
fn advance(gates: &Array, cell: &Array, [row, unit]: [usize; 2]) -> ([Bounded; 4], Bounded) {
    let [i, f, g, o] =
        [0, 1, 2, 3].map(|gate| Bounded::of(gates, [row, gate * cell.shape[1] + unit]));
    let [i, f, g, o] = [i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()];
    ([i, f, g, o], f * Bounded::of(cell, [row, unit]) + i * g)
}

pub fn lstm_cell(gates: &Array, cell: &Array) -> [Estimate; 2] {
    [0, 1].map(|state| {
        Estimate::from_fn(cell.dtype, &cell.shape, |at| {
            let ([.., o], next) = advance(gates, cell, [at[0], at[1]]);
            [o * next.tanh(), next][state].pair()
        })
    })
}

pub fn lstm_cell_gradients([gates, cell, by_hidden, by_cell]: [&Array; 4]) -> [Estimate; 2] {
    // Of each gate, and then of the cell state.
    let gradients = |unit| {
        let ([i, f, g, o], next) = advance(gates, cell, unit);
        let (t, by_hidden) = (next.tanh(), Bounded::of(by_hidden, unit));
        let by_next = Bounded::of(by_cell, unit) + by_hidden * o * (t * t).complement();
        [
            by_next * g * i * i.complement(),
            by_next * Bounded::of(cell, unit) * f * f.complement(),
            by_next * i * (g * g).complement(),
            by_hidden * t * o * o.complement(),
            by_next * f,
        ]
    };
    let hidden = cell.shape[1];
    [
        Estimate::from_fn(by_hidden.dtype, &gates.shape, |at| {
            gradients([at[0], at[1] % hidden])[at[1] / hidden].pair()
        }),
        Estimate::from_fn(by_hidden.dtype, &cell.shape, |at| {
            gradients([at[0], at[1]])[4].pair()
        }),
    ]
}
