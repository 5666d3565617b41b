//! Gradients of elementwise ops. At kinks and ties they are PyTorch's.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use tensorjack::op::{BinaryOp, ElementwiseOp, UnaryOp};
use tensorjack::{Result, Tensor};

use super::Backward;
use super::call::{Call, Partial, Saved, partial, pass};

/// The gradient times a slope, which is computed from `saved`.
pub(super) fn sloped(
    call: &Call<'_>,
    saved: Saved,
    slope: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Backward {
    call.single(move |g, at| {
        let mut product = slope(&saved.get(at)?)?;
        product.mul_assign(g)?;
        Ok(product)
    })
}

pub(super) fn unary(op: UnaryOp, call: &Call<'_>) -> Backward {
    let (x, y) = (call.input(0), call.result());
    match op {
        UnaryOp::Neg => call.single(|g, _| g.neg()),
        UnaryOp::Abs => sloped(call, x, Tensor::sign),
        UnaryOp::Sqrt => sloped(call, y, |y| 0.5 / y),
        UnaryOp::Exp => sloped(call, y, |y| Ok(y.clone())),
        UnaryOp::Expm1 => sloped(call, x, Tensor::exp),
        UnaryOp::Log => call.single(move |g, at| g.div(&x.get(at)?)),
        UnaryOp::Log1p => call.single(move |g, at| g.div(&x.get(at)?.add(1)?)),
        UnaryOp::Sin => sloped(call, x, Tensor::cos),
        UnaryOp::Cos => sloped(call, x, |x| x.sin()?.neg()),
        UnaryOp::Tanh => sloped(call, y, |y| 1.0 - &y.mul(y)?),
        UnaryOp::Erf => sloped(call, x, |x| x.mul(x)?.neg()?.exp()?.mul(FRAC_2_SQRT_PI)),
        UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round | UnaryOp::Trunc => call.flat(),
    }
}

pub(super) fn composite(op: ElementwiseOp, call: &Call<'_>) -> Option<Backward> {
    let (x, y) = (call.input(0), call.result());
    Some(match op {
        ElementwiseOp::Sign | ElementwiseOp::FloorDivide => call.flat(),
        ElementwiseOp::Reciprocal => sloped(call, y, |y| y.mul(y)?.neg()),
        ElementwiseOp::Rsqrt => sloped(call, y, |y| y.mul(y)?.mul(y)?.mul(-0.5)),
        ElementwiseOp::Relu => call.single(move |g, at| g.masked_fill(&y.get(at)?.le(0)?, 0)),
        ElementwiseOp::Sigmoid => sloped(call, y, |y| (1.0 - y)?.mul(y)),
        ElementwiseOp::Silu => sloped(call, x, |x| gated_slope(&x.sigmoid()?, x)),
        ElementwiseOp::Softplus => sloped(call, x, |x| x.sigmoid()?.masked_fill(&x.gt(20)?, 1)),
        ElementwiseOp::Gelu => sloped(call, x, gelu_slope),
        ElementwiseOp::GeluTanh => sloped(call, x, gelu_tanh_slope),
        ElementwiseOp::Clamp { .. } => {
            call.single(move |g, at| g.masked_fill(&x.get(at)?.ne(&y.get(at)?)?, 0))
        }
        ElementwiseOp::Remainder => call.each(remainder(x, call.input(1), y)),
        ElementwiseOp::WithScalar {
            op,
            value,
            reversed,
        } => match (op, reversed) {
            (BinaryOp::Add, _) | (BinaryOp::Sub, false) => call.single(pass),
            (BinaryOp::Sub, true) => call.single(|g, _| g.neg()),
            (BinaryOp::Mul, _) => call.single(move |g, _| g.mul(value)),
            (BinaryOp::Div, false) => call.single(move |g, _| g.div(value)),
            _ => return None,
        },
        _ => return None,
    })
}

/// The slope of `x * gate`, where `gate` is `sigmoid(u)` and `lever` is `x * du/dx`.
fn gated_slope(gate: &Tensor, lever: &Tensor) -> Result<Tensor> {
    let mut slope = (1.0 - gate)?;
    slope.mul_assign(lever)?;
    slope.add_assign(1)?;
    slope.mul_assign(gate)?;
    Ok(slope)
}

fn gelu_slope(x: &Tensor) -> Result<Tensor> {
    let z = x.mul(FRAC_1_SQRT_2)?;
    let bump = z.mul(&z)?.neg()?.exp()?.mul(&z)?.mul(FRAC_2_SQRT_PI)?;
    z.erf()?.add(1)?.add(&bump)?.mul(0.5)
}

fn gelu_tanh_slope(x: &Tensor) -> Result<Tensor> {
    const CUBIC: f64 = 0.044715;
    // The slope is exactly 0 or 1 out there, and the cube of a huge value would make it NaN.
    let x = x.clamp(-30, 30)?;
    let (scaled, square) = (x.mul(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?, x.mul(&x)?);
    let polynomial = |cubic: f64| square.mul(cubic)?.add(1)?.mul(&scaled);
    gated_slope(&polynomial(CUBIC)?.sigmoid()?, &polynomial(3.0 * CUBIC)?)
}

pub(super) fn binary(op: BinaryOp, call: &Call<'_>) -> Option<Backward> {
    let (a, b) = (call.input(0), call.input(1));
    Some(call.each(match op {
        BinaryOp::Add => [partial(pass), partial(pass)],
        BinaryOp::Sub => [partial(pass), partial(|g, _| g.neg())],
        BinaryOp::Mul => [b, a].map(|other| partial(move |g, at| g.mul(&other.get(at)?))),
        BinaryOp::Div => {
            let (divisor, y) = (b.clone(), call.result());
            [
                partial(move |g, at| g.div(&divisor.get(at)?)),
                partial(move |g, at| y.get(at)?.div(&b.get(at)?)?.mul(g)?.neg()),
            ]
        }
        BinaryOp::Fmod => remainder(a, b, call.result()),
        BinaryOp::Pow => power(a, b, call.result()),
        BinaryOp::Maximum | BinaryOp::Minimum => {
            [(a.clone(), b.clone()), (b, a)].map(|(own, other)| {
                partial(move |g, at| {
                    let (own, other) = (own.get(at)?, other.get(at)?);
                    let lost = if op == BinaryOp::Maximum {
                        own.lt(&other)
                    } else {
                        own.gt(&other)
                    };
                    own.eq(&other)?
                        .where_cond(&g.mul(0.5)?, g)?
                        .masked_fill(&lost?, 0)
                })
            })
        }
        BinaryOp::And
        | BinaryOp::Or
        | BinaryOp::Xor
        | BinaryOp::ShiftLeft
        | BinaryOp::ShiftRight => return None,
    }))
}

/// `rest` is `a - n * b` for a whole `n`, whichever way it was rounded.
fn remainder(a: Saved, b: Saved, rest: Saved) -> [Option<Partial>; 2] {
    [
        partial(pass),
        partial(move |g, at| {
            rest.get(at)?
                .sub(&a.get(at)?)?
                .div(&b.get(at)?)?
                .round()?
                .mul(g)
        }),
    ]
}

fn power(base: Saved, exponent: Saved, result: Saved) -> [Option<Partial>; 2] {
    let (a, b) = (base.clone(), exponent.clone());
    let by_base = partial(move |g, at| {
        let (a, b) = (a.get(at)?, b.get(at)?);
        a.pow(&b.sub(1)?)?
            .mul(&b)?
            .masked_fill(&b.eq(0)?, 0)?
            .mul(g)
    });
    let by_exponent = partial(move |g, at| {
        let (a, b) = (base.get(at)?, exponent.get(at)?);
        let flat = a.eq(0)?.logical_and(&b.ge(0)?)?;
        result
            .get(at)?
            .mul(&a.log()?)?
            .masked_fill(&flat, 0)?
            .mul(g)
    });
    [by_base, by_exponent]
}

pub(super) fn select(call: &Call<'_>) -> Backward {
    let (taken, passed_over) = (call.inputs[0].clone(), call.inputs[0].clone());
    call.each([
        None,
        partial(move |g, _| taken.where_cond(g, &super::call::zeros(&[], g)?)),
        partial(move |g, _| g.masked_fill(&passed_over, 0)),
    ])
}
