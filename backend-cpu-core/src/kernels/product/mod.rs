//! Matrix products: plain, with a weight, as convolutions, and with packed weights.

pub(crate) mod blocked;
pub(crate) mod conv;
pub(crate) mod dot;
pub(crate) mod tile;

mod batched;
mod epilogue;
mod exact;
mod few_rows;
mod formats;
mod gathered;
mod int8;
mod packed;
#[cfg(target_arch = "x86_64")]
mod pairs;
mod planes;
mod strips;
mod unpack;

use std::borrow::Cow;

use blocked::{Right, Sizes};
use gathered::{Offsets, Product, steps};
pub(crate) use packed::{dequantize, packed_embedding, packed_linear, packed_matmul};
use tensorjack::backend::{Buffer, Operand};
use tensorjack::{DType, Layout, Result, Spec};
use tile::Rows;
pub(crate) use unpack::unpacker;

use super::copy::{cast, dense, f32_rows};
use super::rows_a_task;
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::parallel;
use crate::simd::{Level, dispatch};
use crate::walk::Walk;

/// The matrices in the last two dims of a float operand.
pub(crate) struct Matrices<'a> {
    level: Level,
    input: Input<'a>,
    batch: Walk,
    /// Between rows, and between columns.
    strides: [usize; 2],
}

impl<'a> Matrices<'a> {
    pub(crate) fn new(cpu: &Cpu, x: &'a Operand) -> Result<Self> {
        let (layout, batch_rank) = (x.layout(), x.shape().len() - 2);
        let stride = |dim: usize| {
            if layout.shape()[dim] == 1 {
                0
            } else {
                layout.strides()[dim]
            }
        };
        let batch = Walk::new(layout.dims().take(batch_rank), layout.offset());
        Ok(Self {
            level: cpu.level,
            input: Input::new(x)?,
            batch,
            strides: [stride(batch_rank), stride(batch_rank + 1)],
        })
    }

    pub(crate) fn transposed(self) -> Self {
        Self {
            strides: [self.strides[1], self.strides[0]],
            ..self
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.input.dtype
    }

    /// Whether the elements of each row lie side by side.
    pub(crate) fn has_dense_rows(&self) -> bool {
        self.strides[1] == 1
    }

    /// The elements of one matrix from a row on, as they are stored, and the stride of its rows.
    pub(crate) fn stored<T: bytemuck::Pod>(&self, matrix: usize, row: usize) -> (&[T], usize) {
        let stride = self.strides[0];
        (
            &self.input.all()[self.batch.locate(matrix) + row * stride..],
            stride,
        )
    }

    /// One matrix of an operand that came from [`f32_rows`].
    #[inline]
    pub(crate) fn left(&self, matrix: usize) -> Rows<'_> {
        let (values, stride) = self.stored(matrix, 0);
        Rows { values, stride }
    }
}

impl Right for Matrices<'_> {
    fn along_depth(&self) -> bool {
        self.strides[0] == 1
    }

    fn line<'s>(
        &'s self,
        matrix: usize,
        line: usize,
        start: usize,
        len: usize,
        scratch: &'s mut Scratch,
    ) -> &'s [f32] {
        let [between, along] = if self.along_depth() {
            [self.strides[1], 1]
        } else {
            self.strides
        };
        self.input.line(
            self.level,
            self.batch.locate(matrix) + line * between + start * along,
            along,
            len,
            scratch,
        )
    }

    fn dots(&self, matrix: usize, first: usize, start: usize, x: &[f32], out: &mut [f32]) -> bool {
        let (level, stride) = (self.level, self.strides[1]);
        let at = self.batch.locate(matrix) + first * stride + start;
        match self.input.dtype {
            DType::F16 => dot::dots(level, x, &self.input.all::<half::f16>()[at..], stride, out),
            DType::BF16 => dot::dots(level, x, &self.input.all::<half::bf16>()[at..], stride, out),
            _ => dot::dots(level, x, &self.input.all::<f32>()[at..], stride, out),
        }
        true
    }

    fn rows(&self, matrix: usize) -> Option<Rows<'_>> {
        (self.input.dtype == DType::F32 && self.has_dense_rows()).then(|| self.left(matrix))
    }
}

/// An operand as one `f32` matrix whose rows run along its last dim.
struct Flat<'a> {
    operand: Cow<'a, Operand>,
    rows: usize,
    stride: usize,
    depth: usize,
}

impl<'a> Flat<'a> {
    fn new(cpu: &Cpu, x: &'a Operand) -> Result<Self> {
        let (last, layout) = (x.shape().len() - 1, x.layout());
        let (depth, leading) = (x.shape()[last], Walk::new(layout.dims().take(last), 0));
        let rows = layout.numel() / depth;
        if let [(_, stride)] = *leading.dims()
            && x.dtype() == DType::F32
            && (depth == 1 || layout.strides()[last] == 1)
        {
            return Ok(Self {
                operand: Cow::Borrowed(x),
                rows,
                stride,
                depth,
            });
        }
        let copy = Operand::new(
            cast(cpu, x, DType::F32)?,
            Layout::dense(x.shape()),
            DType::F32,
        );
        Ok(Self {
            operand: Cow::Owned(copy),
            rows,
            stride: depth,
            depth,
        })
    }

    /// Calls `work` with the sizes of this matrix's product with one of `columns`, and its rows.
    fn with_rows(
        &self,
        columns: usize,
        work: impl FnOnce(Sizes, Rows<'_>) -> Result<()>,
    ) -> Result<()> {
        let input = Input::new(&self.operand)?;
        let rows = Rows {
            values: &input.all()[input.layout.offset()..],
            stride: self.stride,
        };
        work(
            Sizes {
                batch: 1,
                rows: self.rows,
                depth: self.depth,
                columns,
            },
            rows,
        )
    }

    fn multiply(&self, cpu: &Cpu, right: &dyn Right, out: &mut [f32]) -> Result<()> {
        self.with_rows(out.len() / self.rows, |sizes, rows| {
            blocked::multiply(cpu.level, sizes, |_| rows, right, out)
        })
    }
}

fn transposed(x: &Operand) -> Operand {
    let mut dims: Vec<_> = x.layout().dims().collect();
    let last = dims.len() - 1;
    dims.swap(last - 1, last);
    Operand::new(
        x.buffer().clone(),
        Layout::strided(dims, x.layout().offset()),
        x.dtype(),
    )
}

pub(crate) fn matmul(cpu: &Cpu, a: &Operand, b: &Operand, output: &Spec) -> Result<Buffer> {
    let rank = output.shape().len();
    let (rows, depth, columns) = (
        a.shape()[rank - 2],
        a.shape()[rank - 1],
        b.shape()[rank - 1],
    );
    let sizes = Sizes {
        batch: output.numel() / (rows * columns),
        rows,
        depth,
        columns,
    };
    if output.dtype().accumulator() != DType::F32 {
        return exact::matmul(cpu, a, b, sizes, output);
    }
    if columns == 1 && rows > 1 {
        // A column lies in memory as its transpose does, and one row on the left is the fast case.
        return swapped(cpu, a, b, output);
    }
    let right = Matrices::new(cpu, b)?;
    let is_by_columns = |x: &Operand| x.layout().strides()[rank - 2] == 1;
    if is_by_columns(a)
        && !Matrices::new(cpu, a)?.has_dense_rows()
        && 3 * columns * (depth + rows) < 2 * rows * depth
        && rows * depth > 1 << 16
    {
        // As in a weight's gradient, the left matrix is more to transpose than the other two.
        let swapped = swapped(cpu, a, b, output)?;
        let mut shape = output.shape().to_vec();
        shape.swap(rank - 2, rank - 1);
        return dense(
            cpu,
            &transposed(&Operand::new(
                swapped,
                Layout::dense(&shape),
                output.dtype(),
            )),
        );
    }
    cpu.filled_as_f32(output, |out| {
        if matches!(right.batch.dims(), [(_, 0)]) {
            // One right matrix for the whole batch is packed once.
            return Flat::new(cpu, a)?.multiply(cpu, &right, out);
        }
        let a = f32_rows(cpu, a)?;
        let left = Matrices::new(cpu, &a)?;
        blocked::multiply(cpu.level, sizes, |matrix| left.left(matrix), &right, out)
    })
}

/// The transpose of a product.
fn swapped(cpu: &Cpu, a: &Operand, b: &Operand, output: &Spec) -> Result<Buffer> {
    let (mut shape, rank) = (output.shape().to_vec(), output.shape().len());
    shape.swap(rank - 2, rank - 1);
    matmul(
        cpu,
        &transposed(b),
        &transposed(a),
        &Spec::new(shape, output.dtype()),
    )
}

pub(crate) fn linear(cpu: &Cpu, inputs: &[Operand], output: &Spec) -> Result<Buffer> {
    cpu.filled_as_f32(output, |out| {
        #[cfg(target_arch = "x86_64")]
        let done = pairs::linear(cpu, &inputs[0], &inputs[1], out)?;
        #[cfg(not(target_arch = "x86_64"))]
        let done = false;
        if !done {
            let (x, weight) = (Flat::new(cpu, &inputs[0])?, Matrices::new(cpu, &inputs[1])?);
            if batched::BATCHES.contains(&x.rows) && weight.has_dense_rows() {
                x.with_rows(out.len() / x.rows, |sizes, x| {
                    batched::linear(sizes, x, &weight, out)
                })?;
            } else if let Some(weight) = weight
                .rows(0)
                .filter(|_| suits_columns(cpu, x.rows, out.len() / x.rows))
            {
                x.with_rows(out.len() / x.rows, |sizes, x| {
                    as_columns(cpu, sizes, x, weight, out)
                })?;
            } else {
                x.multiply(cpu, &weight.transposed(), out)?;
            }
        }
        inputs
            .get(2)
            .map_or(Ok(()), |bias| add_bias(cpu, bias, 1, out))
    })
}

/// Whether `rows` fill most lanes of one panel, and are too few to repay packing a weight.
fn suits_columns(cpu: &Cpu, rows: usize, columns: usize) -> bool {
    (17..=64).contains(&rows)
        && columns >= 4 * rows
        && 3 * rows >= 2 * rows.next_multiple_of(cpu.level.lanes())
}

/// A weight times the transpose of `x`, so that `x` is what is packed.
fn as_columns(
    cpu: &Cpu,
    sizes: Sizes,
    x: Rows<'_>,
    weight: Rows<'_>,
    out: &mut [f32],
) -> Result<()> {
    let offsets = |rows, columns| Offsets {
        rows,
        columns,
        group: 0,
    };
    let depth = || steps(sizes.depth, 1);
    let product = Product {
        level: cpu.level,
        groups: 1,
        left: (
            weight.values,
            offsets(steps(sizes.columns, weight.stride), depth()),
        ),
        right: (x.values, offsets(depth(), steps(sizes.rows, x.stride))),
    };
    // SAFETY: the places are those of a dense matrix.
    unsafe {
        product.write(
            &offsets(steps(sizes.columns, 1), steps(sizes.rows, sizes.columns)),
            out,
        )
    }
}

/// Adds each element of `bias` in turn to a run of `out`, over and over.
fn add_bias(cpu: &Cpu, bias: &Operand, run: usize, out: &mut [f32]) -> Result<()> {
    let (input, scratch) = (Input::new(bias)?, &mut Scratch::default());
    let bias = input.read::<f32>(cpu.level, 0, bias.shape()[0], scratch);
    let len = if run == 1 { bias.len() } else { run };
    parallel::chunks(out, rows_a_task(len) * len, |(), first, chunk| {
        dispatch!(cpu.level, _ => {
            for (row, out) in (first / len..).zip(chunk.chunks_exact_mut(len)) {
                if run == 1 {
                    out.iter_mut().zip(bias).for_each(|(out, bias)| *out += bias);
                } else {
                    let bias = bias[row % bias.len()];
                    out.iter_mut().for_each(|out| *out += bias);
                }
            }
        });
        Ok(())
    })
}
