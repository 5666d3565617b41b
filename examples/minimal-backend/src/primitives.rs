//! Every primitive, on values in row-major order.
//!
//! The interface has already checked shapes and dtypes and broadcast the operands, and nothing is
//! empty. Only the values of indices are left to check.

use tensorjack::op::{BinaryOp, Extreme, Primitive, ReduceOp, ScatterMode};
use tensorjack::{CoreError, Result, Spec};

use crate::elements::Dense;
use crate::elements::Value::{self, Float, Int};
use crate::functions::{binary, compare, random_word, unary};

/// The values of each result. `output` describes the first.
pub fn run(op: &Primitive, inputs: &[Dense], output: &Spec) -> Result<Vec<Vec<Value>>> {
    let each = |element: &dyn Fn(usize) -> Value| (0..output.numel()).map(element).collect();
    let at = |input: usize, i: usize| inputs[input].values[i];
    let add = |a, b| binary(BinaryOp::Add, a, b);
    let values: Vec<Value> = match *op {
        Primitive::Fill { value, dtype, .. } if dtype.is_integer() => {
            each(&|_| Int(value.to_i64()))
        }
        Primitive::Fill { value, .. } => each(&|_| Float(value.to_f64())),
        Primitive::Iota { .. } => each(&|i| Int(i as i64)),
        Primitive::RandomBits { seed, .. } => each(&|i| Int(random_word(seed, i as u64).into())),
        Primitive::Cast { .. } => inputs[0].values.clone(),
        Primitive::Copy | Primitive::Bitcast { .. } => unreachable!("these move bytes, not values"),
        Primitive::Unary(op) => each(&|i| unary(op, at(0, i))),
        Primitive::Binary(op) => each(&|i| binary(op, at(0, i), at(1, i))),
        Primitive::Compare(op) => each(&|i| Int(compare(op, at(0, i), at(1, i)).into())),
        Primitive::Select => each(&|i| {
            if at(0, i) == Int(1) {
                at(1, i)
            } else {
                at(2, i)
            }
        }),
        Primitive::Reduce { op, dim } => {
            let combine = match op {
                ReduceOp::Sum => BinaryOp::Add,
                ReduceOp::Prod => BinaryOp::Mul,
                ReduceOp::Max => BinaryOp::Maximum,
                ReduceOp::Min => BinaryOp::Minimum,
            };
            along(&inputs[0], dim, |lane| {
                Vec::from_iter(lane.into_iter().reduce(|a, b| binary(combine, a, b)))
            })
        }
        Primitive::ArgReduce { op, dim } => along(&inputs[0], dim, |lane| {
            let first_nan = lane.iter().position(|value| value.is_nan());
            vec![Int(
                first_nan.unwrap_or_else(|| order(&lane, op == Extreme::Max)[0]) as i64,
            )]
        }),
        Primitive::Scan { dim } => along(&inputs[0], dim, |mut lane| {
            (1..lane.len()).for_each(|i| lane[i] = add(lane[i - 1], lane[i]));
            lane
        }),
        Primitive::Sort { dim, descending } => {
            return Ok(vec![
                along(&inputs[0], dim, |lane| {
                    order(&lane, descending).iter().map(|&i| lane[i]).collect()
                }),
                along(&inputs[0], dim, |lane| {
                    order(&lane, descending)
                        .iter()
                        .map(|&i| Int(i as i64))
                        .collect()
                }),
            ]);
        }
        Primitive::WriteSlice { dim, start } => {
            let (x, source) = (&inputs[0], &inputs[1]);
            let inner: usize = x.shape[dim + 1..].iter().product();
            let mut values = x.values.clone();
            for (slab, part) in values
                .chunks_mut(x.shape[dim] * inner)
                .zip(source.values.chunks(source.shape[dim] * inner))
            {
                slab[start * inner..][..part.len()].copy_from_slice(part);
            }
            values
        }
        Primitive::Gather { dim, ref origin } => targets(&inputs[0], &inputs[1], dim, origin)?
            .into_iter()
            .map(|target| at(0, target))
            .collect(),
        Primitive::Scatter {
            dim,
            mode,
            ref origin,
        } => {
            let mut values = inputs[0].values.clone();
            for (i, target) in targets(&inputs[0], &inputs[1], dim, origin)?
                .into_iter()
                .enumerate()
            {
                values[target] = if mode == ScatterMode::Add {
                    add(values[target], at(2, i))
                } else {
                    at(2, i)
                };
            }
            values
        }
        Primitive::Matmul { .. } => {
            let [.., m, k] = inputs[0].shape[..] else {
                unreachable!("matmul takes matrices")
            };
            let n = output.shape()[output.shape().len() - 1];
            each(&|i| {
                let (row, column) = (i / n * k, i / (m * n) * k * n + i % n);
                (0..k)
                    .map(|j| binary(BinaryOp::Mul, at(0, row + j), at(1, column + j * n)))
                    .fold(Int(0), add)
            })
        }
    };
    Ok(vec![values])
}

/// Replaces each lane along `dim` with what `map` makes of it.
fn along(x: &Dense, dim: usize, map: impl Fn(Vec<Value>) -> Vec<Value>) -> Vec<Value> {
    let inner: usize = x.shape[dim + 1..].iter().product();
    let mut values = Vec::new();
    for slab in x.values.chunks(x.shape[dim] * inner) {
        let lanes: Vec<_> = (0..inner)
            .map(|i| map(slab[i..].iter().step_by(inner).copied().collect()))
            .collect();
        values.extend((0..lanes[0].len()).flat_map(|i| lanes.iter().map(move |lane| lane[i])));
    }
    values
}

/// The positions of a stable sort in which NaN is the largest value.
fn order(lane: &[Value], descending: bool) -> Vec<usize> {
    let mut order: Vec<_> = (0..lane.len()).collect();
    order.sort_by(|&i, &j| {
        let ascending = lane[i]
            .partial_cmp(&lane[j])
            .unwrap_or(lane[i].is_nan().cmp(&lane[j].is_nan()));
        if descending {
            ascending.reverse()
        } else {
            ascending
        }
    });
    order
}

/// The position in `x` that each element of `index` points to.
fn targets(x: &Dense, index: &Dense, dim: usize, origin: &str) -> Result<Vec<usize>> {
    let size = x.shape[dim];
    let target = |(mut rest, value): (usize, &Value)| {
        let chosen = usize::try_from(value.int())
            .ok()
            .filter(|&chosen| chosen < size);
        let chosen =
            chosen.ok_or_else(|| CoreError::index_out_of_range(origin, Some(value.int()), size))?;
        let (mut target, mut stride) = (0, 1);
        for axis in (0..x.shape.len()).rev() {
            target += stride
                * if axis == dim {
                    chosen
                } else {
                    rest % index.shape[axis]
                };
            (rest, stride) = (rest / index.shape[axis], stride * x.shape[axis]);
        }
        Ok(target)
    };
    index.values.iter().enumerate().map(target).collect()
}
