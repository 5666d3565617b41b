//! The less common functions of floats, made of the primitive ones.
#![allow(missing_docs, reason = "each variant documents its fields")]

use core::f64::consts::{FRAC_PI_2, LN_2, LOG2_E, LOG10_E, PI};

use serde::{Deserialize, Serialize};

use super::check::{Check, Takes};
use super::steps::widen;
use crate::error::require;
use crate::shape::{Dims, broadcast};
use crate::tensor::{binary, unary};
use crate::{Argument, DType, Result, Spec, Tensor};

/// Elementwise ops on floats. They take `(x)` unless they say otherwise.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MathOp {
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
    Log2,
    Log10,
    Exp2,
    Hardswish,
    Hardsigmoid,
    Mish,
    LogSigmoid,
    /// `x` where it is positive, otherwise `alpha * expm1(x)`.
    Elu {
        alpha: f64,
    },
    /// `(y, x)`
    Atan2,
    /// `(start, end, weight)`
    Lerp,
}

pub(super) fn name(op: &MathOp) -> &'static str {
    match op {
        MathOp::Tan => "tan",
        MathOp::Asin => "asin",
        MathOp::Acos => "acos",
        MathOp::Atan => "atan",
        MathOp::Sinh => "sinh",
        MathOp::Cosh => "cosh",
        MathOp::Asinh => "asinh",
        MathOp::Acosh => "acosh",
        MathOp::Atanh => "atanh",
        MathOp::Log2 => "log2",
        MathOp::Log10 => "log10",
        MathOp::Exp2 => "exp2",
        MathOp::Hardswish => "hardswish",
        MathOp::Hardsigmoid => "hardsigmoid",
        MathOp::Mish => "mish",
        MathOp::LogSigmoid => "logsigmoid",
        MathOp::Elu { .. } => "elu",
        MathOp::Atan2 => "atan2",
        MathOp::Lerp => "lerp",
    }
}

pub(super) fn infer(op: &MathOp, check: Check<'_>) -> Result<Spec> {
    let operands: &[_] = match op {
        MathOp::Lerp => check.operands::<3>()?,
        MathOp::Atan2 => check.operands::<2>()?,
        _ => check.operands::<1>()?,
    };
    if let MathOp::Elu { alpha } = op {
        require!(
            alpha.is_finite(),
            check.op,
            "alpha must be finite, got {alpha}"
        );
    }
    let dtype = check.same_dtype(&operands[0], operands, Takes::Floats)?;
    let join = |shape: Dims, x: &crate::backend::Operand| broadcast(check.op, &shape, x.shape());
    Ok(Spec::new(
        operands.iter().try_fold(Dims::default(), join)?,
        dtype,
    ))
}

pub(super) fn decompose(op: MathOp, inputs: &[Tensor]) -> Result<Tensor> {
    let x = &widen(&inputs[0])?;
    let cosine = || (1.0 - x)?.mul(&x.add(1)?)?.sqrt();
    let gate = || x.add(3)?.clamp(0, 6)?.div(6);
    match op {
        MathOp::Tan => x.sin()?.div(&x.cos()?),
        MathOp::Asin => odd(x, |size| angle(size, &cosine()?)),
        MathOp::Acos => mirrored(&angle(&cosine()?, &x.abs()?)?, &x.lt(0)?),
        MathOp::Atan => odd(x, |size| angle(size, &x.constant(1)?)),
        MathOp::Atan2 => {
            let (y, x) = (x, &widen(&inputs[1])?);
            let upper = mirrored(&angle(&y.abs()?, &x.abs()?)?, &has_sign_bit(x)?)?;
            has_sign_bit(y)?.where_cond(&upper.neg()?, &upper)
        }
        MathOp::Sinh => odd(x, |size| {
            let grown = size.expm1()?;
            let near = grown.div(&grown.add(1)?)?.add(&grown)?.mul(0.5)?;
            size.lt(20)?.where_cond(&near, &half_exp(size)?)
        }),
        MathOp::Cosh => {
            let rising = half_exp(&x.abs()?)?;
            rising.add(&(0.25 / &rising)?)
        }
        MathOp::Asinh => odd(x, |size| {
            let square = size.mul(size)?;
            let excess = square.div(&square.add(1)?.sqrt()?.add(1)?)?;
            or_log_of_double(size, &size.add(&excess)?.log1p()?)
        }),
        MathOp::Acosh => {
            let above = x.sub(1)?;
            let root = above.sqrt()?.mul(&x.add(1)?.sqrt()?)?;
            or_log_of_double(x, &above.add(&root)?.log1p()?)
        }
        MathOp::Atanh => odd(x, |size| {
            size.div(&(1.0 - size)?)?.mul(2)?.log1p()?.mul(0.5)
        }),
        // These three take out a whole power first, so that they are exact there.
        MathOp::Log2 => {
            let whole = whole_part(&x.log()?.mul(LOG2_E)?, x.dtype())?;
            let rest = times_power_of_two(x, &whole.neg()?)?;
            rest.sub(1)?.log1p()?.mul(LOG2_E)?.add(&whole)
        }
        MathOp::Log10 => {
            let whole = x.detach()?.log()?.mul(LOG10_E)?.round()?.clamp(-30, 30)?;
            let power = x.constant(10)?.pow(&whole)?;
            x.div(&power)?.log()?.mul(LOG10_E)?.add(&whole)
        }
        MathOp::Exp2 => {
            let whole = whole_part(x, x.dtype())?;
            times_power_of_two(&x.sub(&whole)?.mul(LN_2)?.exp()?, &whole)
        }
        MathOp::Hardsigmoid => gate(),
        MathOp::Hardswish => x.ge(3)?.where_cond(x, &x.mul(&gate()?)?),
        MathOp::Mish => x.mul(&x.softplus()?.tanh()?),
        MathOp::LogSigmoid => x.minimum(0)?.sub(&x.abs()?.neg()?.exp()?.log1p()?),
        MathOp::Elu { alpha } => x
            .gt(0)?
            .where_cond(x, &x.clamp_max(0)?.expm1()?.mul(alpha)?),
        MathOp::Lerp => {
            // Going from the nearer end makes both ends exact.
            let (end, weight) = (widen(&inputs[1])?, widen(&inputs[2])?);
            let is_early = weight.abs()?.lt(0.5)?;
            let share = is_early.where_cond(&weight, &weight.sub(1)?)?;
            is_early.where_cond(x, &end)?.add(&share.mul(&end.sub(x)?)?)
        }
    }
}

/// An odd function, from its values for positive arguments.
fn odd(x: &Tensor, positive: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let value = positive(&x.abs()?)?;
    x.lt(0)?.where_cond(&value.neg()?, &value)
}

/// It tells the two zeros apart.
fn has_sign_bit(x: &Tensor) -> Result<Tensor> {
    x.lt(0)?.bitwise_or(&x.reciprocal()?.lt(0)?)
}

fn mirrored(angle: &Tensor, is_left: &Tensor) -> Result<Tensor> {
    is_left.where_cond(&(PI - angle)?, angle)
}

/// The angle of a point that has no negative coordinate.
fn angle(y: &Tensor, x: &Tensor) -> Result<Tensor> {
    let (small, large) = (y.minimum(x)?, y.maximum(x)?);
    let mut tangent = small
        .div(&large)?
        .masked_fill(&small.eq(&large)?, 1)?
        .masked_fill(&large.eq(0)?, 0)?;
    // Halving the angle twice leaves a tangent below 0.2, where the series is short.
    let halves = tangent.mul(&tangent)?.add(1)?.sqrt()?.add(1)?;
    let once = tangent.div(&halves)?;
    let shrink = halves.mul(&once.mul(&once)?.add(1)?.sqrt()?.add(1)?)?;
    let quarter = tangent.div(&shrink)?;
    let square = quarter.mul(&quarter)?;
    let terms = if y.dtype() == DType::F64 { 12 } else { 5 };
    let mut series = y.constant(0)?;
    for term in (0..terms).rev() {
        series = (4.0 / f64::from(2 * term + 1) - &series.mul(&square)?)?;
    }
    // The quarter of a tiny tangent may have been flushed to zero.
    tangent.mul_assign(&series.div(&shrink)?)?;
    y.gt(x)?.where_cond(&(FRAC_PI_2 - &tangent)?, &tangent)
}

/// `exp(x) / 2`, which is finite a little further than `exp(x)`.
fn half_exp(x: &Tensor) -> Result<Tensor> {
    let root = x.mul(0.5)?.exp()?;
    root.mul(&root.div(2)?)
}

/// `near`, but for an `x` so large that `log(2x)` is right and its square may overflow.
fn or_log_of_double(x: &Tensor, near: &Tensor) -> Result<Tensor> {
    x.gt(1e9)?.where_cond(&x.log()?.add(LN_2)?, near)
}

fn exponent_bias(dtype: DType) -> i32 {
    if dtype == DType::F64 { 1023 } else { 127 }
}

/// The nearest exponent that [`times_power_of_two`] takes. NaN stays NaN.
fn whole_part(x: &Tensor, dtype: DType) -> Result<Tensor> {
    let most = exponent_bias(dtype) * 3 / 2;
    x.detach()?.round()?.clamp(-most, most)
}

/// Exact, as it multiplies by two powers that are made from their bits.
fn times_power_of_two(x: &Tensor, exponent: &Tensor) -> Result<Tensor> {
    let dtype = x.dtype();
    let power = |exponent: &Tensor| {
        let biased = exponent.add(exponent_bias(dtype))?.cast(DType::U32)?;
        if dtype == DType::F32 {
            return biased.bitwise_left_shift(23)?.bitcast(dtype);
        }
        let high = biased.bitwise_left_shift(20)?.reshape([x.numel()])?;
        let words = Tensor::stack(&[high.zeros_like()?, high], 1)?;
        words.bitcast(dtype)?.reshape(x.shape())
    };
    let first = exponent.mul(0.5)?.floor()?;
    x.mul(&power(&first)?)?.mul(&power(&exponent.sub(&first)?)?)
}

/// More functions of floats. Angles are in radians.
impl Tensor {
    unary! {
        /// The tangent.
        tan => MathOp::Tan;
        /// The inverse of the sine.
        asin => MathOp::Asin;
        /// The inverse of the cosine.
        acos => MathOp::Acos;
        /// The inverse of the tangent.
        atan => MathOp::Atan;
        /// The hyperbolic sine.
        sinh => MathOp::Sinh;
        /// The hyperbolic cosine.
        cosh => MathOp::Cosh;
        /// The inverse of the hyperbolic sine.
        asinh => MathOp::Asinh;
        /// The inverse of the hyperbolic cosine.
        acosh => MathOp::Acosh;
        /// The inverse of the hyperbolic tangent.
        atanh => MathOp::Atanh;
        /// The logarithm to base 2.
        log2 => MathOp::Log2;
        /// The logarithm to base 10.
        log10 => MathOp::Log10;
        /// 2 to the power `x`.
        exp2 => MathOp::Exp2;
        /// `x * hardsigmoid(x)`.
        hardswish => MathOp::Hardswish;
        /// `clamp(x + 3, 0, 6) / 6`.
        hardsigmoid => MathOp::Hardsigmoid;
        /// `x * tanh(softplus(x))`.
        mish => MathOp::Mish;
        /// `log(sigmoid(x))`, without underflow.
        logsigmoid => MathOp::LogSigmoid;
    }

    binary! { with_tensor -> Self, &Self:
        /// The angle, from -π to π, of the point whose `y` is this tensor and whose `x` is the other.
        atan2 => MathOp::Atan2;
    }

    /// `x` where it is positive, otherwise `alpha * expm1(x)`. PyTorch's default alpha is 1.
    pub fn elu(&self, alpha: f64) -> Result<Self> {
        self.run(MathOp::Elu { alpha }, &[])
    }

    /// `x + weight * (end - x)`.
    pub fn lerp<'a>(&self, end: &Self, weight: impl Into<Argument<'a>>) -> Result<Self> {
        match weight.into() {
            Argument::Tensor(weight) => self.run(MathOp::Lerp, &[end, weight]),
            // A half type would round the weight.
            Argument::Scalar(weight) => Self::in_accumulator("lerp", [self, end], |[x, end]| {
                x.lerp(end, &x.constant(weight)?)
            }),
        }
    }

    /// `x` where it is positive, otherwise `weight * x`. There is one weight, or one for each
    /// position along dim 1.
    pub fn prelu(&self, weight: &Self) -> Result<Self> {
        let (shape, slopes) = (self.shape(), weight.shape());
        require!(
            slopes.len() <= 1 && (weight.numel() == 1 || shape.get(1) == slopes.first()),
            "prelu",
            "expected one weight, or one for each channel of {shape:?}, got {slopes:?}"
        );
        Self::in_accumulator("prelu", [self, weight], |[x, weight]| {
            let weight = match weight.numel() {
                1 => weight.reshape::<usize>([])?,
                _ => super::steps::along_dim(weight, 1, x.rank())?,
            };
            x.gt(0)?.where_cond(x, &x.mul(&weight)?)
        })
    }

    /// Replaces NaN and the infinities. By default those become the largest and the least finite value.
    pub fn nan_to_num(&self, nan: f64, posinf: Option<f64>, neginf: Option<f64>) -> Result<Self> {
        if !self.dtype().is_float() {
            return Ok(self.clone());
        }
        let (least, most) = self.dtype().range();
        self.masked_fill(&self.isnan()?, nan)?
            .masked_fill(&self.eq(f64::INFINITY)?, posinf.map_or(most, Into::into))?
            .masked_fill(
                &self.eq(f64::NEG_INFINITY)?,
                neginf.map_or(least, Into::into),
            )
    }
}
