//! Reductions and running sums along one dim.

use fearless_simd::Level;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::ReduceOp;
use tensorjack::{Result, Spec};

use super::arithmetic::{maximum, minimum};
use super::copy::untransposed;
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
/// Running totals along a row: enough independent ones to fill the vector units.
const LANES: usize = 32;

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

/// Evaluates `$body`, vectorized, with `$combine` bound to the op's function.
macro_rules! with_combiner {
    ($level:expr, $op:expr, $combine:ident => $body:expr) => {
        dispatch!($level, _ => match $op {
            ReduceOp::Sum => { let $combine = W::plus; $body }
            ReduceOp::Prod => { let $combine = W::times; $body }
            ReduceOp::Max => { let $combine = maximum::<W>; $body }
            ReduceOp::Min => { let $combine = minimum::<W>; $body }
        })
    };
}

#[inline(always)]
fn fold_row<W: Wide>(row: &[W], combine: impl Fn(W, W) -> W) -> W {
    let ([first, groups @ ..], rest) = row.as_chunks::<LANES>() else {
        return row[1..].iter().fold(row[0], |total, &x| combine(total, x));
    };
    let mut totals = *first;
    for group in groups {
        for lane in 0..LANES {
            totals[lane] = combine(totals[lane], group[lane]);
        }
    }
    let mut eight = [W::default(); 8];
    for lane in 0..8 {
        eight[lane] = combine(
            combine(totals[lane], totals[lane + 8]),
            combine(totals[lane + 16], totals[lane + 24]),
        );
    }
    let (groups, rest) = rest.as_chunks::<8>();
    for group in groups {
        for lane in 0..8 {
            eight[lane] = combine(eight[lane], group[lane]);
        }
    }
    let four: [W; 4] = std::array::from_fn(|lane| combine(eight[lane], eight[lane + 4]));
    rest.iter().fold(
        combine(combine(four[0], four[2]), combine(four[1], four[3])),
        |total, &x| combine(total, x),
    )
}

/// Reduces each run of `len` values to one of `out`.
pub(crate) fn fold_rows<W: Ring>(
    level: Level,
    op: ReduceOp,
    values: &[W],
    len: usize,
    out: &mut [W],
) {
    with_combiner!(level, op, combine => {
        for (out, row) in out.iter_mut().zip(values.chunks(len)) {
            *out = fold_row(row, combine);
        }
    });
}

/// Combines each run of `totals.len()` values into `totals`.
fn fold_columns<W: Ring>(level: Level, op: ReduceOp, values: &[W], totals: &mut [W]) {
    with_combiner!(level, op, combine => {
        for row in values.chunks_exact(totals.len()) {
            totals.iter_mut().zip(row).for_each(|(total, &x)| *total = combine(*total, x));
        }
    });
}

pub(crate) fn reduce(
    cpu: &Cpu,
    op: ReduceOp,
    x: &Operand,
    dim: usize,
    output: &Spec,
) -> Result<Buffer> {
    let x = untransposed(cpu, x)?;
    let (level, input, [outer, size, inner]) = (cpu.level, Input::new(&x)?, around(x.shape(), dim));
    let terms = if inner == 1 { TERMS * LANES } else { TERMS };
    with_wide!(x.dtype(), W => {
        let mut parts = size.div_ceil(terms);
        let mut totals = round::<W>(level, op, [outer, size, inner], terms, &|start, len, scratch, visit| {
            visit(input.read(level, start, len, scratch));
        })?;
        while parts > 1 {
            let values = totals.get::<W>();
            totals = round::<W>(level, op, [outer, parts, inner], terms, &|start, len, _, visit| visit(&values[start..][..len]))?;
            parts = parts.div_ceil(terms);
        }
        cpu.filled(output.byte_len(), |out| {
            W::store(level, output.dtype(), totals.get(), out);
            Ok(())
        })
    })
}

/// Hands `len` values from a row-major position to a visitor.
type Source<'a, W> = &'a (dyn Fn(usize, usize, &mut Scratch, &mut dyn FnMut(&[W])) + Sync);

/// Reduces each `terms` along the middle dim to one, giving `[outer, parts, inner]`.
fn round<W: Ring>(
    level: Level,
    op: ReduceOp,
    [outer, size, inner]: [usize; 3],
    terms: usize,
    source: Source<'_, W>,
) -> Result<Block> {
    let parts = size.div_ceil(terms);
    let mut totals = Block::of::<W>(outer * parts * inner)?;
    // The first element of a part, and its length along the middle dim.
    let part = |index: usize| {
        (
            (index / parts * size + index % parts * terms) * inner,
            terms.min(size - index % parts * terms),
        )
    };
    let task_len = (2 * TASK).div_ceil(size.min(terms));
    if inner == 1 {
        parallel::chunks(
            totals.get_mut(),
            task_len,
            |scratch, first, out: &mut [W]| {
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
            },
        )?;
        return Ok(totals);
    }
    let task_len = if inner > 4 * STRIP {
        4 * STRIP
    } else {
        task_len.next_multiple_of(inner)
    };
    parallel::chunks(
        totals.get_mut(),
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
    )?;
    Ok(totals)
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
