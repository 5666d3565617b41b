//! Sequences and optionals.

use tensorjack::{Result, Tensor};

use super::Lowering::{self, Many};
use super::shape::on_host;
use crate::ElementType::Bool;
use crate::call::{Call, axis, count, counts, invalid, required, typed};
use crate::host::HOST;
use crate::value::{Array, Value};

pub fn find(name: &str) -> Option<Lowering> {
    Some(Many(match name {
        "SequenceEmpty" | "SequenceConstruct" => |n| {
            made(
                (0..n.inputs.len())
                    .map(|place| n.array(place).cloned())
                    .collect::<Result<_>>()?,
            )
        },
        "SequenceLength" => |n| on_host(&[sequence(n)?.len()], &[]),
        "SequenceAt" => |n| Ok(vec![sequence(n)?[place(n, n.whole(1)?)?].clone().into()]),
        "SequenceInsert" => insert,
        "SequenceErase" => |n| {
            let mut arrays = sequence(n)?.to_vec();
            arrays.remove(place(n, n.number(1)?.map_or(-1, |it| it.to_i64()))?);
            made(arrays)
        },
        "SplitToSequence" => split,
        "ConcatFromSequence" => |n| {
            Ok(vec![join(
                n,
                sequence(n)?,
                required("axis", n.int("axis")?)?,
                n.flag("new_axis", false)?,
            )?])
        },
        "Optional" | "OptionalGetElement" => |n| Ok(vec![n.value(0).clone()]),
        "OptionalHasElement" => |n| {
            Ok(vec![
                Array::from_numbers(Bool, [n.has(0)], &[], &HOST)?.into(),
            ])
        },
        _ => return None,
    }))
}

fn sequence<'a>(n: &'a Call<'_>) -> Result<&'a [Array]> {
    match n.value(0) {
        Value::Sequence(arrays) => Ok(arrays),
        _ => Err(invalid("its first operand is not a sequence")),
    }
}

fn made(arrays: Vec<Array>) -> Result<Vec<Value>> {
    Ok(vec![Value::Sequence(arrays)])
}

fn place(n: &Call<'_>, position: i64) -> Result<usize> {
    let len = sequence(n)?.len();
    axis(position, len)
        .map_err(|_| invalid(format!("a sequence of {len} has no position {position}")))
}

fn insert(n: &Call<'_>) -> Result<Vec<Value>> {
    let mut arrays = sequence(n)?.to_vec();
    let position = n
        .number(2)?
        .map(|it| it.to_i64())
        .filter(|&it| it != arrays.len() as i64);
    arrays.insert(
        position.map_or(Ok(arrays.len()), |it| place(n, it))?,
        n.array(1)?.clone(),
    );
    made(arrays)
}

fn split(n: &Call<'_>) -> Result<Vec<Value>> {
    let (x, dim, kind) = (n.x(0)?, n.axis(0)?, n.kind(0)?);
    let (len, keeps) = (
        count(x.size(dim)? as i64)?,
        n.has(1) || n.flag("keepdims", true)?,
    );
    let sizes = if n.has(1) && !n.shape(1)?.is_empty() {
        counts(&n.wholes(1)?)?
    } else {
        let each = count(n.number(1)?.map_or(1, |it| it.to_i64()))?;
        ensure!(each > 0, "it cannot make parts of size 0");
        (0..len)
            .step_by(each)
            .map(|start| each.min(len - start))
            .collect()
    };
    let parts = x.split(sizes, dim)?.into_iter().map(|part| {
        Ok(Array {
            tensor: if keeps { part } else { part.squeeze(dim)? },
            kind,
        })
    });
    made(parts.collect::<Result<_>>()?)
}

pub fn join(n: &Call<'_>, arrays: &[Array], dim: i64, stacks: bool) -> Result<Value> {
    let kind = arrays
        .first()
        .ok_or_else(|| invalid("the sequence is empty"))?
        .kind;
    let tensors = arrays
        .iter()
        .map(|array| array.on(n.device))
        .collect::<Result<Vec<_>>>()?;
    typed(
        kind,
        &if stacks {
            Tensor::stack(&tensors, dim)
        } else {
            Tensor::cat(&tensors, dim)
        }?,
    )
}
