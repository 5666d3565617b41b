//! Elementwise ops: operands of any layout and dtype, fed strip by strip to a function on slices.

use bytemuck::{cast_slice, cast_slice_mut};
use smallvec::{SmallVec, smallvec};
use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::{BinaryOp, CompareOp, ElementwiseOp, UnaryOp};
use tensorjack::{DType, Result, Scalar, Spec};

use super::arithmetic::{self, Arithmetic, maximum, minimum, vectorized};
use super::copy::untransposed;
use super::vector::splat;
use super::{STRIP, TASK, math, task_len};
use crate::convert::{Wide, each, with_bits, with_wide};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::parallel;
use crate::simd::{Level, dispatch};
use crate::storage::Storage;

/// Computes a strip of the result from the same strip of the first operand and of the second, if any.
type Function<'a, W> = &'a (dyn Fn(&[W], &[W], &mut [W]) + Sync);

/// The shortest repeated row that is worth a call of the function for each repeat.
const LEAST_ROW: usize = 64;

/// Calls `work(scratch, start, len, out)` on each strip of `out`, which holds `dtype`.
#[inline]
fn strips(
    out: &mut [u8],
    dtype: DType,
    work: impl Fn(&mut [Scratch; 3], usize, usize, &mut [u8]) + Sync,
) -> Result<()> {
    let shift = dtype.size().ilog2();
    parallel::chunks(out, TASK << shift, |scratch, start, chunk| {
        for (strip, out) in chunk.chunks_mut(STRIP << shift).enumerate() {
            work(
                scratch,
                (start >> shift) + strip * STRIP,
                out.len() >> shift,
                out,
            );
        }
        Ok(())
    })
}

/// Maps one or two operands of the result's dtype, in the first one's buffer if that is free.
#[inline]
fn map<W: Wide>(
    cpu: &Cpu,
    inputs: &mut [Operand],
    output: &Spec,
    function: Function<'_, W>,
) -> Result<Buffer> {
    if inputs[0].buffer().is_shared()
        && let Some(a) = Storage::repeated_part(&inputs[0])
        && let Some(b) = inputs.get(1).map_or(Some(a), Storage::repeated_part)
        && a.len() == inputs[0].layout().numel()
        && (b.len() == a.len() || b.len() >= LEAST_ROW)
    {
        return cpu.filled(size_of_val(a), |out| {
            map_slices(a, b, cast_slice_mut(out), function)
        });
    }
    map_strips(cpu, inputs, output, function)
}

/// Maps operands that need no gathering or widening. `b` repeats to the length of `a`.
#[inline]
fn map_slices<W: Wide>(a: &[W], b: &[W], out: &mut [W], function: Function<'_, W>) -> Result<()> {
    if b.len() == a.len() && a.len() <= TASK {
        function(a, b, out);
        return Ok(());
    }
    parallel::chunks(out, task_len(a.len()), |(), mut start, mut chunk| {
        let mut column = start % b.len();
        while !chunk.is_empty() {
            let len = chunk.len().min(b.len() - column);
            let (out, rest) = chunk.split_at_mut(len);
            function(&a[start..][..len], &b[column..][..len], out);
            (start, column, chunk) = (start + len, 0, rest);
        }
        Ok(())
    })
}

fn map_strips<W: Wide>(
    cpu: &Cpu,
    inputs: &mut [Operand],
    output: &Spec,
    function: Function<'_, W>,
) -> Result<Buffer> {
    let (level, dtype, (first, second)) = (cpu.level, output.dtype(), inputs.split_at_mut(1));
    let second = second
        .first()
        .map(|operand| untransposed(cpu, operand))
        .transpose()?;
    let second = second.as_deref().map(Input::new).transpose()?;
    let fill = |first: Option<&Input<'_>>, out: &mut [u8]| {
        strips(out, dtype, |[left, right, result], start, len, out| {
            let a = match first {
                Some(first) => first.read(level, start, len, left),
                None => {
                    W::load(level, dtype, out, left.values(len));
                    left.values(len)
                }
            };
            let b = second
                .as_ref()
                .map_or(&[][..], |second| second.read(level, start, len, right));
            result.write(level, dtype, out, |out| function(a, b, out));
        })
    };
    if let Some(out) = Storage::reusable(&mut first[0]) {
        fill(None, out)?;
        return Ok(first[0].buffer().clone());
    }
    let first = untransposed(cpu, &first[0])?;
    let first = Input::new(&first)?;
    cpu.filled(output.byte_len(), |out| fill(Some(&first), out))
}

pub(crate) fn unary(
    cpu: &Cpu,
    op: UnaryOp,
    inputs: &mut [Operand],
    output: &Spec,
) -> Result<Buffer> {
    with_wide!(output.dtype(), W => map(cpu, inputs, output, &|x, _, out| W::unary(cpu.level, op, x, out)))
}

pub(crate) fn binary(
    cpu: &Cpu,
    op: BinaryOp,
    inputs: &mut [Operand],
    output: &Spec,
) -> Result<Buffer> {
    with_wide!(output.dtype(), W => map(cpu, inputs, output, &|a, b, out| W::binary(cpu.level, op, a, b, out)))
}

pub(crate) fn with_scalar(
    cpu: &Cpu,
    op: BinaryOp,
    value: Scalar,
    reversed: bool,
    inputs: &mut [Operand],
    output: &Spec,
) -> Result<Buffer> {
    let value = if output.dtype() == DType::Bool {
        Scalar::Bool(value.to_f64() != 0.0)
    } else {
        value
    };
    let squares = op == BinaryOp::Pow && !reversed && value.to_f64() == 2.0;
    with_wide!(output.dtype(), W => {
        let constant: SmallVec<[W; 8]> = smallvec![W::from_scalar(value); output.numel().min(STRIP)];
        map(cpu, inputs, output, &|x: &[W], _, out| for (x, out) in x.chunks(STRIP).zip(out.chunks_mut(STRIP)) {
            match (squares, reversed) {
                (true, _) => W::binary(cpu.level, BinaryOp::Mul, x, x, out),
                (_, true) => W::binary(cpu.level, op, &constant, x, out),
                (_, false) => W::binary(cpu.level, op, x, &constant, out),
            }
        })
    })
}

/// Computes a run of elements.
type OnePass = fn(Level, &[f32], &mut [f32]);

/// The composite functions that take one pass.
pub(crate) fn function(op: ElementwiseOp) -> Option<OnePass> {
    use ElementwiseOp::*;
    Some(match op {
        Rsqrt => |level, x, out| each(level, x, out, |x| 1.0 / x.sqrt()),
        Relu => |level, x, out| each(level, x, out, |x| maximum(x, 0.0)),
        Sigmoid => |level, x, out| {
            vectorized!(level, x, out, |simd, x| math::times_sigmoid(
                simd,
                splat(simd, 1.0),
                x
            ))
        },
        Silu => {
            |level, x, out| vectorized!(level, x, out, |simd, x| math::times_sigmoid(simd, x, x))
        }
        Gelu => |level, x, out| vectorized!(level, x, out, |simd, x| math::gelu(simd, x)),
        GeluTanh => |level, x, out| vectorized!(level, x, out, |simd, x| math::gelu_tanh(simd, x)),
        _ => return None,
    })
}

pub(crate) fn apply(
    cpu: &Cpu,
    function: OnePass,
    inputs: &mut [Operand],
    output: &Spec,
) -> Result<Buffer> {
    map(cpu, inputs, output, &|x: &[f32], _, out| {
        function(cpu.level, x, out)
    })
}

pub(crate) fn clamp(
    cpu: &Cpu,
    min: Option<Scalar>,
    max: Option<Scalar>,
    inputs: &mut [Operand],
    output: &Spec,
) -> Result<Buffer> {
    let min = min.map_or(f32::NEG_INFINITY, f32::from_scalar);
    let max = max.map_or(f32::INFINITY, f32::from_scalar);
    map(cpu, inputs, output, &|x: &[f32], _, out| {
        each(cpu.level, x, out, |x| minimum(maximum(x, min), max));
    })
}

pub(crate) fn compare(
    cpu: &Cpu,
    op: CompareOp,
    inputs: &[Operand],
    output: &Spec,
) -> Result<Buffer> {
    let (a, b) = (
        untransposed(cpu, &inputs[0])?,
        untransposed(cpu, &inputs[1])?,
    );
    let (level, a, b) = (cpu.level, Input::new(&a)?, Input::new(&b)?);
    cpu.filled(output.byte_len(), |out| {
        strips(out, DType::Bool, |[left, right, _], start, len, out| with_wide!(a.dtype, W => {
            arithmetic::compare::<W>(level, op, a.read(level, start, len, left), b.read(level, start, len, right), out);
        }))
    })
}

pub(crate) fn select(cpu: &Cpu, inputs: &[Operand], output: &Spec) -> Result<Buffer> {
    let (condition, a, b) = (
        Input::new(&inputs[0])?,
        Input::new(&inputs[1])?,
        Input::new(&inputs[2])?,
    );
    cpu.filled(output.byte_len(), |out| {
        strips(out, output.dtype(), |[flags, left, right], start, len, out| {
            let (condition, a, b) = (condition.stored(start, len, flags), a.stored(start, len, left), b.stored(start, len, right));
            with_bits!(output.dtype(), Bits => choose::<Bits>(cpu.level, condition, cast_slice(a), cast_slice(b), cast_slice_mut(out)));
        })
    })
}

fn choose<T: Copy>(level: Level, condition: &[u8], a: &[T], b: &[T], out: &mut [T]) {
    dispatch!(level, _ => {
        for (((out, &condition), &a), &b) in out.iter_mut().zip(condition).zip(a).zip(b) {
            *out = std::hint::select_unpredictable(condition != 0, a, b);
        }
    });
}
