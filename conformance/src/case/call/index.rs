//! The steps that read or write by index.

use serde::Deserialize;
use tensorjack::op::ScatterReduction;
use tensorjack::{DType, Result, Tensor};

use super::spelling::wrong_count;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Embedding {
        dtype: Option<DType>,
    },
    IndexSelect {
        dim: isize,
    },
    Gather {
        dim: isize,
    },
    Scatter {
        dim: isize,
    },
    ScatterAdd {
        dim: isize,
    },
    IndexAdd {
        dim: isize,
    },
    ScatterReduce {
        dim: isize,
        reduce: ScatterReduction,
    },
    Searchsorted {
        #[serde(default)]
        right: bool,
    },
}

pub(super) fn invoke(op: &str, call: &Call, args: &[&Tensor]) -> Result<Vec<Tensor>> {
    let result = match (call, args) {
        (Call::Embedding { dtype }, &[weight, ids]) => {
            Tensor::embedding(weight, ids, dtype.unwrap_or(weight.dtype()))
        }
        (&Call::IndexSelect { dim }, [x, index]) => x.index_select(dim, index),
        (&Call::Gather { dim }, [x, index]) => x.gather(dim, index),
        (&Call::Scatter { dim }, [x, index, source]) => x.scatter(dim, index, source),
        (&Call::ScatterAdd { dim }, [x, index, source]) => x.scatter_add(dim, index, source),
        (&Call::IndexAdd { dim }, [x, index, source]) => x.index_add(dim, index, source),
        (&Call::ScatterReduce { dim, reduce }, [x, index, source]) => {
            x.scatter_reduce(dim, index, source, reduce)
        }
        (&Call::Searchsorted { right }, [sorted, values]) => sorted.searchsorted(values, right),
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}
