//! The steps that give a norm or a loss.

use serde::Deserialize;
use tensorjack::{LossReduction, Result, Tensor};

use super::spelling::{one, unit, wrong_count};
use crate::number::Number;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Std {
        #[serde(default)]
        dims: Vec<isize>,
        #[serde(default)]
        keepdim: bool,
        #[serde(default = "one")]
        correction: usize,
    },
    VectorNorm {
        #[serde(default = "euclidean")]
        ord: Number,
        #[serde(default)]
        dims: Vec<isize>,
        #[serde(default)]
        keepdim: bool,
    },
    MseLoss {
        #[serde(default)]
        reduction: LossReduction,
    },
    HuberLoss {
        #[serde(default)]
        reduction: LossReduction,
        #[serde(default = "unit")]
        delta: f64,
    },
    BinaryCrossEntropyWithLogits {
        #[serde(default)]
        reduction: LossReduction,
    },
    KlDiv {
        #[serde(default)]
        reduction: LossReduction,
    },
}

pub(super) fn invoke(op: &str, call: &Call, args: &[&Tensor]) -> Result<Vec<Tensor>> {
    let result = match (call, args) {
        (
            Call::Std {
                dims,
                keepdim,
                correction,
            },
            [x],
        ) => x.std(dims, *keepdim, *correction),
        (Call::VectorNorm { ord, dims, keepdim }, [x]) => {
            x.vector_norm(ord.float(), dims, *keepdim)
        }
        (&Call::MseLoss { reduction }, [x, target]) => x.mse_loss(target, reduction),
        (&Call::HuberLoss { reduction, delta }, [x, target]) => {
            x.huber_loss(target, delta, reduction)
        }
        (&Call::BinaryCrossEntropyWithLogits { reduction }, [x, target]) => {
            x.binary_cross_entropy_with_logits(target, reduction)
        }
        (&Call::KlDiv { reduction }, [x, target]) => x.kl_div(target, reduction),
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}

fn euclidean() -> Number {
    Number::Int(2)
}
