//! Ops that convert or rearrange elements into a new buffer.

use alloc::vec::Vec;
use core::borrow::Borrow;

use super::Tensor;
use crate::error::require;
use crate::op::{CopyOp, Primitive};
use crate::shape::resolve_dim;
use crate::{DType, Dim, Result, Scalar};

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
