//! Combining the rows or the columns of a slice: the inner loops of reductions.

use std::cell::Cell;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use tensorjack::DType;
use tensorjack::op::ReduceOp;

use super::arithmetic::{maximum, minimum};
use super::vector::{self, MAX_LANES};
use crate::convert::Wide;
use crate::simd::{Level, dispatch};

/// A type that can be summed and multiplied without trapping.
pub(crate) trait Ring: Wide {
    /// A type whose running sum stays accurate at any length.
    type Total: Wide + Ring;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn to_total(self) -> Self::Total;
}

macro_rules! ring {
    ($type:ty, $total:ty, $plus:expr, $times:expr) => {
        impl Ring for $type {
            type Total = $total;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            #[inline(always)]
            fn to_total(self) -> $total {
                self.into()
            }
        }
    };
}
ring!(f32, f64, std::ops::Add::add, std::ops::Mul::mul);
ring!(f64, f64, std::ops::Add::add, std::ops::Mul::mul);
ring!(i64, i64, i64::wrapping_add, i64::wrapping_mul);

/// Evaluates `$body` with `$combine` bound to the op's function of two `W`.
macro_rules! with_combiner {
    ($op:expr, $combine:ident => $body:expr) => {
        match $op {
            ReduceOp::Sum => {
                let $combine = W::plus;
                $body
            }
            ReduceOp::Prod => {
                let $combine = W::times;
                $body
            }
            ReduceOp::Max => {
                let $combine = maximum::<W>;
                $body
            }
            ReduceOp::Min => {
                let $combine = minimum::<W>;
                $body
            }
        }
    };
}

/// Evaluates `$body`, vectorized, with `$op` a constant. Compilers do not vectorize these loops
/// over floats well on their own.
macro_rules! for_each_op {
    ($level:expr, $op:ident, $simd:ident => $body:expr) => {
        dispatch!($level, $simd => match $op {
            ReduceOp::Sum => { let $op = ReduceOp::Sum; $body }
            ReduceOp::Prod => { let $op = ReduceOp::Prod; $body }
            ReduceOp::Max => { let $op = ReduceOp::Max; $body }
            ReduceOp::Min => { let $op = ReduceOp::Min; $body }
        })
    };
}

/// As [`combine_lanes`], except that a maximum or a minimum may drop NaN.
#[inline(always)]
fn combine_numbers<S: Simd>(op: ReduceOp, a: S::f32s, b: S::f32s) -> S::f32s {
    match op {
        ReduceOp::Sum => a + b,
        ReduceOp::Prod => a * b,
        ReduceOp::Max => a.max(b),
        ReduceOp::Min => a.min(b),
    }
}

#[inline(always)]
fn combine_lanes<S: Simd>(op: ReduceOp, a: S::f32s, b: S::f32s) -> S::f32s {
    let combined = combine_numbers::<S>(op, a, b);
    match op {
        ReduceOp::Sum | ReduceOp::Prod => combined,
        ReduceOp::Max | ReduceOp::Min => (a.is_nan() | b.is_nan()).select(a + b, combined),
    }
}

#[inline(always)]
fn fold_f32<S: Simd>(simd: S, op: ReduceOp, row: &[f32]) -> f32 {
    let neutral = match op {
        ReduceOp::Sum => -0.0,
        ReduceOp::Prod => 1.0,
        ReduceOp::Max => f32::NEG_INFINITY,
        ReduceOp::Min => f32::INFINITY,
    };
    // Noting NaN on the side keeps the test for it out of the chain of maxima.
    let any_nan = Cell::new(vector::splat(simd, 0.0).is_nan());
    let lanes = vector::fold(
        simd,
        row,
        [neutral; 2],
        #[inline(always)]
        |total, x| {
            any_nan.set(any_nan.get() | x.is_nan());
            combine_numbers::<S>(op, total, x)
        },
        #[inline(always)]
        |a, b| combine_numbers::<S>(op, a, b),
    );
    match op {
        ReduceOp::Sum => lanes.reduce_sum(),
        ReduceOp::Prod => lanes.reduce_product(),
        _ if any_nan.get().any_true() => f32::NAN,
        ReduceOp::Max => lanes.reduce_max(),
        ReduceOp::Min => lanes.reduce_min(),
    }
}

/// Reduces each run of `len` values to one of `out`.
pub(crate) fn fold_rows<W: Ring>(
    level: Level,
    op: ReduceOp,
    values: &[W],
    len: usize,
    out: &mut [W],
) {
    if W::DTYPE == DType::F32 && len >= MAX_LANES {
        let (values, out): (&[f32], &mut [f32]) = (cast_slice(values), cast_slice_mut(out));
        return for_each_op!(level, op, simd => for (out, row) in out.iter_mut().zip(values.chunks(len)) {
            *out = fold_f32(simd, op, row);
        });
    }
    with_combiner!(op, combine => for (out, row) in out.iter_mut().zip(values.chunks(len)) {
        *out = row[1..].iter().fold(row[0], |total, &x| combine(total, x));
    });
}

/// Combines each run of `totals.len()` values into `totals`.
pub(super) fn fold_columns<W: Ring>(level: Level, op: ReduceOp, values: &[W], totals: &mut [W]) {
    let width = totals.len();
    let vectorized = if W::DTYPE == DType::F32 {
        width / MAX_LANES * MAX_LANES
    } else {
        0
    };
    if vectorized > 0 {
        let (values, totals): (&[f32], &mut [f32]) = (
            cast_slice(values),
            cast_slice_mut(&mut totals[..vectorized]),
        );
        for_each_op!(level, op, simd => {
            let done = fold_bands::<_, 8>(simd, op, values, width, totals, 0);
            fold_bands::<_, 1>(simd, op, values, width, totals, done);
        });
        if vectorized == width {
            return;
        }
    }
    with_combiner!(op, combine => for row in values.chunks_exact(width) {
        totals[vectorized..].iter_mut().zip(&row[vectorized..]).for_each(|(total, &x)| *total = combine(*total, x));
    });
}

/// Folds bands of `N` vectors of columns in registers, and gives the first column that is left.
#[inline(always)]
fn fold_bands<S: Simd, const N: usize>(
    simd: S,
    op: ReduceOp,
    values: &[f32],
    width: usize,
    totals: &mut [f32],
    mut start: usize,
) -> usize {
    let lanes = S::f32s::LEN;
    while let Some(totals) = totals.get_mut(start..start + N * lanes) {
        let mut band = [vector::splat(simd, 0.0); N];
        for (total, part) in band.iter_mut().zip(totals.chunks_exact(lanes)) {
            *total = S::f32s::from_slice(simd, part);
        }
        for row in values.chunks_exact(width) {
            for (total, part) in band
                .iter_mut()
                .zip(row[start..][..N * lanes].chunks_exact(lanes))
            {
                *total = combine_lanes::<S>(op, *total, S::f32s::from_slice(simd, part));
            }
        }
        for (total, part) in band.iter().zip(totals.chunks_exact_mut(lanes)) {
            total.store_slice(part);
        }
        start += N * lanes;
    }
    start
}
