//! Strided copies, casts and slice writes.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tensorjack::backend::{Buffer, Operand};
use tensorjack::{DType, Layout, Result, Spec};

use super::{STRIP, TASK, around, rows_a_task, vector};
use crate::convert::{Wide, with_bits, with_wide};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::parallel;
use crate::simd::{Level, array, dispatch};
use crate::storage::Storage;
use crate::walk::copy_run;

/// Rows that a transposing copy writes together, so that each cache line it reads is used whole.
const BAND: usize = 32;

/// Runs that end before a hardware prefetcher has caught on, and how far ahead they are asked for.
const SHORT_RUN_BYTES: RangeInclusive<usize> = 64..=1024;
const RUNS_AHEAD: usize = 8;

pub(crate) fn dense(cpu: &Cpu, x: &Operand) -> Result<Buffer> {
    let input = Input::new(x)?;
    cpu.filled(x.layout().numel() * x.dtype().size(), |out| {
        copy_into(cpu.level, &input, out)
    })
}

/// `x` itself if it is contiguous, or else a dense copy.
pub(crate) fn contiguous<'a>(cpu: &Cpu, x: &'a Operand) -> Result<Cow<'a, Operand>> {
    if x.layout().is_contiguous() {
        return Ok(Cow::Borrowed(x));
    }
    Ok(Cow::Owned(Operand::new(
        dense(cpu, x)?,
        Layout::dense(x.shape()),
        x.dtype(),
    )))
}

/// `x` itself if it is contiguous `f32`, or else such a copy.
pub(crate) fn dense_f32<'a>(cpu: &Cpu, x: &'a Operand) -> Result<Cow<'a, Operand>> {
    if x.dtype() == DType::F32 {
        return contiguous(cpu, x);
    }
    let copy = cast(cpu, x, DType::F32)?;
    Ok(Cow::Owned(Operand::new(
        copy,
        Layout::dense(x.shape()),
        DType::F32,
    )))
}

/// `x` in `f32`, with neighbours along its last dim adjacent. Broadcast dims are not copied out.
pub(crate) fn f32_rows<'a>(cpu: &Cpu, x: &'a Operand) -> Result<Cow<'a, Operand>> {
    let adjacent = x
        .layout()
        .dims()
        .next_back()
        .is_none_or(|(size, stride)| size == 1 || stride == 1);
    if adjacent && x.dtype() == DType::F32 {
        return Ok(Cow::Borrowed(x));
    }
    let last = x.shape().len().saturating_sub(1);
    let repeats = |dim: usize| dim < last && x.layout().strides()[dim] == 0;
    let distinct = x
        .layout()
        .dims()
        .enumerate()
        .map(|(dim, (size, stride))| (if repeats(dim) { 1 } else { size }, stride));
    let distinct = Operand::new(
        x.buffer().clone(),
        Layout::strided(distinct, x.layout().offset()),
        x.dtype(),
    );
    let packed = Layout::dense(distinct.shape());
    let dims = x.shape().iter().zip(packed.strides()).enumerate();
    let layout = Layout::strided(
        dims.map(|(dim, (&size, &stride))| (size, if repeats(dim) { 0 } else { stride })),
        0,
    );
    Ok(Cow::Owned(Operand::new(
        cast(cpu, &distinct, DType::F32)?,
        layout,
        DType::F32,
    )))
}

/// Whether reading `input` in row-major order would use one element of each cache line.
pub(crate) fn is_transposed(input: &Input<'_>) -> bool {
    matches!(*input.walk.dims(), [(columns, stride), (rows, 1), ..] if stride > 1 && columns >= 8 && rows >= 8)
}

pub(crate) fn copy_into(level: Level, input: &Input<'_>, out: &mut [u8]) -> Result<()> {
    with_bits!(input.dtype, Bits => copy_as::<Bits>(level, input, cast_slice_mut(out)))
}

fn copy_as<T: Pod + Send + Sync>(level: Level, input: &Input<'_>, out: &mut [T]) -> Result<()> {
    let (from, walk) = (input.all::<T>(), &input.walk);
    if let [(len, 1), (_, apart), ..] = *walk.dims()
        && SHORT_RUN_BYTES.contains(&(len * size_of::<T>()))
        && out.len() > 8 * TASK
    {
        return parallel::chunks(out, 2 * TASK, |(), start, chunk| {
            walk.runs(start, chunk.len(), |done, at, count| {
                let ahead = from.as_ptr().wrapping_add(at + RUNS_AHEAD * apart);
                (0..count * size_of::<T>())
                    .step_by(64)
                    .for_each(|byte| vector::prefetch(ahead.wrapping_byte_add(byte)));
                chunk[done..][..count].copy_from_slice(&from[at..][..count]);
            });
            Ok(())
        });
    }
    if !is_transposed(input) {
        return parallel::chunks(out, 2 * TASK, |(), start, chunk| {
            walk.gather(from, start, chunk);
            Ok(())
        });
    }
    let ((columns, stride), rows) = (walk.dims()[0], walk.dims()[1].0);
    parallel::chunks(
        out,
        rows_a_task(columns).next_multiple_of(BAND) * columns,
        |(), mut start, mut chunk| {
            while !chunk.is_empty() {
                let count = BAND
                    .min(rows - start / columns % rows)
                    .min(chunk.len() / columns);
                let (band, rest) = chunk.split_at_mut(count * columns);
                transpose_band(level, &from[walk.locate(start)..], stride, band, columns);
                (start, chunk) = (start + band.len(), rest);
            }
            Ok(())
        },
    )
}

/// `out[row * columns + column] = from[column * stride + row]`.
fn transpose_band<T: Pod>(level: Level, from: &[T], stride: usize, out: &mut [T], columns: usize) {
    let rows = out.len() / columns;
    let (tiled_rows, tiled_columns) = if size_of::<T>() == 4 {
        (rows / 8 * 8, columns / 8 * 8)
    } else {
        (0, 0)
    };
    if tiled_rows > 0 {
        let (from, out): (&[f32], &mut [f32]) = (cast_slice(from), cast_slice_mut(out));
        dispatch!(level, simd => {
            // Rows a power of two apart evict one another, so each line is written in one go.
            for first in (0..tiled_columns).step_by(16) {
                for column in first + 32..first + 48 {
                    let ahead = from.as_ptr().wrapping_add(column * stride);
                    (0..tiled_rows).step_by(16).for_each(|row| vector::prefetch_far(ahead.wrapping_add(row)));
                }
                for row in (0..tiled_rows).step_by(8) {
                    for column in (first..tiled_columns.min(first + 16)).step_by(8) {
                        let lines = array(#[inline(always)] |line| &from[(column + line) * stride + row..][..8]);
                        vector::transpose(simd, lines, &mut out[row * columns + column..][..7 * columns + 8], columns);
                    }
                }
            }
        });
    }
    let done = if tiled_rows == rows { tiled_columns } else { 0 };
    for first in (done..columns).step_by(BAND) {
        let end = columns.min(first + BAND);
        for (row, out) in out.chunks_exact_mut(columns).enumerate() {
            let first = if row < tiled_rows {
                first.max(tiled_columns)
            } else {
                first
            };
            if first < end {
                copy_run(&from[first * stride + row..], stride, &mut out[first..end]);
            }
        }
    }
}

pub(crate) fn cast(cpu: &Cpu, x: &Operand, dtype: DType) -> Result<Buffer> {
    if dtype == x.dtype() {
        return dense(cpu, x);
    }
    let x = untransposed(cpu, x)?;
    let (input, size) = (Input::new(&x)?, dtype.size());
    cpu.filled(x.layout().numel() * size, |out| {
        parallel::chunks(out, TASK * size, |scratch: &mut Scratch, start, chunk| {
            for (strip, out) in chunk.chunks_mut(STRIP * size).enumerate() {
                let (start, len) = (start / size + strip * STRIP, out.len() / size);
                with_wide!(input.dtype, W => W::store(cpu.level, dtype, input.read(cpu.level, start, len, scratch), out));
            }
            Ok(())
        })
    })
}

/// `x`, copied first if it is large and reading it in row-major order would waste the cache.
pub(crate) fn untransposed<'a>(cpu: &Cpu, x: &'a Operand) -> Result<Cow<'a, Operand>> {
    if x.layout().numel() > 4 * STRIP && is_transposed(&Input::new(x)?) {
        contiguous(cpu, x)
    } else {
        Ok(Cow::Borrowed(x))
    }
}

/// Writes `source` into the dense `out` of `shape`, from `start` along `dim`.
fn place(
    level: Level,
    source: &Operand,
    out: &mut [u8],
    shape: &[usize],
    dim: usize,
    start: usize,
) -> Result<()> {
    let (input, [outer, size, inner]) = (Input::new(source)?, around(shape, dim));
    let (run, element) = (source.shape()[dim] * inner, source.dtype().size());
    if outer == 1 {
        return copy_into(
            level,
            &input,
            &mut out[start * inner * element..][..run * element],
        );
    }
    with_bits!(source.dtype(), Bits => {
        parallel::chunks(cast_slice_mut(out), rows_a_task(run) * size * inner, |(), first, chunk: &mut [Bits]| {
            for (row, out) in (first / (size * inner)..).zip(chunk.chunks_exact_mut(size * inner)) {
                input.walk.gather(input.all(), row * run, &mut out[start * inner..][..run]);
            }
            Ok(())
        })
    })
}

pub(crate) fn write_slice(
    cpu: &Cpu,
    inputs: &mut [Operand],
    dim: usize,
    start: usize,
) -> Result<Buffer> {
    let (x, source) = inputs.split_at_mut(1);
    let (x, source) = (&mut x[0], &source[0]);
    let layout = x.layout().clone();
    if let Some(out) = Storage::reusable(x) {
        place(cpu.level, source, out, layout.shape(), dim, start)?;
        return Ok(x.buffer().clone());
    }
    cpu.filled(layout.numel() * x.dtype().size(), |out| {
        copy_into(cpu.level, &Input::new(x)?, out)?;
        place(cpu.level, source, out, layout.shape(), dim, start)
    })
}

pub(crate) fn cat(cpu: &Cpu, inputs: &[Operand], dim: usize, output: &Spec) -> Result<Buffer> {
    cpu.filled(output.byte_len(), |out| {
        let mut start = 0;
        for part in inputs {
            place(cpu.level, part, out, output.shape(), dim, start)?;
            start += part.shape()[dim];
        }
        Ok(())
    })
}

impl Cpu {
    /// A result that `fill` computes in `f32`, rounded afterwards if `output` is a half type.
    pub(crate) fn filled_as_f32(
        &self,
        output: &Spec,
        fill: impl FnOnce(&mut [f32]) -> Result<()>,
    ) -> Result<Buffer> {
        let wide = self.filled(output.numel() * size_of::<f32>(), |bytes| {
            fill(bytemuck::cast_slice_mut(bytes))
        })?;
        if output.dtype() == DType::F32 {
            return Ok(wide);
        }
        cast(
            self,
            &Operand::new(wide, Layout::dense(output.shape()), DType::F32),
            output.dtype(),
        )
    }
}
