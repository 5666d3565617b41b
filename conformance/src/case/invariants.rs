//! What must hold for every case, whatever its op: inputs stay unchanged, a second run gives the
//! same result, so does one that lets the backend overwrite its operands, and nothing is written
//! outside the outputs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tensorjack::backend::{Buffer, Operand};
use tensorjack::intercept::{Call, Interceptor};
use tensorjack::op::{Op, Primitive};
use tensorjack::{Device, Layout, Result, Spec, Tensor};

use super::guards::Guards;
use super::run::{Gradients, attempt};
use super::wrapper::{Hook, Launch, wrap};
use super::{CaseTensor, Script};
use crate::Tolerance;
use crate::array::Array;

/// How a backend ran an op.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    Native,
    Decomposed,
}

/// Checks the invariants after a first run, on `buffers`, that gave `outputs`.
pub(crate) fn check(
    case: &Script,
    device: &Device,
    buffers: &[Tensor],
    outputs: &[Array],
    gradients: Option<&dyn Gradients>,
) -> Result<Option<Route>, String> {
    let same = |context: &str, run: &dyn Fn() -> Result<Vec<Array>>| {
        let again = attempt(run).map_err(|stop| format!("{context}, {stop}"))?;
        case.outputs
            .iter()
            .zip(again.iter().zip(outputs))
            .try_for_each(|(name, (again, first))| {
                let difference = Tolerance::default().compare(again, first);
                difference
                    .map(drop)
                    .map_err(|fault| format!("{context}, {name} {fault}"))
            })
    };
    let all_unchanged = |buffers: &[Tensor]| {
        case.inputs
            .iter()
            .zip(buffers)
            .try_for_each(|((name, input), buffer)| unchanged(name, input, buffer))
    };
    all_unchanged(buffers)?;

    let watcher = Arc::new(Watcher::default());
    // A backend may treat uploads as read-only, so this run gets buffers that it made itself.
    let own = |buffer| Ok(copy(buffer)?.with_interceptor(watcher.clone()));
    let owned = attempt(|| buffers.iter().map(own).collect::<Result<Vec<_>>>());
    let owned = owned.map_err(|stop| format!("copying the inputs failed: {stop}"))?;
    same("on a second run", &|| {
        case.run(&owned, &device.with_interceptor(watcher.clone()), gradients)
    })?;
    all_unchanged(&owned)?;
    let route = watcher.route();

    let has_dense_input = case.inputs.values().any(|input| input.view.is_none());
    let is_one_kernel = route == Some(Route::Native) && case.steps.len() == 1;
    let run_on = |device: &Device| case.run(&case.upload(device)?, device, gradients);
    if is_one_kernel && has_dense_input {
        let donor = wrap(device, Arc::new(Donor));
        same("with operands free for reuse", &|| run_on(&donor))?;
    }
    // The primitives that take no operand are reached only through decompositions.
    if is_one_kernel || case.inputs.is_empty() {
        let guards = Arc::new(Guards::default());
        let guarded = wrap(device, guards.clone());
        same("in memory that held other values", &|| run_on(&guarded))?;
        match attempt(|| guards.damage(&**device.backend())) {
            Ok(damage) => damage.map_or(Ok(()), Err)?,
            Err(stop) => return Err(format!("reading a guard failed: {stop}")),
        }
    }
    Ok(route)
}

/// Checks that the whole buffer of an input holds what was put in it.
pub(crate) fn unchanged(name: &str, input: &CaseTensor, buffer: &Tensor) -> Result<(), String> {
    let after = attempt(|| buffer.to_bytes())
        .map_err(|stop| format!("reading input {name} back failed: {stop}"))?;
    let failed = |error| format!("checking input {name} failed: {error}");
    let before = input.buffer().map_err(failed)?;
    if after == *before {
        return Ok(());
    }
    // A NaN's payload may change.
    let [after, before] =
        [&after[..], &before].map(|it| Array::try_from_bytes(buffer.dtype(), buffer.shape(), it));
    let difference =
        Tolerance::default().compare(&after.map_err(failed)?, &before.map_err(failed)?);
    difference
        .map(drop)
        .map_err(|fault| format!("input {name} changed: its buffer {fault}"))
}

/// A dense copy, in memory that the backend allocated.
pub(crate) fn copy(x: &Tensor) -> Result<Tensor> {
    let copy = Tensor::apply(&Primitive::Copy.into(), &[x], x.device())?.remove(0);
    // Until it is read, a lazy backend would compute the copy anew inside each op that uses it.
    copy.to_bytes()?;
    Ok(copy)
}

/// Notes how the backend runs the ops that it is offered.
#[derive(Default)]
pub(crate) struct Watcher {
    took: AtomicBool,
    declined: AtomicBool,
}

impl Watcher {
    /// `None` if no op needed the backend, as views and ops on empty tensors do not.
    pub fn route(&self) -> Option<Route> {
        let native = self.took.load(Relaxed).then_some(Route::Native);
        if self.declined.load(Relaxed) {
            Some(Route::Decomposed)
        } else {
            native
        }
    }
}

impl Interceptor for Watcher {
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
        let mut sizes = call
            .inputs()
            .iter()
            .map(Tensor::numel)
            .chain(call.outputs().iter().map(Spec::numel));
        if !matches!(call.op(), Op::View(_)) && sizes.all(|size| size > 0) {
            if call.is_declined() {
                &self.declined
            } else {
                &self.took
            }
            .store(true, Relaxed);
        }
        call.run()
    }
}

/// Hands a backend its dense operands in buffers that nothing else holds.
struct Donor;

impl Hook for Donor {
    fn launch(&self, launch: &Launch<'_>, inputs: &mut [Operand]) -> Result<Vec<Buffer>> {
        let backend = launch.backend;
        let unshare = |input: &Operand| {
            if !input.layout().is_dense() {
                return Ok(input.clone());
            }
            let spec = [Spec::new(input.shape(), input.dtype())];
            let mut copies =
                backend.run_primitive(&Primitive::Copy, &mut [input.clone()], &spec)?;
            let copy = Operand::new(
                copies.remove(0),
                Layout::dense(input.shape()),
                input.dtype(),
            );
            // Reading the copy makes a lazy backend give it memory.
            backend.download(&copy)?;
            Ok(copy)
        };
        launch.run(&mut inputs.iter().map(unshare).collect::<Result<Vec<_>>>()?)
    }
}
