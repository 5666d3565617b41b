//! Ops that only change the layout.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::check::Check;
use crate::error::require;
use crate::shape::{Dims, broadcasts_to, checked_numel, with_size};
use crate::{Layout, Result, Spec};

/// A new layout over the buffer of the one operand.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ViewOp {
    /// The same elements in row-major order. Copies when strides cannot express it.
    Reshape { shape: Vec<usize> },
    /// Dim `i` of the result is dim `dims[i]` of the operand.
    Permute { dims: Vec<usize> },
    /// Broadcasts to `shape`.
    Expand { shape: Vec<usize> },
    /// `length` positions along `dim`, `step` apart, from `start`.
    Slice {
        dim: usize,
        start: usize,
        length: usize,
        step: usize,
    },
    /// Windows of `size` along `dim`, `step` apart. A new last dim runs through each window.
    Unfold {
        dim: usize,
        size: usize,
        step: usize,
    },
    /// Any layout over the operand's elements in row-major order. Copies unless it is contiguous.
    Strided {
        shape: Vec<usize>,
        strides: Vec<usize>,
        offset: usize,
    },
    /// The same tensor, which no gradient flows through.
    Detach,
}

impl ViewOp {
    /// The layout of the result, whose shape is `shape`, or `None` if a dense copy must come first.
    pub(crate) fn layout(&self, from: &Layout, shape: &[usize]) -> Option<Layout> {
        let stepped = |dim: usize, step: usize| {
            let mut strides = Dims::from_slice(from.strides());
            // A step may be huge when only one position is taken.
            if shape[dim] > 1 {
                strides[dim] *= step;
            }
            strides
        };
        Some(match self {
            Self::Reshape { .. } => return from.reshaped(shape),
            Self::Permute { dims } => Layout::strided(
                dims.iter()
                    .map(|&dim| (from.shape()[dim], from.strides()[dim])),
                from.offset(),
            ),
            Self::Expand { .. } => from.expanded(shape),
            &Self::Slice {
                dim, start, step, ..
            } => {
                let offset = from.offset() + start * from.strides()[dim];
                Layout::new(Dims::from_slice(shape), stepped(dim, step), offset)
            }
            &Self::Unfold { dim, step, .. } => {
                let mut strides = stepped(dim, step);
                strides.push(from.strides()[dim]);
                Layout::new(Dims::from_slice(shape), strides, from.offset())
            }
            Self::Strided {
                strides, offset, ..
            } if from.is_contiguous() => {
                let dims = shape
                    .iter()
                    .zip(strides)
                    .map(|(&size, &stride)| (size, if size > 1 { stride } else { 0 }));
                Layout::strided(dims, from.offset() + offset)
            }
            Self::Strided { .. } => return None,
            Self::Detach => from.clone(),
        })
    }
}

pub(super) fn name(op: &ViewOp) -> &'static str {
    match op {
        ViewOp::Reshape { .. } => "reshape",
        ViewOp::Permute { .. } => "permute",
        ViewOp::Expand { .. } => "expand",
        ViewOp::Slice { .. } => "slice",
        ViewOp::Unfold { .. } => "unfold",
        ViewOp::Strided { .. } => "as_strided",
        ViewOp::Detach => "detach",
    }
}

pub(super) fn infer(view: &ViewOp, check: Check<'_>) -> Result<Spec> {
    let (op, [x]) = (check.op, check.operands()?);
    let from = x.shape();
    let shape = match view {
        ViewOp::Reshape { shape } => {
            require!(
                checked_numel(op, shape)? == x.numel(),
                op,
                "shape {from:?} cannot become {shape:?}"
            );
            Dims::from_slice(shape)
        }
        ViewOp::Permute { dims } => {
            let complete = dims.len() == x.rank() && (0..x.rank()).all(|dim| dims.contains(&dim));
            require!(
                complete,
                op,
                "{dims:?} is not an order of the dims of shape {from:?}"
            );
            dims.iter().map(|&dim| from[dim]).collect()
        }
        ViewOp::Expand { shape } => {
            require!(
                broadcasts_to(from, shape),
                op,
                "shape {from:?} does not broadcast to {shape:?}"
            );
            Dims::from_slice(shape)
        }
        &ViewOp::Slice {
            dim,
            start,
            length,
            step,
        } => {
            let size = check.size(x, dim)?;
            require!(step > 0, op, "the step must be positive, got 0");
            let span = length
                .checked_sub(1)
                .map_or(0, |gaps| gaps.saturating_mul(step).saturating_add(1));
            let fits = start.saturating_add(span) <= size;
            require!(
                fits,
                op,
                "{length} positions from {start} do not fit in dim {dim} of size {size}"
            );
            with_size(from, dim, length)
        }
        &ViewOp::Unfold {
            dim,
            size: window,
            step,
        } => {
            let size = check.size(x, dim)?;
            require!(step > 0, op, "the step must be positive, got 0");
            require!(
                window <= size,
                op,
                "a window of {window} does not fit in dim {dim} of size {size}"
            );
            let mut shape = with_size(from, dim, (size - window) / step + 1);
            shape.push(window);
            shape
        }
        ViewOp::Strided {
            shape,
            strides,
            offset,
        } => {
            require!(
                shape.len() == strides.len(),
                op,
                "shape {shape:?} and strides {strides:?} differ in rank"
            );
            let end =
                Layout::strided(shape.iter().copied().zip(strides.iter().copied()), *offset).end();
            require!(
                end <= x.numel(),
                op,
                "the view needs {end} elements, and the tensor has {}",
                x.numel()
            );
            Dims::from_slice(shape)
        }
        ViewOp::Detach => Dims::from_slice(from),
    };
    Ok(Spec::new(shape, x.dtype()))
}
