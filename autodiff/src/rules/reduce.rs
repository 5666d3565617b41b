//! Gradients of reductions and of sorting.

use tensorjack::op::{ReduceOp, Reduction, ReductionOp};
use tensorjack::{Result, Tensor};

use super::Backward;
use super::call::{Call, pass, zeros};

pub(super) fn composite(op: &ReductionOp, call: &Call<'_>) -> Option<Backward> {
    let (kind, dims) = match op {
        ReductionOp::Over { kind, dims } => (*kind, dims.clone()),
        ReductionOp::TopK { dim, .. } => return Some(ordered(*dim, call)),
        _ => return None,
    };
    Some(match kind {
        Reduction::Sum => fold(ReduceOp::Sum, dims, call),
        Reduction::Prod => fold(ReduceOp::Prod, dims, call),
        Reduction::Amax => fold(ReduceOp::Max, dims, call),
        Reduction::Amin => fold(ReduceOp::Min, dims, call),
        Reduction::Mean => {
            let from = call.shape(0);
            let count: usize = dims.iter().map(|&dim| from[dim]).product();
            call.single(move |g, _| g.div(count)?.expand(&from))
        }
        _ => return None,
    })
}

pub(super) fn fold(op: ReduceOp, dims: Vec<usize>, call: &Call<'_>) -> Backward {
    // To `sum` and the rest, no dims would mean all of them.
    if dims.is_empty() {
        return call.single(pass);
    }
    let (from, x, y) = (call.shape(0), call.input(0), call.result());
    match op {
        ReduceOp::Sum => call.single(move |g, _| g.expand(&from)),
        ReduceOp::Prod => call.single(move |g, at| product_of_others(&x.get(at)?, &dims)?.mul(g)),
        // Ties share the gradient.
        ReduceOp::Max | ReduceOp::Min => call.single(move |g, at| {
            let winners = x.get(at)?.eq(&y.get(at)?)?.cast(g.dtype())?;
            winners.mul(&g.div(&winners.sum(&dims, true)?)?)
        }),
    }
}

/// For each element, the product of the others along `dims`. It divides by nothing, so zeros need no care.
fn product_of_others(x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    let Some((&dim, rest)) = dims.split_first() else {
        return x.full_like(1);
    };
    let before = |x: &Tensor| {
        let mut pads = vec![[0; 2]; x.rank()];
        pads[dim][0] = 1;
        x.pad(pads, 1)?.narrow(dim, 0, x.size(dim)?)?.cumprod(dim)
    };
    let after = before(&x.flip([dim])?)?.flip([dim])?;
    before(x)?
        .mul(&after)?
        .mul(&product_of_others(&x.prod([dim], true)?, rest)?)
}

/// The rule of an op that gives values and the positions along `dim` that they came from.
pub(super) fn ordered(dim: usize, call: &Call<'_>) -> Backward {
    let (from, positions) = (call.shape(0), call.results[1].clone());
    call.single(move |g, _| zeros(&from, g)?.scatter(dim, &positions, g))
}
