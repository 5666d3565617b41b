//! Ops that read or write through an index tensor.

use super::arguments::axis;
use super::arguments::unknown;
use super::bound::Estimate;
use super::elementwise;
use super::product::Totals;
use crate::array::{Array, for_each_index, with};
use crate::case::call::index::Call;

pub fn apply(call: &Call, args: &[&Array]) -> Result<Vec<Estimate>, String> {
    let result: Estimate = match (call, args) {
        (Call::Embedding { dtype }, [weight, ids]) => {
            elementwise::cast(&embedding(weight, ids)?, dtype.unwrap_or(weight.dtype))
        }
        (&Call::IndexSelect { dim }, [x, index]) => index_select(x, index, dim)?.into(),
        (&Call::Gather { dim }, [x, index]) => gather(x, index, dim)?.into(),
        (&Call::Scatter { dim }, [x, index, source]) => scatter(x, index, source, dim)?.into(),
        (&Call::ScatterAdd { dim }, [x, index, source]) => scatter_add(x, index, source, dim)?,
        (&Call::IndexAdd { dim }, [x, index, source]) => index_add(x, index, source, dim)?,
        _ => return Err(unknown(call, args)),
    };
    Ok(vec![result])
}

/// Refuses what every backend must refuse.
pub fn check(index: &Array, size: usize) -> Result<(), String> {
    match index.iter().find(|i| !(0..size as i64).contains(&i.int())) {
        Some(bad) => Err(format!("index {bad} is out of range for size {size}")),
        None => Ok(()),
    }
}

pub fn index_select(x: &Array, index: &Array, dim: isize) -> Result<Array, String> {
    let dim = axis(dim, x.rank());
    check(index, x.shape[dim])?;
    let mut source = x.shape.clone();
    Ok(Array::from_fn(
        x.dtype,
        &with(&x.shape, dim, index.len()),
        |at| {
            source.copy_from_slice(at);
            source[dim] = index.get(at[dim]).int() as usize;
            x.at(&source)
        },
    ))
}

pub fn embedding(weight: &Array, ids: &Array) -> Result<Array, String> {
    Ok(index_select(weight, ids, 0)?.reshaped(&[&ids.shape[..], &weight.shape[1..]].concat()))
}

pub fn gather(x: &Array, index: &Array, dim: isize) -> Result<Array, String> {
    let dim = axis(dim, x.rank());
    check(index, x.shape[dim])?;
    let source = |at: &[usize]| x.at(&with(at, dim, index.at(at).int() as usize));
    Ok(Array::from_fn(x.dtype, &index.shape, source))
}

pub fn scatter(x: &Array, index: &Array, source: &Array, dim: isize) -> Result<Array, String> {
    let dim = axis(dim, x.rank());
    check(index, x.shape[dim])?;
    let mut result = x.clone();
    for_each_index(&index.shape, |at| {
        result.set(
            x.position(&with(at, dim, index.at(at).int() as usize)),
            source.at(at),
        );
    });
    Ok(result)
}

pub fn scatter_add(
    x: &Array,
    index: &Array,
    source: &Array,
    dim: isize,
) -> Result<Estimate, String> {
    let dim = axis(dim, x.rank());
    check(index, x.shape[dim])?;
    let mut totals = Totals::new(x.dtype, &x.shape);
    x.iter()
        .enumerate()
        .for_each(|(position, value)| totals.add(position, value));
    for_each_index(&index.shape, |at| {
        totals.add(
            x.position(&with(at, dim, index.at(at).int() as usize)),
            source.at(at),
        );
    });
    Ok(totals.finish())
}

pub fn index_add(x: &Array, index: &Array, source: &Array, dim: isize) -> Result<Estimate, String> {
    let along = axis(dim, x.rank());
    check(index, x.shape[along])?;
    scatter_add(
        x,
        &Array::from_fn(index.dtype, &source.shape, |at| index.get(at[along])),
        source,
        dim,
    )
}
