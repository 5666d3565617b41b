//! What each op should give, computed plainly in f64 and i64, with the error that is allowed.
//!
//! It shares no code with any backend or decomposition. It takes shapes and dtypes to be valid.

mod algebra;
mod arguments;
mod backward;
mod bound;
mod channel_norm;
mod create;
mod einsum;
mod elementwise;
mod index;
mod math;
mod movement;
mod product;
mod quantized;
mod rearrange;
mod recurrent;
mod reduce;
mod resample;
mod statistics;
#[cfg(test)]
mod tests;
mod transformer;
mod vision;

use std::collections::BTreeMap;

use tensorjack::DType;
use tensorjack::op::{ElementwiseOp, Op, Precision, Primitive, RecurrentOp};

use self::arguments::unknown;
pub(crate) use self::bound::Estimate;
pub(crate) use self::create::random_word;
use crate::array::Array;
use crate::case::Script;
use crate::case::call::Call;

/// The outputs of a case, or the error that it must end in.
pub(crate) fn evaluate(case: &Script) -> Result<Vec<Estimate>, String> {
    let inputs = case
        .inputs
        .iter()
        .map(|(name, input)| (name, input.array.clone().into()));
    let mut values: BTreeMap<_, Estimate> = inputs.collect();
    for step in &case.steps {
        let args: Vec<_> = step.args.iter().map(|name| &values[name]).collect();
        let mut results = apply_to_estimates(&step.call()?, &args)?;
        if case.steps.len() > 1 {
            results = results.into_iter().map(allow_contraction).collect();
        }
        values.extend(step.out.iter().zip(results));
    }
    case.outputs
        .iter()
        .map(|name| values.remove(name).ok_or(format!("no value for `{name}`")))
        .collect()
}

/// A shader compiler may fuse a multiply into the next add, and so skip one rounding of an f32 or
/// an f64. The rounding of a half type is never skipped.
fn allow_contraction(result: Estimate) -> Estimate {
    match result.exact.dtype {
        dtype @ (DType::F32 | DType::F64) => {
            result.widened(|_, value| bound::Precision::of(dtype).ulps(1.0, value))
        }
        _ => result,
    }
}

/// Carries the uncertainty of earlier steps through this one by trying each argument at both of
/// its extremes. That is sound for an op that is monotonic in each argument.
fn apply_to_estimates(call: &Call, args: &[&Estimate]) -> Result<Vec<Estimate>, String> {
    let nearest: Vec<_> = args.iter().map(|arg| arg.rounded()).collect();
    let mut results = apply(call, &nearest.iter().collect::<Vec<_>>())?;
    let uncertain: Vec<_> = args
        .iter()
        .enumerate()
        .filter_map(|(place, arg)| Some((place, arg.range()?)))
        .collect();
    for corner in (0..1 << uncertain.len()).filter(|_| !uncertain.is_empty()) {
        let mut args: Vec<_> = nearest.iter().collect();
        for (bit, (place, range)) in uncertain.iter().enumerate() {
            args[*place] = &range[corner >> bit & 1];
        }
        results
            .iter_mut()
            .zip(apply(call, &args)?)
            .for_each(|(result, other)| result.cover(&other));
    }
    Ok(results)
}

fn apply(call: &Call, args: &[&Array]) -> Result<Vec<Estimate>, String> {
    let result: Estimate = match (call, args) {
        (Call::Create(call), _) => return create::apply(call, args),
        (Call::Movement(call), _) => return movement::apply(call, args),
        (Call::Elementwise(call), _) => return elementwise::apply(call, args),
        (Call::Reduce(call), _) => return reduce::apply(call, args),
        (Call::Index(call), _) => return index::apply(call, args),
        (Call::Product(call), _) => return product::apply(call, args),
        (Call::Transformer(call), _) => return transformer::apply(call, args),
        (Call::Vision(call), _) => return vision::apply(call, args),
        (Call::Math(call), _) => math::apply(call, args)?,
        (Call::Rearrange(call), _) => rearrange::apply(call, args)?,
        (Call::Statistics(call), _) => statistics::apply(call, args)?,
        (Call::Resample(call), _) => resample::apply(call, args)?,
        (Call::Algebra(call), _) => algebra::apply(call, args)?,
        (
            Call::Apply {
                spec: Op::Quantized(op),
            },
            _,
        ) => quantized::apply(op, args)?,
        (
            Call::Apply {
                spec: Op::Backward(op),
            },
            _,
        ) => return backward::apply(op, args),
        (
            Call::Apply {
                spec: Op::Recurrent(RecurrentOp::Lstm),
            },
            &[x, weight, hidden, cell],
        ) => return Ok(recurrent::lstm([x, weight, hidden, cell]).into()),
        (
            &Call::Apply {
                spec:
                    Op::Elementwise(ElementwiseOp::WithScalar {
                        op,
                        value,
                        reversed,
                    }),
            },
            [x],
        ) => elementwise::with_scalar(op, x, value, reversed)?,
        (
            Call::Apply {
                spec:
                    Op::Primitive(Primitive::Matmul {
                        precision: Precision::Tf32,
                    }),
            },
            [a, b],
        ) => product::matmul_tf32(a, b),
        _ => return Err(unknown(call, args)),
    };
    Ok(vec![result])
}
