//! Gradients that the caller writes.

use std::sync::{Arc, Mutex};

use tensorjack::{CoreError, Result, Tensor};

use crate::graph::{Backward, Edge, Graph, Kind, Node};
use crate::record::{edge_of, is_tracked, tracked, untracked};
use crate::sums::Gradient;
use crate::walk::refusal;

/// Runs `forward` as one op called `name`, with a gradient of your own.
///
/// `forward` gets `inputs` untracked. It gives its results and a function, which keeps whatever it
/// needs by capturing it. That function maps one gradient for each result to one for each input,
/// of the input's shape and dtype. `None` makes asking for that input's gradient an error.
/// So is a second derivative through the op.
///
/// ```
/// use tensorjack::{Result, Tensor};
/// use tensorjack_autodiff::custom_backward;
///
/// /// Rounds, and lets the gradient through as if it had not.
/// fn straight_through_round(x: &Tensor) -> Result<Tensor> {
///     let mut results = custom_backward("straight_through_round", &[x], |inputs| {
///         let backward = |gradients: &[Tensor]| Ok(vec![Some(gradients[0].clone())]);
///         Ok((vec![inputs[0].round()?], backward))
///     })?;
///     Ok(results.remove(0))
/// }
/// ```
pub fn custom_backward<B>(
    name: &str,
    inputs: &[&Tensor],
    forward: impl FnOnce(&[Tensor]) -> Result<(Vec<Tensor>, B)>,
) -> Result<Vec<Tensor>>
where
    B: Fn(&[Tensor]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
{
    let plain: Vec<_> = inputs.iter().copied().map(untracked).collect();
    let (results, backward) = forward(&plain)?;
    if results.iter().any(is_tracked) {
        let message =
            "it used a tracked tensor that is not among its inputs, whose gradient would be lost";
        return Err(CoreError::invalid_argument(name, message));
    }
    if !inputs.iter().copied().any(is_tracked) {
        return Ok(results);
    }
    let rule = checked(name.into(), &plain, &results, backward);
    let operands = inputs.iter().map(|input| edge_of(input).cloned()).collect();
    let node = Node::new(name, Kind::Op(Mutex::new(Some(rule))), operands, &results);
    let track = |(output, result): (usize, &Tensor)| {
        let node = node.clone();
        if result.dtype().is_float() {
            tracked(result, Edge { node, output })
        } else {
            result.clone()
        }
    };
    Ok(results.iter().enumerate().map(track).collect())
}

/// Gives `backward` zeros for the results that the loss does not use, and checks what comes back.
fn checked(
    name: String,
    inputs: &[Tensor],
    results: &[Tensor],
    backward: impl Fn(&[Tensor]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Backward {
    let outline = |tensor: &Tensor| (tensor.spec(), untracked(tensor).device().clone());
    let inputs: Vec<_> = inputs.iter().map(outline).collect();
    let results: Vec<_> = results.iter().map(outline).collect();
    Arc::new(move |arriving, _, at| {
        let arriving =
            arriving
                .iter()
                .zip(&results)
                .map(|(gradient, (spec, device))| match gradient {
                    Some(gradient) => gradient.cast(spec.dtype()),
                    None => Tensor::zeros(spec.shape(), spec.dtype(), device),
                });
        let arriving = arriving.collect::<Result<Vec<_>>>()?;
        let gradients = backward(&arriving.iter().map(untracked).collect::<Vec<_>>())?;
        let fits = |(gradient, input): (&Option<Tensor>, _)| {
            gradient
                .as_ref()
                .is_none_or(|gradient| &outline(gradient) == input)
        };
        if gradients.len() != inputs.len() || !gradients.iter().zip(&inputs).all(fits) {
            return Err(refusal(format!(
                "the backward of {name} gave {gradients:?} for inputs of {inputs:?}"
            )));
        }
        let settle = |gradient: &Tensor| {
            if at.graph() != Graph::Extend {
                return untracked(gradient);
            }
            // What the function captured is untracked, so differentiating it would leave terms out.
            let sources = arriving.iter().map(|it| edge_of(it).cloned());
            let sources = sources.chain(at.operands().iter().cloned()).collect();
            let name = format!("the backward of {name}");
            let node = Node::new(&name, Kind::Opaque, sources, std::slice::from_ref(gradient));
            tracked(gradient, Edge { node, output: 0 })
        };
        Ok(gradients
            .iter()
            .map(|it| it.as_ref().map(settle).map(Gradient::Whole))
            .collect())
    })
}
