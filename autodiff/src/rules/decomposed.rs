//! The gradient of any composite op, custom ones included, from its decomposition.
//!
//! The forward pass has used the backend's kernel. The backward pass runs the decomposition on the
//! saved operands and differentiates that, so an op added in a later release has a gradient at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tensorjack::intercept::{self, Interceptor};
use tensorjack::{Result, Tensor};

use super::call::Call;
use crate::graph::Backward;
use crate::record::{recorder, variable};
use crate::walk::{Plan, refusal};

pub(super) fn rule(call: &Call<'_>) -> Backward {
    let (op, saved) = (call.op.clone(), call.inputs.to_vec());
    Arc::new(move |arriving, wanted| {
        let inputs = saved.iter().zip(wanted).map(|(input, &wanted)| {
            if wanted {
                variable(input)
            } else {
                Ok(input.clone())
            }
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let splitter = Arc::new(SplitOnce::default());
        let device = saved[0]
            .device()
            .with_interceptor(recorder())
            .with_interceptor(splitter.clone());
        let results = Tensor::apply(&op, &inputs.iter().collect::<Vec<_>>(), &device)?;

        let used = results
            .iter()
            .zip(arriving)
            .filter_map(|(result, gradient)| Some((result, gradient?)));
        let (roots, seeds): (Vec<_>, Vec<_>) = used.unzip();
        let positions: Vec<_> = (0..inputs.len())
            .filter(|&position| wanted[position])
            .collect();
        let plan = Plan::new(
            &roots,
            &positions
                .iter()
                .map(|&position| &inputs[position])
                .collect::<Vec<_>>(),
        )?;
        if let Some(unreached) = plan.first_unreached() {
            return Err(refusal(format!(
                "{} has no gradient for its operand {}, which its portable version does not reach; give it a custom backward",
                op.name(),
                positions[unreached]
            )));
        }
        let mut gradients = vec![None; inputs.len()];
        for (position, gradient) in positions.into_iter().zip(plan.run(seeds, true)?) {
            gradients[position] = Some(gradient.without_interceptor(&*splitter));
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
