//! The elementwise ops that are made of primitive ones.
#![allow(missing_docs, reason = "each variant documents its fields")]

use core::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use serde::{Deserialize, Serialize};

use super::check::{Check, Takes};
use super::primitive::{BinaryOp, Primitive, binary_takes, pair};
use super::steps::widen;
use crate::error::require;
use crate::tensor::{binary, unary};
use crate::{DType, Result, Scalar, Spec, Tensor};

/// Elementwise ops. They take `(x)` unless they say otherwise.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ElementwiseOp {
    Sign,
    Reciprocal,
    Rsqrt,
    IsNan,
    IsInf,
    BitwiseNot,
    Relu,
    Sigmoid,
    Silu,
    Softplus,
    Gelu,
    /// GELU's approximation through `tanh`.
    GeluTanh,
    /// `minimum(maximum(x, min), max)`.
    Clamp {
        min: Option<Scalar>,
        max: Option<Scalar>,
    },
    /// `(a, b)`
    FloorDivide,
    /// `(a, b)`: the remainder with the sign of `b`.
    Remainder,
    /// `x op value`, or `value op x` if `reversed`. `value` is rounded to the accumulator dtype,
    /// not to a half type.
    WithScalar {
        op: BinaryOp,
        value: Scalar,
        reversed: bool,
    },
    /// `x` where it is positive, otherwise `negative_slope * x`.
    LeakyRelu {
        negative_slope: f64,
    },
}

pub(super) fn name(op: &ElementwiseOp) -> &'static str {
    match op {
        ElementwiseOp::Sign => "sign",
        ElementwiseOp::Reciprocal => "reciprocal",
        ElementwiseOp::Rsqrt => "rsqrt",
        ElementwiseOp::IsNan => "isnan",
        ElementwiseOp::IsInf => "isinf",
        ElementwiseOp::Relu => "relu",
        ElementwiseOp::LeakyRelu { .. } => "leaky_relu",
        ElementwiseOp::Sigmoid => "sigmoid",
        ElementwiseOp::Silu => "silu",
        ElementwiseOp::Softplus => "softplus",
        ElementwiseOp::Remainder => "remainder",
        ElementwiseOp::BitwiseNot => "bitwise_not",
        ElementwiseOp::Gelu | ElementwiseOp::GeluTanh => "gelu",
        ElementwiseOp::Clamp { .. } => "clamp",
        ElementwiseOp::FloorDivide => "floor_divide",
        ElementwiseOp::WithScalar { op, .. } => op.name(),
    }
}

pub(super) fn infer(elementwise: &ElementwiseOp, check: Check<'_>) -> Result<Spec> {
    use ElementwiseOp::*;
    let single = |takes| {
        let [x] = check.operands()?;
        check.dtype(x.dtype(), takes).map(|_| x.spec())
    };
    match *elementwise {
        FloorDivide | Remainder => pair(check, Takes::Numbers),
        IsNan | IsInf => Ok(Spec::new(single(Takes::Any)?.shape(), DType::Bool)),
        Sign | Relu => single(Takes::Numbers),
        Reciprocal | Rsqrt | Sigmoid | Silu | Softplus | Gelu | GeluTanh => single(Takes::Floats),
        LeakyRelu { negative_slope } => {
            require!(
                negative_slope.is_finite(),
                check.op,
                "the slope must be finite, got {negative_slope}"
            );
            single(Takes::Floats)
        }
        BitwiseNot => single(Takes::IntegersOrBool),
        Clamp { min, max } => {
            let x = single(Takes::Numbers)?;
            require!(
                min.or(max).is_some(),
                check.op,
                "expected a min, a max or both"
            );
            let fits = |bound: Scalar| bound.check_fits(check.op, x.dtype());
            min.into_iter().chain(max).try_for_each(fits).map(|()| x)
        }
        WithScalar { op, value, .. } => {
            let x = single(binary_takes(op))?;
            value.check_fits(check.op, x.dtype()).map(|()| x)
        }
    }
}

pub(super) fn decompose(op: ElementwiseOp, inputs: &[Tensor]) -> Result<Tensor> {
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
        ElementwiseOp::LeakyRelu { negative_slope } => {
            x.gt(0)?.where_cond(x, &x.mul(negative_slope)?)
        }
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

/// Activations, and other elementwise functions.
impl Tensor {
    unary! {
        /// -1, 0 or 1, and NaN for NaN.
        sign => ElementwiseOp::Sign;
        /// `1 / x`.
        reciprocal => ElementwiseOp::Reciprocal;
        /// `1 / sqrt(x)`.
        rsqrt => ElementwiseOp::Rsqrt;
        /// Whether each element is NaN.
        isnan => ElementwiseOp::IsNan;
        /// Whether each element is infinite.
        isinf => ElementwiseOp::IsInf;
        /// Flips every bit of an integer or a bool.
        bitwise_not => ElementwiseOp::BitwiseNot;
        /// `maximum(x, 0)`.
        relu => ElementwiseOp::Relu;
        /// `1 / (1 + exp(-x))`.
        sigmoid => ElementwiseOp::Sigmoid;
        /// `x * sigmoid(x)`.
        silu => ElementwiseOp::Silu;
        /// `log(1 + exp(x))`, and `x` itself above 20.
        softplus => ElementwiseOp::Softplus;
        /// `x` times the standard normal distribution function at `x`.
        gelu => ElementwiseOp::Gelu;
        /// PyTorch's `gelu(approximate="tanh")`.
        gelu_tanh => ElementwiseOp::GeluTanh;
    }

    binary! { with_tensor -> Self, &Self:
        /// `a / b`, rounded down. Integers give 0 for a zero divisor.
        floor_divide => ElementwiseOp::FloorDivide;
        /// The remainder with the sign of `b`. Integers give 0 for a zero divisor.
        remainder => ElementwiseOp::Remainder;
    }

    /// `x` where it is positive, otherwise `negative_slope * x`. PyTorch's default slope is 0.01.
    pub fn leaky_relu(&self, negative_slope: f64) -> Result<Self> {
        self.run(ElementwiseOp::LeakyRelu { negative_slope }, &[])
    }

    /// Limits each element to `min..=max`. NaN stays NaN.
    pub fn clamp(&self, min: impl Into<Scalar>, max: impl Into<Scalar>) -> Result<Self> {
        self.run(
            ElementwiseOp::Clamp {
                min: Some(min.into()),
                max: Some(max.into()),
            },
            &[],
        )
    }

    /// Raises each element to at least `min`. NaN stays NaN.
    pub fn clamp_min(&self, min: impl Into<Scalar>) -> Result<Self> {
        self.run(
            ElementwiseOp::Clamp {
                min: Some(min.into()),
                max: None,
            },
            &[],
        )
    }

    /// Lowers each element to at most `max`. NaN stays NaN.
    pub fn clamp_max(&self, max: impl Into<Scalar>) -> Result<Self> {
        self.run(
            ElementwiseOp::Clamp {
                min: None,
                max: Some(max.into()),
            },
            &[],
        )
    }
}
