//! Ops that combine or order elements along dims.

use super::Tensor;
use crate::op::{Extreme, Op, Primitive, Reduction, ReductionOp};
use crate::shape::{Dims, resolve_dim};
use crate::{Dim, Result};

macro_rules! reductions {
    ($($(#[$doc:meta])+ $name:ident => $kind:ident;)*) => {$(
        $(#[$doc])+
        pub fn $name<D: Dim>(&self, dims: impl AsRef<[D]>, keepdim: bool) -> Result<Self> {
            self.reduce(Reduction::$kind, dims.as_ref(), keepdim)
        }
    )*};
}

/// Reductions. No `dims` means all of them. With `keepdim` the reduced dims stay, with size 1.
impl Tensor {
    reductions! {
        /// The sum. Integers keep their dtype and wrap.
        sum => Sum;
        /// The mean, which is NaN for no elements.
        mean => Mean;
        /// The product.
        prod => Prod;
        /// The largest element, or NaN if there is one.
        amax => Amax;
        /// The smallest element, or NaN if there is one.
        amin => Amin;
        /// Whether any element is not zero.
        any => Any;
        /// Whether no element is zero.
        all => All;
        /// `log(sum(exp(x)))`, without overflow.
        logsumexp => LogSumExp;
    }

    /// The sum of all elements, of rank 0.
    pub fn sum_all(&self) -> Result<Self> {
        self.sum::<usize>([], false)
    }

    /// The mean of all elements, of rank 0.
    pub fn mean_all(&self) -> Result<Self> {
        self.mean::<usize>([], false)
    }

    /// The variance, dividing by the count less `correction`. PyTorch's default is 1.
    pub fn var<D: Dim>(
        &self,
        dims: impl AsRef<[D]>,
        keepdim: bool,
        correction: usize,
    ) -> Result<Self> {
        self.reduce(Reduction::Var { correction }, dims.as_ref(), keepdim)
    }

    /// The `u32` position of the first largest element, or of the first NaN.
    pub fn argmax(&self, dim: impl Dim, keepdim: bool) -> Result<Self> {
        self.arg_reduce("argmax", Extreme::Max, dim, keepdim)
    }

    /// The `u32` position of the first smallest element, or of the first NaN.
    pub fn argmin(&self, dim: impl Dim, keepdim: bool) -> Result<Self> {
        self.arg_reduce("argmin", Extreme::Min, dim, keepdim)
    }

    /// The running sum.
    pub fn cumsum(&self, dim: impl Dim) -> Result<Self> {
        self.along("cumsum", dim, |x, dim| x.run(Primitive::Scan { dim }, &[]))
    }

    /// The sorted values and their `u32` positions. It is stable, and NaN is the largest value.
    pub fn sort(&self, dim: impl Dim, descending: bool) -> Result<(Self, Self)> {
        self.order("sort", dim, |dim| {
            Primitive::Sort { dim, descending }.into()
        })
    }

    /// The `k` largest or smallest values, in order, and their `u32` positions.
    pub fn topk(&self, k: usize, dim: impl Dim, largest: bool) -> Result<(Self, Self)> {
        self.order("topk", dim, |dim| {
            ReductionOp::TopK { k, dim, largest }.into()
        })
    }

    fn reduce<D: Dim>(&self, kind: Reduction, dims: &[D], keepdim: bool) -> Result<Self> {
        let dims = if dims.is_empty() {
            (0..self.rank()).collect()
        } else {
            self.resolve_dims(kind.name(), dims)?
        };
        if keepdim {
            return self.run(ReductionOp::Over { kind, dims }, &[]);
        }
        let kept = (0..self.rank()).filter(|dim| !dims.contains(dim));
        let kept: Dims = kept.map(|dim| self.shape()[dim]).collect();
        self.run(ReductionOp::Over { kind, dims }, &[])?
            .reshape(kept)
    }

    fn arg_reduce(&self, name: &str, op: Extreme, dim: impl Dim, keepdim: bool) -> Result<Self> {
        let positions = self.along(name, dim, |x, dim| {
            x.run(Primitive::ArgReduce { op, dim }, &[])
        })?;
        if keepdim {
            Ok(positions)
        } else {
            positions.squeeze(dim)
        }
    }

    fn order(
        &self,
        name: &str,
        dim: impl Dim,
        op: impl FnOnce(usize) -> Op,
    ) -> Result<(Self, Self)> {
        let op = op(resolve_dim(name, dim, self.rank().max(1))?);
        if self.rank() > 0 {
            return self.run_pair(op);
        }
        let (values, positions) = self.unsqueeze(0)?.run_pair(op)?;
        Ok((values.squeeze(0)?, positions.squeeze(0)?))
    }
}
