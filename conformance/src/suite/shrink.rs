//! Making a failing case as small and plain as it can be while it still fails.

use std::collections::BTreeSet;

use tensorjack::Device;

use super::judge::{Fault, FaultKind, judge};
use crate::array::Array;
use crate::case::{CaseTensor, Script};
use crate::number::Number;
use crate::oracle;

/// The work allowed for one failure, in elements tried.
const BUDGET: usize = 8_000_000;
/// What a trial costs however small it is.
const TRIAL_COST: usize = 10_000;

#[derive(Clone, Copy)]
enum Change {
    /// Ends the case at this step.
    EndAt(usize),
    /// Gives the input at this place a buffer of its own.
    Compact(usize),
    /// Keeps `length` positions from `start` of every dim of `size`, or of one input's one dim.
    /// Dims of one size are cut together since an op may need them to agree.
    Cut {
        size: usize,
        only: Option<(usize, usize)>,
        start: usize,
        length: usize,
    },
    /// Rounds the floats of the input at this place to whole numbers.
    Round(usize),
}

pub(super) fn shrink(mut case: Script, mut fault: Fault, device: &Device) -> (Script, Fault) {
    let mut spent = 0;
    'smaller: while fault.kind != FaultKind::Refusal {
        for change in changes(&case) {
            let Some(candidate) = changed(&case, change) else {
                continue;
            };
            spent += TRIAL_COST + fault.elements;
            if spent > BUDGET {
                break 'smaller;
            }
            // After a cut, shapes that do not agree fail in another way, and the oracle refuses
            // indices that no longer fit.
            let is_same =
                |again: &Fault| again.kind == fault.kind && oracle::evaluate(&candidate).is_ok();
            if let Some(again) = judge(&candidate, device).err().filter(is_same) {
                (case, fault) = (candidate, again);
                continue 'smaller;
            }
        }
        break;
    }
    (case, fault)
}

/// What to try, the greatest gain first.
fn changes(case: &Script) -> Vec<Change> {
    let mut changes: Vec<_> = (0..case.steps.len() - 1).map(Change::EndAt).collect();
    let shapes = case
        .inputs
        .values()
        .map(|input| &input.array.shape)
        .enumerate();
    let dims = shapes.flat_map(|(place, shape)| {
        shape
            .iter()
            .enumerate()
            .map(move |(dim, &size)| (size, (place, dim)))
    });
    let sizes: BTreeSet<_> = dims.clone().map(|(size, _)| size).collect();
    let together = sizes.into_iter().rev().map(|size| (size, None));
    let targets: Vec<_> = together
        .chain(dims.map(|(size, dim)| (size, Some(dim))))
        .filter(|target| target.0 > 1)
        .collect();
    for divisor in [2, 8, usize::MAX] {
        for &(size, only) in &targets {
            let dropped = (size / divisor).max(1);
            changes.extend([0, dropped].map(|start| Change::Cut {
                size,
                only,
                start,
                length: size - dropped,
            }));
        }
    }
    changes.extend(
        (0..case.inputs.len()).flat_map(|place| [Change::Compact(place), Change::Round(place)]),
    );
    changes
}

/// `None` if the change would change nothing.
fn changed(case: &Script, change: Change) -> Option<Script> {
    let mut case = case.clone();
    match change {
        Change::EndAt(step) => {
            case.steps.truncate(step + 1);
            case.outputs = case.steps[step].out.clone();
        }
        Change::Compact(place) => drop(case.inputs.values_mut().nth(place)?.view.take()?),
        Change::Cut {
            size,
            only,
            start,
            length,
        } => {
            for (place, input) in case.inputs.values_mut().enumerate() {
                for dim in 0..input.array.rank() {
                    if input.array.shape[dim] == size
                        && only.is_none_or(|only| only == (place, dim))
                    {
                        *input = cut(input, dim, start, length);
                    }
                }
            }
        }
        Change::Round(place) => {
            let array = &mut case.inputs.values_mut().nth(place)?.array;
            array
                .iter()
                .find(|value| value.float().fract().abs() > 0.0)?;
            *array = Array::new(
                array.dtype,
                &array.shape,
                array
                    .iter()
                    .map(|value| Number::Float(value.float().round())),
            );
        }
    }
    Some(case)
}

/// A strided input keeps its strides, and so whatever they provoke.
fn cut(input: &CaseTensor, dim: usize, start: usize, length: usize) -> CaseTensor {
    let array = input.array.take(dim, start, length, 1);
    match &input.view {
        Some(view) => CaseTensor::strided(array, view.strides().to_vec(), view.offset()),
        None => CaseTensor::contiguous(array),
    }
}
