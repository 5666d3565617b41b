//! Reductions and running sums along one dim.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::Level;
use fearless_simd::prelude::*;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::{ReduceOp, Reduction};
use tensorjack::{DType, Result, Spec};

use super::arithmetic::{maximum, minimum};
use super::copy::untransposed;
use super::vector::{self, MAX_LANES};
use super::{STRIP, TASK, around, rows_a_task};
use crate::backend::Cpu;
use crate::convert::{Wide, with_wide};
use crate::input::{Input, Scratch};
use crate::memory::Block;
use crate::parallel;
use crate::simd::dispatch;

/// The most terms that one running total takes. Longer reductions go in rounds, which keeps them
/// accurate, and gives threads parts that do not depend on how many threads there are.
const TERMS: usize = 128;
/// Running totals along a row of `f32`, at the least: four vectors of four.
const LANES: usize = 16;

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
fn fold_columns<W: Ring>(level: Level, op: ReduceOp, values: &[W], totals: &mut [W]) {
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

/// The primitive that computes `kind`, if `dims` are neighbours and so can be reduced as one.
pub(crate) fn as_primitive(kind: Reduction, dims: &[usize]) -> Option<(ReduceOp, Range<usize>)> {
    let op = match kind {
        Reduction::Sum => ReduceOp::Sum,
        Reduction::Prod => ReduceOp::Prod,
        Reduction::Amax => ReduceOp::Max,
        Reduction::Amin => ReduceOp::Min,
        _ => return None,
    };
    let span = *dims.first()?..dims.last()? + 1;
    (span.len() == dims.len()).then_some((op, span))
}

pub(crate) fn reduce(
    cpu: &Cpu,
    op: ReduceOp,
    x: &Operand,
    dims: Range<usize>,
    output: &Spec,
) -> Result<Buffer> {
    let x = untransposed(cpu, x)?;
    let (level, input, shape) = (cpu.level, Input::new(&x)?, x.shape());
    let [outer, size, inner] = [
        &shape[..dims.start],
        &shape[dims.clone()],
        &shape[dims.end..],
    ]
    .map(|sizes| sizes.iter().product::<usize>());
    let terms = if inner == 1 && x.dtype() != DType::F64 {
        TERMS * LANES
    } else {
        TERMS
    };
    cpu.filled(output.byte_len(), |out| with_wide!(x.dtype(), W => {
        let source: Source<'_, W> = &|start, len, scratch, visit| visit(input.read(level, start, len, scratch));
        if size <= terms && x.dtype() == W::DTYPE {
            return round(level, op, [size, inner], terms, source, cast_slice_mut(out));
        }
        let mut parts = size.div_ceil(terms);
        let mut totals = Block::of::<W>(outer * parts * inner)?;
        round(level, op, [size, inner], terms, source, totals.get_mut())?;
        while parts > 1 {
            let (values, mut fewer) = (totals.get::<W>(), Block::of::<W>(outer * parts.div_ceil(terms) * inner)?);
            round(level, op, [parts, inner], terms, &|start, len, _, visit| visit(&values[start..][..len]), fewer.get_mut())?;
            (totals, parts) = (fewer, parts.div_ceil(terms));
        }
        W::store(level, output.dtype(), totals.get(), out);
        Ok(())
    }))
}

/// Hands `len` values from a row-major position to a visitor.
type Source<'a, W> = &'a (dyn Fn(usize, usize, &mut Scratch, &mut dyn FnMut(&[W])) + Sync);

/// Reduces each `terms` along the middle dim to one, giving `[outer, parts, inner]`.
fn round<W: Ring>(
    level: Level,
    op: ReduceOp,
    [size, inner]: [usize; 2],
    terms: usize,
    source: Source<'_, W>,
    totals: &mut [W],
) -> Result<()> {
    let parts = size.div_ceil(terms);
    // The first element of a part, and its length along the middle dim.
    let part = |index: usize| {
        (
            (index / parts * size + index % parts * terms) * inner,
            terms.min(size - index % parts * terms),
        )
    };
    let task_len = (2 * TASK).div_ceil(size.min(terms));
    if inner == 1 {
        return parallel::chunks(totals, task_len, |scratch, first, out: &mut [W]| {
            if parts == 1 {
                source(first * size, out.len() * size, scratch, &mut |values| {
                    fold_rows(level, op, values, size, out)
                });
                return Ok(());
            }
            for (index, out) in (first..).zip(out.chunks_mut(1)) {
                let (start, len) = part(index);
                source(start, len, scratch, &mut |values| {
                    fold_rows(level, op, values, len, out)
                });
            }
            Ok(())
        });
    }
    let task_len = if inner > 4 * STRIP {
        4 * STRIP
    } else {
        task_len.next_multiple_of(inner)
    };
    parallel::chunks(
        totals,
        task_len,
        |scratch, mut position, mut chunk: &mut [W]| {
            while !chunk.is_empty() {
                let ((start, len), column) = (part(position / inner), position % inner);
                let width = chunk.len().min(inner - column);
                let (out, rest) = chunk.split_at_mut(width);
                source(start + column, width, scratch, &mut |values| {
                    out.copy_from_slice(values)
                });
                // Whole rows follow one another, so several can be read at once.
                let step = if width == inner {
                    rows_a_task(inner)
                } else {
                    1
                };
                for row in (1..len).step_by(step) {
                    let count = step.min(len - row) * width;
                    source(
                        start + row * inner + column,
                        count,
                        scratch,
                        &mut |values| fold_columns(level, op, values, out),
                    );
                }
                (position, chunk) = (position + width, rest);
            }
            Ok(())
        },
    )
}

pub(crate) fn scan(cpu: &Cpu, x: &Operand, dim: usize, output: &Spec) -> Result<Buffer> {
    let x = untransposed(cpu, x)?;
    let input = Input::new(&x)?;
    cpu.filled(
        output.byte_len(),
        |out| with_wide!(x.dtype(), W => scan_as::<W>(cpu.level, &input, dim, out)),
    )
}

fn scan_as<W: Ring>(level: Level, input: &Input<'_>, dim: usize, out: &mut [u8]) -> Result<()> {
    let ([_, size, inner], element) = (around(input.shape(), dim), input.dtype.size());
    let task_len = rows_a_task(size * inner) * size * inner;
    parallel::chunks(
        out,
        task_len * element,
        |[read, sums]: &mut [Scratch; 2], first, chunk| {
            let mut totals = Block::of::<W::Total>(inner)?;
            let totals = totals.get_mut::<W::Total>();
            let (mut row, mut column) = (0, 0);
            for (strip, out) in chunk.chunks_mut(STRIP * element).enumerate() {
                let values = input.read::<W>(
                    level,
                    first / element + strip * STRIP,
                    out.len() / element,
                    read,
                );
                let sums = sums.values(values.len());
                for (sum, x) in sums.iter_mut().zip(values) {
                    *sum = if row == 0 {
                        x.to_total()
                    } else {
                        totals[column].plus(x.to_total())
                    };
                    totals[column] = *sum;
                    column += 1;
                    if column == inner {
                        (row, column) = (if row + 1 == size { 0 } else { row + 1 }, 0);
                    }
                }
                W::Total::store(level, input.dtype, sums, out);
            }
            Ok(())
        },
    )
}
