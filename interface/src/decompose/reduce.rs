//! Reductions over several dims, one dim at a time.

use super::widen;
use crate::op::{Primitive, ReduceOp, Reduction};
use crate::{DType, Result, Tensor};

pub(super) fn over(x: &Tensor, kind: Reduction, dims: &[usize]) -> Result<Tensor> {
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
