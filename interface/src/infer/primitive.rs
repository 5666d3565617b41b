//! Rules of primitives.

use super::{Check, Specs, Takes, one, with_positions};
use crate::backend::Operand;
use crate::error::require;
use crate::op::{BinaryOp, Primitive, ReduceOp, ScatterMode, UnaryOp};
use crate::shape::{broadcast, same_shape, with_size};
use crate::{DType, Result, Spec};

#[inline]
pub(super) fn infer(primitive: &Primitive, check: Check<'_>) -> Result<Specs> {
    let op = check.op;
    Ok(one(match *primitive {
        Primitive::Fill {
            ref shape,
            value,
            dtype,
        } => {
            check.operands::<0>()?;
            value.check_fits(op, dtype)?;
            Spec::new(shape, dtype)
        }
        Primitive::Iota { len } => {
            check.operands::<0>()?;
            check.countable(len)?;
            Spec::new([len], DType::U32)
        }
        Primitive::RandomBits { len, .. } => {
            check.operands::<0>()?;
            Spec::new([len], DType::U32)
        }
        Primitive::Copy => check.operands::<1>()?[0].spec(),
        Primitive::Cast { dtype } => Spec::new(check.operands::<1>()?[0].shape(), dtype),
        Primitive::Bitcast { dtype } => bitcast(check, dtype)?,
        Primitive::WriteSlice { dim, start } => {
            let [x, source] = check.operands()?;
            check.same_dtype(x, [source], Takes::Any)?;
            let (size, length) = (check.size(x, dim)?, check.size(source, dim)?);
            check.shaped("the source", source, &with_size(x.shape(), dim, length))?;
            let fits = start.saturating_add(length) <= size;
            require!(
                fits,
                op,
                "{length} positions from {start} do not fit in dim {dim} of size {size}"
            );
            x.spec()
        }
        Primitive::Unary(unary) => {
            let [x] = check.operands()?;
            let exact = matches!(unary, UnaryOp::Neg | UnaryOp::Abs);
            check.dtype(
                x.dtype(),
                if exact { Takes::Numbers } else { Takes::Floats },
            )?;
            x.spec()
        }
        Primitive::Binary(binary) => pair(check, binary_takes(binary))?,
        Primitive::Compare(_) => Spec::new(pair(check, Takes::Any)?.shape(), DType::Bool),
        Primitive::Select => {
            let [condition, a, b] = check.operands()?;
            check.dtype(condition.dtype(), Takes::Bool)?;
            let shape = broadcast(op, condition.shape(), &broadcast(op, a.shape(), b.shape())?)?;
            Spec::new(shape, check.same_dtype(a, [b], Takes::Any)?)
        }
        Primitive::Reduce { op: reduce, dim } => {
            let [x] = check.operands()?;
            check.size(x, dim)?;
            match reduce {
                ReduceOp::Sum | ReduceOp::Prod => drop(check.dtype(x.dtype(), Takes::Numbers)?),
                ReduceOp::Max | ReduceOp::Min => has_extreme(check, x, dim)?,
            }
            Spec::new(with_size(x.shape(), dim, 1), x.dtype())
        }
        Primitive::ArgReduce { dim, .. } => {
            let [x] = check.operands()?;
            check.countable(check.size(x, dim)?)?;
            has_extreme(check, x, dim)?;
            Spec::new(with_size(x.shape(), dim, 1), DType::U32)
        }
        Primitive::Scan { dim } => {
            let [x] = check.operands()?;
            check.size(x, dim)?;
            check.dtype(x.dtype(), Takes::Numbers)?;
            x.spec()
        }
        Primitive::Sort { dim, .. } => {
            let [x] = check.operands()?;
            check.countable(check.size(x, dim)?)?;
            return Ok(with_positions(x.shape(), x.dtype()));
        }
        Primitive::Gather { dim, .. } => {
            let [x, index] = check.operands()?;
            addresses(check, x, index, dim)?;
            Spec::new(index.shape(), x.dtype())
        }
        Primitive::Scatter { dim, mode, .. } => {
            let [x, index, source] = check.operands()?;
            check.same_dtype(
                x,
                [source],
                if mode == ScatterMode::Add {
                    Takes::Numbers
                } else {
                    Takes::Any
                },
            )?;
            addresses(check, x, index, dim)?;
            check.shaped("the source", source, index.shape())?;
            x.spec()
        }
        Primitive::Matmul { .. } => matmul(check)?,
    }))
}

pub(super) fn binary_takes(op: BinaryOp) -> Takes {
    use BinaryOp::*;
    match op {
        Add | Sub | Mul | Div | Fmod | Pow => Takes::Numbers,
        Maximum | Minimum => Takes::Any,
        And | Or | Xor => Takes::IntegersOrBool,
        ShiftLeft | ShiftRight => Takes::Integers,
    }
}

/// Two operands of one dtype that broadcast.
#[inline]
pub(super) fn pair(check: Check<'_>, takes: Takes) -> Result<Spec> {
    let [a, b] = check.operands()?;
    let dtype = check.same_dtype(a, [b], takes)?;
    if same_shape(a.shape(), b.shape()) {
        return Ok(a.spec());
    }
    Ok(Spec::new(broadcast(check.op, a.shape(), b.shape())?, dtype))
}

pub(super) fn has_extreme(check: Check<'_>, x: &Operand, dim: usize) -> Result<()> {
    require!(
        x.shape()[dim] > 0,
        check.op,
        "dim {dim} of shape {:?} is empty, so it has no extreme",
        x.shape()
    );
    Ok(())
}

fn addresses(check: Check<'_>, x: &Operand, index: &Operand, dim: usize) -> Result<()> {
    check.index(index, check.size(x, dim)?)?;
    let (shape, within) = (index.shape(), x.shape());
    let fits =
        shape.len() == within.len() && (0..shape.len()).all(|d| d == dim || shape[d] <= within[d]);
    require!(
        fits,
        check.op,
        "an index of shape {shape:?} does not fit shape {within:?} outside dim {dim}"
    );
    Ok(())
}

fn bitcast(check: Check<'_>, to: DType) -> Result<Spec> {
    let [x] = check.operands()?;
    let from = check.dtype(x.dtype(), Takes::Numbers)?;
    check.dtype(to, Takes::Numbers)?;
    if from.size() == to.size() {
        return Ok(Spec::new(x.shape(), to));
    }
    let last = check.last_size(x)?;
    let bytes = last * from.size();
    require!(
        bytes.is_multiple_of(to.size()),
        check.op,
        "a last dim of {last} {from} is not a whole number of {to}"
    );
    Ok(Spec::new(
        with_size(x.shape(), x.rank() - 1, bytes / to.size()),
        to,
    ))
}

fn matmul(check: Check<'_>) -> Result<Spec> {
    let [a, b] = check.operands()?;
    let dtype = check.same_dtype(a, [b], Takes::Numbers)?;
    let (left, right) = (a.shape(), b.shape());
    let ([left_batch @ .., m, k], [right_batch @ .., inner, n]) = (left, right) else {
        let message = alloc::format!("shapes {left:?} and {right:?} are not both matrices");
        return Err(crate::CoreError::invalid_argument(check.op, message));
    };
    require!(
        k == inner,
        check.op,
        "shapes {left:?} and {right:?} have inner sizes {k} and {inner}"
    );
    let mut shape = broadcast(check.op, left_batch, right_batch)?;
    shape.extend([*m, *n]);
    Ok(Spec::new(shape, dtype))
}
