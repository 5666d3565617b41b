//! Choosing the kernel for a matrix product.

use tensorjack::op::BinaryOp;
use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Layout, Result};

use super::rows::{Reader, Rows, RowsKind, readable};
use super::{dot, tensor_cores, tiled};
use crate::device::{Arguments, Array, Gpu};
use crate::fusion::{self, Function};
use crate::ir::{Value, Var, when};

/// With this few rows or columns, or results, most of a tile would be idle.
const THIN: usize = 4;
const FEW_RESULTS: usize = 256;

/// For each of `batch` pairs, the dot product of each of `m` rows of `a` with each of `n` of `b`.
pub(super) struct Product<'a> {
    pub(super) a: Rows<'a>,
    pub(super) b: Rows<'a>,
    pub(super) bias: Option<Rows<'a>>,
    pub(super) batch: usize,
    pub(super) m: usize,
    pub(super) n: usize,
}

/// What a kernel's code depends on, of a [`Product`] and the array that it goes into.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ProductKind {
    pub(super) a: RowsKind,
    pub(super) b: RowsKind,
    bias: Option<RowsKind>,
    pub(super) result: DType,
}

impl<'a> Product<'a> {
    fn run(self, gpu: &Gpu) -> Result<Array> {
        if self.m.min(self.n) <= THIN || self.m * self.n <= FEW_RESULTS {
            dot::run(gpu, self)
        } else {
            tiled::run(gpu, self)
        }
    }

    pub(super) fn count(&self) -> usize {
        self.batch * self.m * self.n
    }

    /// Adds what [`Operands::new`] declares, and then the result.
    pub(super) fn add_to(&self, result: &'a Array, arguments: &mut Arguments<'a>) -> ProductKind {
        [&self.a, &self.b]
            .into_iter()
            .chain(&self.bias)
            .for_each(|rows| rows.add_to(arguments));
        arguments.sizes([self.m, self.n]);
        arguments.buffer(&result.memory);
        ProductKind {
            a: self.a.kind(),
            b: self.b.kind(),
            bias: self.bias.as_ref().map(Rows::kind),
            result: result.dtype,
        }
    }
}

/// A [`Product`] inside a kernel.
pub(super) struct Operands {
    pub(super) a: Reader,
    pub(super) b: Reader,
    bias: Option<Reader>,
    pub(super) m: Value,
    pub(super) n: Value,
}

impl Operands {
    pub(super) fn new(kind: ProductKind) -> Self {
        let (a, b, bias) = (
            Reader::new(kind.a),
            Reader::new(kind.b),
            kind.bias.map(Reader::new),
        );
        let [m, n] = crate::ir::parameters();
        Self { a, b, bias, m, n }
    }

    /// What to add to one part of a sum in `column`. Only the first part gets the bias.
    pub(super) fn bias(&self, column: Value, split: Value) -> Option<Value> {
        self.bias.as_ref().map(|bias| {
            let term = Var::new(Value::constant(
                crate::numeric::working_type(bias.dtype()),
                0,
            ));
            when(split.eq(0) & column.lt(self.n), || {
                term.set(bias.only_row().number(column))
            });
            term.get()
        })
    }
}

/// `[..., m, k]` times `[..., k, n]`, with equal batch dims.
pub(crate) fn matmul(gpu: &Gpu, a: &Array, b: &Array) -> Result<Array> {
    if let Some(result) = tensor_cores::try_product(gpu, a, b, a.dtype)? {
        return Ok(result);
    }
    let rank = a.shape().len();
    let (batch, m, n) = (
        a.shape()[..rank - 2].iter().product(),
        a.shape()[rank - 2],
        b.shape()[rank - 1],
    );
    Product {
        a: Rows::along_last(a),
        b: Rows::along(b, rank - 2),
        bias: None,
        batch,
        m,
        n,
    }
    .run(gpu)
}

/// `x` times the transpose of `weight`, which is read as it is stored.
pub(crate) fn linear(
    gpu: &Gpu,
    x: &Array,
    weight: &Array,
    format: Option<QuantFormat>,
    bias: Option<&Array>,
) -> Result<Array> {
    let weight = readable(gpu, weight, format)?;
    let (a, b) = (Rows::along_last(x), Rows::of_weights(&weight, format));
    let (m, n) = (a.count(), b.count());
    if x.layout.is_dense() {
        let matrix = x.viewed(Layout::dense(&[m, a.len]));
        let transposed = weight.viewed(Layout::strided(
            weight.layout.dims().rev(),
            weight.layout.offset(),
        ));
        let dtype = if bias.is_some() { DType::F32 } else { x.dtype };
        if let Some(product) = tensor_cores::try_product(gpu, &matrix, &transposed, dtype)? {
            let Some(bias) = bias else { return Ok(product) };
            let bias = fusion::cast(gpu, bias, dtype)?.viewed(Layout::strided([(m, 0), (n, 1)], 0));
            return fusion::chain(
                gpu,
                &product,
                &bias,
                [
                    Function::Binary(BinaryOp::Add, dtype),
                    Function::cast(dtype, x.dtype),
                ],
            );
        }
    }
    Product {
        a,
        b,
        bias: bias.map(Rows::along_last),
        batch: 1,
        m,
        n,
    }
    .run(gpu)
}

/// `x` times a packed matrix itself.
pub(crate) fn packed_matmul(
    gpu: &Gpu,
    x: &Array,
    packed: &Array,
    format: QuantFormat,
) -> Result<Array> {
    let packed = readable(gpu, packed, Some(format))?;
    let (a, b) = (
        Rows::along_last(x),
        Rows::of_packed_columns(&packed, format),
    );
    Product {
        m: a.count(),
        n: b.count(),
        a,
        b,
        bias: None,
        batch: 1,
    }
    .run(gpu)
}
