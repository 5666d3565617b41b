//! The interceptor that builds the graph during the forward pass.

use std::sync::{Arc, LazyLock, Mutex};

use tensorjack::intercept::{Call, Interceptor};
use tensorjack::op::{Op, Primitive, QuantizedOp, ViewOp};
use tensorjack::{CoreError, DType, Result, Tensor};

use crate::checkpoint::Segment;
use crate::graph::{Backward, Edge, Kind, Node};
use crate::rules;

/// It has no state: the graph hangs from the tensors' slots. One instance serves every variable,
/// so that variables made anywhere can meet in one op.
static RECORDER: LazyLock<Arc<dyn Interceptor>> = LazyLock::new(|| Arc::new(Recorder));

struct Recorder;

pub(crate) fn recorder() -> Arc<dyn Interceptor> {
    RECORDER.clone()
}

/// A handle to the same data whose gradient can be asked for. Any history that it had is cut off.
///
/// This is PyTorch's `detach().requires_grad_()`. The dtype must be a float.
#[doc(alias = "requires_grad")]
pub fn variable(tensor: &Tensor) -> Result<Tensor> {
    named_variable("", tensor)
}

/// A [`variable`] that errors call `name`.
pub fn named_variable(name: &str, tensor: &Tensor) -> Result<Tensor> {
    if !tensor.dtype().is_float() {
        let message = format!("only floats have gradients, got {tensor:?}");
        return Err(CoreError::invalid_argument("requires_grad", message));
    }
    let node = Node::new(
        name,
        Kind::Variable,
        Vec::new(),
        std::slice::from_ref(tensor),
    );
    Ok(tracked(tensor, Edge { node, output: 0 }))
}

/// Whether `tensor` is a [`variable`], or a gradient could flow from it to one.
pub fn is_tracked(tensor: &Tensor) -> bool {
    edge_of(tensor).is_some_and(Edge::is_live)
}

pub(crate) fn edge_of(tensor: &Tensor) -> Option<&Edge> {
    tensor.slot(&**RECORDER)?.downcast_ref()
}

pub(crate) fn tracked(tensor: &Tensor, edge: Edge) -> Tensor {
    tensor.with_slot(recorder(), Arc::new(edge))
}

/// The same tensor, on which ops are not recorded. It keeps its other interceptors.
pub(crate) fn untracked(tensor: &Tensor) -> Tensor {
    tensor.without_interceptor(&**RECORDER)
}

impl Interceptor for Recorder {
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
        let op = call.op();
        let operands: Vec<_> = call
            .inputs()
            .iter()
            .map(|input| edge_of(input).cloned())
            .collect();
        if operands.iter().all(Option::is_none) || matches!(op, Op::View(ViewOp::Detach)) {
            return Ok(call.run()?.iter().map(untracked).collect());
        }
        let live: Vec<_> = operands
            .iter()
            .map(|edge| edge.as_ref().is_some_and(Edge::is_live))
            .collect();
        if !live.contains(&true) {
            // The results inherit the slot that names the discrete op.
            return call.run();
        }
        let inputs: Vec<_> = call.inputs().iter().map(untracked).collect();
        let results: Vec<_> = call.run()?.iter().map(untracked).collect();

        // Bytes that stand for floats still depend on them smoothly, unlike a mask or an index.
        let mut live_inputs = inputs.iter().zip(&live).filter(|&(_, &live)| live);
        let encodes = live_inputs.any(|(input, _)| !input.dtype().is_float())
            || matches!(
                op,
                Op::Primitive(Primitive::Bitcast { .. })
                    | Op::Quantized(QuantizedOp::Quantize { .. })
            );
        let is_discrete = |result: &Tensor| {
            result.dtype() == DType::Bool || !(encodes || result.dtype().is_float())
        };
        let flowing = (!results.iter().all(is_discrete)).then(|| {
            let rule = rules::for_op(op, &inputs, &results, &live);
            let node = |rule: Option<Backward>| {
                let kind = rule.map_or(Kind::Opaque, |rule| Kind::Op(Mutex::new(Some(rule))));
                Node::new(op.name(), kind, operands.clone(), &results)
            };
            // A segment that sees ops before this does is not yet on the results.
            let segment = inputs.iter().find_map(Segment::open_on);
            match segment.filter(|_| rule.is_some()) {
                Some(segment) => segment.defer(op, &inputs, &operands, &results[0], node),
                None => node(rule),
            }
        });
        let track = |(output, result)| {
            let node = match &flowing {
                Some(node) if !is_discrete(result) => node.clone(),
                _ => Node::new(op.name(), Kind::Discrete, Vec::new(), &results),
            };
            tracked(result, Edge { node, output })
        };
        Ok(results.iter().enumerate().map(track).collect())
    }
}
