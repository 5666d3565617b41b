//! Elementwise ops, which wait until their result is needed and then run as one kernel.
//!
//! An op makes a [`Node`] that names a [`Function`] and its operands. When something needs the
//! node in memory, [`plan`] turns it and the waiting nodes under it into one [`program`].

mod function;
mod plan;
mod program;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use tensorjack::backend::{Buffer, Operand};
use tensorjack::{CoreError, DType, Layout, Result};

use crate::device::{Array, Doubts, Gpu, MAX_ELEMENTS, Memory, lock};
pub(crate) use function::Function;

/// The most ops and operands that may wait under one node. It bounds the size of a kernel, the
/// memory that waiting ops hold on to, and the depth of every recursion here.
const MAX_WEIGHT: usize = 64;

/// The contents of a buffer: in memory, or still to be computed.
pub(crate) struct Node {
    state: Mutex<State>,
    bytes: usize,
    pub(crate) doubts: Doubts,
    /// Whether a kernel has computed this on the way to something else. If it is wanted again it
    /// is stored, so that nothing is computed more than twice.
    was_inlined: AtomicBool,
}

#[derive(Clone)]
enum State {
    Stored(Arc<Memory>),
    Waiting(Arc<Expression>),
}

struct Expression {
    function: Function,
    /// The run-time constants of a function that has no operands.
    constant: u64,
    /// Each has `count` elements.
    operands: Vec<View>,
    count: usize,
    dtype: DType,
    weight: usize,
}

impl Node {
    fn new(state: State, bytes: usize, doubts: Doubts) -> Arc<Node> {
        Arc::new(Node {
            state: Mutex::new(state),
            bytes,
            doubts,
            was_inlined: AtomicBool::new(false),
        })
    }

    pub(crate) fn stored(memory: Arc<Memory>, doubts: Doubts) -> Arc<Node> {
        let bytes = memory.bytes();
        Node::new(State::Stored(memory), bytes, doubts)
    }

    fn state(&self) -> State {
        lock(&self.state).clone()
    }

    fn weight(&self) -> usize {
        match &*lock(&self.state) {
            State::Stored(_) => 1,
            State::Waiting(expression) => expression.weight,
        }
    }

    /// The node's memory, computing it if need be.
    pub(crate) fn memory(&self, gpu: &Gpu) -> Result<Arc<Memory>> {
        let expression = match self.state() {
            State::Stored(memory) => return Ok(memory),
            State::Waiting(expression) => expression,
        };
        let result = gpu.empty(&[expression.count], expression.dtype)?;
        plan::run(gpu, &expression, &result)?;
        *lock(&self.state) = State::Stored(result.memory.clone());
        Ok(result.memory)
    }
}

/// An operand: a node seen through a layout that lies within it.
#[derive(Clone)]
pub(crate) struct View {
    pub(crate) node: Arc<Node>,
    pub(crate) layout: Layout,
    pub(crate) dtype: DType,
}

impl View {
    pub(crate) fn new(operand: &Operand) -> Result<View> {
        let (node, layout, dtype) = (
            operand.buffer().get::<Arc<Node>>()?,
            operand.layout(),
            operand.dtype(),
        );
        let (end, held) = (layout.end(), node.bytes / dtype.size());
        if end > held {
            return Err(CoreError::kernel(format!(
                "a layout reaches element {end} of a buffer of {held} {dtype}"
            )));
        }
        let count = layout.numel().max(end);
        if count > MAX_ELEMENTS {
            return Err(CoreError::oom(format!(
                "{count} elements are over the GPU limit of {MAX_ELEMENTS}"
            )));
        }
        Ok(View {
            node: node.clone(),
            layout: layout.clone(),
            dtype,
        })
    }

    fn of(array: &Array) -> View {
        let node = Node::stored(array.memory.clone(), Doubts::default());
        View {
            node,
            layout: array.layout.clone(),
            dtype: array.dtype,
        }
    }

    pub(crate) fn array(&self, gpu: &Gpu) -> Result<Array> {
        Ok(Array {
            memory: self.node.memory(gpu)?,
            layout: self.layout.clone(),
            dtype: self.dtype,
        })
    }
}

/// The memory of `operand`, if nothing else can see it: no tensor, and no op that waits.
pub(crate) fn unshared(operand: &mut Operand) -> Option<Arc<Memory>> {
    let node = operand
        .reusable::<Arc<Node>>()
        .filter(|node| Arc::strong_count(node) == 1)?;
    match &*lock(&node.state) {
        State::Stored(memory) if Arc::strong_count(memory) == 1 => Some(memory.clone()),
        _ => None,
    }
}

/// Makes the node for `count` results of `function`, without computing them.
pub(crate) fn defer(
    gpu: &Gpu,
    (function, constant): (Function, u64),
    operands: Vec<View>,
    count: usize,
    dtype: DType,
) -> Result<Arc<Node>> {
    let bytes = gpu.bytes_for(count, dtype)?;
    let weight = || {
        1 + operands
            .iter()
            .map(|operand| operand.node.weight())
            .sum::<usize>()
    };
    while weight() > MAX_WEIGHT
        && let Some(heaviest) = operands.iter().max_by_key(|operand| operand.node.weight())
    {
        heaviest.node.memory(gpu)?;
    }
    let (weight, doubts) = (
        weight(),
        Doubts::of(operands.iter().map(|operand| &operand.node.doubts)),
    );
    let expression = Expression {
        function,
        constant,
        operands,
        count,
        dtype,
        weight,
    };
    Ok(Node::new(
        State::Waiting(Arc::new(expression)),
        bytes,
        doubts,
    ))
}

/// Computes `source` straight into `target`, which has its shape and may be strided.
pub(crate) fn write_into(gpu: &Gpu, source: View, target: &Array) -> Result<()> {
    let (count, dtype) = (source.layout.numel(), source.dtype);
    let copy = Expression {
        function: Function::Copy,
        constant: 0,
        operands: vec![source],
        count,
        dtype,
        weight: 0,
    };
    plan::run(gpu, &copy, target)
}

/// Applies each function in turn to `first`, at once. A binary one gets `second` as well.
pub(crate) fn chain(
    gpu: &Gpu,
    first: &Array,
    second: &Array,
    functions: impl IntoIterator<Item = Function>,
) -> Result<Array> {
    let mut view = View::of(first);
    for function in functions {
        let dtype = if let Function::Cast { to, .. } = function {
            to
        } else {
            view.dtype
        };
        let mut operands = vec![view];
        operands.extend(matches!(function, Function::Binary(..)).then(|| View::of(second)));
        let node = defer(gpu, (function, 0), operands, first.layout.numel(), dtype)?;
        view = View {
            node,
            layout: Layout::dense(first.shape()),
            dtype,
        };
    }
    view.array(gpu)
}

/// A dense copy in `dtype`, made at once.
pub(crate) fn cast(gpu: &Gpu, x: &Array, dtype: DType) -> Result<Array> {
    chain(gpu, x, x, [Function::cast(x.dtype, dtype)])
}

/// The nodes that `synchronize` has to compute.
#[derive(Default)]
pub(crate) struct Backlog(Mutex<Vec<Weak<Node>>>);

impl Backlog {
    pub(crate) fn add(&self, node: Arc<Node>) -> Buffer {
        let mut nodes = lock(&self.0);
        if nodes.len() == nodes.capacity() {
            nodes.retain(|node| {
                node.upgrade()
                    .is_some_and(|node| matches!(node.state(), State::Waiting(_)))
            });
            let room = nodes.len().max(256);
            nodes.reserve(room);
        }
        nodes.push(Arc::downgrade(&node));
        Buffer::new(node)
    }

    /// Goes from newest to oldest, so that a chain runs as one kernel and its links need none.
    pub(crate) fn run(&self, gpu: &Gpu) -> Result<()> {
        let nodes = std::mem::take(&mut *lock(&self.0));
        let due = nodes
            .iter()
            .rev()
            .filter_map(Weak::upgrade)
            .filter(|node| !node.was_inlined.load(Relaxed));
        let failures: Vec<_> = due.filter_map(|node| node.memory(gpu).err()).collect();
        failures.into_iter().next().map_or(Ok(()), Err)
    }
}
