//! Gradients of the ops on `[batch, n, n]`. None waits for the device.

use tensorjack::op::LinalgOp;
use tensorjack::{DType, Result, Tensor};

use super::Backward;
use super::call::{Call, joint};

pub(super) fn rule(op: LinalgOp, call: &Call<'_>) -> Option<Backward> {
    let (a, y) = (call.input(0), call.result());
    Some(match op {
        LinalgOp::Solve => joint(move |g, wanted, at| {
            let by_side = solve(&transposed(&a.get(at)?)?, g)?;
            let by_matrix = wanted[0].then(|| by_side.matmul(&transposed(&y.get(at)?)?)?.neg());
            Ok(vec![by_matrix.transpose()?, Some(by_side)])
        }),
        LinalgOp::Det => call.single(move |g, at| {
            let (a, g) = (a.get(at)?, g.reshape([g.numel(), 1, 1])?);
            if a.numel() == 0 {
                return a.zeros_like();
            }
            // A singular matrix has cofactors but no inverse, so it is moved by a few roundings.
            let epsilon = if a.dtype() == DType::F64 {
                f64::EPSILON
            } else {
                f32::EPSILON.into()
            };
            let nudge = a
                .detach()?
                .abs()?
                .amax([1, 2], true)?
                .clamp_min(epsilon)?
                .mul(4.0 * epsilon)?;
            let nudge = nudge.masked_fill(&y.get(at)?.reshape(g.shape())?.ne(0)?, 0)?;
            let identity = Tensor::eye(a.size(1)?, a.dtype(), g.device())?
                .detach()?
                .expand(a.shape())?;
            let a = a.add(&identity.mul(&nudge)?)?;
            transposed(&solve(&a, &identity)?)?.mul(&a.det()?.reshape(g.shape())?.mul(&g)?)
        }),
        // As in PyTorch, the matrix is taken to be symmetric, and so is its gradient.
        LinalgOp::Cholesky => call.single(move |g, at| {
            let upper = transposed(&y.get(at)?)?;
            let product = upper.matmul(g)?;
            let middle = product
                .tril(0)?
                .add(&transposed(&product.tril(-1)?)?)?
                .mul(0.5)?;
            solve(&upper, &transposed(&solve(&upper, &middle)?)?)
        }),
        _ => return None,
    })
}

fn transposed(a: &Tensor) -> Result<Tensor> {
    a.transpose(1, 2)
}

fn solve(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Ok(Tensor::apply(&LinalgOp::Solve.into(), &[a, b], b.device())?.swap_remove(0))
}
