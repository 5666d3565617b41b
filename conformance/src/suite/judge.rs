//! Judging one case against the oracle.

use std::mem::{Discriminant, discriminant};

use tensorjack::op::Op;
use tensorjack::{CoreError, DType, Device};

use crate::Tolerance;
use crate::array::Array;
use crate::case::call::Call;
use crate::case::replay::judge_stop;
use crate::case::run::{Stop, attempt};
use crate::case::{CaseTensor, Script, Step, invariants};
use crate::compare::compare;
use crate::number::Number;
use crate::oracle::{self, Estimate};
use crate::report::Verdict;

/// The dtypes that no backend may decline.
const MANDATORY: [DType; 4] = [DType::F32, DType::I32, DType::U32, DType::Bool];

/// Above this many elements a case is there for its size alone: it runs once, and is not saved.
pub(super) const GIANT_ELEMENTS: usize = 1 << 20;

pub(super) struct Fault {
    pub kind: FaultKind,
    pub message: String,
    /// The elements in the inputs and in the outputs, if there were any.
    pub elements: usize,
}

/// A smaller case shows the same fault only if it fails in the same way.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FaultKind {
    Value,
    Invariant,
    Error(Discriminant<CoreError>),
    Panic,
    /// A valid call was refused, or an invalid one was not. Any change could cause the same.
    Refusal,
}

pub(super) fn judge(case: &Script, device: &Device) -> Result<Verdict, Fault> {
    let run = attempt(|| {
        let buffers = case.upload(device)?;
        Ok((case.run(&buffers, device, None)?, buffers))
    });
    let results = run.iter().flat_map(|(outputs, _)| outputs);
    let elements = case
        .inputs
        .values()
        .map(|input| &input.array)
        .chain(results)
        .map(Array::len)
        .sum();
    let fault = |kind| {
        move |message| Fault {
            kind,
            message,
            elements,
        }
    };
    let (outputs, buffers) = match run {
        Err(stop) if is_excused(case, &stop, device) => {
            return Ok(Verdict::Unsupported(stop.to_string()));
        }
        Err(stop) if case.expect_error.is_some() => {
            judge_stop(case, &stop)
                .transpose()
                .map_err(fault(FaultKind::Refusal))?;
            return Ok(Verdict::Passed {
                share: 0.0,
                route: None,
            });
        }
        Err(Stop::Error(error @ CoreError::InvalidArgument { .. })) => {
            return Err(fault(FaultKind::Refusal)(error.to_string()));
        }
        Err(Stop::Error(error)) => {
            return Err(fault(FaultKind::Error(discriminant(&error)))(
                error.to_string(),
            ));
        }
        Err(panic) => return Err(fault(FaultKind::Panic)(panic.to_string())),
        Ok(run) => run,
    };
    let expected = oracle::evaluate(case).map_err(|why| format!("expected an error, since {why}"));
    let mut share = 0.0_f64;
    for ((name, actual), expected) in case
        .outputs
        .iter()
        .zip(&outputs)
        .zip(expected.map_err(fault(FaultKind::Refusal))?)
    {
        let worst = compare(actual, &expected.exact, |position, value| {
            expected.share(position, value)
        });
        share = share.max(
            worst
                .map_err(|why| format!("{name} {why}"))
                .map_err(fault(FaultKind::Value))?,
        );
    }
    let route = match elements {
        ..=GIANT_ELEMENTS => invariants::check(case, device, &buffers, &outputs, None)
            .map_err(fault(FaultKind::Invariant))?,
        _ => None,
    };
    Ok(Verdict::Passed { share, route })
}

/// Whether the case stopped at an optional dtype that it needs itself and the device disclaims.
pub(super) fn is_excused(case: &Script, stop: &Stop, device: &Device) -> bool {
    let Stop::Error(CoreError::Unsupported { dtype, .. }) = stop else {
        return false;
    };
    let step_needs = |step: &Step| match step.call() {
        Ok(Call::Apply {
            spec: Op::Quantized(_),
        }) => matches!(dtype, DType::U8 | DType::F16),
        _ => step
            .attributes
            .get("dtype")
            .is_some_and(|named| named == dtype.name()),
    };
    let needed = case
        .inputs
        .values()
        .any(|input| input.array.dtype == *dtype)
        || case.steps.iter().any(step_needs);
    needed && !MANDATORY.contains(dtype) && !device.supports_dtype(*dtype)
}

/// The case with the oracle's answers and bounds written in, so that `replay` judges it alike.
pub(super) fn with_answers(mut case: Script) -> Script {
    if let Ok(answers) = oracle::evaluate(&case) {
        case.expect = Some(
            case.outputs
                .iter()
                .cloned()
                .zip(answers.iter().map(expected_tensor))
                .collect(),
        );
        // A result that is subnormal in f32 may be flushed.
        let has_f64 = answers
            .iter()
            .any(|answer| answer.exact.dtype == DType::F64);
        case.tolerance = Some(Tolerance::new(
            0.0,
            if has_f64 {
                f64::MIN_POSITIVE
            } else {
                f32::MIN_POSITIVE.into()
            },
        ));
        case.contracts = true;
    }
    case
}

fn expected_tensor(answer: &Estimate) -> CaseTensor {
    let nearest = answer.rounded();
    let reach = |[low, high]: [Array; 2]| {
        let reach = |((low, high), nearest): ((Number, Number), Number)| {
            Number::Float(
                (high.float() - nearest.float())
                    .max(nearest.float() - low.float())
                    .max(0.0),
            )
        };
        low.iter()
            .zip(high.iter())
            .zip(nearest.iter())
            .map(reach)
            .collect()
    };
    CaseTensor {
        bounds: answer.range().map(reach).unwrap_or_default(),
        ..CaseTensor::contiguous(nearest)
    }
}
