//! Replaying.

use tensorjack::op::{BinaryOp, Op, Primitive};
use tensorjack::{CoreError, Device, Result, Tensor};

use crate::graph::{Graph, Source};
use crate::rewrite;

/// A [`Graph`] that is ready to run on one device.
#[derive(Debug, Clone)]
pub struct Plan {
    graph: Graph,
    device: Device,
    uses: Vec<usize>,
}

impl Graph {
    /// Moves the constants to `device`, computes what depends on them alone, drops the ops that no
    /// output needs, and joins known patterns into larger ops.
    ///
    /// Results may then be rounded otherwise, and in attention a query that sees no key gives zeros.
    pub fn plan(&self, device: &Device) -> Result<Plan> {
        let mut graph = rewrite::simplify(self, device)?;
        let mut left = graph.uses();
        let uses = left.clone();
        for node in &mut graph.nodes {
            node.inputs.iter().for_each(|&id| left[id] -= 1);
            // A result can take over the buffer of its first operand only.
            let is_spent = |id: usize| {
                let value = &graph.values[id];
                left[id] == 0
                    && matches!(value.source, Source::Node(_))
                    && value.spec == graph.values[node.outputs[0]].spec
            };
            if let (Op::Primitive(Primitive::Binary(BinaryOp::Add | BinaryOp::Mul)), &[a, b]) =
                (&node.op, &*node.inputs)
                && is_spent(b)
                && !is_spent(a)
            {
                node.inputs.reverse();
            }
        }
        Ok(Plan {
            graph,
            device: device.clone(),
            uses,
        })
    }
}

impl Plan {
    /// The ops that are left to run.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Runs the ops on `inputs`, which have the recorded shapes and dtypes, and frees each value
    /// after its last use. Interceptors on the inputs see the ops, so gradients flow.
    pub fn run(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let graph = &self.graph;
        if !graph
            .inputs()
            .cloned()
            .eq(inputs.iter().map(|input| input.spec()))
        {
            let recorded = Vec::from_iter(
                graph
                    .inputs()
                    .map(|it| format!("{}{:?}", it.dtype(), it.shape())),
            );
            let problem = format!(
                "the graph was recorded on ({}), got {inputs:?}",
                recorded.join(", ")
            );
            return Err(CoreError::invalid_argument("replay", problem));
        }
        let mut values = Values {
            graph,
            held: vec![None; self.uses.len()],
            uses: self.uses.clone(),
        };
        values.put(0.., inputs.iter().copied().cloned());
        for node in &graph.nodes {
            let results = Tensor::apply_owned(&node.op, values.take(&node.inputs), &self.device)?;
            values.put(node.outputs.iter().copied(), results);
        }
        Ok(values.take(&graph.outputs))
    }
}

struct Values<'a> {
    graph: &'a Graph,
    held: Vec<Option<Tensor>>,
    /// Those still to come.
    uses: Vec<usize>,
}

impl Values<'_> {
    fn put(&mut self, ids: impl Iterator<Item = usize>, tensors: impl IntoIterator<Item = Tensor>) {
        for (tensor, id) in tensors.into_iter().zip(ids) {
            self.held[id] = (self.uses[id] > 0).then_some(tensor);
        }
    }

    fn take(&mut self, ids: &[usize]) -> Vec<Tensor> {
        let take = |&id: &usize| {
            self.uses[id] -= 1;
            let held = if self.uses[id] == 0 {
                self.held[id].take()
            } else {
                self.held[id].clone()
            };
            held.or_else(|| self.graph.constant(id).cloned())
                .expect("a value is made before it is used")
        };
        ids.iter().map(take).collect()
    }
}
