//! The backward pass.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use tensorjack::{CoreError, Result, Spec, Tensor};

use crate::graph::{Edge, Graph, Kind, Node, Pass};
use crate::record::edge_of;
use crate::sums::{Gradient, Sum};

pub(crate) fn refusal(message: impl Into<String>) -> CoreError {
    CoreError::invalid_argument("grad", message)
}

pub(crate) fn describe(position: usize, input: &Tensor) -> String {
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
    nodes: Vec<&'a Arc<Node>>,
    /// The results that a gradient must be carried to.
    wanted: HashSet<Key>,
    /// The nodes that have an operand among `wanted`.
    steps: Vec<&'a Arc<Node>>,
}

impl<'a> Plan<'a> {
    /// Nothing is looked at below the tensors in `floor`.
    pub fn new(roots: &[&'a Tensor], inputs: &[&'a Tensor], floor: &[&Tensor]) -> Result<Self> {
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
        let floor = floor.iter().filter_map(|it| Some(key(edge_of(it)?).0));
        let nodes = operands_first(roots.iter().flatten().copied(), floor.collect());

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
                wanted.extend((0..node.outputs.len()).map(|output| (Arc::as_ptr(node), output)));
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

    pub fn discrete_ops(&self) -> BTreeSet<&str> {
        let discrete = self
            .nodes
            .iter()
            .filter(|node| matches!(node.kind, Kind::Discrete));
        discrete.map(|node| node.name.as_str()).collect()
    }

    /// Carries one seed for each root down to the inputs. One that is not reached gets `None`.
    pub fn run(self, seeds: Vec<Tensor>, graph: Graph) -> Result<Vec<Option<Tensor>>> {
        let mut gradients = vec![None; self.inputs.len()];
        self.stream(seeds, graph, &mut |position, gradient| {
            gradients[position] = gradient;
            Ok(())
        })?;
        Ok(gradients)
    }

    /// For each step, the positions of the inputs whose gradients are whole after it, and then those that no step touches.
    fn completions(&self) -> Vec<Vec<usize>> {
        let mut last = HashMap::new();
        for (step, &node) in self.steps.iter().enumerate().rev() {
            let results = (0..node.outputs.len()).map(|output| (Arc::as_ptr(node), output));
            let touched = node.operands.iter().flatten().map(key).chain(results);
            last.extend(touched.map(|key| (key, step)));
        }
        let mut completions = vec![Vec::new(); self.steps.len() + 1];
        for (position, &edge) in self.inputs.iter().enumerate() {
            completions[*last.get(&key(edge)).unwrap_or(&self.steps.len())].push(position);
        }
        completions
    }

    /// As [`run`](Self::run), handing over each gradient as soon as it is whole.
    pub fn stream(
        self,
        seeds: Vec<Tensor>,
        graph: Graph,
        take: &mut dyn FnMut(usize, Option<Tensor>) -> Result<()>,
    ) -> Result<()> {
        let completions = self.completions();
        let mut complete = |step: usize, sums: &mut Sums| {
            let total = |&position: &usize| {
                sums.total(key(self.inputs[position]), self.inputs[position].spec())
            };
            let totals = completions[step]
                .iter()
                .map(total)
                .collect::<Result<Vec<_>>>()?;
            completions[step]
                .iter()
                .zip(totals)
                .try_for_each(|(&position, total)| {
                    sums.0.remove(&key(self.inputs[position]));
                    take(position, total)
                })
        };
        let kept: HashSet<_> = self.inputs.iter().copied().map(key).collect();
        let mut sums = Sums::default();
        for (root, seed) in self.roots.iter().zip(seeds) {
            if let Some(root) = root {
                sums.add(root, Gradient::Whole(seed))?;
            }
        }
        complete(self.steps.len(), &mut sums)?;
        for (step, &node) in self.steps.iter().enumerate().rev() {
            let rule = node.backward(graph == Graph::Free).ok_or_else(|| {
                refusal(format!(
                    "what {} saved was freed by an earlier `backward`; use `grad` to keep it",
                    node.name
                ))
            })?;
            let arriving = (0..node.outputs.len()).map(|output| {
                let key = (Arc::as_ptr(node), output);
                let total = sums.total(key, &node.outputs[output]);
                if !kept.contains(&key) {
                    sums.0.remove(&key);
                }
                total
            });
            let is_wanted = |edge: &Option<Edge>| {
                edge.as_ref()
                    .is_some_and(|edge| self.wanted.contains(&key(edge)))
            };
            let wanted: Vec<_> = node.operands.iter().map(is_wanted).collect();
            let gradients = rule(
                arriving.collect::<Result<_>>()?,
                &wanted,
                Pass::new(node, graph),
            )?;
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
            complete(step, &mut sums)?;
        }
        Ok(())
    }
}

/// A depth-first order, with a stack of its own so that a long chain cannot overflow the thread's.
///
/// It depends on the graph's shape alone, so sums of gradients are the same in every run.
fn operands_first<'a>(
    roots: impl Iterator<Item = &'a Edge>,
    mut seen: HashSet<*const Node>,
) -> Vec<&'a Arc<Node>> {
    let mut order = Vec::new();
    let mut stack: Vec<_> = roots.map(|edge| (&edge.node, false)).collect();
    while let Some((node, expanded)) = stack.pop() {
        if expanded {
            order.push(node);
        } else if seen.insert(Arc::as_ptr(node)) {
            stack.push((node, true));
            stack.extend(
                node.operands
                    .iter()
                    .flatten()
                    .rev()
                    .map(|edge| (&edge.node, false)),
            );
        }
    }
    order
}

/// The gradient that has arrived at each result so far.
#[derive(Default)]
struct Sums(HashMap<Key, Sum>);

impl Sums {
    fn add(&mut self, edge: &Edge, gradient: Gradient) -> Result<()> {
        self.0
            .entry(key(edge))
            .or_default()
            .add(gradient, edge.spec())
    }

    fn total(&mut self, key: Key, spec: &Spec) -> Result<Option<Tensor>> {
        self.0.get_mut(&key).map_or(Ok(None), |sum| sum.total(spec))
    }
}
