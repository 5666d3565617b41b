//! A model's graphs, with names resolved and functions inlined.

use crate::ops::Operator;
use crate::value::Array;
use crate::{ElementType, Port};

/// A value's place in a run's table. Those of all graphs are numbered together.
pub type Id = usize;

pub struct Program {
    pub main: Block,
    /// One for each value.
    pub slots: Vec<Slot>,
    /// Whether two runs on the same inputs may differ.
    pub is_random: bool,
}

#[derive(Default)]
pub struct Slot {
    pub name: String,
    pub source: Source,
    /// Whether no input, and nothing random, has a part in it.
    pub is_constant: bool,
}

#[derive(Default)]
pub enum Source {
    #[default]
    Computed,
    Constant(Array),
    /// The parameter at this place, and its type.
    Parameter(usize, ElementType),
}

/// A graph, or the body of a node.
pub struct Block {
    pub inputs: Vec<Id>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Id>,
    /// What the file says of each output, if that is a tensor.
    pub declared: Vec<Option<Port>>,
    /// The values of enclosing graphs that it reads.
    pub captures: Vec<Id>,
}

pub struct Node {
    /// It is unique in the program.
    pub number: usize,
    pub name: String,
    pub op_type: String,
    pub operator: Operator,
    pub opset: i64,
    pub inputs: Vec<Option<Id>>,
    pub outputs: Vec<Option<Id>>,
    pub attributes: Vec<(String, Attribute)>,
    /// The values that no later node reads.
    pub frees: Vec<Id>,
    pub is_constant: bool,
}

pub enum Attribute {
    Int(i64),
    Float(f64),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Texts(Vec<String>),
    Tensor(Array),
    Graph(Block),
    /// Of a type that no op of ours takes.
    Other,
}

impl Node {
    pub fn bodies(&self) -> impl Iterator<Item = &Block> {
        self.attributes
            .iter()
            .filter_map(|(_, attribute)| match attribute {
                Attribute::Graph(block) => Some(block),
                _ => None,
            })
    }

    /// Its operands, and what its bodies capture.
    pub fn reads(&self) -> impl Iterator<Item = Id> {
        self.inputs
            .iter()
            .flatten()
            .chain(self.bodies().flat_map(|body| &body.captures))
            .copied()
    }
}

impl Block {
    /// Visits its nodes and those of their bodies.
    pub fn visit<'a>(&'a self, visit: &mut impl FnMut(&'a Node)) {
        for node in &self.nodes {
            visit(node);
            node.bodies().for_each(|body| body.visit(visit));
        }
    }
}
