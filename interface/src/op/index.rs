//! Ops that read or write by index.
#![allow(missing_docs, reason = "each variant documents its fields")]

use serde::{Deserialize, Serialize};

use super::Op;
use super::broadcast::Broadcast;
use super::check::{Check, Takes};
use super::doubling::{scatter_reduce, search_sorted};
use super::primitive::{self, Primitive, ScatterMode};
use super::steps::{along_dim, widen};
use crate::backend::Operand;
use crate::error::require;
use crate::shape::{Dims, resolve_dim, with_size};
use crate::{DType, Dim, Result, Spec, Tensor};

/// Ops that take or give positions. Indices are `u32`, `i32` or `i64`.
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
    /// `(x, index, source)`, with `index` and `source` of one shape.
    ScatterReduce {
        dim: usize,
        reduce: ScatterReduction,
    },
    /// `(sorted, values)`
    SearchSorted { right: bool },
}

/// How [`Tensor::scatter_reduce`] combines the elements that meet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScatterReduction {
    /// The largest, or NaN if there is one.
    Amax,
    /// The smallest, or NaN if there is one.
    Amin,
    /// Their product.
    Prod,
}

pub(super) fn name(op: &IndexOp) -> &'static str {
    match op {
        IndexOp::Embedding { .. } => "embedding",
        IndexOp::IndexSelect { .. } => "index_select",
        IndexOp::IndexAdd { .. } => "index_add",
        IndexOp::ScatterReduce { .. } => "scatter_reduce",
        IndexOp::SearchSorted { .. } => "searchsorted",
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
        IndexOp::ScatterReduce { dim, .. } => {
            let (mode, origin) = (ScatterMode::Add, "".into());
            primitive::infer(&Primitive::Scatter { dim, mode, origin }, check)?[0].clone()
        }
        IndexOp::SearchSorted { .. } => {
            let [sorted, values] = check.operands()?;
            check.same_dtype(sorted, [values], Takes::Numbers)?;
            check.countable(check.last_size(sorted)?)?;
            let rows = |x: &Operand| x.shape().split_last().map(|(_, rows)| rows.to_vec());
            require!(
                sorted.rank() == 1 || rows(sorted) == rows(values),
                check.op,
                "shapes {:?} and {:?} differ before the last dim",
                sorted.shape(),
                values.shape()
            );
            Spec::new(values.shape(), DType::U32)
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
        IndexOp::Embedding { .. }
        | IndexOp::IndexSelect { .. }
        | IndexOp::IndexAdd { .. }
        | IndexOp::ScatterReduce { .. }
        | IndexOp::SearchSorted { .. } => {}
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
        IndexOp::ScatterReduce { dim, reduce } => {
            scatter_reduce(&widen(x)?, dim, index, &widen(&inputs[2])?, reduce)
        }
        IndexOp::SearchSorted { right } => search_sorted(x, &inputs[1], right),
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

    /// For `dim` 1, this tensor with `source[i][j]` combined into `out[i][index[i][j]]`.
    pub fn scatter_reduce(
        &self,
        dim: impl Dim,
        index: &Self,
        source: &Self,
        reduce: ScatterReduction,
    ) -> Result<Self> {
        self.scatter_by("scatter_reduce", dim, index, source, |dim| {
            IndexOp::ScatterReduce { dim, reduce }.into()
        })
    }

    /// For each of `values`, how many of these ascending elements are less, or with `right`, not greater.
    ///
    /// This tensor is one vector, or has a row for each row of `values`. The counts are `u32`.
    pub fn searchsorted(&self, values: &Self, right: bool) -> Result<Self> {
        self.run(IndexOp::SearchSorted { right }, &[values])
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
        self.scatter_by(origin, dim, index, source, |dim| {
            let origin = origin.into();
            Primitive::Scatter { dim, mode, origin }.into()
        })
    }

    /// Runs `op` with the part of `source` that `index` covers.
    fn scatter_by(
        &self,
        origin: &str,
        dim: impl Dim,
        index: &Self,
        source: &Self,
        op: impl FnOnce(usize) -> Op,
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
        self.along(origin, dim, |x, dim| x.run(op(dim), &[&index, &source]))
    }

    fn at_least_vector(&self) -> Result<Self> {
        if self.rank() == 0 {
            self.unsqueeze(0)
        } else {
            Ok(self.clone())
        }
    }
}
