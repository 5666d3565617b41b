//! Large products by a vendor's library.

use cubecl::server::Handle;
use tensorjack::{DType, Result};

/// A library of matrix products, for [`GpuBuilder::with_blas`](crate::GpuBuilder::with_blas).
pub trait Blas: Send + Sync + 'static {
    /// Its name in the counters, or `None` if it cannot be used. The answer must not change. It is
    /// first asked at the first large product, so the library need not be loaded before.
    fn name(&self) -> Option<&'static str>;

    /// Starts `gemm` on the device's one stream, after what has been launched.
    fn multiply(&self, gemm: Gemm) -> Result<()>;
}

/// Products of `[m, k]` and `[k, n]` matrices of floats. Half types are added up in `f32`, and rounded once.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gemm {
    /// That of all three operands.
    pub dtype: DType,
    /// Whether `f32` factors may be rounded to TF32.
    pub allows_tf32: bool,
    /// Whether the products are added to the results, or replace them.
    pub accumulates: bool,
    /// The number of products, then `m`, `k` and `n`.
    pub sizes: [usize; 4],
    /// The left factors, the right ones and the results, whose columns are neighbours.
    pub operands: [Matrices; 3],
}

/// An operand of a [`Gemm`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Matrices {
    /// It holds every element.
    pub buffer: Handle,
    /// In elements, as the strides are.
    pub offset: usize,
    /// Between matrices, rows and columns. Of the last two, one is 1 and the other passes a whole line.
    pub strides: [usize; 3],
}
