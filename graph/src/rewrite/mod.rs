//! Copying a graph an op at a time, while folding constants and joining patterns.
//!
//! A pattern is matched backwards from its last op, through ops that have been simplified already.
//! What it leaves unused is dropped at the end.

mod activation;
mod attention;
mod layer;
mod norm;
mod term;

use std::collections::HashMap;

use tensorjack::op::{BinaryOp, Op, Primitive, ViewOp};
use tensorjack::{Device, Result, Tensor};
use term::Term;

use crate::graph::{Graph, Id};

struct Rewriter<'a> {
    graph: Graph,
    device: &'a Device,
    /// How often the first graph read each value of this one.
    uses: HashMap<Id, usize>,
    /// The number in every element of a constant, where that is known with no read.
    fills: HashMap<Id, f64>,
}

/// An op and its operands, to stand for the last op of a pattern.
type Joined = (Op, Vec<Id>);

pub fn simplify(old: &Graph, device: &Device) -> Result<Graph> {
    let (graph, uses) = (Graph::new(old.inputs().cloned()), old.uses());
    let mut new = Rewriter {
        graph,
        device,
        uses: HashMap::new(),
        fills: HashMap::new(),
    };
    let mut ids = Vec::from_iter(0..old.values.len());
    for (id, tensor) in old.constants().filter(|&(id, _)| uses[id] > 0) {
        ids[id] = new
            .graph
            .add_constant(tensor.to_device(&device.without_interceptors())?);
    }
    for node in old.nodes.iter().filter(|node| node.is_live(&uses)) {
        let inputs = Vec::from_iter(node.inputs.iter().map(|&id| ids[id]));
        let mut results = new.add(node.op.clone(), inputs.clone())?;
        if let [only] = &mut *results {
            *only = new.join(*only)?;
        }
        for (&old, id) in node.outputs.iter().zip(results) {
            let count = new.uses.entry(id).or_default();
            // An op that was dropped passes its readers on to its operand.
            *count = (*count + uses[old]).saturating_sub(inputs.contains(&id).into());
            ids[old] = id;
        }
    }
    new.graph.outputs = old.outputs.iter().map(|&id| ids[id]).collect();
    Ok(new.graph.pruned())
}

impl Rewriter<'_> {
    fn term(&self, id: Id) -> Term<'_> {
        Term { within: self, id }
    }

    fn add(&mut self, op: Op, mut inputs: Vec<Id>) -> Result<Vec<Id>> {
        if let Some(operands) = inputs
            .iter()
            .map(|&id| self.graph.constant(id))
            .collect::<Option<Vec<_>>>()
        {
            let results = Tensor::apply(&op, &operands, self.device)?;
            let ids = Vec::from_iter(
                results
                    .iter()
                    .map(|it| self.graph.add_constant(it.without_interceptors())),
            );
            if let Op::Primitive(Primitive::Fill { value, .. }) = op {
                self.fills.insert(ids[0], value.to_f64());
            }
            return Ok(ids);
        }
        if let Op::View(ViewOp::Reshape { shape } | ViewOp::Expand { shape }) = &op {
            if let (Op::View(ViewOp::Reshape { .. }), Some(inner)) =
                (&op, self.term(inputs[0]).reshaped())
            {
                inputs[0] = inner.id;
            }
            if shape == self.graph.spec(inputs[0]).shape() {
                return Ok(inputs);
            }
        }
        self.graph.add_node(op, inputs)
    }

    fn one(&mut self, op: impl Into<Op>, inputs: impl Into<Vec<Id>>) -> Result<Id> {
        Ok(self.add(op.into(), inputs.into())?[0])
    }

    fn reshape(&mut self, id: Id, shape: impl Into<Vec<usize>>) -> Result<Id> {
        self.one(
            ViewOp::Reshape {
                shape: shape.into(),
            },
            [id],
        )
    }

    /// Swaps the last two dims.
    fn transpose(&mut self, id: Id) -> Result<Id> {
        let (mut dims, mut id) = (Vec::from_iter(0..self.term(id).shape().len()), id);
        if let Some((Op::View(ViewOp::Permute { dims: first }), inner)) = self.term(id).unary() {
            (dims, id) = (first.clone(), inner.id);
        }
        let rank = dims.len();
        dims.swap(rank - 2, rank - 1);
        self.one(ViewOp::Permute { dims }, [id])
    }

    /// The same value, from a larger op if it ends a pattern.
    fn join(&mut self, id: Id) -> Result<Id> {
        let last = self.term(id);
        if !last.dtype().is_float() || last.shape().contains(&0) || self.uses.contains_key(&id) {
            return Ok(id);
        }
        let patterns = [
            norm::normalized,
            norm::affine,
            activation::gelu,
            activation::silu,
            layer::rectified,
            square,
        ];
        if let Some((op, inputs)) = patterns.into_iter().find_map(|pattern| pattern(last)) {
            return self.one(op, inputs);
        }
        if let Some(found) = attention::find(last) {
            return found.build(self);
        }
        Ok(layer::biased(self, id)?
            .or(layer::folded_batch_norm(self, id)?)
            .unwrap_or(id))
    }
}

/// A product is exact, and far quicker than a power.
fn square(last: Term<'_>) -> Option<Joined> {
    let (x, power) = last.with_number(BinaryOp::Pow)?;
    (power == 2.0).then(|| (Primitive::Binary(BinaryOp::Mul).into(), vec![x.id; 2]))
}
