//! The steps that apply the less common functions to each element.

use serde::Deserialize;
use tensorjack::{Result, Tensor};

use super::spelling::{Nothing, Spelled, unit, wrong_count};
use crate::number::Number;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    #[serde(skip)]
    Plain(Function),
    Elu {
        #[serde(default = "unit")]
        alpha: f64,
    },
    Atan2 {},
    Lerp {},
    Prelu {},
    NanToNum {
        #[serde(default)]
        nan: f64,
        posinf: Option<f64>,
        neginf: Option<f64>,
    },
    MaskedFill {
        value: Number,
    },
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Function {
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
    Logsigmoid,
}

impl Call {
    /// The ops with no attributes are named in their own enum.
    pub(super) fn parse(step: &Spelled<'_>) -> Option<serde_json::Result<Self>> {
        match step.name() {
            Some(function) => Some(step.attributes().map(|Nothing {}| Self::Plain(function))),
            None => step.variant(),
        }
    }
}

pub(super) fn invoke(op: &str, call: &Call, args: &[&Tensor]) -> Result<Vec<Tensor>> {
    let result = match (call, args) {
        (Call::Plain(function), [x]) => match function {
            Function::Tan => x.tan(),
            Function::Asin => x.asin(),
            Function::Acos => x.acos(),
            Function::Atan => x.atan(),
            Function::Sinh => x.sinh(),
            Function::Cosh => x.cosh(),
            Function::Asinh => x.asinh(),
            Function::Acosh => x.acosh(),
            Function::Atanh => x.atanh(),
            Function::Log2 => x.log2(),
            Function::Log10 => x.log10(),
            Function::Exp2 => x.exp2(),
            Function::Hardswish => x.hardswish(),
            Function::Hardsigmoid => x.hardsigmoid(),
            Function::Mish => x.mish(),
            Function::Logsigmoid => x.logsigmoid(),
        },
        (&Call::Elu { alpha }, [x]) => x.elu(alpha),
        (Call::Atan2 {}, [y, x]) => y.atan2(*x),
        (Call::Lerp {}, &[start, end, weight]) => start.lerp(end, weight),
        (Call::Prelu {}, [x, weight]) => x.prelu(weight),
        (
            &Call::NanToNum {
                nan,
                posinf,
                neginf,
            },
            [x],
        ) => x.nan_to_num(nan, posinf, neginf),
        (&Call::MaskedFill { value }, [x, mask]) => x.masked_fill(mask, value),
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}
