//! The backward pass.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use tensorjack::{CoreError, Result, Spec, Tensor};

use crate::graph::{Edge, Kind, Node};
use crate::record::{edge_of, untracked};

/// The gradient of `loss`, which has one element, with respect to each of `inputs`.
///
/// An input is a [`variable`](crate::variable) or any tensor computed from one. Each gradient has
/// its input's shape, dtype and device, and is not tracked. The graph is kept, so it can be asked again.
///
/// It is an error if the loss does not reach an input, or reaches it through an op that has no gradient.
pub fn grad(loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    differentiate(loss, inputs, false)
}

/// As [`grad`], but frees what each op saved as soon as it has been used, which is what a training
/// step wants. A second pass through the same ops is an error.
pub fn backward(loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    differentiate(loss, inputs, true)
}

pub(crate) fn refusal(message: impl Into<String>) -> CoreError {
    CoreError::invalid_argument("grad", message)
}

fn differentiate(loss: &Tensor, inputs: &[&Tensor], free: bool) -> Result<Vec<Tensor>> {
    if loss.numel() != 1 || !loss.dtype().is_float() {
        let origin = edge_of(loss).filter(|edge| !edge.is_live());
        let origin = origin.map_or(String::new(), |edge| {
            format!(" from {}, which has no gradient", edge.node.name)
        });
        return Err(refusal(format!(
            "the loss must be a float scalar, got {loss:?}{origin}"
        )));
    }
    let plan = Plan::new(&[loss], inputs)?;
    if let Some(position) = plan.first_unreached() {
        let causes: Vec<_> = ["detach"].into_iter().chain(plan.discrete_ops()).collect();
        return Err(refusal(format!(
            "the loss does not reach {}: it is unused, or lies behind an op that passes no gradient ({})",
            describe(position, inputs[position]),
            causes.join(", ")
        )));
    }
    let gradients = plan.run(vec![untracked(loss).full_like(1)?], free)?;
    gradients
        .iter()
        .zip(inputs)
        .map(|(gradient, input)| gradient.cast(input.dtype()))
        .collect()
}

fn describe(position: usize, input: &Tensor) -> String {
    match edge_of(input).map(|edge| &*edge.node) {
        Some(Node {
            name,
            kind: Kind::Variable,
            ..
        }) if !name.is_empty() => format!("the input `{name}`"),
        _ => format!("input {position}, {input:?}"),
    }
}

/// Names one result of one node. The roots keep every node alive, so no address is reused.
type Key = (*const Node, usize);

fn key(edge: &Edge) -> Key {
    (Arc::as_ptr(&edge.node), edge.output)
}

/// The ops between some roots and the inputs whose gradients are wanted.
pub(crate) struct Plan<'a> {
    roots: Vec<Option<&'a Edge>>,
    inputs: Vec<&'a Edge>,
    /// Every node below the roots, each after its operands.
    nodes: Vec<&'a Node>,
    /// The results that a gradient must be carried to.
    wanted: HashSet<Key>,
    /// The nodes that have an operand among `wanted`.
    steps: Vec<&'a Node>,
}

impl<'a> Plan<'a> {
    pub fn new(roots: &[&'a Tensor], inputs: &[&'a Tensor]) -> Result<Self> {
        let inputs = inputs.iter().enumerate().map(|(position, &input)| {
            let reason = match edge_of(input) {
                Some(edge) if edge.is_live() => return Ok(edge),
                Some(edge) => format!("comes from {}, which has no gradient", edge.node.name),
                None => {
                    "is not tracked: make it a variable (requires_grad) before it is used".into()
                }
            };
            Err(refusal(format!("{} {reason}", describe(position, input))))
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let roots: Vec<_> = roots.iter().map(|&root| edge_of(root)).collect();
        let nodes = operands_first(roots.iter().flatten().copied());

        let mut wanted: HashSet<_> = inputs.iter().copied().map(key).collect();
        let mut steps = Vec::new();
        for &node in &nodes {
            if node
                .operands
                .iter()
                .flatten()
                .any(|edge| wanted.contains(&key(edge)))
            {
                if let Kind::Opaque = node.kind {
                    return Err(refusal(format!(
                        "the loss depends on an input through {}, which has no gradient",
                        node.name
                    )));
                }
                wanted.extend(
                    (0..node.outputs.len()).map(|output| (std::ptr::from_ref(node), output)),
                );
                steps.push(node);
            }
        }
        Ok(Self {
            roots,
            inputs,
            nodes,
            wanted,
            steps,
        })
    }

    /// The position of the first input that no gradient would arrive at.
    pub fn first_unreached(&self) -> Option<usize> {
        let operands = self
            .steps
            .iter()
            .flat_map(|node| node.operands.iter().flatten());
        let reached: HashSet<_> = operands
            .chain(self.roots.iter().flatten().copied())
            .map(key)
            .collect();
        self.inputs
            .iter()
            .position(|&edge| !reached.contains(&key(edge)))
    }

    fn discrete_ops(&self) -> BTreeSet<&str> {
        let discrete = self
            .nodes
            .iter()
            .filter(|node| matches!(node.kind, Kind::Discrete));
        discrete.map(|node| node.name.as_str()).collect()
    }

    /// Carries one seed for each root down to the inputs, which must all be reached.
    pub fn run(self, seeds: Vec<Tensor>, free: bool) -> Result<Vec<Tensor>> {
        let kept: HashSet<_> = self.inputs.iter().copied().map(key).collect();
        let mut sums = Sums::default();
        for (root, seed) in self.roots.iter().zip(seeds) {
            if let Some(root) = root {
                sums.add(root, seed)?;
            }
        }
        for &node in self.steps.iter().rev() {
            let rule = node.backward(free).ok_or_else(|| {
                refusal(format!(
                    "what {} saved was freed by an earlier `backward`; use `grad` to keep it",
                    node.name
                ))
            })?;
            let arriving = (0..node.outputs.len()).map(|output| {
                let key = (std::ptr::from_ref(node), output);
                if kept.contains(&key) {
                    sums.0.get(&key).cloned()
                } else {
                    sums.0.remove(&key)
                }
            });
            let is_wanted = |edge: &Option<Edge>| {
                edge.as_ref()
                    .is_some_and(|edge| self.wanted.contains(&key(edge)))
            };
            let wanted: Vec<_> = node.operands.iter().map(is_wanted).collect();
            let gradients = rule(arriving.collect(), &wanted)?;
            drop(rule);
            for (position, gradient) in gradients
                .into_iter()
                .enumerate()
                .filter(|&(position, _)| wanted[position])
            {
                let (Some(edge), Some(gradient)) = (&node.operands[position], gradient) else {
                    return Err(refusal(format!(
                        "{} has no gradient for its operand {position}",
                        node.name
                    )));
                };
                sums.add(edge, gradient)?;
            }
        }
        Ok(self
            .inputs
            .iter()
            .map(|&edge| sums.0[&key(edge)].clone())
            .collect())
    }
}

/// A depth-first order, with a stack of its own so that a long chain cannot overflow the thread's.
///
/// It depends on the graph's shape alone, so sums of gradients are the same in every run.
fn operands_first<'a>(roots: impl Iterator<Item = &'a Edge>) -> Vec<&'a Node> {
    let (mut order, mut seen) = (Vec::new(), HashSet::new());
    let mut stack: Vec<(&Node, bool)> = roots.map(|edge| (&*edge.node, false)).collect();
    while let Some((node, expanded)) = stack.pop() {
        if expanded {
            order.push(node);
        } else if seen.insert(std::ptr::from_ref(node)) {
            stack.push((node, true));
            stack.extend(
                node.operands
                    .iter()
                    .flatten()
                    .rev()
                    .map(|edge| (&*edge.node, false)),
            );
        }
    }
    order
}

/// The gradient that has arrived at each result so far.
#[derive(Default)]
struct Sums(HashMap<Key, Tensor>);

impl Sums {
    fn add(&mut self, edge: &Edge, gradient: Tensor) -> Result<()> {
        let gradient = fit(gradient, edge.spec())?;
        match self.0.get_mut(&key(edge)) {
            Some(sum) => sum.add_assign(&gradient)?,
            None => drop(self.0.insert(key(edge), gradient)),
        }
        Ok(())
    }
}

/// Sums a gradient over the dims that its tensor was broadcast along, in the accumulator dtype.
fn fit(gradient: Tensor, spec: &Spec) -> Result<Tensor> {
    let (gradient, shape) = (gradient.cast(spec.dtype().accumulator())?, spec.shape());
    if gradient.shape() == shape {
        return Ok(gradient);
    }
    let added = gradient.rank() - shape.len();
    let spread = (0..gradient.rank())
        .filter(|&dim| dim < added || shape[dim - added] != gradient.shape()[dim]);
    gradient
        .sum(spread.collect::<Vec<_>>(), true)?
        .reshape(shape)
}
