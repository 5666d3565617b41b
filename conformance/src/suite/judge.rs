//! Judging one case against the oracle.

use std::mem::{Discriminant, discriminant};

use tensorjack::op::Op;
use tensorjack::{CoreError, DType, Device, Layout, Tensor};

use super::probe::Probe;
use crate::Tolerance;
use crate::array::{Array, count};
use crate::case::call::Call;
use crate::case::replay::judge_stop;
use crate::case::run::{Stop, attempt, read};
use crate::case::{CaseTensor, MAX_ELEMENTS, Script, Step, invariants, tiling};
use crate::compare::compare;
use crate::number::Number;
use crate::oracle::{self, Estimate};
use crate::report::Verdict;

/// The dtypes that no backend may decline.
const MANDATORY: [DType; 4] = [DType::F32, DType::I32, DType::U32, DType::Bool];

/// Above this many elements a case is there for its size alone: it runs once, and is saved only as tiles.
const GIANT_ELEMENTS: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Fault {
    pub kind: FaultKind,
    pub message: String,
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

impl FaultKind {
    fn of(self, message: impl ToString) -> Fault {
        Fault {
            kind: self,
            message: message.to_string(),
        }
    }
}

/// The oracle's answers, if it has been asked already.
pub(super) type Answers = Option<Result<Vec<Estimate>, String>>;

/// A case with all the work done that needs no device, so that another thread can do it.
pub(super) struct Prepared {
    case: Script,
    answers: Answers,
}

impl Prepared {
    pub fn new(case: Script, device: &Device) -> Self {
        let is_held = case
            .inputs
            .values()
            .all(|it| device.stores_dtype(it.array.dtype));
        let answers = (is_held && case.expect_error.is_none()).then(|| oracle::evaluate(&case));
        Self { case, answers }
    }

    pub fn judge(self, probe: &Probe) -> Result<Verdict, Fault> {
        judge_by(&self.case, self.answers, probe)
    }
}

/// Runs a case, and checks its results and its invariants.
pub(super) fn judge(case: &Script, probe: &Probe) -> Result<Verdict, Fault> {
    judge_by(case, None, probe)
}

fn judge_by(case: &Script, answers: Answers, probe: &Probe) -> Result<Verdict, Fault> {
    let (device, mut buffers) = (&probe.device, Vec::new());
    let outputs = attempt(|| {
        buffers = case.upload(device)?;
        case.launch(&buffers, device)
    });
    let (share, outputs) = match check(case, outputs, answers, probe)? {
        Checked::Right(share, outputs) => (share, outputs),
        Checked::Ended(verdict) => return Ok(verdict),
    };
    let inputs = case.inputs.values().map(|input| &input.array);
    let elements: usize = inputs.chain(&outputs).map(Array::len).sum();
    let is_spread = case
        .inputs
        .values()
        .any(|input| input.buffer_len() > 4 * GIANT_ELEMENTS);
    let route = match case.is_tiled() || is_spread || elements > GIANT_ELEMENTS {
        true => None,
        false => {
            // The runs that follow copy every input, whatever the op needs.
            let kernels = probe.kernels();
            let route = invariants::check(case, device, &buffers, &outputs, None);
            let route = route.map_err(|why| FaultKind::Invariant.of(why))?;
            probe.restore(kernels);
            route
        }
    };
    Ok(Verdict::Passed { share, route })
}

/// Reads and checks the `outputs` of a case that has been launched.
pub(super) fn judge_outputs(
    case: &Script,
    outputs: Result<Vec<Tensor>, Stop>,
    answers: Answers,
    probe: &Probe,
) -> Result<Verdict, Fault> {
    Ok(match check(case, outputs, answers, probe)? {
        Checked::Right(share, _) => Verdict::Passed { share, route: None },
        Checked::Ended(verdict) => verdict,
    })
}

enum Checked {
    /// The worst share of a bound, and the outputs, unless they are tiled.
    Right(f64, Vec<Array>),
    /// The case gave no outputs, and that is no fault.
    Ended(Verdict),
}

fn check(
    case: &Script,
    outputs: Result<Vec<Tensor>, Stop>,
    answers: Answers,
    probe: &Probe,
) -> Result<Checked, Fault> {
    match outputs.and_then(|outputs| attempt(|| compare_all(case, &outputs, answers))) {
        Ok(compared) => compared,
        Err(ref stop @ Stop::Error(ref error)) if is_excused(case, stop, probe) => {
            Ok(Checked::Ended(Verdict::Unsupported(error.into())))
        }
        Err(stop) if case.expect_error.is_some() => {
            let judged = judge_stop(case, &stop).transpose();
            judged.map_err(|why| FaultKind::Refusal.of(why))?;
            Ok(Checked::Ended(Verdict::passed()))
        }
        Err(Stop::Error(error @ CoreError::InvalidArgument { .. })) => {
            Err(FaultKind::Refusal.of(error))
        }
        Err(Stop::Error(error)) => Err(FaultKind::Error(discriminant(&error)).of(error)),
        Err(panic) => Err(FaultKind::Panic.of(panic)),
    }
}

/// The outer error is the device's.
fn compare_all(
    case: &Script,
    outputs: &[Tensor],
    answers: Answers,
) -> Result<Result<Checked, Fault>, CoreError> {
    let arrays: Vec<_> = match case.is_tiled() {
        true => Vec::new(),
        false => outputs.iter().map(read).collect::<Result<_, _>>()?,
    };
    let expected = match answers.unwrap_or_else(|| oracle::evaluate(case)) {
        Ok(expected) => expected,
        Err(why) => {
            return Ok(Err(
                FaultKind::Refusal.of(format!("expected an error, since {why}"))
            ));
        }
    };
    let mut share = 0.0_f64;
    for (i, (name, expected)) in case.outputs.iter().zip(&expected).enumerate() {
        let worst = match arrays.get(i) {
            Some(actual) => compare(actual, &expected.exact, |at, value| {
                expected.share(at, value)
            }),
            None => tiling::compare(&outputs[i], expected)?,
        };
        match worst {
            Ok(worst) => share = share.max(worst),
            Err(why) => return Ok(Err(FaultKind::Value.of(format!("{name} {why}")))),
        }
    }
    Ok(Ok(Checked::Right(share, arrays)))
}

/// Whether `error` is for an optional dtype that the device disclaims.
pub(super) fn lacks_dtype(error: &CoreError, device: &Device) -> Option<DType> {
    match *error {
        CoreError::Unsupported { dtype, .. } => {
            (!MANDATORY.contains(&dtype) && !device.supports_dtype(dtype)).then_some(dtype)
        }
        _ => None,
    }
}

/// Whether the case stopped at the device's limit, or at a dtype that it needs itself and the
/// device lacks.
pub(super) fn is_excused(case: &Script, stop: &Stop, probe: &Probe) -> bool {
    let Stop::Error(error) = stop else {
        return false;
    };
    let Some(dtype) = &lacks_dtype(error, &probe.device) else {
        return probe.is_over_limit(error);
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
    let mut inputs = case.inputs.values();
    inputs.any(|input| input.array.dtype == *dtype) || case.steps.iter().any(step_needs)
}

/// Whether a file could hold the case and its answers, at a size worth writing.
pub(super) fn can_be_saved(case: &Script) -> bool {
    let held =
        |tile: &[usize], whole: usize| count(tile) <= GIANT_ELEMENTS && whole <= MAX_ELEMENTS;
    let is_held =
        |shape: &Vec<usize>| held(if case.is_tiled() { &[] } else { shape }, count(shape));
    case.inputs
        .values()
        .all(|input| held(&input.array.shape, input.buffer_len()))
        && case
            .dry_run()
            .map_or(true, |run| run.outputs.iter().all(is_held))
}

/// Whether the case is quick to run again and again.
pub(super) fn is_modest(case: &Script) -> bool {
    let values: usize = case.inputs.values().map(|input| input.array.len()).sum();
    values <= 1 << 17 && case.dry_run().is_ok_and(|run| run.work <= 1 << 25)
}

/// The case with the oracle's answers and bounds written in, so that `replay` judges it alike.
pub(super) fn with_answers(mut case: Script) -> Script {
    if let (Ok(answers), Ok(run)) = (oracle::evaluate(&case), case.dry_run()) {
        let expected = answers.iter().zip(&run.outputs).map(expected_tensor);
        case.expect = Some(case.outputs.iter().cloned().zip(expected).collect());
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
        case.contracts = !case.is_tiled();
    }
    case
}

fn expected_tensor((answer, shape): (&Estimate, &Vec<usize>)) -> CaseTensor {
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
        view: (nearest.shape != *shape).then(|| Layout::dense(shape)),
        ..CaseTensor::contiguous(nearest)
    }
}
