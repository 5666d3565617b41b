//! Which products go to a vendor's library, and in what form.

use tensorjack::backend::KernelVariant;
use tensorjack::{DType, Layout, Result};

use super::tiling::MAX_DEPTH;
use super::{Product, Right, Sides};
use crate::blas::{Gemm, Matrices};
use crate::device::{Array, Gpu, TENSOR_CORES, Variant, lasting};
use crate::fusion::{self, Contents, Source, View};
use crate::ir::Cores;
use crate::kernels::{Map, dequantize};

/// Multiplications below which the launches that fusion saves count for more.
const WORTH_A_CALL: usize = 1 << 24;
const MIN_DEPTH: usize = 32;
/// The rows that repay widening the weights in a pass of its own.
const WORTH_WIDENING: usize = 128;
/// Weights are widened this many bytes at a time.
const SLAB_BYTES: usize = 32 << 20;

impl Sides {
    /// Whether the operands are to be stored for the library. It does not depend on whether they
    /// already are, so that fusing changes no bit.
    pub(super) fn suit_library(self, gpu: &Gpu, left: &View) -> bool {
        let depth = left.shape()[left.shape().len() - 1];
        let is_taken = match left.dtype {
            DType::F16 => has(gpu, Cores::F16),
            DType::BF16 => has(gpu, Cores::Bf16),
            dtype => dtype.is_float(),
        };
        is_taken
            && !self.is_thin()
            && (MIN_DEPTH..=MAX_DEPTH).contains(&depth)
            && self.count().saturating_mul(depth) >= WORTH_A_CALL
            && gpu.blas.as_ref().is_some_and(|blas| blas.name().is_some())
    }
}

fn has(gpu: &Gpu, cores: Cores) -> bool {
    gpu.variants.offered().has(Variant::Product(cores))
}

fn stored(source: &Source) -> Option<Array> {
    let Contents::Stored(memory) = &source.contents else {
        return None;
    };
    Some(Array {
        memory: memory.clone(),
        layout: source.layout.clone(),
        dtype: source.dtype,
    })
}

/// `None` if no library can walk `x` as `batch` matrices.
fn matrices(x: &Array, batch: usize) -> Option<Matrices> {
    let dims: Vec<_> = x.layout.dims().collect();
    let (&columns, outer) = dims.split_last()?;
    let (pairs, rows) = outer.split_at(if batch == 1 { 0 } else { outer.len() - 1 });
    let [pairs, rows] = [pairs, rows].map(|dims| Map::new(dims.iter().copied(), 0).as_one_dim());
    let (pairs, rows) = (pairs?, rows?);
    let is_lined =
        |inner: (usize, usize), outer: (usize, usize)| inner.1 == 1 && outer.1 >= inner.0;
    (is_lined(columns, rows) || is_lined(rows, columns)).then(|| Matrices {
        buffer: x.memory.handle(),
        offset: x.layout.offset(),
        strides: [pairs.1, rows.1, columns.1],
    })
}

fn transposed(mut x: Matrices) -> Matrices {
    x.strides.swap(1, 2);
    x
}

/// A product's operands, as the library takes them.
pub(super) struct Call {
    left: Matrices,
    right: Factor,
    bias: Option<Array>,
    cores: Option<Cores>,
}

enum Factor {
    Ready(Matrices),
    /// Rows of packed or narrow weights.
    ToWiden(Array),
}

impl Product {
    /// For a product whose sides [suit the library](Sides::suit_library).
    pub(super) fn as_call(&self, gpu: &Gpu) -> Option<Call> {
        let (Sides { batch, m, .. }, dtype) = (self.sides, self.dtype());
        let b = stored(&self.b)?;
        // Rounding both factors to TF32, or the weights to bf16, errs less than 8-bit activations may.
        let cores = match dtype {
            DType::F16 => Some(Cores::F16),
            DType::BF16 => Some(Cores::Bf16),
            DType::F32 if self.rounding.is_some() && has(gpu, Cores::Tf32) => Some(Cores::Tf32),
            _ => None,
        };
        let may_widen = match self.rounding {
            Some(Cores::Int8) => matches!(cores, Some(Cores::Bf16 | Cores::Tf32)),
            _ => dtype == DType::F32,
        };
        let right = match self.right {
            Right::Along(dim) if b.dtype == dtype => {
                let right = matrices(&b, batch)?;
                let is_by_rows = dim + 1 == b.shape().len();
                Factor::Ready(if is_by_rows { transposed(right) } else { right })
            }
            _ if may_widen && m >= WORTH_WIDENING => Factor::ToWiden(b),
            _ => return None,
        };
        Some(Call {
            left: matrices(&stored(&self.a)?, batch)?,
            right,
            cores,
            bias: match &self.bias {
                Some(bias) => Some(stored(bias).filter(|bias| bias.dtype == dtype)?),
                None => None,
            },
        })
    }

    /// Its results, if it is the library's to compute.
    pub(in crate::kernels) fn run_on_library(&self, gpu: &Gpu) -> Option<Result<Array>> {
        let (call, blas) = (self.call.as_ref()?, gpu.blas.as_ref()?);
        let (Sides { batch, m, n }, dtype) = (self.sides, self.dtype());
        let (k, name) = (self.a.shape()[self.a.shape().len() - 1], blas.name()?);
        let cores = call.cores;
        let mut variant = KernelVariant::new(cores.map_or(name, |cores| {
            lasting(&format!("{TENSOR_CORES}-{}-{name}", cores.name()))
        }));
        variant.tensor_cores = cores.is_some();

        let run = || {
            let result = gpu.empty(&[self.count()], dtype)?;
            if let Some(bias) = &call.bias {
                let rows = result.viewed(Layout::dense(bias.shape()));
                fusion::write_into(gpu, View::of(bias), &rows)?;
            }
            let multiply = |right: Matrices, first: usize, columns: usize| -> Result<()> {
                let results = Matrices {
                    buffer: result.memory.handle(),
                    offset: first,
                    strides: [m * n, n, 1],
                };
                blas.multiply(Gemm {
                    dtype,
                    allows_tf32: cores == Some(Cores::Tf32),
                    accumulates: call.bias.is_some(),
                    sizes: [batch, m, k, columns],
                    operands: [call.left.clone(), right, results],
                })?;
                gpu.count_launch(&[variant], (batch * m * columns) as u64 * k as u64);
                Ok(())
            };
            match &call.right {
                Factor::Ready(right) => multiply(right.clone(), 0, n)?,
                Factor::ToWiden(weights) => {
                    let slabs = (n * k * dtype.size()).div_ceil(SLAB_BYTES);
                    let step = n.div_ceil(slabs).next_multiple_of(8);
                    (0..n).step_by(step).try_for_each(|first| {
                        let rows = step.min(n - first);
                        let wide = self.widened(gpu, weights, first, rows)?;
                        let right = Matrices {
                            buffer: wide.memory.handle(),
                            offset: 0,
                            strides: [0, 1, k],
                        };
                        multiply(right, first, rows)
                    })?;
                }
            }
            Ok(result)
        };
        Some(run())
    }

    fn widened(&self, gpu: &Gpu, weights: &Array, first: usize, rows: usize) -> Result<Array> {
        let (shape, strides) = (weights.shape(), weights.layout.strides());
        let slab = weights.viewed(Layout::strided(
            [(rows, strides[0]), (shape[1], strides[1])],
            weights.layout.offset() + first * strides[0],
        ));
        match self.right {
            Right::Packed(format) => dequantize(gpu, &slab, format, self.dtype()),
            _ => fusion::cast(gpu, &slab, self.dtype()),
        }
    }
}
