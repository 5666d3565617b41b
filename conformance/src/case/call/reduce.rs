//! The steps that combine or order along dims.

use serde::Deserialize;
use tensorjack::{Result, Tensor};

use super::spelling::{Spelled, last, one, wrong_count, yes};

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    #[serde(skip)]
    Reduce(Reduction, Over),
    Var {
        #[serde(default)]
        dims: Vec<isize>,
        #[serde(default)]
        keepdim: bool,
        #[serde(default = "one")]
        correction: usize,
    },
    Argmax {
        dim: Option<isize>,
        #[serde(default)]
        keepdim: bool,
    },
    Argmin {
        dim: Option<isize>,
        #[serde(default)]
        keepdim: bool,
    },
    Cumsum {
        dim: isize,
    },
    Cumprod {
        dim: isize,
    },
    Sort {
        #[serde(default = "last")]
        dim: isize,
        #[serde(default)]
        descending: bool,
    },
    Topk {
        k: usize,
        #[serde(default = "last")]
        dim: isize,
        #[serde(default = "yes")]
        largest: bool,
    },
}

impl Call {
    /// The ops that take [`Over`] are named in their own enum.
    pub(super) fn parse(step: &Spelled<'_>) -> Option<serde_json::Result<Self>> {
        match step.name() {
            Some(kind) => Some(step.attributes().map(|over| Self::Reduce(kind, over))),
            None => step.variant(),
        }
    }
}

pub(super) fn invoke(op: &str, call: &Call, args: &[&Tensor]) -> Result<Vec<Tensor>> {
    let result = match (call, args) {
        (Call::Reduce(kind, over), [x]) => reduce(*kind, over, x),
        (
            Call::Var {
                dims,
                keepdim,
                correction,
            },
            [x],
        ) => x.var(dims, *keepdim, *correction),
        (&Call::Argmax { dim, keepdim }, [x]) => arg_extreme(x, dim, keepdim, Tensor::argmax),
        (&Call::Argmin { dim, keepdim }, [x]) => arg_extreme(x, dim, keepdim, Tensor::argmin),
        (&Call::Cumsum { dim }, [x]) => x.cumsum(dim),
        (&Call::Cumprod { dim }, [x]) => x.cumprod(dim),
        (&Call::Sort { dim, descending }, [x]) => {
            return Ok(<[_; 2]>::from(x.sort(dim, descending)?).into());
        }
        (&Call::Topk { k, dim, largest }, [x]) => {
            return Ok(<[_; 2]>::from(x.topk(k, dim, largest)?).into());
        }
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reduction {
    Sum,
    Mean,
    Prod,
    Amax,
    Amin,
    Any,
    All,
    Logsumexp,
}

/// The dims to reduce; none means all.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Over {
    #[serde(default)]
    pub dims: Vec<isize>,
    #[serde(default)]
    pub keepdim: bool,
}

fn reduce(kind: Reduction, &Over { ref dims, keepdim }: &Over, x: &Tensor) -> Result<Tensor> {
    match kind {
        Reduction::Sum => x.sum(dims, keepdim),
        Reduction::Mean => x.mean(dims, keepdim),
        Reduction::Prod => x.prod(dims, keepdim),
        Reduction::Amax => x.amax(dims, keepdim),
        Reduction::Amin => x.amin(dims, keepdim),
        Reduction::Any => x.any(dims, keepdim),
        Reduction::All => x.all(dims, keepdim),
        Reduction::Logsumexp => x.logsumexp(dims, keepdim),
    }
}

/// With no dim, the position is that in the flattened tensor.
fn arg_extreme(
    x: &Tensor,
    dim: Option<isize>,
    keepdim: bool,
    method: fn(&Tensor, isize, bool) -> Result<Tensor>,
) -> Result<Tensor> {
    match dim {
        Some(dim) => method(x, dim, keepdim),
        None => method(&x.reshape([x.numel()])?, 0, false)?.reshape(vec![
            1;
            if keepdim {
                x.rank()
            } else {
                0
            }
        ]),
    }
}
