//! Ops that combine or order elements along dims.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::vec;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::Op;
use super::broadcast::Broadcast;
use super::check::{Check, Specs, Takes, one, with_positions};
use super::doubling::running_product;
use super::primitive::{Extreme, Primitive, ReduceOp, has_extreme};
use super::steps::widen;
use crate::error::require;
use crate::shape::{Dims, resolve_dim, with_size};
use crate::{DType, Dim, Result, Spec, Tensor};

/// Reductions over several dims, and selection.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReductionOp {
    /// `(x)`: reduces `dims`, which are ascending and stay, with size 1.
    Over { kind: Reduction, dims: Vec<usize> },
    /// `(x)`: the first `k` values and `u32` positions of the stable sort.
    TopK { k: usize, dim: usize, largest: bool },
    /// `(x)`: the running product.
    CumProd { dim: usize },
}

/// What [`ReductionOp::Over`] computes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reduction {
    Sum,
    Mean,
    Prod,
    Amax,
    Amin,
    Any,
    All,
    LogSumExp,
    /// Divides by the count less `correction`.
    Var {
        correction: usize,
    },
}

impl Reduction {
    /// See [`Op::name`].
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Prod => "prod",
            Self::Amax => "amax",
            Self::Amin => "amin",
            Self::Any => "any",
            Self::All => "all",
            Self::LogSumExp => "logsumexp",
            Self::Var { .. } => "var",
        }
    }
}

pub(super) fn name(op: &ReductionOp) -> &'static str {
    match op {
        ReductionOp::Over { kind, .. } => kind.name(),
        ReductionOp::TopK { .. } => "topk",
        ReductionOp::CumProd { .. } => "cumprod",
    }
}

pub(super) fn infer(reduction: &ReductionOp, check: Check<'_>) -> Result<Specs> {
    let [x] = check.operands()?;
    match reduction {
        ReductionOp::Over { kind, dims } => {
            check.ascending_dims(x, dims)?;
            let dtype = match kind {
                Reduction::Sum | Reduction::Prod => check.dtype(x.dtype(), Takes::Numbers)?,
                Reduction::Mean | Reduction::LogSumExp | Reduction::Var { .. } => {
                    check.dtype(x.dtype(), Takes::Floats)?
                }
                Reduction::Any | Reduction::All => DType::Bool,
                Reduction::Amax | Reduction::Amin => {
                    dims.iter()
                        .try_for_each(|&dim| has_extreme(check, x, dim))?;
                    x.dtype()
                }
            };
            let mut shape = Dims::from_slice(x.shape());
            dims.iter().for_each(|&dim| shape[dim] = 1);
            Ok(one(Spec::new(shape, dtype)))
        }
        &ReductionOp::TopK { k, dim, .. } => {
            let size = check.size(x, dim)?;
            check.countable(size)?;
            require!(
                k <= size,
                check.op,
                "k is {k}, and dim {dim} has size {size}"
            );
            let shape = with_size(x.shape(), dim, k);
            Ok(with_positions(&shape, x.dtype()))
        }
        &ReductionOp::CumProd { dim } => {
            check.size(x, dim)?;
            check
                .dtype(x.dtype(), Takes::Numbers)
                .map(|_| one(x.spec()))
        }
    }
}

pub(super) fn broadcast(op: &ReductionOp, _call: &mut Broadcast<'_>) {
    match op {
        ReductionOp::Over { .. } | ReductionOp::TopK { .. } | ReductionOp::CumProd { .. } => {}
    }
}

pub(super) fn decompose(op: &ReductionOp, x: &Tensor) -> Result<Vec<Tensor>> {
    Ok(match *op {
        ReductionOp::Over { kind, ref dims } => vec![over(x, kind, dims)?],
        ReductionOp::CumProd { dim } => vec![running_product(&widen(x)?, dim, None)?],
        ReductionOp::TopK { k, dim, largest } => {
            let (values, positions) = x.sort(dim, largest)?;
            vec![values.narrow(dim, 0, k)?, positions.narrow(dim, 0, k)?]
        }
    })
}

fn over(x: &Tensor, kind: Reduction, dims: &[usize]) -> Result<Tensor> {
    let count: usize = dims.iter().map(|&dim| x.shape()[dim]).product();
    let fold = |x: &Tensor, op| {
        dims.iter().rev().try_fold(x.clone(), |x, &dim| {
            x.run(Primitive::Reduce { op, dim }, &[])
        })
    };
    let sum = |x: &Tensor| fold(x, ReduceOp::Sum);
    match kind {
        // The primitive rounds a half type once, so one dim needs no wide copy.
        Reduction::Sum if dims.len() == 1 => sum(x),
        Reduction::Sum => sum(&widen(x)?),
        Reduction::Prod => fold(&widen(x)?, ReduceOp::Prod),
        Reduction::Amax => fold(x, ReduceOp::Max),
        Reduction::Amin => fold(x, ReduceOp::Min),
        Reduction::Any | Reduction::All if count == 0 => {
            sum(&x.cast(DType::U32)?)?.eq(u32::from(kind == Reduction::Any))
        }
        Reduction::Any => fold(&x.cast(DType::Bool)?, ReduceOp::Max),
        Reduction::All => fold(&x.cast(DType::Bool)?, ReduceOp::Min),
        Reduction::Mean => sum(&widen(x)?)?.div(count),
        Reduction::Var { correction } => {
            let deviations = centre(&widen(x)?, |x| sum(x)?.div(count))?;
            sum(&deviations.mul(&deviations)?)?.div(count.saturating_sub(correction))
        }
        Reduction::LogSumExp if count == 0 => sum(&widen(x)?)?.log(),
        Reduction::LogSumExp => {
            let x = widen(x)?;
            let peak = fold(&x.detach()?, ReduceOp::Max)?;
            let shift = peak.masked_fill(&peak.isinf()?, 0)?;
            sum(&x.sub(&shift)?.exp()?)?.log()?.add(&shift)
        }
    }
}

/// `x` less its mean. The second pass removes the first mean's rounding error, which can be as
/// large as the deviations when the mean is far from zero.
pub(super) fn centre(x: &Tensor, mean: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let rough = x.sub(&mean(&x.detach()?)?)?;
    rough.sub(&mean(&rough)?)
}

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

    /// The running product.
    pub fn cumprod(&self, dim: impl Dim) -> Result<Self> {
        self.along("cumprod", dim, |x, dim| {
            x.run(ReductionOp::CumProd { dim }, &[])
        })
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
