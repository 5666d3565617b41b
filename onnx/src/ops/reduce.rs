//! Reductions, scans and ranking.

use tensorjack::{DType, Result, Tensor};

use super::Lowering::{self, Like, Many, Typed};
use super::arithmetic::in_order;
use super::integer::{ordered, wrapped};
use super::shape::dims;
use super::{product, wide};
use crate::ElementType::I64;
use crate::call::{Call, axis, count, required, typed};
use crate::value::Value;

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "ReduceSum" => Like(0, |n| reduce(n, |x, dims| x.sum(dims, true))),
        "ReduceProd" => Like(0, |n| reduce(n, |x, dims| x.prod(dims, true))),
        "ReduceMean" => Like(0, |n| reduce(n, mean)),
        "ReduceL1" => Like(0, |n| reduce(n, |x, dims| x.abs()?.sum(dims, true))),
        "ReduceL2" => Like(0, |n| reduce(n, |x, dims| real(&squares(x, dims)?)?.sqrt())),
        "ReduceSumSquare" => Like(0, |n| reduce(n, squares)),
        "ReduceLogSum" => Like(0, |n| reduce(n, |x, dims| real(x)?.sum(dims, true)?.log())),
        "ReduceLogSumExp" => Like(0, |n| reduce(n, |x, dims| real(x)?.logsumexp(dims, true))),
        "ReduceMax" => Like(0, |n| extreme(n, true)),
        "ReduceMin" => Like(0, |n| extreme(n, false)),
        "ArgMax" => Typed(I64, |n| position(n, |x, dim, keep| x.argmax(dim, keep))),
        "ArgMin" => Typed(I64, |n| position(n, |x, dim, keep| x.argmin(dim, keep))),
        "CumSum" => Like(0, |n| running(n, 0, |x, dim| x.cumsum(dim))),
        "CumProd" => Like(0, |n| running(n, 1, |x, dim| x.cumprod(dim))),
        "TopK" => Many(top_k),
        _ => return None,
    })
}

fn real(x: &Tensor) -> Result<Tensor> {
    if x.dtype().is_float() {
        wide(x)
    } else {
        x.cast(DType::F32)
    }
}

fn mean(x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    match x.dtype().is_float() {
        true => x.mean(dims, true),
        false => x.sum(dims, true)?.div(product(&Vec::from_iter(
            dims.iter().map(|&dim| x.shape()[dim]),
        ))),
    }
}

fn squares(x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    wide(x).and_then(|x| x.mul(&x))?.sum(dims, true)
}

/// `op` keeps the dims that it reduces.
fn reduce(n: &Call<'_>, op: impl Fn(&Tensor, &[usize]) -> Result<Tensor>) -> Result<Tensor> {
    let (x, axes) = (n.x(0)?, n.listed("axes", 1)?.filter(|it| !it.is_empty()));
    // Over no axes, each element is still squared or made positive.
    if x.rank() == 0 || (axes.is_none() && n.flag("noop_with_empty_axes", false)?) {
        return op(&x.unsqueeze(0)?, &[0])?.squeeze(0);
    }
    let dims = dims(axes.as_deref(), x.rank())?;
    let reduced = op(&x, &dims)?;
    match n.flag("keepdims", true)? {
        true => Ok(reduced),
        false => reduced.reshape(Vec::from_iter(
            (0..x.rank())
                .filter(|dim| !dims.contains(dim))
                .map(|dim| x.shape()[dim]),
        )),
    }
}

fn extreme(n: &Call<'_>, is_max: bool) -> Result<Tensor> {
    let kind = n.kind(0)?;
    reduce(n, |x, dims| {
        if dims.iter().any(|&dim| x.shape()[dim] == 0) {
            let none = x.cast(DType::F32)?.sum(dims, true)?;
            let farthest = kind.fit(
                if is_max {
                    f64::NEG_INFINITY
                } else {
                    f64::INFINITY
                }
                .into(),
            );
            let farthest = if x.dtype() == DType::Bool {
                (!is_max).into()
            } else {
                farthest
            };
            return Tensor::full(none.shape(), farthest, x.dtype(), n.device);
        }
        let x = ordered(kind, x.clone())?;
        ordered(
            kind,
            if is_max {
                x.amax(dims, true)
            } else {
                x.amin(dims, true)
            }?,
        )
    })
}

fn position(n: &Call<'_>, find: fn(&Tensor, usize, bool) -> Result<Tensor>) -> Result<Tensor> {
    let (x, dim, keep) = (in_order(n, 0)?, n.axis(0)?, n.flag("keepdims", true)?);
    if !n.flag("select_last_index", false)? {
        return find(&x, dim, keep);
    }
    let from_end = find(&x.flip([dim])?, dim, keep)?;
    from_end.full_like(x.size(dim)? - 1)?.sub(&from_end)
}

fn running(
    n: &Call<'_>,
    identity: i32,
    scan: fn(&Tensor, usize) -> Result<Tensor>,
) -> Result<Tensor> {
    let mut x = n.x(0)?;
    let (dim, is_reversed) = (axis(n.whole(1)?, x.rank())?, n.flag("reverse", false)?);
    let turn = |x: Tensor| if is_reversed { x.flip([dim]) } else { Ok(x) };
    x = turn(x)?;
    if n.flag("exclusive", false)? && x.size(dim)? > 0 {
        x = x.pad(
            Vec::from_iter((0..x.rank()).map(|at| if at == dim { [1, -1] } else { [0, 0] })),
            identity,
        )?;
    }
    wrapped(n.kind(0)?, turn(scan(&x, dim)?)?)
}

fn top_k(n: &Call<'_>) -> Result<Vec<Value>> {
    let (kind, k) = (
        n.kind(0)?,
        required("k", n.number(1)?.map(|it| it.to_i64()).or(n.int("k")?))?,
    );
    let (values, positions) =
        in_order(n, 0)?.topk(count(k)?, n.axis(-1)?, n.flag("largest", true)?)?;
    Ok(vec![
        typed(kind, &ordered(kind, values)?)?,
        typed(I64, &positions)?,
    ])
}
