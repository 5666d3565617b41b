//! The data.

use serde::{Deserialize, Serialize};
use tensorjack::op::Op;
use tensorjack::{Result, Spec, Tensor};

/// A value's place in [`Graph::values`].
pub(crate) type Id = usize;

/// Ops, in the order in which they run, on inputs of fixed shapes and dtypes.
///
/// It prints as text, a line for each op.
#[derive(Debug, Clone)]
pub struct Graph {
    /// The inputs come first.
    pub(crate) values: Vec<Value>,
    pub(crate) inputs: usize,
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<Id>,
}

#[derive(Debug, Clone)]
pub(crate) struct Value {
    pub spec: Spec,
    pub source: Source,
}

#[derive(Debug, Clone)]
pub(crate) enum Source {
    Input,
    Constant(Tensor),
    /// The place of the node that makes it.
    Node(usize),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
}

impl Graph {
    /// The shape and dtype of each input.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = &Spec> {
        self.values[..self.inputs].iter().map(|value| &value.spec)
    }

    /// The shape and dtype of each output.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = &Spec> {
        self.outputs.iter().map(|&id| self.spec(id))
    }

    /// Every op, in order.
    pub fn ops(&self) -> impl ExactSizeIterator<Item = &Op> {
        self.nodes.iter().map(|node| &node.op)
    }

    pub(crate) fn new(inputs: impl IntoIterator<Item = Spec>) -> Self {
        let values = Vec::from_iter(inputs.into_iter().map(|spec| Value {
            spec,
            source: Source::Input,
        }));
        Self {
            inputs: values.len(),
            values,
            nodes: Vec::new(),
            outputs: Vec::new(),
        }
    }

    pub(crate) fn spec(&self, id: Id) -> &Spec {
        &self.values[id].spec
    }

    pub(crate) fn constant(&self, id: Id) -> Option<&Tensor> {
        match &self.values[id].source {
            Source::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub(crate) fn node_of(&self, id: Id) -> Option<&Node> {
        match self.values[id].source {
            Source::Node(place) => Some(&self.nodes[place]),
            _ => None,
        }
    }

    pub(crate) fn constants(&self) -> impl Iterator<Item = (Id, &Tensor)> {
        (0..self.values.len()).filter_map(|id| Some((id, self.constant(id)?)))
    }

    pub(crate) fn add_constant(&mut self, tensor: Tensor) -> Id {
        self.values.push(Value {
            spec: tensor.spec(),
            source: Source::Constant(tensor),
        });
        self.values.len() - 1
    }

    /// Checks the call, and gives its results.
    pub(crate) fn add_node(&mut self, op: Op, inputs: Vec<Id>) -> Result<Vec<Id>> {
        let specs = op.infer(&Vec::from_iter(
            inputs.iter().map(|&id| self.spec(id).clone()),
        ))?;
        Ok(self.add_checked_node(op, inputs, specs))
    }

    pub(crate) fn add_checked_node(
        &mut self,
        op: Op,
        inputs: Vec<Id>,
        specs: Vec<Spec>,
    ) -> Vec<Id> {
        let (first, source) = (self.values.len(), Source::Node(self.nodes.len()));
        self.values.extend(specs.into_iter().map(|spec| Value {
            spec,
            source: source.clone(),
        }));
        let outputs = Vec::from_iter(first..self.values.len());
        self.nodes.push(Node {
            op,
            inputs,
            outputs: outputs.clone(),
        });
        outputs
    }

    /// How often each value is read, by an output or by an op that one depends on.
    pub(crate) fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.values.len()];
        self.outputs.iter().for_each(|&id| uses[id] += 1);
        for node in self.nodes.iter().rev() {
            if node.is_live(&uses) {
                node.inputs.iter().for_each(|&id| uses[id] += 1);
            }
        }
        uses
    }

    /// Without the ops and constants that no output depends on.
    pub(crate) fn pruned(self) -> Self {
        let (uses, mut kept) = (self.uses(), Self::new(self.inputs().cloned()));
        let mut ids = Vec::from_iter(0..self.values.len());
        for (id, tensor) in self.constants().filter(|&(id, _)| uses[id] > 0) {
            ids[id] = kept.add_constant(tensor.clone());
        }
        for node in self.nodes.into_iter().filter(|node| node.is_live(&uses)) {
            let inputs = node.inputs.iter().map(|&id| ids[id]).collect();
            let specs = node
                .outputs
                .iter()
                .map(|&id| self.values[id].spec.clone())
                .collect();
            let outputs = kept.add_checked_node(node.op, inputs, specs);
            node.outputs
                .into_iter()
                .zip(outputs)
                .for_each(|(old, new)| ids[old] = new);
        }
        kept.outputs = self.outputs.iter().map(|&id| ids[id]).collect();
        kept
    }
}

impl Node {
    pub fn is_live(&self, uses: &[usize]) -> bool {
        self.outputs.iter().any(|&id| uses[id] > 0)
    }
}
