//! The steps that multiply matrices.

use serde::Deserialize;
use tensorjack::{Result, Tensor};

use super::spelling::wrong_count;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Matmul {},
    Linear {},
}

pub(super) fn invoke(op: &str, call: &Call, args: &[&Tensor]) -> Result<Vec<Tensor>> {
    let result = match (call, args) {
        (Call::Matmul {}, [a, b]) => a.matmul(b),
        (Call::Linear {}, &([x, weight] | [x, weight, _])) => {
            x.linear(weight, args.get(2).copied())
        }
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}
