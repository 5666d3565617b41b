//! Rearrangements that are made of views and copies.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::Tensor;
use crate::error::require;
use crate::op::ScatterMode;
use crate::shape::{broadcast, resolve_dim, with_size};
use crate::{DType, Dim, Result};

/// Where the elements that [`Tensor::pad_with`] adds come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PadMode {
    /// The mirror image, without the edge itself.
    Reflect,
    /// The edge, over and over.
    Replicate,
    /// The other end.
    Circular,
}

/// Rearranging. These take any dtype.
impl Tensor {
    /// Shifts along each of `dims`, bringing round what falls off. With no dims, it shifts the
    /// flattened tensor.
    pub fn roll<D: Dim>(&self, shifts: impl AsRef<[i64]>, dims: impl AsRef<[D]>) -> Result<Self> {
        let (shifts, dims) = (shifts.as_ref(), dims.as_ref());
        if dims.is_empty() && shifts.len() == 1 {
            return self
                .reshape([self.numel()])?
                .roll(shifts, [0])?
                .reshape(self.shape());
        }
        let count = dims.len();
        require!(
            shifts.len() == count,
            "roll",
            "{shifts:?} is not one shift for each of {count} dims"
        );
        shifts
            .iter()
            .zip(dims)
            .try_fold(self.clone(), |x, (&shift, &dim)| {
                x.along("roll", dim, |x, dim| {
                    let size = x.shape()[dim];
                    let tail = shift.rem_euclid(size.max(1) as i64) as usize;
                    let parts = [
                        x.narrow(dim, size - tail, tail)?,
                        x.narrow(dim, 0, size - tail)?,
                    ];
                    Self::cat(&parts, dim)
                })
            })
    }

    /// The elements whose position in `dim2` is that in `dim1` plus `offset`, along a new last dim
    /// in place of those two.
    pub fn diagonal(&self, offset: i64, dim1: impl Dim, dim2: impl Dim) -> Result<Self> {
        let (op, rank) = ("diagonal", self.rank());
        let (dim1, dim2) = (resolve_dim(op, dim1, rank)?, resolve_dim(op, dim2, rank)?);
        require!(dim1 != dim2, op, "both dims are {dim1}");
        let others = (0..rank).filter(|dim| ![dim1, dim2].contains(dim));
        let matrices = self.permute(others.chain([dim1, dim2]).collect::<Vec<_>>())?;
        let (rows, columns) = (self.shape()[dim1], self.shape()[dim2]);
        let row = offset.min(0).unsigned_abs().min(rows as u64) as usize;
        let column = (offset.max(0) as u64).min(columns as u64) as usize;
        matrices
            .flatten(-2, -1)?
            .slice(-1, (row * columns + column) as i64.., columns + 1)?
            .narrow(-1, 0, (rows - row).min(columns - column))
    }

    /// Gives each slice along `dim` `repeats` times in a row.
    pub fn repeat_interleave(&self, repeats: usize, dim: impl Dim) -> Result<Self> {
        let dim = resolve_dim("repeat_interleave", dim, self.rank())?;
        Self::composed("repeat_interleave", || {
            let single = self.unsqueeze(dim + 1)?;
            single
                .expand(with_size(single.shape(), dim + 1, repeats))?
                .flatten(dim, dim + 1)
        })
    }

    /// Turns `[..., channels * factor², height, width]` into `[..., channels, height * factor, width * factor]`.
    pub fn pixel_shuffle(&self, factor: usize) -> Result<Self> {
        let (shape, area) = (self.shape(), factor.saturating_mul(factor));
        let parts = shape.split_last_chunk();
        let fits =
            area > 0 && parts.is_some_and(|(_, [channels, _, _])| channels.is_multiple_of(area));
        require!(
            fits,
            "pixel_shuffle",
            "expected [..., channels, height, width] with a multiple of {factor}² channels, got {shape:?}"
        );
        let (batch, [channels, height, width]) = (
            &shape[..shape.len() - 3],
            [3, 2, 1].map(|back| shape[shape.len() - back]),
        );
        let planes = batch.iter().product::<usize>() * (channels / area);
        Self::composed("pixel_shuffle", || {
            self.reshape([planes, factor, factor, height, width])?
                .permute([0, 3, 1, 4, 2])?
                .reshape([batch, &[channels / area, height * factor, width * factor]].concat())
        })
    }

    /// Adds `[before, after]` of its own elements to each dim, first dim first.
    pub fn pad_with(&self, pads: impl AsRef<[[usize; 2]]>, mode: PadMode) -> Result<Self> {
        let (pads, shape) = (pads.as_ref(), self.shape());
        require!(
            pads.len() == shape.len(),
            "pad",
            "{pads:?} is not one pair for each dim of {shape:?}"
        );
        let mut padded = self.clone();
        for (dim, (&[before, after], &size)) in pads.iter().zip(shape).enumerate() {
            let most = match mode {
                _ if before == 0 && after == 0 => continue,
                PadMode::Replicate if size > 0 => usize::MAX,
                PadMode::Reflect => size.saturating_sub(1),
                PadMode::Replicate | PadMode::Circular => size,
            };
            require!(
                before.max(after) <= most,
                "pad",
                "dim {dim} of size {size} is too short for {mode:?} padding of {before} and {after}"
            );
            let x = &padded;
            let edge = |at: usize, count| {
                x.narrow(dim, at, 1)?
                    .expand(with_size(x.shape(), dim, count))
            };
            padded = Self::composed("pad", || {
                let [first, last] = match mode {
                    PadMode::Reflect => [(1, before), (size - 1 - after, after)]
                        .map(|(start, count)| x.narrow(dim, start, count)?.flip([dim])),
                    PadMode::Replicate => [edge(0, before), edge(size - 1, after)],
                    PadMode::Circular => [
                        x.narrow(dim, size - before, before),
                        x.narrow(dim, 0, after),
                    ],
                };
                Self::cat(&[&first?, x, &last?], dim)
            })?;
        }
        Ok(padded)
    }

    /// For each of these indices, a row of `classes` zeros with a 1 there.
    pub fn one_hot(&self, classes: usize, dtype: DType) -> Result<Self> {
        Self::composed("one_hot", || {
            let (index, device) = (self.unsqueeze(-1)?, self.device());
            let ones = Self::ones([], dtype, device)?.expand(index.shape())?;
            Self::zeros([self.shape(), &[classes]].concat(), dtype, device)?.scatter_with(
                "one_hot",
                ScatterMode::Replace,
                -1,
                &index,
                &ones,
            )
        })
    }
}

/// Ops whose result's size depends on the data. They wait for the device.
impl Tensor {
    /// The `u32` index of each element that is not zero, in row-major order, as `[count, rank]`.
    /// Waits for the device.
    pub fn nonzero(&self) -> Result<Self> {
        Self::composed("nonzero", || {
            let mut rest = self.true_positions()?.unsqueeze(1)?;
            let mut columns = alloc::vec![rest.narrow(1, 0, 0)?];
            for &size in self.shape().iter().rev() {
                let size = size.clamp(1, u32::MAX as usize);
                columns.insert(0, rest.fmod(size)?);
                rest = rest.div(size)?;
            }
            Self::cat(&columns, 1)
        })
    }

    /// The elements where the bool `mask` is true, in row-major order. The two broadcast together.
    /// Waits for the device.
    pub fn masked_select(&self, mask: &Self) -> Result<Self> {
        let (op, dtype) = ("masked_select", mask.dtype());
        require!(
            dtype == DType::Bool,
            op,
            "the mask must be bool, got {dtype}"
        );
        let shape = broadcast(op, self.shape(), mask.shape())?;
        Self::composed(op, || {
            let positions = mask.expand(&shape)?.true_positions()?;
            self.expand(&shape)?
                .flatten(0, -1)?
                .index_select(0, &positions)
        })
    }

    fn true_positions(&self) -> Result<Self> {
        let (len, device) = (self.numel(), self.device());
        require!(
            u32::try_from(len).is_ok(),
            "",
            "{len} elements are more than u32 can count"
        );
        let flags = self
            .detach()?
            .cast(DType::Bool)?
            .reshape([len])?
            .cast(DType::U32)?;
        let count = flags.sum_all()?.item::<u32>()? as usize;
        // The others all go to place 0, which is cut off.
        let places = flags.cumsum(0)?.mul(&flags)?;
        Self::zeros([count + 1], DType::U32, device)?
            .scatter(0, &places, &Self::iota(len, device)?)?
            .narrow(0, 1, count)
    }
}
