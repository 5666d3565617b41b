//! Reductions, cut into tasks and rounds.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::{ReduceOp, Reduction};
use tensorjack::{DType, Result, Spec};

use super::copy::untransposed;
use super::fold::{Ring, fold_columns, fold_rows};
use super::{STRIP, TASK, rows_a_task};
use crate::convert::{Wide, with_wide};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::memory::Block;
use crate::parallel;
use crate::simd::Level;

/// The most terms that one running total takes. Longer reductions go in rounds, which keeps them
/// accurate, and gives threads parts that do not depend on how many threads there are.
const TERMS: usize = 128;
/// Running totals along a row of `f32`, at the least: four vectors of four.
const LANES: usize = 16;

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
