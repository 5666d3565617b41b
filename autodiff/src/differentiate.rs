//! Asking for gradients.

use tensorjack::{Result, Tensor};

use crate::graph::Graph;
use crate::record::{edge_of, untracked};
use crate::walk::{Plan, describe, refusal};

/// The gradient of `loss`, which has one element, with respect to each of `inputs`.
///
/// An input is a [`variable`](crate::variable) or any tensor computed from one. Each gradient has
/// its input's shape, dtype and device, and is not tracked. The graph is kept, so it can be asked again.
///
/// It is an error if the loss does not reach an input, or reaches it through an op that has no gradient.
pub fn grad(loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    differentiate(loss, inputs, Graph::Keep)
}

/// As [`grad`], but frees what each op saved as soon as it has been used, which is what a training
/// step wants. A second pass through the same ops is an error.
pub fn backward(loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    differentiate(loss, inputs, Graph::Free)
}

/// As [`backward`], but hands `take` each input's position and gradient as soon as that is whole, so
/// that it can be sent or applied while the pass goes on.
///
/// With `allows_unused`, an input that the loss does not reach gets `None`, and is no error.
pub fn backward_each(
    loss: &Tensor,
    inputs: &[&Tensor],
    allows_unused: bool,
    mut take: impl FnMut(usize, Option<Tensor>) -> Result<()>,
) -> Result<()> {
    let plan = plan(loss, inputs, allows_unused)?;
    plan.stream(
        vec![untracked(loss).full_like(1)?],
        Graph::Free,
        &mut |position, gradient| {
            take(
                position,
                gradient
                    .map(|it| it.cast(inputs[position].dtype()))
                    .transpose()?,
            )
        },
    )
}

/// As [`grad`], but the gradients are tracked, so that they can be differentiated again.
///
/// ```
/// use tensorjack::Tensor;
/// use tensorjack_autodiff::{grad, tracked_grad, variable};
///
/// let x = variable(&Tensor::from_vec(vec![2.0_f32], [], &tensorjack_cpu::device()?)?)?;
/// let slope = &tracked_grad(&x.mul(&x)?.mul(&x)?, &[&x])?[0];
/// assert_eq!(grad(slope, &[&x])?[0].item::<f32>()?, 12.0);
/// # Ok::<(), tensorjack::CoreError>(())
/// ```
#[doc(alias = "create_graph")]
pub fn tracked_grad(loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    differentiate(loss, inputs, Graph::Extend)
}

/// The vector-Jacobian product: the gradient of the sum of `output * cotangent` over the pairs,
/// with respect to each of `inputs`.
///
/// A cotangent has its output's shape. An input that no output reaches gets `None`.
pub fn vjp(
    pairs: &[(&Tensor, &Tensor)],
    inputs: &[&Tensor],
    graph: Graph,
) -> Result<Vec<Option<Tensor>>> {
    let seed = |(position, &(output, cotangent)): (usize, &(&Tensor, &Tensor))| {
        let fits = output.shape() == cotangent.shape() && output.device() == cotangent.device();
        if !(fits && output.dtype().is_float() && cotangent.dtype().is_float()) {
            return Err(refusal(format!(
                "output {position} and its cotangent must be floats of one shape on one device, got {output:?} and {cotangent:?}"
            )));
        }
        Ok(match graph {
            Graph::Extend => cotangent.clone(),
            Graph::Free | Graph::Keep => untracked(cotangent),
        })
    };
    let seeds = pairs.iter().enumerate().map(seed).collect::<Result<_>>()?;
    let outputs: Vec<_> = pairs.iter().map(|pair| pair.0).collect();
    let gradients = Plan::new(&outputs, inputs, &[])?.run(seeds, graph)?;
    let round = |(gradient, input): (Option<Tensor>, &&Tensor)| {
        gradient.map(|it| it.cast(input.dtype())).transpose()
    };
    gradients.into_iter().zip(inputs).map(round).collect()
}

fn plan<'a>(loss: &'a Tensor, inputs: &[&'a Tensor], allows_unused: bool) -> Result<Plan<'a>> {
    if loss.numel() != 1 || !loss.dtype().is_float() {
        let origin = edge_of(loss).filter(|edge| !edge.is_live());
        let origin = origin.map_or(String::new(), |edge| {
            format!(" from {}, which has no gradient", edge.node.name)
        });
        return Err(refusal(format!(
            "the loss must be a float scalar, got {loss:?}{origin}"
        )));
    }
    let plan = Plan::new(&[loss], inputs, &[])?;
    if let Some(position) = plan.first_unreached().filter(|_| !allows_unused) {
        let causes: Vec<_> = ["detach"].into_iter().chain(plan.discrete_ops()).collect();
        return Err(refusal(format!(
            "the loss does not reach {}: it is unused, or lies behind an op that passes no gradient ({})",
            describe(position, inputs[position]),
            causes.join(", ")
        )));
    }
    Ok(plan)
}

fn differentiate(loss: &Tensor, inputs: &[&Tensor], graph: Graph) -> Result<Vec<Tensor>> {
    let gradients = plan(loss, inputs, false)?.run(vec![untracked(loss).full_like(1)?], graph)?;
    let reached = gradients.iter().flatten().zip(inputs);
    reached
        .map(|(gradient, input)| gradient.cast(input.dtype()))
        .collect()
}
