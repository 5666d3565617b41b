//! The steps that work on each element.

use serde::Deserialize;
use tensorjack::{CoreError, DType, Result, Tensor};

use super::spelling::{Nothing, Spelled, wrong_count};
use crate::number::Number;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Cast {
        dtype: DType,
    },
    #[serde(skip)]
    Unary(Unary),
    Gelu {
        #[serde(default)]
        approximate: Approximation,
    },
    LeakyRelu {
        #[serde(default = "usual_slope")]
        negative_slope: f64,
    },
    Clamp {
        min: Option<Number>,
        max: Option<Number>,
    },
    #[serde(skip)]
    Binary(Binary),
    Where {},
}

impl Call {
    /// The ops with no attributes are named in their own enums.
    pub(super) fn parse(step: &Spelled<'_>) -> Option<serde_json::Result<Self>> {
        let plain = step
            .name()
            .map(Self::Unary)
            .or(step.name().map(Self::Binary));
        match plain {
            Some(call) => Some(step.attributes().map(|Nothing {}| call)),
            None => step.variant(),
        }
    }
}

pub(super) fn invoke(op: &str, call: &Call, args: &[&Tensor]) -> Result<Vec<Tensor>> {
    let invalid = |message: String| CoreError::invalid_argument(op, message);
    let result = match (call, args) {
        (&Call::Cast { dtype }, [x]) => x.cast(dtype),
        (&Call::Unary(op), [x]) => unary(op, x),
        (
            Call::Gelu {
                approximate: Approximation::None,
            },
            [x],
        ) => x.gelu(),
        (
            Call::Gelu {
                approximate: Approximation::Tanh,
            },
            [x],
        ) => x.gelu_tanh(),
        (&Call::LeakyRelu { negative_slope }, [x]) => x.leaky_relu(negative_slope),
        (&Call::Clamp { min, max }, [x]) => match (min, max) {
            (Some(min), Some(max)) => x.clamp(min, max),
            (Some(min), None) => x.clamp_min(min),
            (None, Some(max)) => x.clamp_max(max),
            (None, None) => Err(invalid("expected a min, a max or both".into())),
        },
        (&Call::Binary(op), [a, b]) => binary(op, a, b),
        (Call::Where {}, [condition, a, b]) => condition.where_cond(a, b),
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unary {
    Neg,
    Abs,
    Sign,
    Reciprocal,
    Sqrt,
    Rsqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Erf,
    Floor,
    Ceil,
    Round,
    Trunc,
    Isnan,
    Isinf,
    LogicalNot,
    BitwiseNot,
    Relu,
    Sigmoid,
    Silu,
    Softplus,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    FloorDivide,
    Remainder,
    Fmod,
    Pow,
    Maximum,
    Minimum,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    BitwiseAnd,
    BitwiseOr,
    BitwiseXor,
    BitwiseLeftShift,
    BitwiseRightShift,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Approximation {
    #[default]
    None,
    Tanh,
}

fn unary(op: Unary, x: &Tensor) -> Result<Tensor> {
    match op {
        Unary::Neg => x.neg(),
        Unary::Abs => x.abs(),
        Unary::Sign => x.sign(),
        Unary::Reciprocal => x.reciprocal(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => x.rsqrt(),
        Unary::Exp => x.exp(),
        Unary::Expm1 => x.expm1(),
        Unary::Log => x.log(),
        Unary::Log1p => x.log1p(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tanh => x.tanh(),
        Unary::Erf => x.erf(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round(),
        Unary::Trunc => x.trunc(),
        Unary::Isnan => x.isnan(),
        Unary::Isinf => x.isinf(),
        Unary::LogicalNot => x.logical_not(),
        Unary::BitwiseNot => x.bitwise_not(),
        Unary::Relu => x.relu(),
        Unary::Sigmoid => x.sigmoid(),
        Unary::Silu => x.silu(),
        Unary::Softplus => x.softplus(),
    }
}

fn binary(op: Binary, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    match op {
        Binary::Add => a.add(b),
        Binary::Sub => a.sub(b),
        Binary::Mul => a.mul(b),
        Binary::Div => a.div(b),
        Binary::FloorDivide => a.floor_divide(b),
        Binary::Remainder => a.remainder(b),
        Binary::Fmod => a.fmod(b),
        Binary::Pow => a.pow(b),
        Binary::Maximum => a.maximum(b),
        Binary::Minimum => a.minimum(b),
        Binary::Eq => a.eq(b),
        Binary::Ne => a.ne(b),
        Binary::Lt => a.lt(b),
        Binary::Le => a.le(b),
        Binary::Gt => a.gt(b),
        Binary::Ge => a.ge(b),
        Binary::LogicalAnd => a.logical_and(b),
        Binary::LogicalOr => a.logical_or(b),
        Binary::LogicalXor => a.logical_xor(b),
        Binary::BitwiseAnd => a.bitwise_and(b),
        Binary::BitwiseOr => a.bitwise_or(b),
        Binary::BitwiseXor => a.bitwise_xor(b),
        Binary::BitwiseLeftShift => a.bitwise_left_shift(b),
        Binary::BitwiseRightShift => a.bitwise_right_shift(b),
    }
}

fn usual_slope() -> f64 {
    0.01
}
