//! Ops that only change the layout.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::Layout;
use crate::shape::Dims;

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
