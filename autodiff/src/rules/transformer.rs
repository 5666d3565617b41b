//! Gradients of softmax, the norms, rotary embeddings, attention and the loss.

use tensorjack::op::{BackwardOp, TransformerOp};
use tensorjack::{Result, Tensor};

use super::Backward;
use super::call::{Call, partial, pass};

pub(super) fn fused(op: &TransformerOp, call: &Call<'_>) -> Option<Backward> {
    let y = call.result();
    Some(match *op {
        TransformerOp::Softmax { dim } => call.single(move |g, at| {
            let y = y.get(at)?;
            let mut gradient = g.sub(&g.mul(&y)?.sum([dim], true)?)?;
            gradient.mul_assign(&y)?;
            Ok(gradient)
        }),
        TransformerOp::LogSoftmax { dim } => {
            call.single(move |g, at| g.sub(&y.get(at)?.exp()?.mul(&g.sum([dim], true)?)?))
        }
        TransformerOp::LayerNorm { eps, weight, .. } => {
            norm(Norm { eps, centred: true }, weight, call)
        }
        TransformerOp::RmsNorm { eps } => norm(
            Norm {
                eps,
                centred: false,
            },
            call.inputs.len() > 1,
            call,
        ),
        // Tables that are learned are rare, and are left to the decomposition.
        TransformerOp::Rope { interleaved } if call.live[1..] == [false, false] => {
            let (cos, sin) = (call.input(1), call.input(2));
            call.single(move |g, at| g.rope(&cos.get(at)?, &sin.get(at)?.neg()?, interleaved))
        }
        // So is a mask that is learned, whose gradient is as large as the scores.
        TransformerOp::Attention { causal, scale } if call.live.get(3) != Some(&true) => {
            call.through(BackwardOp::Attention { causal, scale }, 3)
        }
        TransformerOp::CrossEntropy { ignore_index } => {
            call.through(BackwardOp::CrossEntropy { ignore_index }, 2)
        }
        _ => return None,
    })
}

#[derive(Clone, Copy)]
struct Norm {
    eps: f64,
    centred: bool,
}

impl Norm {
    fn normalize(self, x: &Tensor) -> Result<Tensor> {
        if self.centred {
            x.layer_norm(None, None, self.eps)
        } else {
            x.rms_norm(None, self.eps)
        }
    }

    fn backward(self) -> BackwardOp {
        let Self { eps, centred } = self;
        if centred {
            BackwardOp::LayerNorm { eps }
        } else {
            BackwardOp::RmsNorm { eps }
        }
    }
}

fn norm(norm: Norm, has_weight: bool, call: &Call<'_>) -> Backward {
    let (x, same_x) = (call.operand(0), call.input(0));
    let weight = has_weight.then(|| call.operand(1));
    let by_input = partial(move |g, at| {
        let (x, weight) = (x.as_held(at), weight.as_ref().map(|it| it.as_held(at)));
        let operands: Vec<_> = [&x, g].into_iter().chain(&weight).collect();
        Ok(Tensor::apply(&norm.backward().into(), &operands, g.device())?.swap_remove(0))
    });
    let by_weight = partial(move |g, at| norm.normalize(&same_x.get(at)?)?.mul(g));
    call.each(
        [by_input]
            .into_iter()
            .chain(has_weight.then_some(by_weight))
            .chain([partial(pass)]),
    )
}
