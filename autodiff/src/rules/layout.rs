//! Gradients of the ops that only move elements: views, copies and indexing.

use tensorjack::op::{CopyOp, IndexOp, ScatterMode, ScatterReduction, ViewOp};
use tensorjack::{DType, Result, Tensor};

use super::Backward;
use super::call::{Call, Partial, joint, partial, pass, zeros};
use crate::graph::Pass;
use crate::sums::{Gradient, Slice};

/// The `u32` values `0..len`, on the device of `like`.
fn positions(len: usize, like: &Tensor) -> Result<Tensor> {
    Tensor::arange(0, len, 1, DType::U32, like.device())
}

pub(super) fn view(op: &ViewOp, call: &Call<'_>) -> Option<Backward> {
    let from = call.shape(0);
    Some(match op.clone() {
        ViewOp::Reshape { .. } => call.single(move |g, _| g.reshape(&from)),
        ViewOp::Expand { .. } => call.single(pass),
        ViewOp::Permute { dims } => {
            let mut inverse: Vec<_> = (0..dims.len()).collect();
            inverse.sort_by_key(|&position| dims[position]);
            call.single(move |g, _| g.permute(&inverse))
        }
        ViewOp::Slice { dim, length, .. } if length == from[dim] => call.single(pass),
        ViewOp::Slice {
            dim,
            start,
            length,
            step,
        } if step == 1 || length == 1 => {
            call.each([Some(Box::new(move |g: &Tensor, _: Pass<'_>| {
                let values = g.clone();
                Ok(Gradient::Slice(Slice { values, dim, start }))
            }) as Partial)])
        }
        ViewOp::Slice {
            dim,
            start,
            length,
            step,
        } => call.single(move |g, _| {
            let taken = positions(from[dim], g)?.as_strided([length], [step], start)?;
            zeros(&from, g)?.index_add(dim, &taken, g)
        }),
        ViewOp::Unfold { dim, size, step } => call.single(move |g, _| {
            let taken = positions(from[dim], g)?
                .unfold(0, size, step)?
                .flatten(0, 1)?;
            let order: Vec<_> = (0..=dim)
                .chain([from.len()])
                .chain(dim + 1..from.len())
                .collect();
            zeros(&from, g)?.index_add(dim, &taken, &g.permute(order)?.flatten(dim, dim + 1)?)
        }),
        ViewOp::Strided {
            shape,
            strides,
            offset,
        } => call.single(move |g, _| {
            let count = from.iter().product();
            let taken = positions(count, g)?.as_strided(&shape, &strides, offset)?;
            zeros(&[count], g)?
                .index_add(0, &taken.reshape([-1])?, &g.reshape([-1])?)?
                .reshape(&from)
        }),
        _ => return None,
    })
}

pub(super) fn copy(op: &CopyOp, call: &Call<'_>) -> Option<Backward> {
    Some(match op.clone() {
        CopyOp::Flip { dims } => call.single(move |g, _| g.flip(&dims)),
        CopyOp::Tril { diagonal } => call.single(move |g, _| g.tril(diagonal)),
        CopyOp::Triu { diagonal } => call.single(move |g, _| g.triu(diagonal)),
        CopyOp::Cat { dim } => {
            let mut end = 0;
            call.each(call.inputs.iter().map(|part| {
                let (start, length) = (end, part.shape()[dim]);
                end += length;
                partial(move |g, _| g.narrow(dim, start, length))
            }))
        }
        CopyOp::Pad { pads, .. } => {
            let from = call.shape(0);
            call.single(move |g, _| {
                (0..from.len()).try_fold(g.clone(), |g, dim| g.narrow(dim, pads[dim][0], from[dim]))
            })
        }
        _ => return None,
    })
}

pub(super) fn write_slice(dim: usize, start: usize, call: &Call<'_>) -> Backward {
    let written = call.shape(1);
    let length = written[dim];
    call.each([
        partial(move |g, _| g.slice_scatter(&zeros(&written, g)?, dim, start)),
        partial(move |g, _| g.narrow(dim, start, length)),
    ])
}

pub(super) fn index(op: &IndexOp, call: &Call<'_>) -> Option<Backward> {
    let (from, index) = (call.shape(0), call.inputs[1].clone());
    Some(match *op {
        IndexOp::Embedding { .. } => call.single(move |g, _| {
            let count = index.numel();
            zeros(&from, g)?.index_add(0, &index.reshape([count])?, &g.reshape([count, from[1]])?)
        }),
        IndexOp::IndexSelect { dim } => {
            call.single(move |g, _| zeros(&from, g)?.index_add(dim, &index, g))
        }
        IndexOp::IndexAdd { dim } => call.each([
            partial(pass),
            None,
            partial(move |g, _| g.index_select(dim, &index)),
        ]),
        // Ties share the gradient.
        IndexOp::ScatterReduce {
            dim,
            reduce: ScatterReduction::Amax | ScatterReduction::Amin,
        } => {
            let (x, source, y) = (call.input(0), call.input(2), call.result());
            joint(move |g, _, at| {
                let y = y.get(at)?;
                let stayed = x.get(at)?.eq(&y)?.cast(g.dtype())?;
                let won = source
                    .get(at)?
                    .eq(&y.gather(dim, &index)?)?
                    .cast(g.dtype())?;
                let share = g.div(&stayed.scatter_add(dim, &index, &won)?)?;
                Ok(vec![
                    Some(share.mul(&stayed)?),
                    None,
                    Some(share.gather(dim, &index)?.mul(&won)?),
                ])
            })
        }
        _ => return None,
    })
}

pub(super) fn gather(dim: usize, call: &Call<'_>) -> Backward {
    let (from, index) = (call.shape(0), call.inputs[1].clone());
    call.single(move |g, _| zeros(&from, g)?.scatter_add(dim, &index, g))
}

pub(super) fn scatter(dim: usize, mode: ScatterMode, call: &Call<'_>) -> Backward {
    let index = call.inputs[1].clone();
    if mode == ScatterMode::Add {
        return call.each([
            partial(pass),
            None,
            partial(move |g, _| g.gather(dim, &index)),
        ]);
    }
    let targets = index.clone();
    let by_base = partial(move |g, _| g.scatter(dim, &targets, &zeros(targets.shape(), g)?));
    // An element that a later duplicate overwrote has no effect, so it gets no gradient.
    let by_source = partial(move |g, _| {
        let mut along = vec![1; index.rank()];
        along[dim] = index.shape()[dim];
        let own = positions(along[dim], g)?
            .reshape(along)?
            .expand(index.shape())?;
        let winners =
            Tensor::zeros(g.shape(), DType::U32, g.device())?.scatter(dim, &index, &own)?;
        g.gather(dim, &index)?
            .masked_fill(&winners.gather(dim, &index)?.ne(&own)?, 0)
    });
    call.each([by_base, None, by_source])
}
