//! The gradient of any composite op, custom ones included, from its decomposition.
//!
//! The forward pass has used the backend's kernel. The backward pass runs the decomposition on the
//! saved operands and differentiates that, so an op added in a later release has a gradient at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tensorjack::intercept::{self, Interceptor};
use tensorjack::op::Op;
use tensorjack::{Result, Tensor};

use super::call::Call;
use crate::graph::{Backward, Graph};
use crate::record::{recorder, variable};
use crate::sums::Gradient;
use crate::walk::{Plan, refusal};

pub(super) fn rule(call: &Call<'_>) -> Backward {
    let (op, saved) = (call.op.clone(), call.operands());
    Arc::new(move |arriving, wanted, at| {
        let inputs = saved.iter().zip(wanted).map(|(input, &wanted)| {
            match (input.as_held(at), at.graph()) {
                // A node of its own keeps it apart from the operands that it is, or comes from.
                (input, Graph::Extend) => input.reshape(input.shape()),
                (input, _) if wanted => variable(&input),
                (input, _) => Ok(input),
            }
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let splitter = Arc::new(SplitOnce::default());
        let device = inputs[0]
            .device()
            .with_interceptor(recorder())
            .with_interceptor(splitter.clone());
        let operands: Vec<_> = inputs.iter().collect();
        let results = Tensor::apply(&op, &operands, &device)?;

        let used = results
            .iter()
            .zip(arriving)
            .filter_map(|(result, gradient)| Some((result, gradient?)));
        let (roots, seeds): (Vec<_>, Vec<_>) = used.unzip();
        let positions = || (0..inputs.len()).filter(|&position| wanted[position]);
        let asked: Vec<_> = positions().map(|position| operands[position]).collect();
        let found = Plan::new(&roots, &asked, &operands)?.run(seeds, at.graph())?;
        let mut gradients = vec![None; inputs.len()];
        for (position, gradient) in positions().zip(found) {
            let gradient = match gradient {
                Some(gradient) => gradient,
                // A built-in op may use an operand only to choose, as a pool's gradient does.
                None if !matches!(op, Op::Custom(_)) => inputs[position].detach()?.zeros_like()?,
                None => {
                    return Err(refusal(format!(
                        "{} has no gradient for its operand {position}, which its portable version does not reach; give it a custom backward",
                        op.name(),
                    )));
                }
            };
            gradients[position] = Some(Gradient::Whole(gradient.without_interceptor(&*splitter)));
        }
        Ok(gradients)
    })
}

/// Decomposes the first op that it sees, and passes the steps on.
#[derive(Default)]
struct SplitOnce {
    done: AtomicBool,
}

impl Interceptor for SplitOnce {
    fn intercept(&self, call: intercept::Call<'_>) -> Result<Vec<Tensor>> {
        if self.done.swap(true, Ordering::Relaxed) {
            call.run()
        } else {
            call.decompose()
        }
    }
}
