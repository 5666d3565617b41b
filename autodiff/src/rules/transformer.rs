//! Gradients of softmax, the norms, rotary embeddings and the loss.

use tensorjack::op::TransformerOp;
use tensorjack::{DType, Result, Tensor};

use super::{Backward, Call, attention, partial, pass};

pub(super) fn fused(op: &TransformerOp, call: &Call<'_>) -> Option<Backward> {
    let (x, y) = (call.input(0), call.result());
    Some(match *op {
        TransformerOp::Softmax { dim } => call.single(move |g| {
            let y = y.get()?;
            let mut gradient = g.sub(&g.mul(&y)?.sum([dim], true)?)?;
            gradient.mul_assign(&y)?;
            Ok(gradient)
        }),
        TransformerOp::LogSoftmax { dim } => {
            call.single(move |g| g.sub(&y.get()?.exp()?.mul(&g.sum([dim], true)?)?))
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
            call.single(move |g| g.rope(&cos.get()?, &sin.get()?.neg()?, interleaved))
        }
        TransformerOp::Attention { causal, scale } => return attention::rule(causal, scale, call),
        TransformerOp::CrossEntropy { ignore_index } => {
            let target = call.inputs[1].clone();
            call.single(move |g| cross_entropy(&x.get()?, &target, ignore_index, g))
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

    /// The gradient of `x`, from the gradient `g` of its normalized form.
    fn gradient(self, x: &Tensor, mut g: Tensor) -> Result<Tensor> {
        let mean = |x: &Tensor| x.mean([-1], true);
        let spread = if self.centred {
            x.var([-1], true, 0)?
        } else {
            mean(&x.mul(x)?)?
        };
        let mut along_x = self.normalize(x)?;
        along_x.mul_assign(&mean(&g.mul(&along_x)?)?)?;
        if self.centred {
            along_x.add_assign(&mean(&g)?)?;
        }
        g.sub_assign(&along_x)?;
        g.mul_assign(&spread.add(self.eps)?.rsqrt()?)?;
        Ok(g)
    }
}

fn norm(norm: Norm, has_weight: bool, call: &Call<'_>) -> Backward {
    let (x, same_x, weight) = (
        call.input(0),
        call.input(0),
        has_weight.then(|| call.input(1)),
    );
    let by_input = partial(move |g| {
        let g = weight
            .as_ref()
            .map_or_else(|| pass(g), |weight| g.mul(&weight.get()?))?;
        norm.gradient(&x.get()?, g)
    });
    let by_weight = partial(move |g| norm.normalize(&same_x.get()?)?.mul(g));
    call.each(
        [by_input]
            .into_iter()
            .chain(has_weight.then_some(by_weight))
            .chain([partial(pass)]),
    )
}

fn cross_entropy(
    logits: &Tensor,
    target: &Tensor,
    ignore_index: Option<i64>,
    g: &Tensor,
) -> Result<Tensor> {
    let target = target.unsqueeze(1)?;
    let (lowest, highest) = target.dtype().range();
    let ignored =
        match ignore_index.filter(|index| (lowest.to_i64()..=highest.to_i64()).contains(index)) {
            Some(index) => target.eq(index)?,
            None => Tensor::zeros(target.shape(), DType::Bool, target.device())?,
        };
    let count = ignored.logical_not()?.cast(g.dtype())?.sum_all()?;
    let share = g
        .div(&count)?
        .expand(target.shape())?
        .masked_fill(&ignored, 0)?;
    let mut gradient = logits.softmax(1)?;
    gradient.mul_assign(&share)?;
    gradient.scatter_add(1, &target.masked_fill(&ignored, 0)?, &share.neg()?)
}
