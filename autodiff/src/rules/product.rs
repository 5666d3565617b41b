//! Gradients of matrix products, over float and packed weights.

use tensorjack::op::{Activations, Op, Precision, ProductOp, QuantizedOp};
use tensorjack::{Result, Tensor};

use super::Backward;
use super::call::{Call, partial, pass};
use crate::sums::Gradient;

/// `x` as a matrix whose rows run along its last dim.
pub(super) fn as_rows(x: &Tensor) -> Result<Tensor> {
    let (leading, last) = x.shape().split_at(x.rank() - 1);
    x.reshape([leading.iter().product(), last[0]])
}

pub(super) fn matmul(precision: Precision, call: &Call<'_>) -> Backward {
    let (a, b) = (call.input(0), call.input(1));
    let shared = call.inputs[1].rank() == 2;
    call.each([
        partial(move |g, at| g.matmul_with(&b.get(at)?.transpose(-1, -2)?, precision)),
        partial(move |g, at| {
            // One product over all rows, in place of one matrix for each batch and then their sum.
            let (a, g) = if shared {
                (as_rows(&a.get(at)?)?, as_rows(g)?)
            } else {
                (a.get(at)?, g.clone())
            };
            a.transpose(-1, -2)?.matmul_with(&g, precision)
        }),
    ])
}

pub(super) fn composite(op: &ProductOp, call: &Call<'_>) -> Option<Backward> {
    let ProductOp::Linear = op else { return None };
    let (x, weight) = (call.input(0), call.operand(1));
    Some(call.each([
        // `linear` takes a narrower weight as it is, where `matmul` would need a wide copy.
        partial(move |g, at| g.linear(&weight.as_held(at).transpose(0, 1)?, None)),
        Some(Box::new(move |g, at| {
            Ok(Gradient::Product([as_rows(g)?, as_rows(&x.get(at)?)?]))
        })),
        partial(pass),
    ]))
}

/// The two packed products are each other's gradient, so the weight is never unpacked for it.
pub(super) fn quantized(op: &QuantizedOp, call: &Call<'_>) -> Option<Backward> {
    let reverse = Op::Quantized(match *op {
        QuantizedOp::Linear { format, .. } | QuantizedOp::HalfLinear { format, .. } => {
            QuantizedOp::Matmul { format }
        }
        QuantizedOp::Matmul { format } => QuantizedOp::Linear {
            format,
            activations: Activations::Exact,
        },
        _ => return None,
    });
    let packed = call.inputs[1].clone();
    Some(call.each([
        partial(move |g, _| Ok(Tensor::apply(&reverse, &[g, &packed], g.device())?.swap_remove(0))),
        None,
        partial(pass),
    ]))
}
