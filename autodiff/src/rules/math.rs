//! Gradients of the less common functions. Their decompositions pick between branches, and a branch
//! that is passed over may have no finite slope.

use std::f64::consts::{LN_2, LN_10};

use tensorjack::op::MathOp;
use tensorjack::{Result, Tensor};

use super::Backward;
use super::call::{Call, partial};
use super::elementwise::sloped;

pub(super) fn rule(op: MathOp, call: &Call<'_>) -> Option<Backward> {
    let (x, y) = (call.input(0), call.result());
    Some(match op {
        MathOp::Tan => sloped(call, y, |y| y.mul(y)?.add(1)),
        MathOp::Asin => sloped(call, x, |x| one_less_square(x)?.rsqrt()),
        MathOp::Acos => sloped(call, x, |x| one_less_square(x)?.rsqrt()?.neg()),
        MathOp::Atan => sloped(call, x, |x| x.mul(x)?.add(1)?.reciprocal()),
        MathOp::Sinh => sloped(call, x, Tensor::cosh),
        MathOp::Cosh => sloped(call, x, Tensor::sinh),
        MathOp::Asinh => sloped(call, x, |x| x.mul(x)?.add(1)?.rsqrt()),
        MathOp::Acosh => sloped(call, x, |x| x.sub(1)?.mul(&x.add(1)?)?.rsqrt()),
        MathOp::Atanh => sloped(call, x, |x| one_less_square(x)?.reciprocal()),
        MathOp::Log2 => sloped(call, x, |x| LN_2.recip() / x),
        MathOp::Log10 => sloped(call, x, |x| LN_10.recip() / x),
        MathOp::Exp2 => sloped(call, y, |y| y.mul(LN_2)),
        MathOp::Hardsigmoid => sloped(call, x, |x| x.abs()?.lt(3)?.cast(x.dtype())?.div(6)),
        MathOp::Hardswish => sloped(call, x, |x| {
            x.div(3)?
                .add(0.5)?
                .masked_fill(&x.le(-3)?, 0)?
                .masked_fill(&x.ge(3)?, 1)
        }),
        MathOp::Mish => sloped(call, x, |x| {
            let gate = x.softplus()?.tanh()?;
            one_less_square(&gate)?
                .mul(&x.sigmoid()?)?
                .mul(x)?
                .add(&gate)
        }),
        MathOp::LogSigmoid => sloped(call, x, |x| x.neg()?.sigmoid()),
        MathOp::Elu { alpha } => sloped(call, x, move |x| {
            x.clamp_max(0)?.exp()?.mul(alpha)?.masked_fill(&x.gt(0)?, 1)
        }),
        MathOp::Atan2 => call.each([(0, 1.0), (1, -1.0)].map(|(own, sign)| {
            let (own, other) = (call.input(own), call.input(1 - own));
            partial(move |g, at| {
                let (own, other) = (own.get(at)?, other.get(at)?);
                let square = own.mul(&own)?.add(&other.mul(&other)?)?;
                other
                    .mul(sign)?
                    .div(&square.masked_fill(&square.eq(0)?, 1)?)?
                    .mul(g)
            })
        })),
        MathOp::Lerp => {
            let (end, weight, again) = (call.input(1), call.input(2), call.input(2));
            call.each([
                partial(move |g, at| (1.0 - &weight.get(at)?)?.mul(g)),
                partial(move |g, at| again.get(at)?.mul(g)),
                partial(move |g, at| end.get(at)?.sub(&x.get(at)?)?.mul(g)),
            ])
        }
        _ => return None,
    })
}

/// `1 - x²`, as a product, which keeps its digits near 1.
fn one_less_square(x: &Tensor) -> Result<Tensor> {
    (1.0 - x)?.mul(&x.add(1)?)
}
