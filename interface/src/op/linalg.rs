//! Factoring square matrices, a column at a time.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::check::{Check, Takes};
use super::steps::widen;
use crate::error::require;
use crate::shape::broadcast;
use crate::{DType, Result, Spec, Tensor};

/// Ops on `[batch, n, n]`. A matrix that they cannot factor gives NaN or infinities.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LinalgOp {
    /// `(a)`, of which only the lower triangle counts.
    Cholesky,
    /// `(a, b)`, with `b` as `[batch, n, columns]`.
    Solve,
    /// `(a)`: gives `[batch]`.
    Det,
}

pub(super) fn name(op: &LinalgOp) -> &'static str {
    match op {
        LinalgOp::Cholesky => "cholesky",
        LinalgOp::Solve => "solve",
        LinalgOp::Det => "det",
    }
}

pub(super) fn infer(op: &LinalgOp, check: Check<'_>) -> Result<Spec> {
    let operands: &[_] = match op {
        LinalgOp::Solve => check.operands::<2>()?,
        LinalgOp::Cholesky | LinalgOp::Det => check.operands::<1>()?,
    };
    let (a, last) = (&operands[0], &operands[operands.len() - 1]);
    let dtype = check.same_dtype(a, operands, Takes::Floats)?;
    let [batch, n, _] = check.ranked("the matrices", a)?;
    check.shaped("the matrices", a, &[batch, n, n])?;
    check.shaped("the right side", last, &[batch, n, check.last_size(last)?])?;
    Ok(match op {
        LinalgOp::Cholesky | LinalgOp::Solve => last.spec(),
        LinalgOp::Det => Spec::new([batch], dtype),
    })
}

pub(super) fn decompose(op: LinalgOp, inputs: &[Tensor]) -> Result<Tensor> {
    let a = widen(&inputs[0])?;
    let [batch, n, _] = a.sizes()?;
    match op {
        LinalgOp::Cholesky => {
            let (mut rest, mut columns) = (a, Vec::new());
            for done in 0..n {
                let column = rest.narrow(2, 0, 1)?;
                let column = column.div(&column.narrow(1, 0, 1)?.sqrt()?)?;
                let below = column.slice(1, 1.., 1)?;
                rest = corner(&rest)?.sub(&below.mul(&below.transpose(1, 2)?)?)?;
                columns.push(column.pad([[0, 0], [done, 0], [0, 0]], 0)?);
            }
            Tensor::cat(&columns, 2)
        }
        LinalgOp::Det => {
            let mut product = Tensor::ones([batch, 1, 1], a.dtype(), a.device())?;
            for (row, is_swapped) in eliminate(a)? {
                let pivot = row.narrow(2, 0, 1)?;
                product = product.mul(&is_swapped.where_cond(&pivot.neg()?, &pivot)?)?;
            }
            product.reshape([batch])
        }
        LinalgOp::Solve => {
            let b = widen(&inputs[1])?;
            let mut solved = b.narrow(1, 0, 0)?;
            for (known, (row, _)) in eliminate(Tensor::cat(&[&a, &b], 2)?)?
                .iter()
                .rev()
                .enumerate()
            {
                let parts = row.split([1, known, b.size(2)?], 2)?;
                let next = parts[2].sub(&parts[1].matmul(&solved)?)?.div(&parts[0])?;
                solved = Tensor::cat(&[next, solved], 1)?;
            }
            Ok(solved)
        }
    }
}

/// Each matrix without its first row and column.
fn corner(a: &Tensor) -> Result<Tensor> {
    a.slice(1, 1.., 1)?.slice(2, 1.., 1)
}

/// Gaussian elimination with partial pivoting. Gives each row from its pivot on, and whether it was swapped up.
fn eliminate(mut rest: Tensor) -> Result<Vec<(Tensor, Tensor)>> {
    let mut rows = Vec::new();
    while let [batch, height @ (1..), width] = rest.sizes()? {
        let best = rest.narrow(2, 0, 1)?.abs()?.argmax(1, true)?;
        let row = rest.gather(1, &best.expand([batch, 1, width])?)?;
        let is_best = Tensor::iota(height, rest.device())?
            .unsqueeze(1)?
            .eq(&best)?;
        let below = is_best
            .where_cond(&rest.narrow(1, 0, 1)?, &rest)?
            .slice(1, 1.., 1)?;
        // Under a pivot of zero there is nothing to eliminate.
        let pivot = row.narrow(2, 0, 1)?;
        let factors = below
            .narrow(2, 0, 1)?
            .div(&pivot.masked_fill(&pivot.eq(0)?, 1)?)?;
        rest = below
            .slice(2, 1.., 1)?
            .sub(&factors.mul(&row.slice(2, 1.., 1)?)?)?;
        rows.push((row, best.ne(0)?));
    }
    Ok(rows)
}

/// Linear algebra on `[..., n, n]`.
impl Tensor {
    /// The lower triangular `L` for which `L Lᵀ` is this symmetric matrix, whose upper triangle is not read.
    ///
    /// It waits for the device, and fails unless the matrix is positive definite.
    pub fn cholesky(&self) -> Result<Self> {
        Self::composed("cholesky", || {
            let a = self.as_batch(self.square()?.0)?;
            let factor = a.run(LinalgOp::Cholesky, &[])?;
            factor.check_finite(&[&a.tril(0)?], "not positive definite")?;
            factor.reshape(self.shape())
        })
    }

    /// The `x` for which this matrix times `x` is `b`, which is `[..., n, columns]`, or a vector for each
    /// matrix or for all. Batch dims broadcast.
    ///
    /// It waits for the device, and fails if the matrix is singular.
    pub fn solve(&self, b: &Self) -> Result<Self> {
        Self::composed("solve", || {
            let ((batch, n), shape) = (self.square()?, b.shape());
            if shape.len() == 1 || shape == &self.shape()[..self.rank() - 1] {
                return self.solve(&b.unsqueeze(-1)?)?.squeeze(-1);
            }
            let fits = matches!(shape, &[.., rows, _] if rows == n);
            require!(
                fits,
                "",
                "a right side of {shape:?} does not fit matrices of {:?}",
                self.shape()
            );
            let (own, matrix) = shape.split_at(shape.len() - 2);
            let batch = broadcast("", batch, own)?;
            let (a, b) = (self.as_batch(&batch)?, b.as_batch(&batch)?);
            let x = a.run(LinalgOp::Solve, &[&b])?;
            x.check_finite(&[&a, &b], "singular")?;
            x.reshape([&batch, matrix].concat())
        })
    }

    /// The inverse. It waits for the device, and fails if the matrix is singular.
    #[doc(alias = "inverse")]
    pub fn inv(&self) -> Result<Self> {
        Self::composed("inv", || {
            let identity = Self::eye(self.square()?.1, self.dtype(), self.device())?;
            self.solve(&identity.expand(self.shape())?)
        })
    }

    /// The determinant.
    pub fn det(&self) -> Result<Self> {
        Self::composed("det", || {
            let (batch, _) = self.square()?;
            self.as_batch(batch)?
                .run(LinalgOp::Det, &[])?
                .reshape(batch)
        })
    }

    /// The batch dims, and the size of each matrix.
    fn square(&self) -> Result<(&[usize], usize)> {
        let shape = self.shape();
        let is_square = matches!(shape, [.., rows, columns] if rows == columns);
        require!(
            is_square,
            "",
            "expected square matrices, got shape {shape:?}"
        );
        Ok((&shape[..shape.len() - 2], shape[shape.len() - 1]))
    }

    fn as_batch(&self, batch: &[usize]) -> Result<Self> {
        let matrix = &self.shape()[self.rank() - 2..];
        let all = self.expand([batch, matrix].concat())?;
        all.reshape([batch.iter().product(), matrix[0], matrix[1]])
    }

    /// Fails if a matrix is not finite although its `sources` are.
    fn check_finite(&self, sources: &[&Self], problem: &str) -> Result<()> {
        let is_finite = |x: &Self| x.detach()?.abs()?.lt(f64::INFINITY)?.all([1, 2], false);
        let mut failed = is_finite(self)?.logical_not()?;
        for source in sources {
            failed = failed.logical_and(&is_finite(source)?)?;
        }
        let failed = failed.cast(DType::U32)?.to_vec::<u32>()?;
        let (first, dtype) = (failed.iter().position(|&flag| flag != 0), self.dtype());
        let index = first.unwrap_or_default();
        require!(
            first.is_none(),
            "",
            "matrix {index} is {problem}, or too nearly so for {dtype}"
        );
        Ok(())
    }
}
