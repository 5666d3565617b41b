//! Products in `f64`, which candle does well, and in integers, which it refuses.

use bytemuck::cast_slice_mut;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::{DType, Result, Spec};

use super::blocked::Sizes;
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::interop::candle_error;
use crate::kernels::rows_a_task;
use crate::parallel;
use crate::storage::candle_bytes;

pub(super) fn matmul(
    cpu: &Cpu,
    a: &Operand,
    b: &Operand,
    sizes: Sizes,
    output: &Spec,
) -> Result<Buffer> {
    let (a, b) = (Input::new(a)?, Input::new(b)?);
    cpu.filled(output.byte_len(), |out| match output.dtype() {
        DType::F64 => through_candle(cpu, &a, &b, sizes, cast_slice_mut(out)).map_err(candle_error),
        _ => integers(cpu, &a, &b, sizes, out),
    })
}

fn through_candle(
    cpu: &Cpu,
    a: &Input<'_>,
    b: &Input<'_>,
    sizes: Sizes,
    out: &mut [f64],
) -> candle_core::Result<()> {
    let scratch = &mut Scratch::default();
    let mut matrix = |input: &Input<'_>, index: usize, rows: usize, columns: usize| {
        let values = input.read::<f64>(cpu.level, index * rows * columns, rows * columns, scratch);
        candle_core::Tensor::from_slice(values, (rows, columns), &candle_core::Device::Cpu)
    };
    for (index, out) in out.chunks_exact_mut(sizes.rows * sizes.columns).enumerate() {
        let product = matrix(a, index, sizes.rows, sizes.depth)?.matmul(&matrix(
            b,
            index,
            sizes.depth,
            sizes.columns,
        )?)?;
        cast_slice_mut(out).copy_from_slice(candle_bytes(&product.storage_and_layout().0));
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
    parallel::chunks(
        out,
        rows_a_task(depth * columns) * row_bytes,
        |[left, right, result]: &mut [Scratch; 3], first, chunk| {
            for (row, out) in (first / row_bytes..).zip(chunk.chunks_exact_mut(row_bytes)) {
                result.write(level, a.dtype, out, |sums: &mut [i64]| {
                    sums.fill(0);
                    for (step, &x) in a
                        .read::<i64>(level, row * depth, depth, left)
                        .iter()
                        .enumerate()
                    {
                        let line = b.read::<i64>(
                            level,
                            (row / rows * depth + step) * columns,
                            columns,
                            right,
                        );
                        sums.iter_mut()
                            .zip(line)
                            .for_each(|(sum, &y)| *sum = sum.wrapping_add(x.wrapping_mul(y)));
                    }
                });
            }
            Ok(())
        },
    )
}
