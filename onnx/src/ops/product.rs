//! Matrix products.

use tensorjack::{Result, Tensor};

use super::Lowering::{self, Like};
use super::{plus, times};
use crate::call::{Call, required};

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "MatMul" => Like(0, |n| n.x(0)?.matmul(&n.x(1)?)),
        "Gemm" => Like(0, gemm),
        "Einsum" => Like(0, |n| {
            let operands = (0..n.inputs.len())
                .map(|place| n.x(place))
                .collect::<Result<Vec<_>>>()?;
            Tensor::einsum(required("equation", n.text("equation")?)?, &operands)
        }),
        "Det" => Like(0, |n| n.x(0)?.det()),
        _ => return None,
    })
}

pub fn microsoft(name: &str) -> Option<Lowering> {
    (name == "FusedMatMul").then_some(Like(0, |n| {
        ensure!(
            !n.flag("transBatchA", false)? && !n.flag("transBatchB", false)?,
            "transposed batches are not supported"
        );
        scaled_product(n)
    }))
}

/// `x`, transposed if the attribute `name` says so.
pub fn turned(n: &Call<'_>, name: &str, x: Tensor) -> Result<Tensor> {
    if n.flag(name, false)? {
        x.transpose(-1, -2)
    } else {
        Ok(x)
    }
}

fn scaled_product(n: &Call<'_>) -> Result<Tensor> {
    times(
        turned(n, "transA", n.x(0)?)?.matmul(&turned(n, "transB", n.x(1)?)?)?,
        n.float_or("alpha", 1.0)?,
    )
}

fn gemm(n: &Call<'_>) -> Result<Tensor> {
    ensure!(
        n.shape(0)?.len() == 2 && n.shape(1)?.len() == 2,
        "expected two matrices, got {:?} and {:?}",
        n.shape(0)?,
        n.shape(1)?
    );
    let beta = n.float_or("beta", 1.0)?;
    plus(
        scaled_product(n)?,
        n.optional(2)?
            .filter(|_| beta != 0.0)
            .map(|it| times(it, beta))
            .transpose()?,
    )
}
