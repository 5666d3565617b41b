//! Checking each op of a real workload against a second device.

mod bounds;
mod report;
mod snapshot;

use std::sync::{Mutex, MutexGuard, PoisonError};

use tensorjack::intercept::{Call, Interceptor};
use tensorjack::op::{Op, ViewOp};
use tensorjack::{CoreError, DType, Device, Result, Tensor};

use crate::array::Array;
use crate::case::run::{Stop, attempt};
use crate::case::{CaseTensor, Script, Step};
use crate::compare::compare;
use crate::number::Number;
use crate::{Case, Tolerance};
pub use report::{ShadowFailure, ShadowReport};
use snapshot::Snapshot;

/// Runs every op again on another device, from the same inputs, and compares the results.
///
/// No op inherits an earlier one's error, so the op that fails is the one at fault. The workload
/// goes on with its own device's results. Each op waits for the device, so none is fused with
/// the next.
///
/// ```
/// use std::sync::Arc;
/// use tensorjack::{DType, DeviceConfig, Tensor};
/// use tensorjack_conformance::Shadow;
///
/// let shadow = Arc::new(Shadow::against(&tensorjack_cpu::device()?));
/// let device = tensorjack::get_device(&DeviceConfig::from_env())?.with_interceptor(shadow.clone());
/// let x = Tensor::randn([4, 8], 7, DType::F32, &device)?;
/// x.matmul(&x.transpose(0, 1)?)?.softmax(-1)?;
///
/// let report = shadow.take();
/// assert!(report.passed(), "{report}");
/// # Ok::<(), tensorjack::CoreError>(())
/// ```
#[derive(Debug)]
pub struct Shadow {
    reference: Device,
    report: Mutex<ShadowReport>,
}

impl Shadow {
    /// Checks against `reference`. Put it on a device or a tensor with `with_interceptor`.
    pub fn against(reference: &Device) -> Self {
        Self {
            reference: reference.without_interceptors(),
            report: Mutex::default(),
        }
    }

    /// Hands over what has been found, and starts afresh.
    pub fn take(&self) -> ShadowReport {
        std::mem::take(&mut self.report())
    }

    fn report(&self) -> MutexGuard<'_, ShadowReport> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run_on_reference(&self, op: &Op, inputs: &[Snapshot]) -> Result<Vec<Array>> {
        let inputs = inputs.iter().map(|input| input.upload(&self.reference));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let inputs: Vec<_> = inputs.iter().collect();
        read_all(&Tensor::apply(op, &inputs, &self.reference)?)
    }

    fn record(&self, op: &Op, failure: Option<(Script, String)>) {
        let mut report = self.report();
        report.ops += 1;
        let Some((mut case, message)) = failure else {
            return;
        };
        report.failed += 1;
        *report.failed_by_op.entry(op.name().into()).or_default() += 1;
        if report.first_failure.is_none() {
            case.name = format!("shadow/{}/{}", op.name(), report.ops);
            let describe = |name| {
                let array = &case.inputs[name].array;
                format!("{} {:?}", array.dtype, array.shape)
            };
            report.first_failure = Some(ShadowFailure {
                op: op.name().into(),
                number: report.ops,
                inputs: case.steps[0].args.iter().map(describe).collect(),
                message,
                case: Case(case),
            });
        }
    }
}

impl Interceptor for Shadow {
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
        if !reaches_backend(&call) {
            return call.run();
        }
        // Checking each step names the kernel that is at fault, not the op that it was part of.
        if call.is_declined() {
            return call.decompose();
        }
        let op = call.op();
        // Holding the tensors instead would turn an update in place into a copy.
        let inputs = call.inputs().iter().map(Snapshot::take);
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let expected = match attempt(|| self.run_on_reference(op, &inputs)) {
            Ok(expected) => expected,
            Err(stop) => {
                let mut report = self.report();
                report.unchecked += 1;
                report.unchecked_reason.get_or_insert(stop.to_string());
                drop(report);
                return call.run();
            }
        };
        let run = attempt(|| {
            let results = call.run()?;
            Ok((read_all(&results)?, results))
        });
        match run {
            Ok((actual, results)) => {
                self.record(op, judge(op, &inputs, &actual, expected));
                Ok(results)
            }
            // A limit that the device states is no fault of its kernels.
            Err(Stop::Error(
                error @ (CoreError::Unsupported { .. } | CoreError::BufferTooLarge { .. }),
            )) => Err(error),
            Err(stop) => {
                let mut case = case_of(op, &inputs, expected.len());
                let bounds = bounds::precise(op, &mut case, &expected);
                self.record(
                    op,
                    Some((with_answers(case, expected, bounds), stop.to_string())),
                );
                Err(match stop {
                    Stop::Error(error) => error,
                    Stop::Panic(_) => CoreError::kernel(format!("{}: {stop}", op.name())),
                })
            }
        }
    }
}

/// Whether the call may run a kernel. A view does only when it has to copy.
pub(crate) fn reaches_backend(call: &Call<'_>) -> bool {
    match call.op() {
        Op::View(ViewOp::Reshape { .. } | ViewOp::Strided { .. }) => {
            !call.inputs()[0].layout().is_contiguous()
        }
        Op::View(_) | Op::ToDevice => false,
        _ => true,
    }
}

fn read_all(results: &[Tensor]) -> Result<Vec<Array>> {
    let read = |result| Ok(Snapshot::take(result)?.array());
    results.iter().map(read).collect()
}

/// The failing case and what is wrong, if the results are further apart than two right ones can be.
fn judge(
    op: &Op,
    inputs: &[Snapshot],
    actual: &[Array],
    expected: Vec<Array>,
) -> Option<(Script, String)> {
    let fault_within = |bounds: &[Vec<Number>]| {
        let mut outputs = actual.iter().zip(&expected).zip(bounds);
        outputs.find_map(|((actual, expected), bounds)| {
            let tolerance = flush_tolerance(expected.dtype);
            let share = |position: usize, value| {
                let bound = bounds.get(position).map_or(0.0, |bound| bound.float());
                tolerance.share(value, expected.get(position), bound)
            };
            compare(actual, expected, share).err()
        })
    };
    // Each test costs more than the one before, and few ops get to the last.
    fault_within(&vec![Vec::new(); expected.len()])?;
    if bounds::starts_rough(op) {
        fault_within(&expected.iter().map(bounds::rough).collect::<Vec<_>>())?;
    }
    let mut case = case_of(op, inputs, expected.len());
    let bounds = bounds::precise(op, &mut case, &expected);
    let message = format!("the result {}", fault_within(&bounds)?);
    Some((with_answers(case, expected, bounds), message))
}

/// A backend may flush a subnormal result to zero.
fn flush_tolerance(dtype: DType) -> Tolerance {
    match dtype {
        DType::F64 => Tolerance::new(0.0, f64::MIN_POSITIVE),
        _ => Tolerance::new(0.0, f32::MIN_POSITIVE.into()),
    }
}

fn case_of(op: &Op, inputs: &[Snapshot], outputs: usize) -> Script {
    let names = |letter, count| (0..count).map(|i| format!("{letter}{i}")).collect();
    let step = Step {
        op: "apply".into(),
        args: names('x', inputs.len()),
        out: names('y', outputs),
        attributes: Step::applying(op),
    };
    let mut case = Script::named(op.name());
    let inputs = inputs.iter().map(Snapshot::to_input);
    case.inputs = step.args.iter().cloned().zip(inputs).collect();
    case.outputs = step.out.clone();
    case.steps.push(step);
    case
}

fn with_answers(mut case: Script, expected: Vec<Array>, bounds: Vec<Vec<Number>>) -> Script {
    case.tolerance = expected.first().map(|first| flush_tolerance(first.dtype));
    let answers = expected
        .into_iter()
        .zip(bounds)
        .map(|(array, bounds)| CaseTensor {
            bounds,
            ..CaseTensor::contiguous(array)
        });
    case.expect = Some(case.outputs.iter().cloned().zip(answers).collect());
    case
}
