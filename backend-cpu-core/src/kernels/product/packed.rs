//! Ops on quantized weights, which stay packed.

use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::Activations;
use tensorjack::quant::QuantFormat;
use tensorjack::{CoreError, DType, Layout, Result, Spec};

use super::blocked::Right;
use super::formats::for_format;
use super::unpack::{Unpacker, unpacker};
use super::{Flat, int8};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::kernels::copy::contiguous;
use crate::kernels::{index, rows_a_task};
use crate::parallel;
use crate::simd::Level;

/// A packed matrix, whose lines are its rows.
struct Packed<'a> {
    level: Level,
    format: QuantFormat,
    unpack: Unpacker,
    bytes: &'a [u8],
    row_bytes: usize,
    /// Whether it stands for its transpose, as a linear layer's weight does.
    transposed: bool,
}

impl Packed<'_> {
    /// Fills `out` with the weights from `start` of a row, running on into the next rows.
    fn widen(&self, row: usize, start: usize, out: &mut [f32]) {
        let at = row * self.row_bytes + start / self.format.block_len() * self.format.block_bytes();
        (self.unpack)(self.level, &self.bytes[at..], out);
    }
}

impl Right for Packed<'_> {
    fn along_depth(&self) -> bool {
        self.transposed
    }

    fn granule(&self) -> usize {
        self.format.block_len()
    }

    fn line<'s>(
        &'s self,
        _: usize,
        line: usize,
        start: usize,
        len: usize,
        scratch: &'s mut Scratch,
    ) -> &'s [f32] {
        let out = scratch.values(len);
        self.widen(line, start, out);
        out
    }
}

/// Makes `output` from the packed matrix in `operand`.
fn with_packed(
    cpu: &Cpu,
    format: QuantFormat,
    operand: &Operand,
    output: &Spec,
    fill: impl FnOnce(Packed<'_>, &mut [f32]) -> Result<()>,
) -> Result<Buffer> {
    let unpack = unpacker(format)
        .ok_or_else(|| CoreError::not_implemented(format!("{format} on the CPU")))?;
    let operand = contiguous(cpu, operand)?;
    let input = Input::new(&operand)?;
    let bytes = &input.all()[input.layout.offset()..][..input.layout.numel()];
    let packed = Packed {
        level: cpu.level,
        format,
        unpack,
        bytes,
        row_bytes: input.shape()[1],
        transposed: false,
    };
    cpu.filled_as_f32(output, |out| fill(packed, out))
}

pub(crate) fn dequantize(
    cpu: &Cpu,
    format: QuantFormat,
    packed: &Operand,
    output: &Spec,
) -> Result<Buffer> {
    with_packed(cpu, format, packed, output, |packed, out| {
        parallel::chunks(
            out,
            rows_a_task(format.block_len()) * format.block_len(),
            |(), start, chunk| {
                packed.widen(0, start, chunk);
                Ok(())
            },
        )
    })
}

pub(crate) fn packed_embedding(
    cpu: &Cpu,
    format: QuantFormat,
    inputs: &[Operand],
    output: &Spec,
) -> Result<Buffer> {
    let layout = Layout::dense(&[inputs[1].layout().numel(), inputs[0].shape()[1]]);
    dequantize(
        cpu,
        format,
        &Operand::new(
            index::select(cpu, "embedding", inputs, 0)?,
            layout,
            DType::U8,
        ),
        output,
    )
}

pub(crate) fn packed_linear(
    cpu: &Cpu,
    format: QuantFormat,
    activations: Activations,
    inputs: &[Operand],
    output: &Spec,
) -> Result<Buffer> {
    let x = Flat::new(cpu, &inputs[0])?;
    with_packed(
        cpu,
        format,
        &inputs[1],
        output,
        |packed, out| match for_format::<int8::Kernels>(format)
            .filter(|_| activations == Activations::Int8)
        {
            Some(kernels) => x.with_rows(out.len() / x.rows, |sizes, rows| {
                kernels.multiply(cpu.level, sizes, rows, packed.bytes, out)
            }),
            None => x.multiply(
                cpu,
                &Packed {
                    transposed: true,
                    ..packed
                },
                out,
            ),
        },
    )
}

pub(crate) fn packed_matmul(
    cpu: &Cpu,
    format: QuantFormat,
    inputs: &[Operand],
    output: &Spec,
) -> Result<Buffer> {
    with_packed(cpu, format, &inputs[1], output, |packed, out| {
        Flat::new(cpu, &inputs[0])?.multiply(cpu, &packed, out)
    })
}
