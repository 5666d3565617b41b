//! Reading and writing by index.

use std::cmp::Ordering;

use tensorjack::op::ScatterReduction::{Amax, Amin, Prod};
use tensorjack::{DType, Result, Scalar, Tensor};

use super::Lowering::{self, Like, Many, Typed};
use super::integer::wrapped;
use super::{along, arithmetic, as_matrix, counting, product};
use crate::ElementType::I64;
use crate::call::{Call, axis, count, typed};
use crate::value::{Array, Value};

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "Gather" => Like(0, |n| gather(n, &n.x(0)?, n.axis(0)?)),
        "GatherElements" => Like(0, |n| {
            n.x(0)?
                .gather(n.axis(0)?, &indices(n, n.shape(0)?[n.axis(0)?])?)
        }),
        "GatherND" => Like(0, gather_slices),
        "Scatter" | "ScatterElements" => Like(0, |n| {
            scatter(
                n,
                &n.x(0)?,
                n.axis(0)?,
                &indices(n, n.shape(0)?[n.axis(0)?])?,
                &n.x(2)?,
            )
        }),
        "ScatterND" => Like(0, scatter_slices),
        "TensorScatter" => Like(0, tensor_scatter),
        "ReverseSequence" => Like(0, reverse_sequence),
        "NonZero" => Typed(I64, |n| {
            n.x(0)
                .and_then(|x| if x.rank() == 0 { x.reshape([1]) } else { Ok(x) })?
                .nonzero()?
                .transpose(0, 1)
        }),
        "Compress" => Like(0, compress),
        "Unique" => Many(unique),
        _ => return None,
    })
}

/// Indices that may count from the end of a dim of `len`.
pub fn from_start(indices: &Tensor, len: usize) -> Result<Tensor> {
    indices.lt(0)?.where_cond(&indices.add(len)?, indices)
}

/// The second operand, made to count from the start where it lies.
fn indices(n: &Call<'_>, len: usize) -> Result<Tensor> {
    let given = n.array(1)?;
    Array {
        tensor: from_start(&given.tensor, len)?,
        ..*given
    }
    .on(n.device)
}

/// The slices of `x` at the second operand.
pub fn gather(n: &Call<'_>, x: &Tensor, dim: usize) -> Result<Tensor> {
    let (len, picked) = (x.size(dim)?, n.shape(1)?);
    let slices = match n
        .known(1)?
        .map(Scalar::to_i64)
        .filter(|at| (-(len as i64)..len as i64).contains(at))
    {
        Some(at) => x.narrow(dim, at, 1)?,
        None => x.index_select(dim, &indices(n, len)?.reshape([product(picked)])?)?,
    };
    slices.reshape([&x.shape()[..dim], picked, &x.shape()[dim + 1..]].concat())
}

/// The row-major position in `sizes` of the coordinates along the last dim, or -1 where any is outside.
fn positions(coordinates: &Tensor, sizes: &[usize]) -> Result<Tensor> {
    let mut total = Tensor::zeros(
        &coordinates.shape()[..coordinates.rank() - 1],
        coordinates.dtype(),
        coordinates.device(),
    )?;
    for (dim, &size) in sizes.iter().enumerate() {
        let at = from_start(&coordinates.select(-1, dim)?, size)?;
        let is_outside = total.minimum(&at)?.lt(0)?.logical_or(&at.ge(size)?)?;
        total = total.mul(size)?.add(&at)?.masked_fill(&is_outside, -1)?;
    }
    Ok(total)
}

/// The dims of `x` that coordinates run over, after those of the batch.
fn addressed<'a>(x: &'a Tensor, coordinates: &Tensor, batch: usize) -> Result<&'a [usize]> {
    let (depth, shape) = (coordinates.size(-1)?, x.shape());
    let fits = batch < coordinates.rank()
        && batch + depth <= x.rank()
        && shape[..batch] == coordinates.shape()[..batch];
    ensure!(
        fits,
        "indices of {:?} do not address a tensor of {shape:?}",
        coordinates.shape()
    );
    Ok(&shape[batch..batch + depth])
}

fn gather_slices(n: &Call<'_>) -> Result<Tensor> {
    let (x, coordinates, batch) = (n.x(0)?, n.x(1)?, count(n.int("batch_dims")?.unwrap_or(0))?);
    let sizes = addressed(&x, &coordinates, batch)?;
    let (within, rest) = (
        positions(&coordinates, sizes)?,
        &x.shape()[batch + sizes.len()..],
    );
    let (rows, slice) = (as_matrix(&within, batch)?, product(rest));
    let table = x.reshape([rows.size(0)?, product(sizes), slice])?;
    let picked = table.gather(
        1,
        &rows
            .unsqueeze(2)?
            .expand([rows.size(0)?, rows.size(1)?, slice])?,
    )?;
    picked.reshape([within.shape(), rest].concat())
}

fn scatter(
    n: &Call<'_>,
    x: &Tensor,
    dim: usize,
    indices: &Tensor,
    updates: &Tensor,
) -> Result<Tensor> {
    let choices = [
        ("none", None),
        ("add", Some(None)),
        ("mul", Some(Some(Prod))),
        ("max", Some(Some(Amax))),
        ("min", Some(Some(Amin))),
    ];
    match n.choice("reduction", &choices)? {
        None => x.scatter(dim, indices, updates),
        Some(None) => wrapped(n.kind(0)?, x.scatter_add(dim, indices, updates)?),
        Some(Some(reduce)) => wrapped(n.kind(0)?, x.scatter_reduce(dim, indices, updates, reduce)?),
    }
}

fn scatter_slices(n: &Call<'_>) -> Result<Tensor> {
    let (x, coordinates) = (n.x(0)?, n.x(1)?);
    let sizes = addressed(&x, &coordinates, 0)?;
    let (rows, table) = (positions(&coordinates, sizes)?, as_matrix(&x, sizes.len())?);
    let shape = [rows.numel(), table.size(1)?];
    scatter(
        n,
        &table,
        0,
        &rows.reshape([shape[0], 1])?.expand(shape)?,
        &n.x(2)?.reshape(shape)?,
    )?
    .reshape(x.shape())
}

/// Writes `update` along `dim`, from a start for each row of the batch, wrapping at `period` if given.
pub fn write_from(
    cache: &Tensor,
    update: &Tensor,
    dim: usize,
    starts: &Tensor,
    period: Option<usize>,
) -> Result<Tensor> {
    let rank = cache.rank();
    let places =
        along(starts, 0, rank)?.add(&along(&counting(update.size(dim)?, starts)?, dim, rank)?)?;
    let places = period.map_or(Ok(places.clone()), |period| places.remainder(period))?;
    cache.scatter(dim, &places.expand(update.shape())?, update)
}

fn tensor_scatter(n: &Call<'_>) -> Result<Tensor> {
    let (cache, update, dim) = (n.x(0)?, n.x(1)?, n.axis(-2)?);
    let period = n.choice(
        "mode",
        &[("linear", None), ("circular", Some(cache.size(dim)?))],
    )?;
    match n.optional(2)? {
        Some(starts) => write_from(&cache, &update, dim, &starts, period),
        None => cache.slice_scatter(&update, dim, 0),
    }
}

/// Reverses the first `lens` steps of each row of the batch.
pub fn reversed(x: &Tensor, lens: &Tensor, [time, batch]: [usize; 2]) -> Result<Tensor> {
    let (steps, lens) = (
        along(&counting(x.size(time)?, lens)?, time, x.rank())?,
        along(lens, batch, x.rank())?,
    );
    x.gather(
        time,
        &steps
            .lt(&lens)?
            .where_cond(&lens.sub(1)?.sub(&steps)?, &steps)?
            .expand(x.shape())?,
    )
}

fn reverse_sequence(n: &Call<'_>) -> Result<Tensor> {
    let x = n.x(0)?;
    let dim = |name, default| axis(n.int(name)?.unwrap_or(default), x.rank());
    reversed(&x, &n.x(1)?, [dim("time_axis", 0)?, dim("batch_axis", 1)?])
}

/// The first operand and its axis; or with no axis, its elements as a vector.
fn along_axis(n: &Call<'_>, x: Tensor) -> Result<(Tensor, usize)> {
    match n.int("axis")? {
        Some(_) => Ok((x, n.axis(0)?)),
        None => Ok((x.reshape([x.numel()])?, 0)),
    }
}

fn compress(n: &Call<'_>) -> Result<Tensor> {
    let (x, dim) = along_axis(n, n.x(0)?)?;
    x.index_select(dim, &n.x(1)?.cast(DType::Bool)?.nonzero()?.squeeze(1)?)
}

fn unique(n: &Call<'_>) -> Result<Vec<Value>> {
    let (keys, dim) = along_axis(n, arithmetic::in_order(n, 0)?)?;
    let order = [
        vec![dim],
        (0..keys.rank()).filter(|&it| it != dim).collect(),
    ]
    .concat();
    let (len, numbers) = (
        keys.size(dim)?,
        Array {
            tensor: keys.permute(order)?,
            kind: n.kind(0)?,
        }
        .numbers()?,
    );
    ensure!(len <= numbers.len(), "its slices are empty");
    let slice = |at: usize| &numbers[at * (numbers.len() / len)..][..numbers.len() / len];
    let compare = |a: usize, b: usize| {
        let mut orders = slice(a).iter().zip(slice(b)).map(|pair| match pair {
            (Scalar::Float(x), Scalar::Float(y)) => (x + 0.0).total_cmp(&(y + 0.0)),
            (x, y) => x.to_i64().cmp(&y.to_i64()),
        });
        orders.find(|it| it.is_ne()).unwrap_or(Ordering::Equal)
    };
    let mut places = Vec::from_iter(0..len);
    places.sort_by(|&a, &b| compare(a, b));
    let mut groups = Vec::from_iter(places.chunk_by(|&a, &b| compare(a, b).is_eq()));
    if !n.flag("sorted", true)? {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; len];
    for (number, group) in groups.iter().enumerate() {
        group.iter().for_each(|&place| inverse[place] = number);
    }
    let (firsts, counts) = (
        n.positions(groups.iter().map(|it| it[0]))?,
        n.positions(groups.iter().map(|it| it.len()))?,
    );
    let values = along_axis(n, n.x(0)?)?.0.index_select(dim, &firsts)?;
    Ok(vec![
        typed(n.kind(0)?, &values)?,
        typed(I64, &firsts)?,
        typed(I64, &n.positions(inverse)?)?,
        typed(I64, &counts)?,
    ])
}
