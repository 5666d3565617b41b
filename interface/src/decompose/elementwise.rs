//! Elementwise ops in terms of the primitive ones.

use core::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::widen;
use crate::op::{ElementwiseOp, Primitive};
use crate::{DType, Result, Tensor};

pub(super) fn run(op: ElementwiseOp, inputs: &[Tensor]) -> Result<Tensor> {
    let x = &widen(&inputs[0])?;
    let dtype = x.dtype();
    match op {
        ElementwiseOp::Sign if dtype.is_signed() => {
            x.masked_fill(&x.gt(0)?, 1)?.masked_fill(&x.lt(0)?, -1)
        }
        ElementwiseOp::Sign => x.minimum(1),
        ElementwiseOp::Reciprocal => 1.0 / x,
        ElementwiseOp::Rsqrt => 1.0 / &x.sqrt()?,
        ElementwiseOp::IsNan => x.ne(x),
        ElementwiseOp::IsInf if dtype.is_float() => x.abs()?.eq(f64::INFINITY),
        ElementwiseOp::IsInf => Tensor::zeros(x.shape(), DType::Bool, x.device()),
        ElementwiseOp::BitwiseNot if dtype.is_signed() => x.bitwise_xor(-1),
        ElementwiseOp::BitwiseNot => x.bitwise_xor(dtype.range().1),
        ElementwiseOp::Relu => x.maximum(0),
        ElementwiseOp::Sigmoid => 1.0 / &x.neg()?.exp()?.add(1)?,
        ElementwiseOp::Silu => x.div(&x.neg()?.exp()?.add(1)?),
        ElementwiseOp::Softplus => x.gt(20)?.where_cond(x, &x.clamp_max(20)?.exp()?.log1p()?),
        ElementwiseOp::Gelu => x.mul(0.5)?.mul(&x.mul(FRAC_1_SQRT_2)?.erf()?.add(1)?),
        ElementwiseOp::GeluTanh => {
            // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
            let cubic = x.mul(x)?.mul(0.044715)?.add(1)?.mul(x)?;
            x.mul(&cubic.mul(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?.sigmoid()?)
        }
        ElementwiseOp::Clamp { min, max } => {
            let raised = min.map_or(Ok(x.clone()), |min| x.maximum(min))?;
            max.map_or(Ok(raised.clone()), |max| raised.minimum(max))
        }
        ElementwiseOp::Remainder => {
            let divisor = &widen(&inputs[1])?;
            let rest = x.fmod(divisor)?;
            opposes(&rest, divisor)?.where_cond(&rest.add(divisor)?, &rest)
        }
        ElementwiseOp::FloorDivide => floor_divide(x, &widen(&inputs[1])?),
        ElementwiseOp::WithScalar {
            op,
            value,
            reversed,
        } => {
            let constant = x.constant(value)?;
            let (a, b) = if reversed {
                (&constant, x)
            } else {
                (x, &constant)
            };
            a.run(Primitive::Binary(op), &[b])
        }
    }
}

/// Where a truncated remainder is not zero and has the other sign than the divisor.
fn opposes(rest: &Tensor, divisor: &Tensor) -> Result<Tensor> {
    rest.ne(0)?
        .bitwise_and(&rest.lt(0)?.bitwise_xor(&divisor.lt(0)?)?)
}

fn floor_divide(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let rest = a.fmod(b)?;
    let overshoot = opposes(&rest, b)?.cast(a.dtype())?;
    if !a.dtype().is_float() {
        return a.div(b)?.sub(&overshoot);
    }
    // Flooring a rounded `a / b` can be one too high. Without its remainder, `a` divides evenly.
    let quotient = a.sub(&rest)?.div(b)?.sub(&overshoot)?.round()?;
    b.eq(0)?.where_cond(&a.div(b)?, &quotient)
}
