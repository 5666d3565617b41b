//! Making a failing case as small and plain as it can be while it still fails.

use std::collections::BTreeSet;

use tensorjack::Layout;
use web_time::Instant;

use super::judge::{Fault, FaultKind, judge};
use super::probe::Probe;
use crate::array::Array;
use crate::case::{CaseTensor, Script};
use crate::number::Number;
use crate::oracle;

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
    /// Keeps one tile of every input.
    Untile,
    /// Shortens the dims that hold `.0` tiles to every `.1`, by a `divisor`th of what they can lose.
    Shorten {
        repeats: (usize, usize),
        divisor: usize,
    },
}

/// No trial starts after `end`.
pub(super) fn shrink(
    mut case: Script,
    mut fault: Fault,
    probe: &Probe,
    end: Instant,
) -> (Script, Fault) {
    'smaller: while fault.kind != FaultKind::Refusal {
        for change in changes(&case) {
            if Instant::now() > end {
                break 'smaller;
            }
            let Some(candidate) = changed(&case, change) else {
                continue;
            };
            // After a cut, shapes that do not agree fail in another way, and the oracle refuses
            // indices that no longer fit.
            let is_same =
                |again: &Fault| again.kind == fault.kind && oracle::evaluate(&candidate).is_ok();
            if let Some(again) = judge(&candidate, probe).err().filter(is_same) {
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
    if case.is_tiled() {
        let repeats: BTreeSet<_> = tiled_dims(case)
            .map(|(size, period)| ratio(size, period))
            .collect();
        let shortened = [2, 8, 64, 4096, usize::MAX]
            .into_iter()
            .flat_map(|divisor| {
                repeats
                    .iter()
                    .rev()
                    .map(move |&repeats| Change::Shorten { repeats, divisor })
            });
        return [Change::Untile].into_iter().chain(shortened).collect();
    }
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

/// The size and the period of each dim along which an input repeats.
fn tiled_dims(case: &Script) -> impl Iterator<Item = (usize, usize)> {
    let inputs = case.inputs.values();
    let dims = inputs.flat_map(|input| {
        input
            .shape()
            .iter()
            .copied()
            .zip(input.array.shape.iter().copied())
    });
    dims.filter(|(size, period)| size != period)
}

/// The fraction in its lowest terms.
fn ratio(size: usize, period: usize) -> (usize, usize) {
    let divides = |factor: &usize| size.is_multiple_of(*factor) && period.is_multiple_of(*factor);
    let common = (1..=period).rev().find(divides).unwrap_or(1);
    (size / common, period / common)
}

/// `None` if the change would change nothing.
fn changed(case: &Script, change: Change) -> Option<Script> {
    let mut case = case.clone();
    match change {
        Change::EndAt(step) => {
            case.steps.truncate(step + 1);
            case.outputs = case.steps[step].out.clone();
        }
        Change::Untile => {
            for input in case.inputs.values_mut().filter(|input| input.is_tiled()) {
                input.view = None;
            }
        }
        Change::Shorten { repeats, divisor } => {
            // Query heads must stay the same multiple of key heads, so all shrink in proportion.
            let alike = tiled_dims(&case).filter(|&(size, period)| ratio(size, period) == repeats);
            let (size, period) = alike.min()?;
            let kept = size - ((size - period) / divisor).max(1);
            for input in case.inputs.values_mut() {
                let Some(view) = &input.view else { continue };
                let dims = view
                    .dims()
                    .zip(&input.array.shape)
                    .map(
                        |((old, stride), &period)| match ratio(old, period) == repeats {
                            true => (old / size * kept, stride),
                            false => (old, stride),
                        },
                    );
                let shorter = Layout::strided(dims, view.offset());
                input.view = Some(match view.is_dense() {
                    true => Layout::dense(shorter.shape()),
                    false => shorter,
                });
            }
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
