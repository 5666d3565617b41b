//! The steps that make a tensor from attributes.

use serde::Deserialize;
use tensorjack::{DType, Device, Result, Tensor};

use super::spelling::wrong_count;
use crate::number::Number;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Full {
        shape: Vec<usize>,
        value: Number,
        dtype: DType,
    },
    Arange {
        start: Number,
        end: Number,
        step: Number,
        dtype: DType,
    },
    Eye {
        n: usize,
        dtype: DType,
    },
    Rand {
        shape: Vec<usize>,
        seed: u64,
        dtype: DType,
    },
    Randn {
        shape: Vec<usize>,
        seed: u64,
        dtype: DType,
    },
}

pub(super) fn invoke(
    op: &str,
    call: &Call,
    args: &[&Tensor],
    device: &Device,
) -> Result<Vec<Tensor>> {
    let result = match (call, args) {
        (
            Call::Full {
                shape,
                value,
                dtype,
            },
            [],
        ) => Tensor::full(shape, *value, *dtype, device),
        (
            &Call::Arange {
                start,
                end,
                step,
                dtype,
            },
            [],
        ) => Tensor::arange(start, end, step, dtype, device),
        (&Call::Eye { n, dtype }, []) => Tensor::eye(n, dtype, device),
        (Call::Rand { shape, seed, dtype }, []) => Tensor::rand(shape, *seed, *dtype, device),
        (Call::Randn { shape, seed, dtype }, []) => Tensor::randn(shape, *seed, *dtype, device),
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}
