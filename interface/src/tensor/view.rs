//! Views: new layouts over the same buffer.

use alloc::vec::Vec;
use core::ops::{Bound, RangeBounds};

use super::Tensor;
use crate::error::require;
use crate::op::ViewOp;
use crate::shape::resolve_dim;
use crate::{Dim, Result};

/// Views. They cost no copy and no launch.
impl Tensor {
    /// The same elements under another shape, in which one size may be -1.
    ///
    /// It copies only when strides cannot express the result.
    pub fn reshape<D: Dim>(&self, shape: impl AsRef<[D]>) -> Result<Self> {
        let asked = || shape.as_ref().iter().map(|size| size.signed());
        let known = asked()
            .filter(|&size| size != -1)
            .fold(1_usize, |count, size| count.saturating_mul(size as usize));
        let valid = asked().all(|size| size >= -1)
            && match asked().filter(|&size| size == -1).count() {
                0 => true,
                1 => known > 0 && self.numel().is_multiple_of(known),
                _ => false,
            };
        require!(
            valid,
            "reshape",
            "shape {:?} cannot become {:?}",
            self.shape(),
            asked().collect::<Vec<_>>()
        );
        let shape = asked().map(|size| {
            if size == -1 {
                self.numel() / known
            } else {
                size as usize
            }
        });
        self.run(
            ViewOp::Reshape {
                shape: shape.collect(),
            },
            &[],
        )
    }

    /// Merges the dims from `start` to `end`, both included.
    pub fn flatten(&self, start: impl Dim, end: impl Dim) -> Result<Self> {
        let rank = self.rank().max(1);
        let (start, end) = (
            resolve_dim("flatten", start, rank)?,
            resolve_dim("flatten", end, rank)?,
        );
        require!(start <= end, "flatten", "dim {start} comes after dim {end}");
        let sizes = if self.rank() == 0 { &[1] } else { self.shape() };
        let merged = [sizes[start..=end].iter().product()];
        self.reshape([&sizes[..start], &merged, &sizes[end + 1..]].concat())
    }

    /// Reorders the dims: dim `i` of the result is dim `dims[i]` of this tensor.
    pub fn permute<D: Dim>(&self, dims: impl AsRef<[D]>) -> Result<Self> {
        let dims = dims
            .as_ref()
            .iter()
            .map(|&dim| resolve_dim("permute", dim, self.rank()));
        self.run(
            ViewOp::Permute {
                dims: dims.collect::<Result<_>>()?,
            },
            &[],
        )
    }

    /// Swaps two dims.
    pub fn transpose(&self, dim0: impl Dim, dim1: impl Dim) -> Result<Self> {
        let rank = self.rank().max(1);
        let mut dims: Vec<_> = (0..rank).collect();
        dims.swap(
            resolve_dim("transpose", dim0, rank)?,
            resolve_dim("transpose", dim1, rank)?,
        );
        dims.truncate(self.rank());
        self.run(ViewOp::Permute { dims }, &[])
    }

    /// Removes `dim` if its size is 1.
    pub fn squeeze(&self, dim: impl Dim) -> Result<Self> {
        let dim = resolve_dim("squeeze", dim, self.rank().max(1))?;
        let mut shape = self.shape().to_vec();
        if shape.get(dim) == Some(&1) {
            shape.remove(dim);
        }
        self.reshape(shape)
    }

    /// Inserts a dim of size 1, which becomes `dim`.
    pub fn unsqueeze(&self, dim: impl Dim) -> Result<Self> {
        let mut shape = self.shape().to_vec();
        shape.insert(resolve_dim("unsqueeze", dim, self.rank() + 1)?, 1);
        self.reshape(shape)
            .map_err(|error| error.within("unsqueeze"))
    }

    /// Broadcasts to `shape`, in which -1 keeps a size as it is.
    pub fn expand<D: Dim>(&self, shape: impl AsRef<[D]>) -> Result<Self> {
        let asked = shape.as_ref();
        let sizes = asked
            .iter()
            .enumerate()
            .map(|(dim, size)| match size.signed() {
                -1 if dim + self.rank() >= asked.len() => {
                    Ok(self.shape()[dim + self.rank() - asked.len()])
                }
                size => {
                    require!(
                        size >= 0,
                        "expand",
                        "size {size} is not valid for dim {dim}"
                    );
                    Ok(size as usize)
                }
            });
        self.run(
            ViewOp::Expand {
                shape: sizes.collect::<Result<_>>()?,
            },
            &[],
        )
    }

    /// `length` positions along `dim`, from `start`.
    pub fn narrow(&self, dim: impl Dim, start: impl Dim, length: usize) -> Result<Self> {
        let (dim, start) = self.resolve_start("narrow", dim, start)?;
        self.run(
            ViewOp::Slice {
                dim,
                start,
                length,
                step: 1,
            },
            &[],
        )
        .map_err(|error| error.within("narrow"))
    }

    /// The slice at `index` along `dim`, without that dim.
    pub fn select(&self, dim: impl Dim, index: impl Dim) -> Result<Self> {
        let dim = resolve_dim("select", dim, self.rank())?;
        let slice = self
            .narrow(dim, index, 1)
            .map_err(|error| error.within("select"))?;
        slice.squeeze(dim)
    }

    /// Consecutive parts of `dim`, of `sizes`, which must add up to its size.
    #[doc(alias = "chunk")]
    #[doc(alias = "split_with_sizes")]
    pub fn split(&self, sizes: impl AsRef<[usize]>, dim: impl Dim) -> Result<Vec<Self>> {
        let (sizes, dim) = (sizes.as_ref(), resolve_dim("split", dim, self.rank())?);
        let total = sizes
            .iter()
            .try_fold(0_usize, |total, &size| total.checked_add(size));
        let whole = self.shape()[dim];
        require!(
            total == Some(whole),
            "split",
            "sizes {sizes:?} do not add up to dim {dim} of size {whole}"
        );
        let mut end = 0;
        let part = |&size: &usize| {
            end += size;
            self.narrow(dim, end - size, size)
        };
        sizes.iter().map(part).collect()
    }

    /// Every `step`-th position of `range` along `dim`, as Python's `x[start:end:step]`.
    ///
    /// Negative bounds count from the end, and bounds past an end are moved to it.
    pub fn slice(&self, dim: impl Dim, range: impl RangeBounds<i64>, step: usize) -> Result<Self> {
        let dim = resolve_dim("slice", dim, self.rank())?;
        require!(step > 0, "slice", "the step must be positive, got 0");
        let size = self.shape()[dim] as i64;
        let position = |bound: i64, shift: i64| {
            let from_start = if bound < 0 { bound + size } else { bound };
            from_start.saturating_add(shift).clamp(0, size) as usize
        };
        let start = match range.start_bound() {
            Bound::Included(&start) => position(start, 0),
            Bound::Excluded(&start) => position(start, 1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => position(end, 1),
            Bound::Excluded(&end) => position(end, 0),
            Bound::Unbounded => size as usize,
        };
        self.run(
            ViewOp::Slice {
                dim,
                start,
                length: end.saturating_sub(start).div_ceil(step),
                step,
            },
            &[],
        )
    }

    /// Windows of `size` along `dim`, `step` apart. A new last dim runs through each window.
    pub fn unfold(&self, dim: impl Dim, size: usize, step: usize) -> Result<Self> {
        self.run(
            ViewOp::Unfold {
                dim: resolve_dim("unfold", dim, self.rank())?,
                size,
                step,
            },
            &[],
        )
    }

    /// Any layout over this tensor's elements in row-major order, within their number.
    ///
    /// It copies first unless the tensor is contiguous.
    pub fn as_strided(
        &self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
        offset: usize,
    ) -> Result<Self> {
        self.run(
            ViewOp::Strided {
                shape: shape.as_ref().into(),
                strides: strides.as_ref().into(),
                offset,
            },
            &[],
        )
    }

    /// The same tensor, which no gradient flows through.
    pub fn detach(&self) -> Result<Self> {
        self.run(ViewOp::Detach, &[])
    }

    /// Resolves a dim, and a position along it that may count from the end.
    pub(crate) fn resolve_start(
        &self,
        op: &str,
        dim: impl Dim,
        start: impl Dim,
    ) -> Result<(usize, usize)> {
        let dim = resolve_dim(op, dim, self.rank())?;
        let (start, size) = (start.signed(), self.shape()[dim] as i64);
        require!(
            (-size..=size).contains(&start),
            op,
            "position {start} is outside dim {dim} of size {size}"
        );
        Ok((dim, if start < 0 { start + size } else { start } as usize))
    }

    /// Runs `op` along a resolved dim. A rank-0 tensor counts as having one dim of size 1.
    pub(crate) fn along(
        &self,
        name: &str,
        dim: impl Dim,
        op: impl FnOnce(&Self, usize) -> Result<Self>,
    ) -> Result<Self> {
        let dim = resolve_dim(name, dim, self.rank().max(1))?;
        if self.rank() == 0 {
            op(&self.unsqueeze(0)?, 0)?.squeeze(0)
        } else {
            op(self, dim)
        }
    }

    /// Resolves dims and puts them in order. A rank-0 tensor takes dim 0 and has nothing there.
    pub(crate) fn resolve_dims<D: Dim>(&self, op: &str, dims: &[D]) -> Result<Vec<usize>> {
        let dims = dims
            .iter()
            .map(|&dim| resolve_dim(op, dim, self.rank().max(1)));
        let mut dims = dims.collect::<Result<Vec<_>>>()?;
        dims.sort_unstable();
        dims.retain(|&dim| dim < self.rank());
        Ok(dims)
    }
}
