//! Activations, softmax and dropout.

use tensorjack::{DType, Result, Scalar, Tensor};

use super::Lowering::{self, Like, Many};
use super::{along, as_matrix, counting, plus, times, wide};
use crate::ElementType::Bool;
use crate::call::{Call, typed};
use crate::value::Value;

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "Relu" => Like(0, |n| n.x(0)?.relu()),
        "Sigmoid" => Like(0, |n| n.x(0)?.sigmoid()),
        "Tanh" => Like(0, |n| n.x(0)?.tanh()),
        "Softplus" => Like(0, |n| n.x(0)?.softplus()),
        "Softsign" => Like(0, |n| softsign(&wide(&n.x(0)?)?)),
        "Mish" => Like(0, |n| n.x(0)?.mish()),
        "HardSwish" => Like(0, |n| n.x(0)?.hardswish()),
        "HardSigmoid" => Like(0, |n| {
            hard_sigmoid(
                &wide(&n.x(0)?)?,
                n.float_or("alpha", 0.2)?,
                n.float_or("beta", 0.5)?,
            )
        }),
        "LeakyRelu" => Like(0, |n| n.x(0)?.leaky_relu(n.float_or("alpha", 0.01)?)),
        "PRelu" => Like(0, |n| {
            n.x(0)
                .and_then(|x| x.lt(0)?.where_cond(&x.mul(&n.x(1)?)?, &x))
        }),
        "ThresholdedRelu" => Like(0, |n| thresholded(&n.x(0)?, n.float_or("alpha", 1.0)?)),
        "Elu" => Like(0, |n| n.x(0)?.elu(n.float_or("alpha", 1.0)?)),
        "Selu" => Like(0, |n| {
            wide(&n.x(0)?)?
                .elu(n.float_or("alpha", 1.673_263_2)?)?
                .mul(n.float_or("gamma", 1.050_701)?)
        }),
        "Celu" => Like(0, |n| {
            n.float_or("alpha", 1.0)
                .and_then(|alpha| wide(&n.x(0)?)?.div(alpha)?.elu(1.0)?.mul(alpha))
        }),
        "Gelu" => Like(0, |n| {
            if n.choice("approximate", &[("none", false), ("tanh", true)])? {
                n.x(0)?.gelu_tanh()
            } else {
                n.x(0)?.gelu()
            }
        }),
        "Swish" => Like(0, |n| swish(n, 1.0)),
        "Shrink" => Like(0, shrink),
        "Softmax" => Like(0, |n| over_lanes(n, |x, dim| x.softmax(dim))),
        "LogSoftmax" => Like(0, |n| over_lanes(n, |x, dim| x.log_softmax(dim))),
        "Hardmax" => Like(0, |n| over_lanes(n, hardmax)),
        "Dropout" => Many(dropout),
        _ => return None,
    })
}

pub fn microsoft(name: &str) -> Option<Lowering> {
    Some(match name {
        "Gelu" | "BiasGelu" => Like(0, |n| plus(n.x(0)?, n.optional(1)?)?.gelu()),
        "FastGelu" => Like(0, |n| plus(n.x(0)?, n.optional(1)?)?.gelu_tanh()),
        "QuickGelu" => Like(0, |n| swish(n, 1.702)),
        _ => return None,
    })
}

pub fn softsign(x: &Tensor) -> Result<Tensor> {
    x.div(&x.abs()?.add(1)?)
}

pub fn hard_sigmoid(x: &Tensor, alpha: f64, beta: f64) -> Result<Tensor> {
    x.mul(alpha)?.add(beta)?.clamp(0, 1)
}

pub fn thresholded(x: &Tensor, alpha: f64) -> Result<Tensor> {
    x.masked_fill(&x.gt(alpha)?.logical_not()?, 0)
}

fn swish(n: &Call<'_>, alpha: f64) -> Result<Tensor> {
    let x = wide(&n.x(0)?)?;
    x.mul(&times(x.clone(), n.float_or("alpha", alpha)?)?.sigmoid()?)
}

fn shrink(n: &Call<'_>) -> Result<Tensor> {
    let x = n.x(0)?;
    let x = if x.dtype().is_float() {
        wide(&x)
    } else {
        x.cast(DType::F32)
    }?;
    let shrunk = x.sub(&x.sign()?.mul(n.float_or("bias", 0.0)?)?)?;
    shrunk.masked_fill(&x.abs()?.gt(n.float_or("lambd", 0.5)?)?.logical_not()?, 0)
}

/// Before opset 13, a lane runs over all dims from the axis on.
fn over_lanes(n: &Call<'_>, op: fn(&Tensor, usize) -> Result<Tensor>) -> Result<Tensor> {
    let (x, is_old) = (n.x(0)?, n.node.opset < 13);
    match n.axis(if is_old { 1 } else { -1 })? {
        dim if is_old && dim + 1 < x.rank() => op(&as_matrix(&x, dim)?, 1)?.reshape(x.shape()),
        dim => op(&x, dim),
    }
}

fn hardmax(x: &Tensor, dim: usize) -> Result<Tensor> {
    let peaks = x.argmax(dim, true)?;
    peaks.eq(&along(&counting(x.size(dim)?, &peaks)?, dim, x.rank())?)
}

fn dropout(n: &Call<'_>) -> Result<Vec<Value>> {
    let mut x = n.x(0)?;
    let mut kept = Tensor::ones([], DType::Bool, n.device)?.expand(x.shape())?;
    if n.number(2)?
        .is_some_and(|is_training| is_training.to_i64() != 0)
    {
        let ratio = n.number(1)?.map_or(0.5, Scalar::to_f64);
        ensure!(
            (0.0..1.0).contains(&ratio),
            "the ratio must be at least 0 and below 1, got {ratio}"
        );
        kept = Tensor::rand(x.shape(), n.seed, DType::F32, n.device)?.ge(ratio)?;
        x = x.div(1.0 - ratio)?.masked_fill(&kept.logical_not()?, 0)?;
    }
    Ok(vec![typed(n.kind(0)?, &x)?, typed(Bool, &kept)?])
}
