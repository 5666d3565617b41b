//! Arithmetic, comparisons, logic and casts.

use tensorjack::op::{BinaryOp, ElementwiseOp, Primitive};
use tensorjack::{DType, Result, Scalar, Tensor};

use super::Lowering::{self, Like, Many, Typed};
use super::integer::{self, ordered, unsigned_quotient, wrapped};
use crate::ElementType::{self, Bool, U64};
use crate::call::{Call, required, typed};
use crate::value::{Array, Value};

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "Abs" => Like(0, |n| {
            if n.kind(0)?.is_signed() {
                wrapped(n.kind(0)?, n.x(0)?.abs()?)
            } else {
                n.x(0)
            }
        }),
        "Neg" => Like(0, |n| wrapped(n.kind(0)?, n.x(0)?.neg()?)),
        "Sign" => Like(0, |n| {
            if n.kind(0)? == U64 {
                n.x(0)?.ne(0)
            } else {
                n.x(0)?.sign()
            }
        }),
        "Ceil" => Like(0, |n| n.x(0)?.ceil()),
        "Floor" => Like(0, |n| n.x(0)?.floor()),
        "Round" => Like(0, |n| n.x(0)?.round()),
        "Reciprocal" => Like(0, |n| n.x(0)?.reciprocal()),
        "Sqrt" => Like(0, |n| n.x(0)?.sqrt()),
        "Exp" => Like(0, |n| n.x(0)?.exp()),
        "Log" => Like(0, |n| n.x(0)?.log()),
        "Erf" => Like(0, |n| n.x(0)?.erf()),
        "Sin" => Like(0, |n| n.x(0)?.sin()),
        "Cos" => Like(0, |n| n.x(0)?.cos()),
        "Tan" => Like(0, |n| n.x(0)?.tan()),
        "Asin" => Like(0, |n| n.x(0)?.asin()),
        "Acos" => Like(0, |n| n.x(0)?.acos()),
        "Atan" => Like(0, |n| n.x(0)?.atan()),
        "Sinh" => Like(0, |n| n.x(0)?.sinh()),
        "Cosh" => Like(0, |n| n.x(0)?.cosh()),
        "Asinh" => Like(0, |n| n.x(0)?.asinh()),
        "Acosh" => Like(0, |n| n.x(0)?.acosh()),
        "Atanh" => Like(0, |n| n.x(0)?.atanh()),
        "Add" => Like(0, |n| binary(n, BinaryOp::Add)),
        "Sub" => Like(0, |n| binary(n, BinaryOp::Sub)),
        "Mul" => Like(0, |n| binary(n, BinaryOp::Mul)),
        "Div" => Like(0, |n| {
            if n.kind(0)? == U64 {
                unsigned_quotient(&n.x(0)?, &n.x(1)?)
            } else {
                binary(n, BinaryOp::Div)
            }
        }),
        "Mod" => Like(0, modulo),
        "Pow" => Like(0, power),
        "Sum" => Like(0, |n| fold(n, |a, b| a.add(b))),
        "Mean" => Like(0, |n| fold(n, |a, b| a.add(b))?.div(n.inputs.len())),
        "Max" => Like(0, |n| fold(n, |a, b| a.maximum(b))),
        "Min" => Like(0, |n| fold(n, |a, b| a.minimum(b))),
        "Clip" => Like(0, clip),
        "Equal" => Typed(Bool, |n| n.x(0)?.eq(&n.x(1)?)),
        "Less" => Typed(Bool, |n| in_order(n, 0)?.lt(&in_order(n, 1)?)),
        "LessOrEqual" => Typed(Bool, |n| in_order(n, 0)?.le(&in_order(n, 1)?)),
        "Greater" => Typed(Bool, |n| in_order(n, 0)?.gt(&in_order(n, 1)?)),
        "GreaterOrEqual" => Typed(Bool, |n| in_order(n, 0)?.ge(&in_order(n, 1)?)),
        "IsNaN" => Typed(Bool, |n| n.x(0)?.isnan()),
        "IsInf" => Typed(Bool, is_infinite),
        "Not" => Typed(Bool, |n| n.x(0)?.logical_not()),
        "And" | "BitwiseAnd" => Like(0, |n| n.x(0)?.bitwise_and(&n.x(1)?)),
        "Or" | "BitwiseOr" => Like(0, |n| n.x(0)?.bitwise_or(&n.x(1)?)),
        "Xor" | "BitwiseXor" => Like(0, |n| n.x(0)?.bitwise_xor(&n.x(1)?)),
        "BitwiseNot" => Like(0, |n| wrapped(n.kind(0)?, n.x(0)?.bitwise_not()?)),
        "BitShift" => Like(0, shift),
        "Where" => Like(1, select),
        "Cast" => Many(|n| cast(n, required("to", n.element_type("to")?)?)),
        "CastLike" => Many(|n| cast(n, n.kind(1)?)),
        "BitCast" => Many(bit_cast),
        _ => return None,
    })
}

pub fn in_order(n: &Call<'_>, place: usize) -> Result<Tensor> {
    ordered(n.kind(place)?, n.x(place)?)
}

/// The operand at `place`, if it is one known number that would not change the other's shape.
fn number_beside(n: &Call<'_>, place: usize) -> Result<Option<Scalar>> {
    let fits = n.kind(1 - place)?.is_float() && n.shape(place)?.len() <= n.shape(1 - place)?.len();
    if fits { n.known(place) } else { Ok(None) }
}

/// A number goes into the op, where a graph's patterns can see it.
fn binary(n: &Call<'_>, op: BinaryOp) -> Result<Tensor> {
    let (kind, other) = (n.kind(0)?, n.kind(1)?);
    ensure!(kind == other, "its operands are {kind} and {other}");
    let with_number = |value, reversed| {
        ElementwiseOp::WithScalar {
            op,
            value,
            reversed,
        }
        .into()
    };
    let (op, inputs) = match (number_beside(n, 1)?, number_beside(n, 0)?) {
        (Some(value), _) => (with_number(value, false), vec![n.x(0)?]),
        (_, Some(value)) => (with_number(value, true), vec![n.x(1)?]),
        _ => (Primitive::Binary(op).into(), vec![n.x(0)?, n.x(1)?]),
    };
    wrapped(
        kind,
        Tensor::apply_owned(&op, inputs, n.device)?.swap_remove(0),
    )
}

fn fold(n: &Call<'_>, join: fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let total = (1..n.inputs.len()).try_fold(in_order(n, 0)?, |total, place| {
        join(&total, &in_order(n, place)?)
    })?;
    ordered(n.kind(0)?, total)
}

fn modulo(n: &Call<'_>) -> Result<Tensor> {
    let (a, b) = (n.x(0)?, n.x(1)?);
    match n.flag("fmod", false)? {
        _ if n.kind(0)? == U64 => a.sub(&unsigned_quotient(&a, &b)?.mul(&b)?),
        true => a.fmod(&b),
        false => a.remainder(&b),
    }
}

fn power(n: &Call<'_>) -> Result<Tensor> {
    let (x, kind) = (n.x(0)?, n.kind(0)?);
    if let Some(exponent) = number_beside(n, 1)? {
        return x.pow(exponent.to_f64());
    }
    let exponent = Array {
        tensor: n.x(1)?,
        kind: n.kind(1)?,
    };
    if kind.is_float() || !exponent.kind.is_float() {
        return wrapped(kind, x.pow(&integer::cast(&exponent, kind)?)?);
    }
    // A power in floats may land just below a whole number, and the cast truncates.
    let dtype = if n.device.supports_dtype(DType::F64) {
        DType::F64
    } else {
        DType::F32
    };
    let exponent = exponent.tensor.cast(dtype)?;
    let rough = x.cast(dtype)?.pow(&exponent)?.cast(x.dtype())?;
    wrapped(
        kind,
        exponent
            .round()?
            .eq(&exponent)?
            .where_cond(&x.pow(&exponent.cast(x.dtype())?)?, &rough)?,
    )
}

fn clip(n: &Call<'_>) -> Result<Tensor> {
    let mut x = in_order(n, 0)?;
    let bound = |place: usize, name| match n.has(place) {
        true if x.dtype().is_float() => n.known(place),
        true => Ok(None),
        false => Ok(n.float(name)?.map(Scalar::from)),
    };
    if let (Some(least), Some(most)) = (bound(1, "min")?, bound(2, "max")?) {
        return x.clamp(least, most);
    }
    for (place, name) in [(1, "min"), (2, "max")] {
        let bound = match n.float(name)? {
            Some(value) => Tensor::full([], value, x.dtype(), n.device)?,
            None if n.has(place) => in_order(n, place)?.reshape::<usize>([])?,
            None => continue,
        };
        x = if place == 1 {
            x.maximum(&bound)
        } else {
            x.minimum(&bound)
        }?;
    }
    ordered(n.kind(0)?, x)
}

fn is_infinite(n: &Call<'_>) -> Result<Tensor> {
    let x = n.x(0)?;
    match (
        n.flag("detect_negative", true)?,
        n.flag("detect_positive", true)?,
    ) {
        (true, true) => x.isinf(),
        (true, false) => x.eq(f64::NEG_INFINITY),
        (false, true) => x.eq(f64::INFINITY),
        (false, false) => Tensor::zeros(x.shape(), DType::Bool, n.device),
    }
}

fn shift(n: &Call<'_>) -> Result<Tensor> {
    let (x, count, kind) = (n.x(0)?, n.x(1)?, n.kind(0)?);
    match n.choice("direction", &[("LEFT", true), ("RIGHT", false)])? {
        true => wrapped(kind, x.bitwise_left_shift(&count)?),
        false if kind == U64 => integer::unsigned_shift_right(&x, &count),
        false => x.bitwise_right_shift(&count),
    }
}

fn select(n: &Call<'_>) -> Result<Tensor> {
    let condition = n.x(0)?;
    // A fill beside the condition is recorded with it, and so a graph's patterns know its number.
    let side = |place| match n.known(place)? {
        Some(value @ Scalar::Float(_)) => Tensor::full(
            n.shape(place)?,
            value,
            n.kind(place)?.carrier(n.device),
            condition.device(),
        ),
        _ => n.x(place),
    };
    condition.where_cond(&side(1)?, &side(2)?)
}

fn cast(n: &Call<'_>, to: ElementType) -> Result<Vec<Value>> {
    Ok(vec![typed(
        to,
        &integer::cast(
            &Array {
                tensor: n.x(0)?,
                kind: n.kind(0)?,
            },
            to,
        )?,
    )?])
}

fn bit_cast(n: &Call<'_>) -> Result<Vec<Value>> {
    let (x, from, to) = (n.x(0)?, n.kind(0)?, required("to", n.element_type("to")?)?);
    ensure!(from.bits() == to.bits(), "{from} and {to} differ in width");
    let dtype = to.carrier(n.device);
    let is_whole = |dtype: DType| 8 * dtype.size() == to.bits() && dtype != DType::Bool;
    let tensor = match from.is_float() || to.is_float() {
        false => wrapped(to, x.cast(dtype)?)?,
        true if is_whole(x.dtype()) && is_whole(dtype) => x.bitcast(dtype)?,
        true => to.upload(from.download(&x)?, x.shape(), n.device)?,
    };
    Ok(vec![typed(to, &tensor)?])
}
