//! The steps of linear algebra, Fourier transforms among them.

use serde::Deserialize;
use tensorjack::{Result, Tensor};

use super::spelling::wrong_count;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Einsum { equation: String },
    Cholesky {},
    Solve {},
    Inv {},
    Det {},
    Rfft { n: Option<usize> },
    Irfft { n: Option<usize> },
}

pub(super) fn invoke(op: &str, call: &Call, args: &[&Tensor]) -> Result<Vec<Tensor>> {
    let result = match (call, args) {
        (Call::Einsum { equation }, operands) => Tensor::einsum(equation, operands),
        (Call::Cholesky {}, [a]) => a.cholesky(),
        (Call::Solve {}, [a, b]) => a.solve(b),
        (Call::Inv {}, [a]) => a.inv(),
        (Call::Det {}, [a]) => a.det(),
        (&Call::Rfft { n }, [x]) => x.rfft(n),
        (&Call::Irfft { n }, [x]) => x.irfft(n),
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}
