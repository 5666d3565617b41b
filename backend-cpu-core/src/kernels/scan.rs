//! Running sums along one dim.

use tensorjack::backend::{Buffer, Operand};
use tensorjack::{Result, Spec};

use super::copy::untransposed;
use super::fold::Ring;
use super::{STRIP, around, rows_a_task};
use crate::convert::{Wide, with_wide};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::memory::Block;
use crate::parallel;
use crate::simd::Level;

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
