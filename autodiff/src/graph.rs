//! The record of how each tracked tensor was computed.

use std::sync::{Arc, Mutex, PoisonError};

use tensorjack::{Result, Spec, Tensor};

use crate::record::tracked;
use crate::sums::Gradient;

/// Maps the gradients of an op's results to those of the operands that are wanted.
///
/// Gradients of half types travel as `f32`.
pub(crate) type Backward = Arc<
    dyn Fn(Vec<Option<Tensor>>, &[bool], Pass<'_>) -> Result<Vec<Option<Gradient>>> + Send + Sync,
>;

/// What a backward pass does to the graph that it goes through.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Graph {
    /// Frees what each op saved as soon as it has been used. A second pass is an error.
    Free,
    /// Keeps it, for another pass.
    #[doc(alias = "retain_graph")]
    Keep,
    /// Keeps it, and records the pass itself, so that the gradients can be differentiated again.
    #[doc(alias = "create_graph")]
    Extend,
}

/// A backward pass at one node.
///
/// Rules save untracked tensors, since a node that held its own result would never be dropped.
/// A pass that is recorded tracks them again through this.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    node: &'a Arc<Node>,
    extends: bool,
}

impl<'a> Pass<'a> {
    pub fn new(node: &'a Arc<Node>, graph: Graph) -> Self {
        let extends = graph == Graph::Extend;
        Self { node, extends }
    }

    /// What a pass inside this node's rule does to the graph that the rule has made.
    pub fn graph(self) -> Graph {
        if self.extends {
            Graph::Extend
        } else {
            Graph::Free
        }
    }

    pub fn operands(self) -> &'a [Option<Edge>] {
        &self.node.operands
    }

    pub fn operand(self, position: usize, value: &Tensor) -> Tensor {
        match &self.node.operands[position] {
            Some(edge) if self.extends => tracked(value, edge.clone()),
            _ => value.clone(),
        }
    }

    pub fn result(self, value: &Tensor) -> Tensor {
        if !self.extends {
            return value.clone();
        }
        let node = self.node.clone();
        tracked(value, Edge { node, output: 0 })
    }
}

/// One result of one node. A tracked tensor holds one in its slot.
#[derive(Clone)]
pub(crate) struct Edge {
    pub node: Arc<Node>,
    pub output: usize,
}

impl Edge {
    pub fn spec(&self) -> &Spec {
        &self.node.outputs[self.output]
    }

    /// Whether a gradient may travel along it.
    pub fn is_live(&self) -> bool {
        !matches!(self.node.kind, Kind::Discrete)
    }
}

pub(crate) enum Kind {
    /// A tensor that the user asked to track.
    Variable,
    /// An op, with its rule until a backward pass frees it.
    Op(Mutex<Option<Backward>>),
    /// An op that has no gradient, which is an error to differentiate through.
    Opaque,
    /// A mask, an index or what comes from them alone: a constant, which is remembered only to
    /// explain an error. It has no operands, so a running count of right answers holds no graph.
    Discrete,
}

pub(crate) struct Node {
    /// The name of the op, or of the variable, which may have none.
    pub name: String,
    pub kind: Kind,
    /// Where each operand came from, if it is tracked.
    pub operands: Vec<Option<Edge>>,
    pub outputs: Vec<Spec>,
}

impl Node {
    pub fn new(
        name: &str,
        kind: Kind,
        operands: Vec<Option<Edge>>,
        results: &[Tensor],
    ) -> Arc<Self> {
        let outputs = results.iter().map(Tensor::spec).collect();
        Arc::new(Self {
            name: name.into(),
            kind,
            operands,
            outputs,
        })
    }

    /// The rule, unless it has been freed. With `free`, it and the tensors that it saved leave the node.
    pub fn backward(&self, free: bool) -> Option<Backward> {
        let Kind::Op(rule) = &self.kind else {
            return None;
        };
        let mut rule = rule.lock().unwrap_or_else(PoisonError::into_inner);
        if free { rule.take() } else { rule.clone() }
    }
}

/// Unlinks in a loop, since dropping a long chain by recursion would overflow the stack.
impl Drop for Node {
    fn drop(&mut self) {
        let mut pending = std::mem::take(&mut self.operands);
        while let Some(operand) = pending.pop() {
            if let Some(mut node) = operand.and_then(|edge| Arc::into_inner(edge.node)) {
                pending.append(&mut node.operands);
            }
        }
    }
}
