//! The frozen set of ops that every backend implements.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::borrow::Cow;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::broadcast::Broadcast;
use super::check::{Check, Specs, Takes, one, with_positions};
use crate::backend::Operand;
use crate::error::require;
use crate::shape::{self, same_shape, with_size};
use crate::{DType, Result, Scalar, Spec};

/// An op that a backend must implement. This enum never grows, so match it in full.
///
/// Operands are listed in parentheses. A backend gets them already broadcast, never empty, and of
/// one dtype unless the variant says otherwise. Half types compute and accumulate in `f32` and
/// round once, to nearest even. Integers wrap.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Primitive {
    /// `()`: every element is `value`. An integer dtype can hold it; `Bool` takes `value != 0`.
    Fill {
        shape: Vec<usize>,
        value: Scalar,
        dtype: DType,
    },
    /// `()`: the `u32` values `0..len`.
    Iota { len: usize },
    /// `()`: `len` random `u32` words. Word `i` is lane `i % 4` of Philox4x32-10, with the counter
    /// `[low, high, 0, 0]` of `i / 4` and the key `[low, high]` of `seed`.
    RandomBits { len: usize, seed: u64 },
    /// `(x)`: a dense copy. `x` keeps its strides whatever the backend asked for.
    Copy,
    /// `(x)`: converts values. Floats round to nearest even. A float becomes an integer by
    /// truncating and saturating, with NaN as 0. Integers wrap. `Bool` takes `x != 0`.
    Cast { dtype: DType },
    /// `(x)`: the same little-endian bytes as another dtype; neither is `Bool`. `x` is dense.
    Bitcast { dtype: DType },
    /// `(x, source)`: `x` with `source` in place of its slice from `start` along `dim`.
    /// Write into `x` when [`Operand::reusable`](crate::backend::Operand::reusable) allows it.
    WriteSlice { dim: usize, start: usize },
    /// `(x)`
    Unary(UnaryOp),
    /// `(a, b)`
    Binary(BinaryOp),
    /// `(a, b)`, giving `Bool`. With a NaN, only `Ne` is true.
    Compare(CompareOp),
    /// `(condition, a, b)`: `a` where the `Bool` condition holds, otherwise `b`.
    Select,
    /// `(x)`: combines the elements along `dim`, which stays, with size 1.
    Reduce { op: ReduceOp, dim: usize },
    /// `(x)`: the `u32` position along `dim` of the first extreme, or of the first NaN if there is
    /// one. The dim stays, with size 1.
    ArgReduce { op: Extreme, dim: usize },
    /// `(x)`: the running sum along `dim`, each element included in its own.
    Scan { dim: usize },
    /// `(x)`: the sorted values along `dim`, and the `u32` positions they came from. The sort is
    /// stable in both directions, NaN is the largest value, and -0 equals 0.
    Sort { dim: usize, descending: bool },
    /// `(x, index)`: for `dim` 1, `out[i][j] = x[i][index[i][j]]`.
    ///
    /// `index` is `u32`, `i32` or `i64`, has the rank of `x`, and is no larger in the other dims.
    /// A value that is out of range is
    /// [`CoreError::index_out_of_range`](crate::CoreError::index_out_of_range) for the op `origin`.
    Gather {
        dim: usize,
        origin: Cow<'static, str>,
    },
    /// `(x, index, source)`: `x`, where for `dim` 1 `source[i][j]` goes to `out[i][index[i][j]]`.
    ///
    /// `index` and `origin` are as in `Gather`, and `source` has the shape of `index`.
    Scatter {
        dim: usize,
        mode: ScatterMode,
        origin: Cow<'static, str>,
    },
    /// `(a, b)`: `[..., m, k]` times `[..., k, n]`, for any dtype but `Bool`.
    Matmul { precision: Precision },
}

/// A function of one element. Only `Neg` and `Abs` take integers, and none takes `Bool`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnaryOp {
    Neg,
    Abs,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Erf,
    Floor,
    Ceil,
    /// Ties go to even.
    Round,
    Trunc,
}

/// A function of two elements. `Bool` takes only `Maximum`, `Minimum`, `And`, `Or` and `Xor`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Integers truncate, and give 0 for a zero divisor.
    Div,
    /// The exact remainder, with the sign of `a`. Integers give 0 for a zero divisor.
    Fmod,
    /// As C's `pow`. A negative integer exponent gives 0, unless the base is 1 or -1.
    Pow,
    /// NaN if either is NaN.
    Maximum,
    /// NaN if either is NaN.
    Minimum,
    /// Not for floats.
    And,
    /// Not for floats.
    Or,
    /// Not for floats.
    Xor,
    /// Integers only. A count that is negative, or the width or more, gives 0.
    ShiftLeft,
    /// Integers only; signed ones fill with the sign. A count that is negative, or the width or
    /// more, shifts every bit out.
    ShiftRight,
}

/// A comparison.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CompareOp {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

/// How [`Primitive::Reduce`] combines elements. `Bool` takes only `Max` and `Min`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReduceOp {
    /// Stays accurate over millions of elements, which one running `f32` total does not.
    Sum,
    Prod,
    /// NaN if any element is NaN.
    Max,
    /// NaN if any element is NaN.
    Min,
}

/// Which end [`Primitive::ArgReduce`] looks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Extreme {
    Max,
    Min,
}

/// What [`Primitive::Scatter`] does at the target.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ScatterMode {
    /// Of duplicates, the last along the dim wins.
    Replace,
    /// Not for `Bool`.
    Add,
}

/// How far a product may round its `f32` operands. A backend is always free to be exact.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Precision {
    /// Operands keep every bit.
    #[default]
    Full,
    /// Operands may be rounded to 10 bits of mantissa, for tensor cores.
    Tf32,
}

impl Primitive {
    /// See [`Op::name`](super::Op::name).
    pub fn name(&self) -> &str {
        match self {
            Self::Fill { .. } => "full",
            Self::Iota { .. } => "arange",
            Self::RandomBits { .. } => "random_bits",
            Self::Copy => "contiguous",
            Self::Cast { .. } => "cast",
            Self::Bitcast { .. } => "bitcast",
            Self::WriteSlice { .. } => "slice_scatter",
            Self::Select => "where",
            Self::Reduce {
                op: ReduceOp::Sum, ..
            } => "sum",
            Self::Reduce {
                op: ReduceOp::Prod, ..
            } => "prod",
            Self::Reduce {
                op: ReduceOp::Max, ..
            } => "amax",
            Self::Reduce {
                op: ReduceOp::Min, ..
            } => "amin",
            Self::ArgReduce {
                op: Extreme::Max, ..
            } => "argmax",
            Self::ArgReduce {
                op: Extreme::Min, ..
            } => "argmin",
            Self::Scan { .. } => "cumsum",
            Self::Sort { .. } => "sort",
            Self::Matmul { .. } => "matmul",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare(op) => op.name(),
            Self::Gather { origin, .. } | Self::Scatter { origin, .. } => origin,
        }
    }
}

impl UnaryOp {
    /// See [`Op::name`](super::Op::name).
    pub fn name(self) -> &'static str {
        match self {
            Self::Neg => "neg",
            Self::Abs => "abs",
            Self::Sqrt => "sqrt",
            Self::Exp => "exp",
            Self::Expm1 => "expm1",
            Self::Log => "log",
            Self::Log1p => "log1p",
            Self::Sin => "sin",
            Self::Cos => "cos",
            Self::Tanh => "tanh",
            Self::Erf => "erf",
            Self::Floor => "floor",
            Self::Ceil => "ceil",
            Self::Round => "round",
            Self::Trunc => "trunc",
        }
    }
}

impl BinaryOp {
    /// See [`Op::name`](super::Op::name).
    pub fn name(self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Sub => "sub",
            Self::Mul => "mul",
            Self::Div => "div",
            Self::Fmod => "fmod",
            Self::Pow => "pow",
            Self::Maximum => "maximum",
            Self::Minimum => "minimum",
            Self::And => "bitwise_and",
            Self::Or => "bitwise_or",
            Self::Xor => "bitwise_xor",
            Self::ShiftLeft => "bitwise_left_shift",
            Self::ShiftRight => "bitwise_right_shift",
        }
    }
}

impl CompareOp {
    /// See [`Op::name`](super::Op::name).
    pub fn name(self) -> &'static str {
        match self {
            Self::Eq => "eq",
            Self::Ne => "ne",
            Self::Lt => "lt",
            Self::Le => "le",
            Self::Gt => "gt",
            Self::Ge => "ge",
        }
    }
}

#[inline]
pub(super) fn broadcast(op: &Primitive, call: &mut Broadcast<'_>) {
    match op {
        Primitive::Binary(_) | Primitive::Compare(_) | Primitive::Select => call.all(),
        Primitive::Matmul { .. } => {
            let (rank, left) = (call.result.len(), call.operands[0].shape());
            let depth = left[left.len() - 1];
            call.some(0..1, &with_size(call.result, rank - 1, depth));
            call.some(1..2, &with_size(call.result, rank - 2, depth));
        }
        Primitive::Fill { .. }
        | Primitive::Iota { .. }
        | Primitive::RandomBits { .. }
        | Primitive::Copy
        | Primitive::Cast { .. }
        | Primitive::Bitcast { .. }
        | Primitive::WriteSlice { .. }
        | Primitive::Unary(_)
        | Primitive::Reduce { .. }
        | Primitive::ArgReduce { .. }
        | Primitive::Scan { .. }
        | Primitive::Sort { .. }
        | Primitive::Gather { .. }
        | Primitive::Scatter { .. } => {}
    }
}

#[inline]
pub(super) fn infer(primitive: &Primitive, check: Check<'_>) -> Result<Specs> {
    let op = check.op;
    Ok(one(match *primitive {
        Primitive::Fill {
            ref shape,
            value,
            dtype,
        } => {
            check.operands::<0>()?;
            value.check_fits(op, dtype)?;
            Spec::new(shape, dtype)
        }
        Primitive::Iota { len } => {
            check.operands::<0>()?;
            check.countable(len)?;
            Spec::new([len], DType::U32)
        }
        Primitive::RandomBits { len, .. } => {
            check.operands::<0>()?;
            Spec::new([len], DType::U32)
        }
        Primitive::Copy => check.operands::<1>()?[0].spec(),
        Primitive::Cast { dtype } => Spec::new(check.operands::<1>()?[0].shape(), dtype),
        Primitive::Bitcast { dtype } => bitcast(check, dtype)?,
        Primitive::WriteSlice { dim, start } => {
            let [x, source] = check.operands()?;
            check.same_dtype(x, [source], Takes::Any)?;
            let (size, length) = (check.size(x, dim)?, check.size(source, dim)?);
            check.shaped("the source", source, &with_size(x.shape(), dim, length))?;
            let fits = start.saturating_add(length) <= size;
            require!(
                fits,
                op,
                "{length} positions from {start} do not fit in dim {dim} of size {size}"
            );
            x.spec()
        }
        Primitive::Unary(unary) => {
            let [x] = check.operands()?;
            let exact = matches!(unary, UnaryOp::Neg | UnaryOp::Abs);
            check.dtype(
                x.dtype(),
                if exact { Takes::Numbers } else { Takes::Floats },
            )?;
            x.spec()
        }
        Primitive::Binary(binary) => pair(check, binary_takes(binary))?,
        Primitive::Compare(_) => Spec::new(pair(check, Takes::Any)?.shape(), DType::Bool),
        Primitive::Select => {
            let [condition, a, b] = check.operands()?;
            check.dtype(condition.dtype(), Takes::Bool)?;
            let shape = shape::broadcast(
                op,
                condition.shape(),
                &shape::broadcast(op, a.shape(), b.shape())?,
            )?;
            Spec::new(shape, check.same_dtype(a, [b], Takes::Any)?)
        }
        Primitive::Reduce { op: reduce, dim } => {
            let [x] = check.operands()?;
            check.size(x, dim)?;
            match reduce {
                ReduceOp::Sum | ReduceOp::Prod => drop(check.dtype(x.dtype(), Takes::Numbers)?),
                ReduceOp::Max | ReduceOp::Min => has_extreme(check, x, dim)?,
            }
            Spec::new(with_size(x.shape(), dim, 1), x.dtype())
        }
        Primitive::ArgReduce { dim, .. } => {
            let [x] = check.operands()?;
            check.countable(check.size(x, dim)?)?;
            has_extreme(check, x, dim)?;
            Spec::new(with_size(x.shape(), dim, 1), DType::U32)
        }
        Primitive::Scan { dim } => {
            let [x] = check.operands()?;
            check.size(x, dim)?;
            check.dtype(x.dtype(), Takes::Numbers)?;
            x.spec()
        }
        Primitive::Sort { dim, .. } => {
            let [x] = check.operands()?;
            check.countable(check.size(x, dim)?)?;
            return Ok(with_positions(x.shape(), x.dtype()));
        }
        Primitive::Gather { dim, .. } => {
            let [x, index] = check.operands()?;
            addresses(check, x, index, dim)?;
            Spec::new(index.shape(), x.dtype())
        }
        Primitive::Scatter { dim, mode, .. } => {
            let [x, index, source] = check.operands()?;
            check.same_dtype(
                x,
                [source],
                if mode == ScatterMode::Add {
                    Takes::Numbers
                } else {
                    Takes::Any
                },
            )?;
            addresses(check, x, index, dim)?;
            check.shaped("the source", source, index.shape())?;
            x.spec()
        }
        Primitive::Matmul { .. } => matmul(check)?,
    }))
}

pub(super) fn binary_takes(op: BinaryOp) -> Takes {
    use BinaryOp::*;
    match op {
        Add | Sub | Mul | Div | Fmod | Pow => Takes::Numbers,
        Maximum | Minimum => Takes::Any,
        And | Or | Xor => Takes::IntegersOrBool,
        ShiftLeft | ShiftRight => Takes::Integers,
    }
}

/// Two operands of one dtype that broadcast.
#[inline]
pub(super) fn pair(check: Check<'_>, takes: Takes) -> Result<Spec> {
    let [a, b] = check.operands()?;
    let dtype = check.same_dtype(a, [b], takes)?;
    if same_shape(a.shape(), b.shape()) {
        return Ok(a.spec());
    }
    Ok(Spec::new(
        shape::broadcast(check.op, a.shape(), b.shape())?,
        dtype,
    ))
}

pub(super) fn has_extreme(check: Check<'_>, x: &Operand, dim: usize) -> Result<()> {
    require!(
        x.shape()[dim] > 0,
        check.op,
        "dim {dim} of shape {:?} is empty, so it has no extreme",
        x.shape()
    );
    Ok(())
}

fn addresses(check: Check<'_>, x: &Operand, index: &Operand, dim: usize) -> Result<()> {
    check.index(index, check.size(x, dim)?)?;
    let (shape, within) = (index.shape(), x.shape());
    let fits =
        shape.len() == within.len() && (0..shape.len()).all(|d| d == dim || shape[d] <= within[d]);
    require!(
        fits,
        check.op,
        "an index of shape {shape:?} does not fit shape {within:?} outside dim {dim}"
    );
    Ok(())
}

fn bitcast(check: Check<'_>, to: DType) -> Result<Spec> {
    let [x] = check.operands()?;
    let from = check.dtype(x.dtype(), Takes::Numbers)?;
    check.dtype(to, Takes::Numbers)?;
    if from.size() == to.size() {
        return Ok(Spec::new(x.shape(), to));
    }
    let last = check.last_size(x)?;
    let bytes = last * from.size();
    require!(
        bytes.is_multiple_of(to.size()),
        check.op,
        "a last dim of {last} {from} is not a whole number of {to}"
    );
    Ok(Spec::new(
        with_size(x.shape(), x.rank() - 1, bytes / to.size()),
        to,
    ))
}

fn matmul(check: Check<'_>) -> Result<Spec> {
    let [a, b] = check.operands()?;
    let dtype = check.same_dtype(a, [b], Takes::Numbers)?;
    let (left, right) = (a.shape(), b.shape());
    let ([left_batch @ .., m, k], [right_batch @ .., inner, n]) = (left, right) else {
        let message = alloc::format!("shapes {left:?} and {right:?} are not both matrices");
        return Err(crate::CoreError::invalid_argument(check.op, message));
    };
    require!(
        k == inner,
        check.op,
        "shapes {left:?} and {right:?} have inner sizes {k} and {inner}"
    );
    let mut shape = shape::broadcast(check.op, left_batch, right_batch)?;
    shape.extend([*m, *n]);
    Ok(Spec::new(shape, dtype))
}
