//! How far two right backends may be apart on one op.
//!
//! Each may be anywhere in the interval that the suite's oracle allows, so they may differ by its
//! width. That follows the inputs: it is tight for `exp`, and wide for a sum that cancels.

use serde_json::{Map, Value, json};
use tensorjack::op::{
    BackwardOp, CreateOp, ElementwiseOp, IndexOp, Op, Precision, Primitive, QuantizedOp, Reduction,
    ReductionOp, ScatterMode, TransformerOp, VisionOp,
};

use crate::array::Array;
use crate::case::run::attempt;
use crate::case::{Script, Step};
use crate::diff::scale::typical_magnitudes;
use crate::number::{FloatFormat, Number};
use crate::oracle;

/// Whether the oracle would take far longer over `op` than a backend does, or cannot judge it.
/// Results within the [`rough`] bounds then pass without it.
pub(super) fn starts_rough(op: &Op) -> bool {
    matches!(
        op,
        Op::Primitive(Primitive::Matmul { .. })
            | Op::Product(_)
            | Op::Transformer(TransformerOp::Attention { .. })
            | Op::Backward(BackwardOp::Attention { .. } | BackwardOp::Conv2dWeight { .. })
            | Op::Vision(
                VisionOp::Conv2d { .. }
                    | VisionOp::ConvTranspose2d { .. }
                    | VisionOp::Conv3d { .. }
            )
            | Op::Recurrent(_)
            | Op::Backward(BackwardOp::Lstm)
            | Op::Signal(_)
            | Op::Linalg(_)
            | Op::Quantized(
                QuantizedOp::Linear { .. }
                    | QuantizedOp::HalfLinear { .. }
                    | QuantizedOp::Matmul { .. }
            )
            | Op::Custom(_)
    )
}

/// A bound for each element from the result alone: the noise of a long sum, and one rounding.
pub(super) fn rough(expected: &Array) -> Vec<Number> {
    /// In units of the accumulator's epsilon. It comes to 3e-5 in f32.
    const NOISE: f64 = 256.0;
    let Some(format) = FloatFormat::of(expected.dtype) else {
        return Vec::new();
    };
    let noise = NOISE * format.epsilon().min(FloatFormat::F32.epsilon());
    let values: Vec<_> = expected.iter().map(Number::float).collect();
    let typical = typical_magnitudes(&values, &expected.shape);
    let bound = |(&value, typical): (&f64, f64)| {
        finite(noise * (value.abs() + typical) + format.ulp(value))
    };
    values.iter().zip(typical).map(bound).collect()
}

/// The bounds for each output of `case`, whose one step applies `op`. An empty list means equality.
pub(super) fn precise(op: &Op, case: &mut Script, expected: &[Array]) -> Vec<Vec<Number>> {
    if is_exact(op) {
        return vec![Vec::new(); expected.len()];
    }
    let applied = case.steps[0].clone();
    if let Some((name, Value::Object(attributes))) = as_the_oracle_knows_it(op, &applied) {
        case.steps[0].op = name.into();
        case.steps[0].attributes = attributes;
    }
    let estimates = attempt(|| Ok(oracle::evaluate(case)));
    case.steps[0] = applied;
    let Ok(Ok(estimates)) = estimates else {
        return expected.iter().map(rough).collect();
    };
    let widths = |[low, high]: [Array; 2]| {
        let ends = low.iter().zip(high.iter());
        ends.map(|(low, high)| finite(high.float() - low.float()))
            .collect()
    };
    let ranges = estimates.iter().map(oracle::Estimate::range);
    ranges
        .map(|range| range.map(widths).unwrap_or_default())
        .collect()
}

fn finite(bound: f64) -> Number {
    Number::Float(if bound.is_finite() { bound } else { 0.0 })
}

/// Whether the op only moves, picks or converts values.
fn is_exact(op: &Op) -> bool {
    match op {
        Op::Primitive(primitive) => !matches!(
            primitive,
            Primitive::Unary(_)
                | Primitive::Binary(_)
                | Primitive::Reduce { .. }
                | Primitive::Scan { .. }
                | Primitive::Matmul { .. }
                | Primitive::Scatter {
                    mode: ScatterMode::Add,
                    ..
                }
        ),
        Op::View(_)
        | Op::ToDevice
        | Op::Copy(_)
        | Op::Create(CreateOp::Eye { .. } | CreateOp::Rand { .. })
        | Op::Elementwise(ElementwiseOp::Clamp { .. })
        | Op::Reduction(ReductionOp::TopK { .. })
        | Op::Index(
            IndexOp::Embedding { .. } | IndexOp::IndexSelect { .. } | IndexOp::SearchSorted { .. },
        )
        | Op::Vision(VisionOp::MaxPool2d { .. }) => true,
        _ => false,
    }
}

/// The name and attributes of a step that means `op`. With `None`, the oracle takes it as it is,
/// or not at all.
fn as_the_oracle_knows_it<'a>(op: &'a Op, step: &'a Step) -> Option<(&'a str, Value)> {
    let attributes = match op {
        Op::Primitive(Primitive::Matmul { precision }) if *precision != Precision::Full => {
            return None;
        }
        Op::Elementwise(ElementwiseOp::WithScalar { .. })
        | Op::Create(CreateOp::Arange { .. })
        | Op::Transformer(TransformerOp::LayerNorm {
            weight: false,
            bias: true,
            ..
        })
        | Op::Quantized(_)
        | Op::Backward(_)
        | Op::Recurrent(_)
        | Op::Custom(_) => return None,
        Op::Elementwise(ElementwiseOp::GeluTanh) => {
            return Some(("gelu", json!({"approximate": "tanh"})));
        }
        Op::Primitive(Primitive::Matmul { .. }) => json!({}),
        // A scatter is named for the op that it serves. Only one that adds is inexact.
        Op::Primitive(Primitive::Scatter { dim, .. }) => {
            return Some(("scatter_add", json!({"dim": dim})));
        }
        Op::Transformer(TransformerOp::LayerNorm { eps, .. }) => json!({"eps": eps}),
        Op::Primitive(Primitive::Reduce { dim, .. }) => json!({"dims": [dim], "keepdim": true}),
        Op::Reduction(ReductionOp::Over { kind, dims }) => match kind {
            Reduction::Var { correction } => {
                json!({"dims": dims, "keepdim": true, "correction": correction})
            }
            _ => json!({"dims": dims, "keepdim": true}),
        },
        // A test below fails for an op whose step names its attributes otherwise.
        _ => {
            let mut attributes = Map::new();
            let only = |object: &'a Value| object.as_object()?.values().next();
            let variant = step.attributes.get("spec").and_then(only).and_then(only);
            if let Some(Value::Object(fields)) = variant {
                collect_fields(fields, &mut attributes);
            }
            attributes.into()
        }
    };
    Some((op.name(), attributes))
}

/// A serialized op nests some fields, as in a window. A step has the same names, flat.
fn collect_fields(object: &Map<String, Value>, fields: &mut Map<String, Value>) {
    for (key, value) in object {
        match value {
            Value::Object(inner) => collect_fields(inner, fields),
            Value::Null => {}
            _ => drop(fields.insert(key.clone(), value.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use tensorjack::Tensor;
    use tensorjack::intercept::{Call, Interceptor};

    use super::*;

    #[derive(Default)]
    struct Ops(Mutex<Vec<Op>>);

    impl Interceptor for Ops {
        fn intercept(&self, call: Call<'_>) -> tensorjack::Result<Vec<Tensor>> {
            self.0.lock().unwrap().push(call.op().clone());
            if call.is_declined() {
                call.decompose()
            } else {
                call.run()
            }
        }
    }

    /// Any other would quietly get the rough bounds.
    #[test]
    fn each_inexact_op_becomes_a_step_that_the_oracle_can_read() {
        let seen = Arc::new(Ops::default());
        let device = tensorjack_cpu::device()
            .unwrap()
            .with_interceptor(seen.clone());
        for case in crate::suite::tests::one_case_of_each_op() {
            case.run(&case.upload(&device).unwrap(), &device, None)
                .unwrap();
        }
        let mut names = std::collections::BTreeSet::new();
        for op in seen.0.lock().unwrap().iter().filter(|op| !is_exact(op)) {
            let applied = Step {
                op: "apply".into(),
                args: Vec::new(),
                out: Vec::new(),
                attributes: Step::applying(op),
            };
            if let Some((name, Value::Object(attributes))) = as_the_oracle_knows_it(op, &applied) {
                let step = Step {
                    op: name.into(),
                    attributes,
                    ..applied.clone()
                };
                assert_eq!(step.call().err(), None, "{op:?}");
                names.insert(step.op);
            }
        }
        for name in ["exp", "matmul", "scatter_add", "layer_norm", "conv2d"] {
            assert!(names.contains(name), "{name} is not among {names:?}");
        }
    }
}
