//! The gradient of each op, written in other ops, so that it runs on every backend.
//!
//! A rule saves a tensor by capturing it. Rules for operands that are not tracked are dropped at
//! once with their captures, so a product with a frozen weight does not keep its input.

mod call;
mod decomposed;
mod elementwise;
mod layout;
mod linalg;
mod math;
mod product;
mod recurrent;
mod reduce;
mod transformer;
mod vision;

use tensorjack::Tensor;
use tensorjack::op::{Op, Primitive, RecurrentOp};

use self::call::{Call, pass};
use crate::graph::Backward;

/// The rule for a call that has run, or `None` if the op has no gradient.
pub(crate) fn for_op(
    op: &Op,
    inputs: &[Tensor],
    results: &[Tensor],
    live: &[bool],
) -> Option<Backward> {
    let call = Call {
        op,
        inputs,
        results,
        live,
    };
    let is_encoded = |(input, &live): (&Tensor, &bool)| live && !input.dtype().is_float();
    if inputs
        .iter()
        .zip(live)
        .all(|pair| !pair.1 || is_encoded(pair))
    {
        return None;
    }
    if results.iter().all(|result| result.numel() == 0) {
        return Some(call.flat());
    }
    let rule = match op {
        Op::Primitive(primitive) => return for_primitive(primitive, &call),
        Op::View(view) => return layout::view(view, &call),
        Op::ToDevice => {
            let home = inputs[0].device().clone();
            Some(call.single(move |g, _| g.to_device(&home)))
        }
        Op::Copy(copy) => layout::copy(copy, &call),
        Op::Index(index) => layout::index(index, &call),
        Op::Elementwise(elementwise) => elementwise::composite(*elementwise, &call),
        Op::Reduction(reduction) => reduce::composite(reduction, &call),
        Op::Product(product) => product::composite(product, &call),
        Op::Quantized(quantized) => return product::quantized(quantized, &call),
        Op::Transformer(transformer) => transformer::fused(transformer, &call),
        Op::Vision(vision) => vision::composite(vision, &call),
        Op::Math(math) => math::rule(*math, &call),
        Op::Linalg(linalg) => linalg::rule(*linalg, &call),
        Op::Recurrent(RecurrentOp::Lstm) => recurrent::lstm(&call),
        _ => None,
    };
    rule.or_else(|| op.is_composite().then(|| decomposed::rule(&call)))
}

fn for_primitive(primitive: &Primitive, call: &Call<'_>) -> Option<Backward> {
    Some(match *primitive {
        Primitive::Copy | Primitive::Cast { .. } => call.single(pass),
        Primitive::WriteSlice { dim, start } => layout::write_slice(dim, start, call),
        Primitive::Unary(op) => elementwise::unary(op, call),
        Primitive::Binary(op) => return elementwise::binary(op, call),
        Primitive::Select => elementwise::select(call),
        Primitive::Reduce { op, dim } => reduce::fold(op, vec![dim], call),
        Primitive::Scan { dim } => call.single(move |g, _| g.flip([dim])?.cumsum(dim)?.flip([dim])),
        Primitive::Sort { dim, .. } => reduce::ordered(dim, call),
        Primitive::Gather { dim, .. } => layout::gather(dim, call),
        Primitive::Scatter { dim, mode, .. } => layout::scatter(dim, mode, call),
        Primitive::Matmul { precision } => product::matmul(precision, call),
        Primitive::Bitcast { .. }
        | Primitive::Compare(_)
        | Primitive::ArgReduce { .. }
        | Primitive::Fill { .. }
        | Primitive::Iota { .. }
        | Primitive::RandomBits { .. } => return None,
    })
}
