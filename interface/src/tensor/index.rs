//! Ops that read or write by index.

use super::Tensor;
use crate::error::require;
use crate::op::{IndexOp, Primitive, ScatterMode};
use crate::shape::resolve_dim;
use crate::{Dim, Result};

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
