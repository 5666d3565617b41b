//! Checking a custom op's kernel against its portable version.

use std::sync::Arc;

use tensorjack::op::{CustomCall, CustomOp, Op};
use tensorjack::{CoreError, Result, Tensor};

use crate::array::Array;
use crate::case::CaseTensor;
use crate::case::invariants::{Route, Watcher, copy, unchanged};
use crate::case::run::{attempt, read, upload, view};
use crate::suite::Layout;
use crate::{Error, Tolerance};

/// Checks that the kernel of `op` agrees with its portable version, and leaves its inputs alone.
///
/// Both run on the device of `inputs`, whose values are tried contiguous, transposed, at an offset,
/// stepped and broadcast. It is an error if no kernel takes the contiguous inputs, since the
/// portable version would then be compared with itself.
pub fn check_custom_op(
    op: impl CustomOp,
    inputs: &[&Tensor],
    tolerance: Tolerance,
) -> Result<(), Error> {
    tolerance.validate().map_err(CoreError::invalid_config)?;
    let op: Arc<dyn CustomOp> = Arc::new(op);
    let failed = |message| Error::Failed {
        message: format!("{}: {message}", op.name()),
    };
    let device = inputs
        .first()
        .ok_or_else(|| failed("expected at least one input".into()))?
        .device()
        .without_interceptors();
    let arrays: Vec<_> = inputs
        .iter()
        .map(|input| read(input))
        .collect::<Result<_>>()?;
    let call = Op::Custom(CustomCall::new(op.clone()));

    for layout in Layout::UNIFORM {
        let failed = |message| {
            failed(format!(
                "with {} inputs on {device}, {message}",
                layout.name()
            ))
        };
        let inputs: Vec<CaseTensor> = arrays
            .iter()
            .enumerate()
            .map(|(place, array)| layout.apply(array.clone(), place))
            .collect();
        let buffers: Vec<_> = inputs
            .iter()
            .map(|input| copy(&upload(input, &device)?))
            .collect::<Result<_>>()?;
        let views: Vec<_> = inputs
            .iter()
            .zip(&buffers)
            .map(|(input, buffer)| view(input, buffer))
            .collect::<Result<_>>()?;
        let read_all =
            |results: Vec<Tensor>| results.iter().map(read).collect::<Result<Vec<Array>>>();

        let expected = read_all(op.portable(&views)?)?;
        let watcher = Arc::new(Watcher::default());
        let watched = device.with_interceptor(watcher.clone());
        let actual = attempt(|| {
            read_all(Tensor::apply(
                &call,
                &views.iter().collect::<Vec<_>>(),
                &watched,
            )?)
        });
        let actual = actual.map_err(|stop| failed(stop.to_string()))?;
        if layout == Layout::Contiguous && watcher.route() != Some(Route::Native) {
            return Err(failed(
                "no kernel runs, so there is nothing to check".into(),
            ));
        }
        if actual.len() != expected.len() {
            return Err(failed(format!(
                "the kernel gives {} results, and the portable version {}",
                actual.len(),
                expected.len()
            )));
        }
        for (place, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            tolerance
                .compare(actual, expected)
                .map_err(|fault| failed(format!("result {place} {fault}")))?;
        }
        for (place, (input, buffer)) in inputs.iter().zip(&buffers).enumerate() {
            unchanged(&place.to_string(), input, buffer).map_err(failed)?;
        }
    }
    Ok(())
}
