//! Ops that wait until their result is needed, and then run together as one kernel.
//!
//! An elementwise op makes a [`Node`] that names a [`Function`] and its operands. When something
//! needs the node in memory, [`plan`] turns it and the waiting nodes under it into one [`program`].
//! Products, reductions and norms wait too, as [`Producer`]s. The program over one becomes its
//! epilogue, and a program under one its prologue (a [`Source`]).

mod function;
mod oversize;
mod pending;
mod plan;
mod program;
mod source;

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub(crate) use function::Function;
pub(crate) use oversize::{arg_reduce, reduce};
pub(crate) use pending::PendingNodes;
pub(crate) use program::{Code, Fused, Program, RUN};
pub(crate) use source::{Contents, Source};
use tensorjack::backend::Operand;
use tensorjack::{CoreError, DType, Layout, Result};

use crate::device::{Array, Gpu, MAX_ELEMENTS, Memory, PendingChecks, check_countable, lock};
use crate::kernels::Producer;

/// The most ops and operands that may wait under one node. It bounds the size of a kernel, the
/// memory that waiting ops hold on to, and the depth of every recursion here.
const MAX_WEIGHT: usize = 64;
/// A chain that is too large to store cannot be cut until a part of it is wanted.
const MAX_OVERSIZE_WEIGHT: usize = 1024;

/// The contents of a buffer: in memory, or still to be computed.
pub(crate) struct Node {
    state: Mutex<State>,
    bytes: usize,
    pub(crate) checks: PendingChecks,
    /// Whether a kernel has computed this on the way to something else. If it is wanted again it
    /// is stored, so that nothing is computed more than twice.
    was_inlined: AtomicBool,
}

#[derive(Clone)]
enum State {
    Stored(Arc<Memory>),
    Waiting(Arc<Expression>),
    Queued(Arc<Producer>),
}

struct Expression {
    function: Function,
    /// The run-time constants of a function that has no operands.
    constant: u64,
    /// Each has `count` elements, but for the tables of a rotary embedding.
    operands: Vec<View>,
    count: usize,
    dtype: DType,
    weight: usize,
}

impl Expression {
    /// Only a rotary embedding cares how its results are divided into rows.
    fn shape(&self) -> Vec<usize> {
        match self.function {
            Function::Rope { .. } => self.operands[0].layout.shape().into(),
            _ => vec![self.count],
        }
    }
}

pub(crate) fn checks_of(views: &[View]) -> PendingChecks {
    PendingChecks::of(views.iter().map(|view| &view.node.checks))
}

impl Node {
    fn new(state: State, bytes: usize, checks: PendingChecks) -> Arc<Node> {
        Arc::new(Node {
            state: Mutex::new(state),
            bytes,
            checks,
            was_inlined: AtomicBool::new(false),
        })
    }

    pub(crate) fn stored(memory: Arc<Memory>, checks: PendingChecks) -> Arc<Node> {
        let bytes = memory.bytes();
        Node::new(State::Stored(memory), bytes, checks)
    }

    /// The node for a producer's results, without computing them.
    pub(crate) fn queued(gpu: &Gpu, producer: Producer, operands: &[View]) -> Result<Arc<Node>> {
        let bytes = gpu.bytes_for(producer.count(), producer.dtype())?;
        let state = State::Queued(Arc::new(producer));
        Ok(Node::new(state, bytes, checks_of(operands)))
    }

    fn state(&self) -> State {
        lock(&self.state).clone()
    }

    fn weight(&self) -> usize {
        match &*lock(&self.state) {
            State::Stored(_) | State::Queued(_) => 1,
            State::Waiting(expression) => expression.weight,
        }
    }

    /// The node's memory, computing it if need be.
    pub(crate) fn memory(&self, gpu: &Gpu) -> Result<Arc<Memory>> {
        let result = match self.state() {
            State::Stored(memory) => return Ok(memory),
            State::Queued(producer) => producer.run(gpu)?,
            State::Waiting(expression) => {
                let result = gpu.empty(&expression.shape(), expression.dtype)?;
                plan::run(gpu, &expression, &result)?;
                result
            }
        };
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
    pub(crate) fn new(gpu: &Gpu, operand: &Operand) -> Result<View> {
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
        let view = View {
            node: node.clone(),
            layout: layout.clone(),
            dtype,
        };
        view.cut_out(gpu)
    }

    pub(crate) fn all(gpu: &Gpu, operands: &[Operand]) -> Result<Vec<View>> {
        operands
            .iter()
            .map(|operand| View::new(gpu, operand))
            .collect()
    }

    pub(crate) fn of(array: &Array) -> View {
        let node = Node::stored(array.memory.clone(), PendingChecks::default());
        View {
            node,
            layout: array.layout.clone(),
            dtype: array.dtype,
        }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    pub(crate) fn viewed(&self, layout: Layout) -> View {
        View {
            node: self.node.clone(),
            layout,
            dtype: self.dtype,
        }
    }

    /// A dense copy that waits.
    pub(crate) fn copied(&self, gpu: &Gpu) -> Result<View> {
        let (count, dtype) = (self.layout.numel(), self.dtype);
        Ok(View {
            node: defer(gpu, (Function::Copy, 0), vec![self.clone()], count, dtype)?,
            layout: Layout::dense(self.shape()),
            dtype,
        })
    }

    /// Whether it sees each element of its node exactly once.
    fn is_whole(&self) -> bool {
        self.layout.numel() * self.dtype.size() == self.node.bytes
            && in_order_of(&self.layout, &self.layout).is_dense()
    }

    /// A broadcast may have any number of elements, as no kernel counts through them all.
    pub(crate) fn array(&self, gpu: &Gpu) -> Result<Array> {
        self.shape()
            .iter()
            .try_for_each(|&size| check_countable(size))?;
        Ok(Array {
            memory: self.node.memory(gpu)?,
            layout: self.layout.clone(),
            dtype: self.dtype,
        })
    }
}

/// `layout` with its dims in the order that makes the strides of `other` descend.
fn in_order_of(layout: &Layout, other: &Layout) -> Layout {
    let mut dims: Vec<_> = other.strides().iter().zip(layout.dims()).collect();
    dims.sort_by_key(|&(stride, _)| Reverse(stride));
    Layout::strided(dims.into_iter().map(|(_, dim)| dim), layout.offset())
}

/// The memory of `operand`, if nothing else can see it: no tensor, and no op that waits.
pub(crate) fn unshared(operand: &mut Operand) -> Option<Arc<Memory>> {
    let node = operand
        .reusable::<Arc<Node>>()
        .filter(|node| Arc::strong_count(node) == 1)?;
    match &*lock(&node.state) {
        State::Stored(memory) if Arc::strong_count(memory) == 1 && memory.is_writable() => {
            Some(memory.clone())
        }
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
    // These alone depend on their position, and so cannot be cut into parts.
    if matches!(
        function,
        Function::Iota | Function::Random | Function::Rope { .. }
    ) {
        check_countable(count)?;
    }
    let bytes = count * dtype.size();
    let weight = || {
        1 + operands
            .iter()
            .map(|operand| operand.node.weight())
            .sum::<usize>()
    };
    let most = if count > MAX_ELEMENTS {
        MAX_OVERSIZE_WEIGHT
    } else {
        MAX_WEIGHT
    };
    while weight() > most
        && let Some(heaviest) = operands.iter().max_by_key(|operand| operand.node.weight())
    {
        heaviest.node.memory(gpu)?;
    }
    let (weight, checks) = (weight(), checks_of(&operands));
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
        checks,
    ))
}

/// Computes `source` straight into `target`, which has its shape and may be strided.
pub(crate) fn write_into(gpu: &Gpu, source: View, target: &Array) -> Result<()> {
    let mut copy = Expression {
        function: Function::Copy,
        constant: 0,
        operands: Vec::new(),
        count: source.layout.numel(),
        dtype: source.dtype,
        weight: 0,
    };
    match source.node.state() {
        State::Waiting(rope)
            if !rope.function.is_elementwise()
                && source.layout.is_dense()
                && (source.shape(), source.dtype) == (&rope.shape()[..], rope.dtype) =>
        {
            // The node keeps its operands, so they must count as seen from outside.
            (copy.function, copy.operands) = (rope.function, rope.operands.clone());
            plan::run(gpu, &copy, target)?;
            source.node.was_inlined.store(true, Relaxed);
            Ok(())
        }
        // An epilogue goes through the results in the order in which its producer gives them.
        State::Waiting(_) | State::Queued(_) if source.is_whole() => {
            copy.operands = vec![source.viewed(in_order_of(&source.layout, &source.layout))];
            let target = target.viewed(in_order_of(&target.layout, &source.layout));
            plan::run(gpu, &copy, &target)
        }
        _ => {
            copy.operands = vec![source];
            plan::run(gpu, &copy, target)
        }
    }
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

/// Sets every element of a dense array to zero.
pub(crate) fn clear(gpu: &Gpu, array: &Array) -> Result<()> {
    let is_wide = array.dtype.size() == 8;
    let zeros = View {
        node: defer(
            gpu,
            (Function::Fill { is_wide }, 0),
            Vec::new(),
            array.layout.numel(),
            array.dtype,
        )?,
        layout: array.layout.clone(),
        dtype: array.dtype,
    };
    write_into(gpu, zeros, array)
}
