//! Making sense of a call's arguments.

use std::fmt::Debug;

use crate::array::Array;

pub(super) fn unknown(call: &dyn Debug, args: &[&Array]) -> String {
    format!(
        "the oracle does not know {call:?} with {} arguments",
        args.len()
    )
}

/// Resolves a dim or a position that may count from the end.
pub(super) fn axis(dim: isize, rank: usize) -> usize {
    (if dim < 0 { dim + rank as isize } else { dim }) as usize
}

pub(super) fn broadcast_shape(a: &[usize], b: &[usize]) -> Vec<usize> {
    let size = |shape: &[usize], back: usize| shape.iter().rev().nth(back).copied().unwrap_or(1);
    let joint = |back| {
        if size(a, back) == 1 {
            size(b, back)
        } else {
            size(a, back)
        }
    };
    (0..a.len().max(b.len())).rev().map(joint).collect()
}
