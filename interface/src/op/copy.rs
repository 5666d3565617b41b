//! Ops that convert or rearrange elements into a new buffer.
#![allow(missing_docs, reason = "each variant documents its fields")]

use alloc::vec::Vec;
use core::borrow::Borrow;

use serde::{Deserialize, Serialize};

use super::broadcast::Broadcast;
use super::check::{Check, Takes};
use super::primitive::Primitive;
use crate::backend::Operand;
use crate::error::require;
use crate::shape::{Dims, resolve_dim, with_size};
use crate::{DType, Device, Dim, Result, Scalar, Spec, Tensor};

/// Ops that rearrange elements of any dtype.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CopyOp {
    /// `(x)`: reverses `dims`, which are ascending.
    Flip { dims: Vec<usize> },
    /// `(x)`: tiles, with a count for each dim.
    Repeat { repeats: Vec<usize> },
    /// `(xs...)`
    Cat { dim: usize },
    /// `(x)`: adds `[before, after]` elements of `value` to each dim.
    Pad {
        pads: Vec<[usize; 2]>,
        value: Scalar,
    },
    /// `(x)`: zeroes what lies above `diagonal` in the last two dims.
    Tril { diagonal: i64 },
    /// `(x)`: zeroes what lies below `diagonal` in the last two dims.
    Triu { diagonal: i64 },
}

pub(super) fn name(op: &CopyOp) -> &'static str {
    match op {
        CopyOp::Flip { .. } => "flip",
        CopyOp::Repeat { .. } => "repeat",
        CopyOp::Cat { .. } => "cat",
        CopyOp::Pad { .. } => "pad",
        CopyOp::Tril { .. } => "tril",
        CopyOp::Triu { .. } => "triu",
    }
}

pub(super) fn infer(copy: &CopyOp, check: Check<'_>) -> Result<Spec> {
    let op = check.op;
    require!(!check.inputs.is_empty(), op, "expected at least one tensor");
    let x = &check.inputs[0];
    if !matches!(copy, CopyOp::Cat { .. }) {
        check.operands::<1>()?;
    }
    let shape: Dims = match copy {
        CopyOp::Flip { dims } => {
            check.ascending_dims(x, dims)?;
            Dims::from_slice(x.shape())
        }
        CopyOp::Repeat { repeats } => {
            require!(
                repeats.len() == x.rank(),
                op,
                "{repeats:?} is not one count for each dim of {:?}",
                x.shape()
            );
            x.shape()
                .iter()
                .zip(repeats)
                .map(|(size, &count)| size.saturating_mul(count))
                .collect()
        }
        &CopyOp::Cat { dim } => {
            check.same_dtype(x, check.inputs, Takes::Any)?;
            check.size(x, dim)?;
            let mut total = 0_usize;
            for shape in check.inputs.iter().map(Operand::shape) {
                let agree =
                    shape.len() == x.rank() && *with_size(x.shape(), dim, shape[dim]) == *shape;
                require!(
                    agree,
                    op,
                    "shapes {:?} and {shape:?} differ outside dim {dim}",
                    x.shape()
                );
                total = total.saturating_add(shape[dim]);
            }
            with_size(x.shape(), dim, total)
        }
        CopyOp::Pad { pads, value } => {
            require!(
                pads.len() == x.rank(),
                op,
                "{pads:?} is not one pair for each dim of {:?}",
                x.shape()
            );
            value.check_fits(op, x.dtype())?;
            let padded = |(size, [before, after]): (&usize, &[usize; 2])| {
                size.saturating_add(*before).saturating_add(*after)
            };
            x.shape().iter().zip(pads).map(padded).collect()
        }
        CopyOp::Tril { .. } | CopyOp::Triu { .. } => {
            require!(
                x.rank() >= 2,
                op,
                "expected at least two dims, got shape {:?}",
                x.shape()
            );
            Dims::from_slice(x.shape())
        }
    };
    Ok(Spec::new(shape, x.dtype()))
}

pub(super) fn broadcast(op: &CopyOp, _call: &mut Broadcast<'_>) {
    match op {
        CopyOp::Flip { .. }
        | CopyOp::Repeat { .. }
        | CopyOp::Cat { .. }
        | CopyOp::Pad { .. }
        | CopyOp::Tril { .. }
        | CopyOp::Triu { .. } => {}
    }
}

pub(super) fn decompose(op: &CopyOp, inputs: &[Tensor], output: &Spec) -> Result<Tensor> {
    let x = &inputs[0];
    let device = x.device();
    match op {
        CopyOp::Flip { dims } => {
            dims.iter()
                .filter(|&&dim| x.shape()[dim] > 1)
                .try_fold(x.clone(), |x, &dim| {
                    let backwards = Tensor::arange(x.shape()[dim] - 1, -1, -1, DType::U32, device)?;
                    x.index_select(dim, &backwards)
                })
        }
        CopyOp::Repeat { repeats } => {
            let mut tiled = x.clone();
            for (dim, &count) in repeats
                .iter()
                .enumerate()
                .rev()
                .filter(|&(_, &count)| count != 1)
            {
                let shape = tiled.shape();
                let (outer, inner) = (shape[..dim].iter().product(), shape[dim..].iter().product());
                let copies = tiled
                    .reshape([outer, 1, inner])?
                    .expand([outer, count, inner])?;
                tiled = copies.reshape(with_size(shape, dim, shape[dim] * count))?;
            }
            Ok(tiled)
        }
        &CopyOp::Cat { dim } => {
            let mut joined = Tensor::zeros(output.shape(), output.dtype(), device)?;
            let mut start = 0;
            for part in inputs {
                joined.slice_assign(part, dim, start)?;
                start += part.shape()[dim];
            }
            Ok(joined)
        }
        CopyOp::Pad { pads, value } => {
            let mut padded = x.clone();
            for (dim, &[before, _]) in pads.iter().enumerate().filter(|&(_, pair)| *pair != [0, 0])
            {
                let shape = with_size(padded.shape(), dim, output.shape()[dim]);
                let mut wider = Tensor::full(shape, *value, x.dtype(), device)?;
                wider.slice_assign(&padded, dim, before)?;
                padded = wider;
            }
            Ok(padded)
        }
        &CopyOp::Tril { diagonal } | &CopyOp::Triu { diagonal } => {
            let [columns, rows] = aligned_positions(x.size(-2)?, x.size(-1)?, diagonal, device)?;
            let outside = if matches!(op, CopyOp::Tril { .. }) {
                columns.gt(&rows)
            } else {
                columns.lt(&rows)
            };
            x.masked_fill(&outside?, 0)
        }
    }
}

/// The positions of a matrix's columns and of its rows, shifted to be equal on `diagonal`.
pub(super) fn aligned_positions(
    rows: usize,
    columns: usize,
    diagonal: i64,
    device: &Device,
) -> Result<[Tensor; 2]> {
    let diagonal = diagonal.clamp(-(rows as i64), columns as i64);
    // Only one side is shifted, and upward, so that `u32` serves until a position outgrows it.
    let positions = |len: usize, shift: i64| (shift.max(0), shift.max(0) + len as i64);
    let ranges = [positions(columns, -diagonal), positions(rows, diagonal)];
    let dtype = match ranges.iter().all(|&(_, end)| end <= 1 << 32) {
        true => DType::U32,
        false => DType::I64,
    };
    let [columns, rows] = ranges.map(|(start, end)| Tensor::arange(start, end, 1, dtype, device));
    Ok([columns?, rows?.unsqueeze(1)?])
}

/// Copying.
impl Tensor {
    /// This tensor in row-major order. It copies only if it is not so already.
    pub fn contiguous(&self) -> Result<Self> {
        if self.layout().is_contiguous() {
            Ok(self.clone())
        } else {
            self.run(Primitive::Copy, &[])
        }
    }

    /// Converts to `dtype`. A float becomes an integer by truncating and saturating, with NaN as 0.
    #[doc(alias = "to_dtype")]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            Ok(self.clone())
        } else {
            self.run(Primitive::Cast { dtype }, &[])
        }
    }

    /// The same little-endian bytes as `dtype`. If the widths differ, the last dim scales.
    pub fn bitcast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            Ok(self.clone())
        } else {
            self.run(Primitive::Bitcast { dtype }, &[])
        }
    }

    /// Reverses the order along `dims`.
    pub fn flip<D: Dim>(&self, dims: impl AsRef<[D]>) -> Result<Self> {
        self.run(
            CopyOp::Flip {
                dims: self.resolve_dims("flip", dims.as_ref())?,
            },
            &[],
        )
    }

    /// Tiles the tensor. Counts beyond its rank add dims in front.
    pub fn repeat(&self, repeats: impl AsRef<[usize]>) -> Result<Self> {
        let repeats = repeats.as_ref();
        let mut shape = alloc::vec![1; repeats.len().saturating_sub(self.rank())];
        shape.extend(self.shape());
        let ranked = self
            .reshape(shape)
            .map_err(|error| error.within("repeat"))?;
        ranked.run(
            CopyOp::Repeat {
                repeats: repeats.into(),
            },
            &[],
        )
    }

    /// Joins tensors along an existing dim.
    pub fn cat(tensors: &[impl Borrow<Self>], dim: impl Dim) -> Result<Self> {
        let tensors: Vec<&Self> = tensors.iter().map(Borrow::borrow).collect();
        require!(!tensors.is_empty(), "cat", "expected at least one tensor");
        tensors[0].run(
            CopyOp::Cat {
                dim: resolve_dim("cat", dim, tensors[0].rank())?,
            },
            &tensors[1..],
        )
    }

    /// Joins tensors of one shape along a new dim.
    pub fn stack(tensors: &[impl Borrow<Self>], dim: impl Dim) -> Result<Self> {
        let widened = tensors.iter().map(Borrow::borrow).map(|tensor| {
            let (first, shape) = (tensors[0].borrow().shape(), tensor.shape());
            require!(
                shape == first,
                "stack",
                "shapes {first:?} and {shape:?} differ"
            );
            tensor.unsqueeze(dim)
        });
        let stacked = widened
            .collect::<Result<Vec<_>>>()
            .and_then(|widened| Self::cat(&widened, dim));
        stacked.map_err(|error| error.within("stack"))
    }

    /// Adds `[before, after]` elements of `value` to each dim, first dim first. Negative counts crop.
    pub fn pad<D: Dim>(
        &self,
        pads: impl AsRef<[[D; 2]]>,
        value: impl Into<Scalar>,
    ) -> Result<Self> {
        let pads: Vec<_> = pads
            .as_ref()
            .iter()
            .map(|pair| pair.map(|count| count.signed()))
            .collect();
        require!(
            pads.len() == self.rank(),
            "pad",
            "{pads:?} is not one pair for each dim of {:?}",
            self.shape()
        );
        let mut cropped = self.clone();
        for (dim, (pair, &size)) in pads.iter().zip(self.shape()).enumerate() {
            let [before, after] = pair.map(|count| count.min(0).unsigned_abs() as usize);
            require!(
                before.saturating_add(after) <= size,
                "pad",
                "{pair:?} crops more than dim {dim} of size {size}"
            );
            if before + after > 0 {
                cropped = cropped.narrow(dim, before, size - before - after)?;
            }
        }
        let pads = pads
            .iter()
            .map(|pair| pair.map(|count| count.max(0) as usize))
            .collect();
        cropped.run(
            CopyOp::Pad {
                pads,
                value: value.into(),
            },
            &[],
        )
    }

    /// Zeroes what lies above `diagonal` in the last two dims. 0 is the main diagonal.
    pub fn tril(&self, diagonal: i64) -> Result<Self> {
        self.run(CopyOp::Tril { diagonal }, &[])
    }

    /// Zeroes what lies below `diagonal` in the last two dims. 0 is the main diagonal.
    pub fn triu(&self, diagonal: i64) -> Result<Self> {
        self.run(CopyOp::Triu { diagonal }, &[])
    }

    /// A copy with `source` in place of the slice from `start` along `dim`.
    pub fn slice_scatter(&self, source: &Self, dim: impl Dim, start: impl Dim) -> Result<Self> {
        let (dim, start) = self.resolve_start("slice_scatter", dim, start)?;
        self.run(Primitive::WriteSlice { dim, start }, &[source])
    }

    /// [`slice_scatter`](Self::slice_scatter) in place. It costs only the size of `source`, unless
    /// a clone or a view shares the buffer: then this handle gets a copy, and they are unchanged.
    pub fn slice_assign(&mut self, source: &Self, dim: impl Dim, start: impl Dim) -> Result<()> {
        let (dim, start) = self.resolve_start("slice_assign", dim, start)?;
        self.update(Primitive::WriteSlice { dim, start }, &[source])
            .map_err(|error| error.within("slice_assign"))
    }
}
