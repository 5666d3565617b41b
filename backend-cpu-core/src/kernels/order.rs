//! Positions of extremes, and sorting.

use bytemuck::cast_slice_mut;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::{Extreme, ReduceOp};
use tensorjack::{DType, Layout, Result, Spec};

use super::copy::{contiguous, dense};
use super::fold::{Ring, fold_rows};
use super::{index, rows_a_task};
use crate::convert::{Wide, with_wide};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::memory::Block;
use crate::parallel;
use crate::simd::Level;

/// Values that are searched one by one, once their extreme is known to be the best so far.
const SEARCHED: usize = 256;

/// A view of `x` with `dim` moved to the end.
fn dim_last(x: &Operand, dim: usize) -> Operand {
    let mut dims: Vec<_> = x.layout().dims().collect();
    dims[dim..].rotate_left(1);
    Operand::new(
        x.buffer().clone(),
        Layout::strided(dims, x.layout().offset()),
        x.dtype(),
    )
}

pub(crate) fn arg_reduce(
    cpu: &Cpu,
    op: Extreme,
    x: &Operand,
    dim: usize,
    output: &Spec,
) -> Result<Buffer> {
    let (size, rows) = (x.shape()[dim], dim_last(x, dim));
    let rows = contiguous(cpu, &rows)?;
    let input = Input::new(&rows)?;
    cpu.filled(output.byte_len(), |out| {
        parallel::chunks(cast_slice_mut(out), rows_a_task(size), |scratch: &mut Scratch, first, chunk: &mut [u32]| {
            for (row, out) in (first..).zip(chunk) {
                *out = with_wide!(x.dtype(), W => find::<W>(cpu.level, op, &input, row * size, size, scratch)) as u32;
            }
            Ok(())
        })
    })
}

fn find<W: Ring>(
    level: Level,
    op: Extreme,
    input: &Input<'_>,
    start: usize,
    size: usize,
    scratch: &mut Scratch,
) -> usize {
    let reduce = if op == Extreme::Max {
        ReduceOp::Max
    } else {
        ReduceOp::Min
    };
    let (mut best, mut best_from) = (W::default(), 0);
    for from in (0..size).step_by(SEARCHED) {
        let (len, mut extreme) = (SEARCHED.min(size - from), [W::default()]);
        fold_rows(
            level,
            reduce,
            input.read(level, start + from, len, scratch),
            len,
            &mut extreme,
        );
        let [extreme] = extreme;
        if from == 0
            || extreme.is_nan()
            || if op == Extreme::Max {
                extreme > best
            } else {
                extreme < best
            }
        {
            (best, best_from) = (extreme, from);
        }
        if best.is_nan() {
            break;
        }
    }
    let values = input.read::<W>(
        level,
        start + best_from,
        SEARCHED.min(size - best_from),
        scratch,
    );
    best_from
        + values
            .iter()
            .position(|&x| x == best || x.is_nan())
            .unwrap_or(0)
}

/// A type whose order, with NaN last and the zeros equal, is that of an unsigned key.
trait Keyed: Wide {
    /// Holds a key above a position, so that one integer sort is stable.
    type Entry: bytemuck::Pod + Ord;

    fn entry(self, descending: bool, position: u32) -> Self::Entry;
    fn position(entry: Self::Entry) -> u32;
}

macro_rules! keyed {
    ($type:ty, $entry:ty, $key:expr) => {
        impl Keyed for $type {
            type Entry = $entry;

            fn entry(self, descending: bool, position: u32) -> $entry {
                let key = $key(self);
                <$entry>::from(if descending { !key } else { key }) << 32 | <$entry>::from(position)
            }

            fn position(entry: $entry) -> u32 {
                entry as u32
            }
        }
    };
}

macro_rules! float_key {
    ($float:ty, $bits:ty) => {
        |x: $float| match (x + 0.0).to_bits() {
            _ if x.is_nan() => <$bits>::MAX,
            bits if x < 0.0 => !bits,
            bits => bits | 1 << (<$bits>::BITS - 1),
        }
    };
}
keyed!(f32, u64, float_key!(f32, u32));
keyed!(f64, u128, float_key!(f64, u64));
keyed!(i64, u128, |x: i64| x as u64 ^ 1 << 63);

pub(crate) fn sort(cpu: &Cpu, x: &Operand, dim: usize, descending: bool) -> Result<Vec<Buffer>> {
    let rows = dim_last(x, dim);
    let rows = contiguous(cpu, &rows)?;
    let input = Input::new(&rows)?;
    let spec = Spec::new(x.shape(), DType::U32);
    let mut positions = cpu.filled(spec.byte_len(), |out| {
        with_wide!(x.dtype(), W => sort_rows::<W>(cpu.level, &input, x.shape()[dim], descending, cast_slice_mut(out)))
    })?;
    let mut dims: Vec<_> = Layout::dense(rows.shape()).dims().collect();
    dims[dim..].rotate_right(1);
    let moved_back = Layout::strided(dims, 0);
    if !moved_back.is_dense() {
        positions = dense(cpu, &Operand::new(positions, moved_back, DType::U32))?;
    }
    let index = Operand::new(positions.clone(), Layout::dense(x.shape()), DType::U32);
    Ok(vec![
        index::gather(
            cpu,
            "sort",
            &[x.clone(), index],
            dim,
            &Spec::new(x.shape(), x.dtype()),
        )?,
        positions,
    ])
}

fn sort_rows<W: Keyed>(
    level: Level,
    input: &Input<'_>,
    size: usize,
    descending: bool,
    out: &mut [u32],
) -> Result<()> {
    parallel::chunks(
        out,
        rows_a_task(8 * size) * size,
        |scratch: &mut Scratch, first, chunk| {
            // One spare entry keeps even a single one out of inline storage, which `u128` is not aligned for.
            let mut entries = Block::of::<W::Entry>(size + 1)?;
            let entries = &mut entries.get_mut::<W::Entry>()[..size];
            for (row, out) in chunk.chunks_exact_mut(size).enumerate() {
                let values = input.read::<W>(level, first + row * size, size, scratch);
                for (position, (entry, x)) in entries.iter_mut().zip(values).enumerate() {
                    *entry = x.entry(descending, position as u32);
                }
                entries.sort_unstable();
                out.iter_mut()
                    .zip(&*entries)
                    .for_each(|(out, &entry)| *out = W::position(entry));
            }
            Ok(())
        },
    )
}
