//! Products in `f64` and in integers.

use bytemuck::cast_slice_mut;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::{DType, Result, Spec};

use super::blocked::Sizes;
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::kernels::{STRIP, rows_a_task};
use crate::parallel;

pub(super) fn matmul(
    cpu: &Cpu,
    a: &Operand,
    b: &Operand,
    sizes: Sizes,
    output: &Spec,
) -> Result<Buffer> {
    let (a, b) = (Input::new(a)?, Input::new(b)?);
    cpu.filled(output.byte_len(), |out| match output.dtype() {
        DType::F64 => doubles(cpu, &a, &b, sizes, cast_slice_mut(out)),
        _ => integers(cpu, &a, &b, sizes, out),
    })
}

fn doubles(cpu: &Cpu, a: &Input<'_>, b: &Input<'_>, sizes: Sizes, out: &mut [f64]) -> Result<()> {
    /// Each task packs the right factor anew, which this many rows repay.
    const FEWEST_ROWS: usize = 128;
    let Sizes {
        rows,
        depth,
        columns,
        ..
    } = sizes;
    let task = rows_a_task(depth * columns).max(FEWEST_ROWS) * columns;
    let [left, right] = &mut <[Scratch; 2]>::default();
    for (index, out) in out.chunks_exact_mut(rows * columns).enumerate() {
        let a = a.read::<f64>(cpu.level, index * rows * depth, rows * depth, left);
        let b = b.read::<f64>(cpu.level, index * depth * columns, depth * columns, right);
        parallel::chunks(out, task, |(): &mut (), first, out| {
            let count = out.len() / columns;
            let (a, b) = (
                &a[first / columns * depth..][..count * depth],
                &b[..depth * columns],
            );
            let [k, n] = [depth, columns].map(|size| size as isize);
            // SAFETY: the three slices are dense matrices of the sizes given.
            unsafe {
                matrixmultiply::dgemm(
                    count,
                    depth,
                    columns,
                    1.0,
                    a.as_ptr(),
                    k,
                    1,
                    b.as_ptr(),
                    n,
                    1,
                    0.0,
                    out.as_mut_ptr(),
                    n,
                    1,
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn integers(
    cpu: &Cpu,
    a: &Input<'_>,
    b: &Input<'_>,
    Sizes {
        rows,
        depth,
        columns,
        ..
    }: Sizes,
    out: &mut [u8],
) -> Result<()> {
    let (level, row_bytes) = (cpu.level, columns * a.dtype.size());
    // A strip at a time, since a whole row of bytes would take eight times its size.
    let steps = STRIP.div_ceil(columns);
    parallel::chunks(
        out,
        rows_a_task(depth * columns) * row_bytes,
        |[left, right, result]: &mut [Scratch; 3], first, chunk| {
            for (row, out) in (first / row_bytes..).zip(chunk.chunks_exact_mut(row_bytes)) {
                result.write(level, a.dtype, out, |sums: &mut [i64]| {
                    sums.fill(0);
                    for first in (0..depth).step_by(steps) {
                        let count = steps.min(depth - first);
                        let start = (row / rows * depth + first) * columns;
                        let lines = b.read::<i64>(level, start, count * columns, right);
                        let factors = a.read::<i64>(level, row * depth + first, count, left);
                        for (&x, line) in factors.iter().zip(lines.chunks_exact(columns)) {
                            sums.iter_mut()
                                .zip(line)
                                .for_each(|(sum, &y)| *sum = sum.wrapping_add(x.wrapping_mul(y)));
                        }
                    }
                });
            }
            Ok(())
        },
    )
}
