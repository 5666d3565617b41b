//! Rules of views.

use super::Check;
use crate::error::require;
use crate::op::ViewOp;
use crate::shape::{Dims, broadcasts_to, checked_numel, with_size};
use crate::{Layout, Result, Spec};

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
