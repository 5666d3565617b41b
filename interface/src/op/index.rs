//! Ops that read or write by index.
#![allow(missing_docs, reason = "each variant documents its fields")]

use serde::{Deserialize, Serialize};

use super::broadcast::Broadcast;
use super::check::{Check, Takes};
use super::primitive::{Primitive, ScatterMode};
use super::steps::along_dim;
use crate::backend::Operand;
use crate::error::require;
use crate::shape::{Dims, resolve_dim, with_size};
use crate::{DType, Dim, Result, Spec, Tensor};

/// Ops on whole rows, picked by `u32`, `i32` or `i64` indices.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum IndexOp {
    /// `(weight, ids)`: rows of a matrix, cast to `dtype`.
    Embedding { dtype: DType },
    /// `(x, index)`, with `index` of rank 1.
    IndexSelect { dim: usize },
    /// `(x, index, source)`, with `index` of rank 1.
    IndexAdd { dim: usize },
}

pub(super) fn name(op: &IndexOp) -> &'static str {
    match op {
        IndexOp::Embedding { .. } => "embedding",
        IndexOp::IndexSelect { .. } => "index_select",
        IndexOp::IndexAdd { .. } => "index_add",
    }
}

pub(super) fn infer(op: &IndexOp, check: Check<'_>) -> Result<Spec> {
    let selected = |x: &Operand, index: &Operand, dim: usize| -> Result<Dims> {
        check.index(index, check.size(x, dim)?)?;
        let [count] = check.ranked("the index", index)?;
        Ok(with_size(x.shape(), dim, count))
    };
    Ok(match *op {
        IndexOp::Embedding { dtype } => {
            let [weight, ids] = check.operands()?;
            rows_of(check, check.ranked("the weight", weight)?, ids, dtype)?
        }
        IndexOp::IndexSelect { dim } => {
            let [x, index] = check.operands()?;
            Spec::new(selected(x, index, dim)?, x.dtype())
        }
        IndexOp::IndexAdd { dim } => {
            let [x, index, source] = check.operands()?;
            check.same_dtype(x, [source], Takes::Numbers)?;
            check.shaped("the source", source, &selected(x, index, dim)?)?;
            x.spec()
        }
    })
}

pub(super) fn rows_of(
    check: Check<'_>,
    [rows, columns]: [usize; 2],
    ids: &Operand,
    dtype: DType,
) -> Result<Spec> {
    check.index(ids, rows)?;
    let mut shape = Dims::from_slice(ids.shape());
    shape.push(columns);
    Ok(Spec::new(shape, dtype))
}

pub(super) fn broadcast(op: &IndexOp, _call: &mut Broadcast<'_>) {
    match op {
        IndexOp::Embedding { .. } | IndexOp::IndexSelect { .. } | IndexOp::IndexAdd { .. } => {}
    }
}

pub(super) fn decompose(op: &IndexOp, inputs: &[Tensor], output: &Spec) -> Result<Tensor> {
    let (x, index) = (&inputs[0], &inputs[1]);
    match *op {
        IndexOp::Embedding { .. } => select("embedding", x, 0, index)?.reshape(output.shape()),
        IndexOp::IndexSelect { dim } => select("index_select", x, dim, index),
        IndexOp::IndexAdd { dim } => x.scatter_with(
            "index_add",
            ScatterMode::Add,
            dim,
            &spread(index, x, dim)?,
            &inputs[2],
        ),
    }
}

/// The slices of `x` along `dim` at each element of `index`.
pub(super) fn select(
    origin: &'static str,
    x: &Tensor,
    dim: usize,
    index: &Tensor,
) -> Result<Tensor> {
    x.gather_for(origin, dim, &spread(index, x, dim)?)
}

fn spread(index: &Tensor, x: &Tensor, dim: usize) -> Result<Tensor> {
    along_dim(index, dim, x.rank())?.expand(with_size(x.shape(), dim, index.numel()))
}

/// Indexing. Indices are `u32`, `i32` or `i64`; one that is negative or too large is an error.
impl Tensor {
    /// The slices along `dim` at the positions in the vector `index`.
    pub fn index_select(&self, dim: impl Dim, index: &Self) -> Result<Self> {
        self.along("index_select", dim, |x, dim| {
            x.run(IndexOp::IndexSelect { dim }, &[&index.at_least_vector()?])
        })
    }

    /// This tensor with slice `i` of `source` added to slice `index[i]` along `dim`.
    pub fn index_add(&self, dim: impl Dim, index: &Self, source: &Self) -> Result<Self> {
        let (index, source) = (index.at_least_vector()?, source.at_least_vector()?);
        self.along("index_add", dim, |x, dim| {
            x.run(IndexOp::IndexAdd { dim }, &[&index, &source])
        })
    }

    /// For `dim` 1, `out[i][j] = x[i][index[i][j]]`. The result has the shape of `index`.
    pub fn gather(&self, dim: impl Dim, index: &Self) -> Result<Self> {
        let dim = resolve_dim("gather", dim, self.rank().max(1))?;
        let gathered =
            self.at_least_vector()?
                .gather_for("gather", dim, &index.at_least_vector()?)?;
        if index.rank() == 0 {
            gathered.squeeze(0)
        } else {
            Ok(gathered)
        }
    }

    /// For `dim` 1, this tensor with `out[i][index[i][j]] = source[i][j]`. The last duplicate wins.
    pub fn scatter(&self, dim: impl Dim, index: &Self, source: &Self) -> Result<Self> {
        self.scatter_with("scatter", ScatterMode::Replace, dim, index, source)
    }

    /// For `dim` 1, this tensor with `out[i][index[i][j]] += source[i][j]`.
    pub fn scatter_add(&self, dim: impl Dim, index: &Self, source: &Self) -> Result<Self> {
        self.scatter_with("scatter_add", ScatterMode::Add, dim, index, source)
    }

    /// A gather whose bad indices are blamed on the op `origin`.
    pub(crate) fn gather_for(
        &self,
        origin: &'static str,
        dim: usize,
        index: &Self,
    ) -> Result<Self> {
        self.run(
            Primitive::Gather {
                dim,
                origin: origin.into(),
            },
            &[index],
        )
    }

    pub(crate) fn scatter_with(
        &self,
        origin: &'static str,
        mode: ScatterMode,
        dim: impl Dim,
        index: &Self,
        source: &Self,
    ) -> Result<Self> {
        let (index, mut source) = (index.at_least_vector()?, source.at_least_vector()?);
        let (wanted, given) = (index.shape(), source.shape());
        let covers = wanted.len() == given.len()
            && wanted
                .iter()
                .zip(given)
                .all(|(wanted, given)| wanted <= given);
        require!(
            covers,
            origin,
            "a source of shape {given:?} does not cover an index of shape {wanted:?}"
        );
        for (dim, &size) in wanted.iter().enumerate() {
            if size < source.shape()[dim] {
                source = source.narrow(dim, 0, size)?;
            }
        }
        self.along(origin, dim, |x, dim| {
            x.run(
                Primitive::Scatter {
                    dim,
                    mode,
                    origin: origin.into(),
                },
                &[&index, &source],
            )
        })
    }

    fn at_least_vector(&self) -> Result<Self> {
        if self.rank() == 0 {
            self.unsqueeze(0)
        } else {
            Ok(self.clone())
        }
    }
}
