//! Ops that read or write through an index tensor.

use std::cmp::Ordering;

use tensorjack::DType;
use tensorjack::op::ScatterReduction;

use super::arguments::axis;
use super::arguments::unknown;
use super::bound::Estimate;
use super::elementwise;
use super::product::Totals;
use super::reduce::reduce;
use crate::array::{Array, for_each_index, with};
use crate::case::call::index::Call;
use crate::case::call::reduce::Reduction;
use crate::number::Number;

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
        (&Call::ScatterReduce { dim, reduce }, [x, index, source]) => {
            scatter_reduce(x, index, source, dim, reduce)?
        }
        (&Call::Searchsorted { right }, [sorted, values]) => {
            search_sorted(sorted, values, right).into()
        }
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

fn scatter_reduce(
    x: &Array,
    index: &Array,
    source: &Array,
    dim: isize,
    how: ScatterReduction,
) -> Result<Estimate, String> {
    let dim = axis(dim, x.rank());
    check(index, x.shape[dim])?;
    let kind = match how {
        ScatterReduction::Amax => Reduction::Amax,
        ScatterReduction::Amin => Reduction::Amin,
        ScatterReduction::Prod => Reduction::Prod,
        _ => return Err(unknown(&how, &[x])),
    };
    let mut groups: Vec<_> = x.iter().map(|value| vec![value]).collect();
    for_each_index(&index.shape, |at| {
        groups[x.position(&with(at, dim, index.at(at).int() as usize))].push(source.at(at));
    });
    let reduced = |group: Vec<_>| {
        reduce(
            kind,
            &Array::new(x.dtype, &[group.len()], group),
            &[],
            false,
        )
    };
    let each: Vec<_> = groups.into_iter().map(reduced).collect();
    let exact = Estimate::from(Array::new(
        x.dtype,
        &x.shape,
        each.iter().map(|it| it.exact.get(0)),
    ));
    Ok(if x.is_float() {
        exact.widened(|at, _| each[at].bound(0))
    } else {
        exact
    })
}

fn search_sorted(sorted: &Array, values: &Array, right: bool) -> Array {
    let (last, len) = (
        values.rank().saturating_sub(1),
        sorted.shape[sorted.rank() - 1],
    );
    Array::from_fn(DType::U32, &values.shape, |at| {
        let element = |i| {
            if sorted.rank() == 1 {
                sorted.get(i)
            } else {
                sorted.at(&with(at, last, i))
            }
        };
        let is_before = |&i: &usize| match elementwise::compare(element(i), values.at(at)) {
            Some(Ordering::Less) | None => true,
            Some(Ordering::Equal) => right,
            Some(Ordering::Greater) => false,
        };
        Number::Int((0..len).filter(is_before).count() as i64)
    })
}
