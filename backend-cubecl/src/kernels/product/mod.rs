//! Matrix products and convolutions, and choosing the kernel for one.

mod convolution;
mod dot;
mod factors;
mod int8;
mod library;
mod mma;
mod tiled;
mod tiling;

use tensorjack::op::{Activations, Precision};
use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Layout, Result};

use super::packed::scaled_run;
use super::patches::Patches;
use super::rows::{Rows, readable};
use crate::device::{Gpu, Variant};
use crate::fusion::{Fused, Source, View};
use crate::ir::Cores;
pub(crate) use convolution::takes_convolution;
use factors::Factors;

/// With this few rows or columns, or results, most of a tile would be idle.
const THIN: usize = 4;
const FEW_RESULTS: usize = 256;

/// How the right factor's rows are read.
enum Right {
    Along(usize),
    Packed(QuantFormat),
    PackedColumns(QuantFormat),
    Patches(Patches),
}

/// The sides of a product: `batch` pairs of `m` rows and `n` rows.
#[derive(Clone, Copy, PartialEq)]
struct Sides {
    batch: usize,
    m: usize,
    n: usize,
}

impl Sides {
    fn count(self) -> usize {
        self.batch * self.m * self.n
    }

    fn is_thin(self) -> bool {
        self.m.min(self.n) <= THIN || self.m * self.n <= FEW_RESULTS
    }

    /// About how often an element is read, of the factor that is multiplied by `other` rows.
    fn reads(self, other: usize) -> usize {
        if self.is_thin() {
            other
        } else {
            other.div_ceil(64)
        }
    }

    /// A thin product normalizes its own rows, which saves a launch in each step of decoding.
    fn left(self, gpu: &Gpu, a: &View, for_library: bool) -> Result<Source> {
        let is_few_rows = self.batch == 1 && self.m <= THIN;
        let staged = is_few_rows.then(|| a.normalized(gpu)).flatten();
        staged.map_or_else(|| operand(gpu, a, self.reads(self.n), for_library), Ok)
    }
}

fn operand(gpu: &Gpu, x: &View, reads: usize, for_library: bool) -> Result<Source> {
    match for_library {
        true => x.array(gpu).map(Source::from),
        false => x.source(gpu, reads),
    }
}

/// For each pair, the dot product of each row along the last dim of `a` with each row of `b`.
pub(crate) struct Product {
    a: Source,
    b: Source,
    right: Right,
    /// A row for each row of the results.
    bias: Option<Source>,
    sides: Sides,
    /// What the op lets the factors be rounded to.
    rounding: Option<Cores>,
    /// Set if a vendor's library computes it.
    call: Option<library::Call>,
}

fn rows_in(x: &View) -> usize {
    x.shape()[..x.shape().len() - 1].iter().product()
}

impl Product {
    /// `[..., m, k]` times `[..., k, n]`, with equal batch dims.
    pub(crate) fn matmul(gpu: &Gpu, a: &View, b: &View, precision: Precision) -> Result<Product> {
        let dims: Vec<_> = b.layout.dims().collect();
        let (pairs, matrix) = dims.split_at(dims.len() - 2);
        // With one right factor for all, the left ones are the rows of one matrix.
        let is_shared = pairs.iter().all(|&(size, stride)| size == 1 || stride == 0);
        let (b, batch) = match is_shared {
            true => (
                b.viewed(Layout::strided(matrix.iter().copied(), b.layout.offset())),
                1,
            ),
            false => (b.clone(), pairs.iter().map(|&(size, _)| size).product()),
        };
        let (m, n) = (rows_in(a) / batch, matrix[1].0);
        let sides = Sides { batch, m, n };
        let for_library = sides.suit_library(gpu, a);
        let product = Product {
            a: sides.left(gpu, a, for_library)?,
            b: operand(gpu, &b, sides.reads(m), for_library)?,
            right: Right::Along(b.shape().len() - 2),
            bias: None,
            sides,
            rounding: (precision == Precision::Tf32).then_some(Cores::Tf32),
            call: None,
        };
        Ok(product.offered(gpu, for_library))
    }

    fn offered(mut self, gpu: &Gpu, to_library: bool) -> Product {
        self.call = to_library.then(|| self.as_call(gpu)).flatten();
        self
    }

    /// A library's kernel takes no epilogue.
    pub(super) fn is_ours(&self) -> bool {
        self.call.is_none()
    }

    /// `x` times the transpose of `weight`, which is read as it is stored.
    pub(crate) fn linear(
        gpu: &Gpu,
        [x, weight]: [&View; 2],
        packing: Option<(QuantFormat, Activations)>,
        bias: Option<&View>,
    ) -> Result<Product> {
        let (m, n) = (rows_in(x), weight.shape()[0]);
        let sides = Sides { batch: 1, m, n };
        let for_library = sides.suit_library(gpu, x);
        let (b, right) = match packing {
            Some((format, _)) => (packed(gpu, weight, format)?, Right::Packed(format)),
            None => (
                operand(gpu, weight, sides.reads(m), for_library)?,
                Right::Along(1),
            ),
        };
        let for_each_row = |bias: &View| {
            let dims = [(m, 0), (n, bias.layout.strides()[0])];
            let rows = bias.viewed(Layout::strided(dims, bias.layout.offset()));
            operand(gpu, &rows, 1, for_library)
        };
        let product = Product {
            a: sides.left(gpu, x, for_library)?,
            b,
            right,
            bias: bias.map(for_each_row).transpose()?,
            sides,
            rounding: matches!(packing, Some((_, Activations::Int8))).then_some(Cores::Int8),
            call: None,
        };
        Ok(product.offered(gpu, for_library))
    }

    /// `x` times a packed matrix itself.
    pub(crate) fn packed_matmul(
        gpu: &Gpu,
        [x, matrix]: [&View; 2],
        format: QuantFormat,
    ) -> Result<Product> {
        let n = matrix.shape()[1] / format.block_bytes() * format.block_len();
        let sides = Sides {
            batch: 1,
            m: rows_in(x),
            n,
        };
        Ok(Product {
            a: sides.left(gpu, x, false)?,
            b: packed(gpu, matrix, format)?,
            right: Right::PackedColumns(format),
            bias: None,
            sides,
            rounding: None,
            call: None,
        })
    }

    pub(super) fn count(&self) -> usize {
        self.sides.count()
    }

    pub(super) fn dtype(&self) -> DType {
        self.a.dtype
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = &Source> {
        [&self.a, &self.b].into_iter().chain(&self.bias)
    }

    fn factors(&self) -> Factors<'_> {
        let b = match &self.right {
            &Right::Along(dim) => Rows::along(&self.b, dim),
            &Right::Packed(format) => Rows::of_weights(&self.b, Some(format)),
            &Right::PackedColumns(format) => Rows::of_packed_columns(&self.b, format),
            Right::Patches(patches) => Rows::of_patches(&self.b, patches),
        };
        Factors {
            a: Rows::along_last(&self.a).fitted(),
            b: b.fitted(),
            bias: self.bias.as_ref().map(Rows::along_last),
            sides: self.sides,
        }
    }

    /// The float cores that give the op's bound, and into how many parts they need `b` split.
    fn float_cores(&self) -> Option<(Cores, u32)> {
        let is_packed = matches!(self.right, Right::Packed(_));
        match (self.a.dtype, self.b.dtype, self.rounding) {
            (DType::F16, DType::F16, _) => Some((Cores::F16, 1)),
            (DType::BF16, DType::BF16, _) => Some((Cores::Bf16, 1)),
            (DType::F32, DType::F32, Some(Cores::Tf32)) => Some((Cores::Tf32, 1)),
            // Rounding a weight to bf16 moves a term by less than 8-bit activations may, and is quicker.
            (DType::BF16, _, Some(Cores::Int8)) => Some((Cores::Bf16, 1)),
            (DType::BF16, _, None) if is_packed => Some((Cores::Bf16, 3)),
            _ => None,
        }
    }
}

fn packed(gpu: &Gpu, matrix: &View, format: QuantFormat) -> Result<Source> {
    readable(gpu, &matrix.array(gpu)?, Some(format)).map(Source::from)
}

/// Launches one product, or thin ones that [join](Product::joins).
///
/// The kind of kernel follows from the op and its sizes, and never from a timing, because it decides
/// the last bits.
pub(super) fn launch(gpu: &Gpu, products: &[&Product], epilogue: &Fused) -> Result<()> {
    let product = products[0];
    if product.sides.is_thin() {
        return dot::launch(gpu, products, epilogue);
    }
    let trusts = |cores| gpu.trusts(Variant::Product(cores));
    match (product.float_cores(), &product.right) {
        (Some((cores, parts)), _) if trusts(cores)? => {
            mma::launch(gpu, product.factors(), (cores, parts), epilogue)
        }
        (_, &Right::Packed(format))
            if product.rounding == Some(Cores::Int8)
                && let Some(run) = scaled_run(format)
                && trusts(Cores::Int8)? =>
        {
            int8::launch(gpu, product.factors(), run, epilogue)
        }
        _ => tiled::launch(gpu, product.factors(), epilogue),
    }
}
