//! The frozen set of ops that every backend implements.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::borrow::Cow;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{DType, Scalar};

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
