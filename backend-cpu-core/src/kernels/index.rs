//! Reading and writing by index.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::ScatterMode;
use tensorjack::{CoreError, Layout, Result, Spec};

use super::copy::{cast, copy_into};
use super::fold::Ring;
use super::{STRIP, TASK, around, rows_a_task};
use crate::convert::{Wide, with_bits, with_wide};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::parallel;
use crate::simd::Level;
use crate::storage::{Data, Storage};
use crate::walk::Walk;

/// Checks that every index lies in `0..size`.
pub(super) fn check<'a>(origin: &str, indices: &'a [i64], size: usize) -> Result<&'a [i64]> {
    match indices.iter().find(|&&index| index as u64 >= size as u64) {
        Some(&index) => Err(CoreError::index_out_of_range(origin, Some(index), size)),
        None => Ok(indices),
    }
}

/// Finds where in a buffer each element of an index tensor points.
struct Targets<'a> {
    level: Level,
    origin: &'a str,
    index: Input<'a>,
    /// Walks the index's shape through the indexed tensor, standing still along the indexed dim.
    others: Walk,
    size: usize,
    stride: usize,
}

impl<'a> Targets<'a> {
    fn new(
        cpu: &Cpu,
        origin: &'a str,
        index: &'a Operand,
        within: &Layout,
        dim: usize,
    ) -> Result<Self> {
        let dims = index.shape().iter().zip(within.strides()).enumerate();
        let others = Walk::new(
            dims.map(|(d, (&size, &stride))| (size, if d == dim { 0 } else { stride })),
            within.offset(),
        );
        let (size, stride) = (within.shape()[dim], within.strides()[dim]);
        Ok(Self {
            level: cpu.level,
            origin,
            index: Input::new(index)?,
            others,
            size,
            stride,
        })
    }

    /// Calls `visit(i, target)` for `len` indices from row-major position `start`, in order.
    #[inline]
    fn visit(
        &self,
        start: usize,
        len: usize,
        scratch: &mut Scratch,
        mut visit: impl FnMut(usize, usize),
    ) -> Result<()> {
        let indices = check(
            self.origin,
            self.index.read(self.level, start, len, scratch),
            self.size,
        )?;
        let step = self.others.dims()[0].1;
        self.others.runs(start, len, |done, at, count| {
            for (along, &index) in indices[done..done + count].iter().enumerate() {
                visit(
                    done + along,
                    at + along * step + index as usize * self.stride,
                );
            }
        });
        Ok(())
    }

    /// Adds each `row` elements of `source` from where the first of them points.
    fn add_rows<W: Wide + Ring>(
        &self,
        row: usize,
        source: &Input<'_>,
        out: &mut [W],
    ) -> Result<()> {
        let [indices, values] = &mut <[Scratch; 2]>::default();
        (0..self.index.layout.numel())
            .step_by(row)
            .try_for_each(|start| {
                self.visit(start, 1, indices, |_, target| {
                    for (strip, out) in out[target..][..row].chunks_mut(STRIP).enumerate() {
                        let values =
                            source.read(self.level, start + strip * STRIP, out.len(), values);
                        out.iter_mut()
                            .zip(values)
                            .for_each(|(sum, &value)| *sum = sum.plus(value));
                    }
                })
            })
    }

    /// Calls `put(target, value)` for each element of the source, in order, so that the last wins.
    fn scatter<T: Pod>(
        &self,
        source: impl Fn(usize, usize, &mut Scratch, &mut dyn FnMut(&[T]) -> Result<()>) -> Result<()>,
        mut put: impl FnMut(usize, T),
    ) -> Result<()> {
        let (count, [indices, values]) =
            (self.index.layout.numel(), &mut <[Scratch; 2]>::default());
        (0..count).step_by(STRIP).try_for_each(|start| {
            let len = STRIP.min(count - start);
            source(start, len, values, &mut |values| {
                self.visit(start, len, indices, |i, target| put(target, values[i]))
            })
        })
    }
}

pub(crate) fn gather(
    cpu: &Cpu,
    origin: &str,
    inputs: &[Operand],
    dim: usize,
    output: &Spec,
) -> Result<Buffer> {
    let (x, targets) = (
        Input::new(&inputs[0])?,
        Targets::new(cpu, origin, &inputs[1], inputs[0].layout(), dim)?,
    );
    cpu.filled(output.byte_len(), |out| {
        with_bits!(x.dtype, Bits => {
            let from = x.all::<Bits>();
            parallel::chunks(cast_slice_mut(out), TASK / 2, |scratch, start, chunk: &mut [Bits]| {
                targets.visit(start, chunk.len(), scratch, |i, target| chunk[i] = from[target])
            })
        })
    })
}

pub(crate) fn scatter(
    cpu: &Cpu,
    origin: &str,
    mode: ScatterMode,
    inputs: &[Operand],
    dim: usize,
) -> Result<Buffer> {
    let (level, x, source) = (cpu.level, Input::new(&inputs[0])?, Input::new(&inputs[2])?);
    let layout = Layout::dense(x.shape());
    let targets = Targets::new(cpu, origin, &inputs[1], &layout, dim)?;
    if mode == ScatterMode::Replace {
        return cpu.filled(layout.numel() * x.dtype.size(), |out| {
            copy_into(level, &x, out)?;
            with_bits!(x.dtype, Bits => {
                let out: &mut [Bits] = cast_slice_mut(out);
                targets.scatter(|start, len, scratch, visit| visit(cast_slice(source.stored(start, len, scratch))), |target, value| out[target] = value)
            })
        });
    }
    // As in an embedding's gradient, one index may stand for a whole row.
    let mut inner = inputs[1].layout().dims().zip(x.shape()).skip(dim + 1);
    let row = Some(around(x.shape(), dim)[2])
        .filter(|&row| row >= 16 && inner.all(|(own, &size)| own == (size, 0)));
    with_wide!(x.dtype, W => {
        let sums = cpu.filled(layout.numel() * size_of::<W>(), |out| {
            let (out, scratch): (&mut [W], _) = (cast_slice_mut(out), &mut Scratch::default());
            for (strip, out) in out.chunks_mut(STRIP).enumerate() {
                out.copy_from_slice(x.read(level, strip * STRIP, out.len(), scratch));
            }
            if let Some(row) = row {
                return targets.add_rows(row, &source, out);
            }
            targets.scatter(|start, len, scratch, visit| visit(source.read(level, start, len, scratch)), |target, value| out[target] = out[target].plus(value))
        })?;
        if x.dtype == W::DTYPE { Ok(sums) } else { cast(cpu, &Operand::new(sums, layout, W::DTYPE), x.dtype) }
    })
}

/// One slice of at least this size shares its source's memory, as a view does.
const SHARED_BYTES: usize = 64 << 10;

/// The slices of the first operand along `dim` at each element of the second.
pub(crate) fn select(cpu: &Cpu, origin: &str, inputs: &[Operand], dim: usize) -> Result<Buffer> {
    let (x, index, scratch) = (
        Input::new(&inputs[0])?,
        Input::new(&inputs[1])?,
        &mut Scratch::default(),
    );
    let [outer, size, inner] = around(x.shape(), dim);
    let indices = check(
        origin,
        index.read(cpu.level, 0, index.layout.numel(), scratch),
        size,
    )?;
    // A mixture picks an expert's matrix so, and a copy would cost more than the product.
    if let (1, &[index], true) = (outer, indices, x.layout.is_contiguous()) {
        let (whole, width) = (inputs[0].buffer(), x.dtype.size());
        let start = (x.layout.offset() + index as usize * inner) * width;
        let range = start..start + inner * width;
        if range.len() >= SHARED_BYTES && Storage::part(whole, &range).is_some() {
            let data = Data::Part(whole.clone(), range);
            return Ok(Storage::buffer(data, cpu.meter.reserve(0)?));
        }
    }
    cpu.filled(outer * indices.len() * inner * x.dtype.size(), |out| with_bits!(x.dtype, Bits => {
        let from = x.all::<Bits>();
        parallel::chunks(cast_slice_mut(out), rows_a_task(inner) * inner, |(), first, chunk: &mut [Bits]| {
            let (mut block, mut pick) = (first / inner / indices.len(), first / inner % indices.len());
            for out in chunk.chunks_exact_mut(inner) {
                let start = (block * size + indices[pick] as usize) * inner;
                match out {
                    [one] => *one = from[x.walk.locate(start)],
                    _ => x.walk.gather(from, start, out),
                }
                (block, pick) = if pick + 1 == indices.len() { (block + 1, 0) } else { (block, pick + 1) };
            }
            Ok(())
        })
    }))
}

pub(crate) fn embedding(cpu: &Cpu, inputs: &[Operand], output: &Spec) -> Result<Buffer> {
    let (rows, stored) = (select(cpu, "embedding", inputs, 0)?, inputs[0].dtype());
    if stored == output.dtype() {
        Ok(rows)
    } else {
        cast(
            cpu,
            &Operand::new(rows, Layout::dense(output.shape()), stored),
            output.dtype(),
        )
    }
}
