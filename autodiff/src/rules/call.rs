//! An op that has run, and what rules are built from.

use std::sync::Arc;

use tensorjack::Result;
use tensorjack::Tensor;
use tensorjack::op::BackwardOp;
use tensorjack::op::Op;

use crate::graph::{Backward, Pass};
use crate::sums::Gradient;

/// The gradient of one operand, from the gradient of the op's first result.
pub(super) type Partial = Box<dyn Fn(&Tensor, Pass<'_>) -> Result<Gradient> + Send + Sync>;

pub(super) fn partial(
    rule: impl Fn(&Tensor, Pass<'_>) -> Result<Tensor> + Send + Sync + 'static,
) -> Option<Partial> {
    Some(Box::new(move |g, at| rule(g, at).map(Gradient::Whole)))
}

pub(super) fn pass(gradient: &Tensor, _: Pass<'_>) -> Result<Tensor> {
    Ok(gradient.clone())
}

/// Zeros of `shape` in the dtype and on the device of a gradient.
pub(super) fn zeros(shape: &[usize], gradient: &Tensor) -> Result<Tensor> {
    Tensor::zeros(shape, gradient.dtype(), gradient.device())
}

/// A rule whose gradients share work. It gets the gradient of the op's first result.
pub(super) fn joint(
    rule: impl Fn(&Tensor, &[bool], Pass<'_>) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Backward {
    Arc::new(move |arriving, wanted, at| match &arriving[0] {
        Some(gradient) => Ok(rule(gradient, wanted, at)?
            .into_iter()
            .map(|it| it.map(Gradient::Whole))
            .collect()),
        None => Ok(vec![None; wanted.len()]),
    })
}

/// An op that has run, with untracked operands and results.
pub(super) struct Call<'a> {
    pub(super) op: &'a Op,
    pub(super) inputs: &'a [Tensor],
    pub(super) results: &'a [Tensor],
    /// Which operands are tracked.
    pub(super) live: &'a [bool],
}

impl Call<'_> {
    pub(super) fn input(&self, position: usize) -> Saved {
        Saved::Operand(self.operand(position))
    }

    pub(super) fn operand(&self, position: usize) -> Operand {
        let value = self.inputs[position].clone();
        Operand { position, value }
    }

    pub(super) fn operands(&self) -> Vec<Operand> {
        (0..self.inputs.len()).map(|at| self.operand(at)).collect()
    }

    pub(super) fn result(&self) -> Saved {
        let result = &self.results[0];
        if result.dtype() == result.dtype().accumulator() {
            Saved::Result(result.clone())
        } else {
            Saved::Recomputed(self.op.clone(), self.operands())
        }
    }

    pub(super) fn shape(&self, position: usize) -> Vec<usize> {
        self.inputs[position].shape().to_vec()
    }

    /// A rule with one part for each operand, in order. Parts beyond the operands are dropped.
    pub(super) fn each(&self, parts: impl IntoIterator<Item = Option<Partial>>) -> Backward {
        let mut parts = parts.into_iter();
        let parts: Vec<_> = self
            .live
            .iter()
            .map(|&live| parts.next().flatten().filter(|_| live))
            .collect();
        Arc::new(move |arriving, wanted, at| {
            let gradient = |(part, &wanted): (&Option<Partial>, &bool)| {
                let pair = part.as_ref().zip(arriving[0].as_ref()).filter(|_| wanted);
                pair.map(|(part, gradient)| part(gradient, at)).transpose()
            };
            parts.iter().zip(wanted).map(gradient).collect()
        })
    }

    /// A rule for the first operand alone.
    pub(super) fn single(
        &self,
        rule: impl Fn(&Tensor, Pass<'_>) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Backward {
        self.each([partial(rule)])
    }

    /// The rule of an op that has a backward op, which takes the first `kept` operands, the
    /// gradient and then the rest, unless it keeps none. Operands stay in their dtypes.
    pub(super) fn through(&self, op: BackwardOp, kept: usize) -> Backward {
        let saved = if kept == 0 {
            Vec::new()
        } else {
            self.operands()
        };
        let op = Op::from(op);
        joint(move |g, wanted, at| {
            let saved: Vec<_> = saved.iter().map(|it| it.as_held(at)).collect();
            let (first, rest) = saved.split_at(kept);
            let operands: Vec<_> = first.iter().chain([g]).chain(rest).collect();
            let mut gradients = Tensor::apply(&op, &operands, g.device())?.into_iter();
            Ok(wanted.iter().map(|_| gradients.next()).collect())
        })
    }

    /// The rule of an op whose result does not change with its operands, but for steps.
    pub(super) fn flat(&self) -> Backward {
        let inputs: Vec<_> = self
            .inputs
            .iter()
            .map(|input| (input.spec(), input.device().clone()))
            .collect();
        Arc::new(move |_, wanted, _| {
            let zeros = inputs.iter().zip(wanted).map(|((spec, device), &wanted)| {
                wanted
                    .then(|| Tensor::zeros(spec.shape(), spec.dtype(), device).map(Gradient::Whole))
                    .transpose()
            });
            zeros.collect()
        })
    }
}

/// An operand, kept for the backward pass.
#[derive(Clone)]
pub(super) struct Operand {
    position: usize,
    value: Tensor,
}

impl Operand {
    /// The value in its own dtype.
    pub(super) fn as_held(&self, at: Pass<'_>) -> Tensor {
        at.operand(self.position, &self.value)
    }
}

/// A value kept for the backward pass.
#[derive(Clone)]
pub(super) enum Saved {
    Operand(Operand),
    Result(Tensor),
    /// A half result has lost too much for a formula such as `1 - y * y`, so it is computed again.
    Recomputed(Op, Vec<Operand>),
}

impl Saved {
    /// The value in the dtype that gradients travel in.
    pub(super) fn get(&self, at: Pass<'_>) -> Result<Tensor> {
        match self {
            Self::Operand(operand) => widen(&operand.as_held(at)),
            Self::Result(value) => Ok(at.result(value)),
            Self::Recomputed(op, inputs) => {
                let wide = inputs.iter().map(|input| widen(&input.as_held(at)));
                let wide = wide.collect::<Result<Vec<_>>>()?;
                let operands: Vec<_> = wide.iter().collect();
                Ok(Tensor::apply(op, &operands, wide[0].device())?.swap_remove(0))
            }
        }
    }
}

pub(super) fn widen(tensor: &Tensor) -> Result<Tensor> {
    tensor.cast(tensor.dtype().accumulator())
}
