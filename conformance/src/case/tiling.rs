//! Large tensors that repeat a small tile along some dims.
//!
//! Where an op treats the positions along a dim alike and apart, as it does the rows of a batch,
//! repeating the inputs along it repeats the result. So the oracle computes one tile, and every
//! element of the large result is still checked. Periods are odd, so that an address that wraps at
//! a power of two lands on another value.

use std::cmp::Reverse;

use tensorjack::{Layout, Result, Tensor};

use super::row_major_strides;
use crate::array::{Array, count, index_of};
use crate::compare::Worst;
use crate::number::Number;
use crate::oracle::Estimate;

/// A larger result is read in parts, to spare the host's memory.
const BYTES_AT_ONCE: usize = 1 << 28;

struct Dim {
    size: usize,
    stride: usize,
    period: usize,
    tile_stride: usize,
}

/// The dims along which `view` moves through its buffer, outermost first.
fn dims(tile: &[usize], view: &Layout) -> Vec<Dim> {
    let periods = tile.iter().copied().zip(row_major_strides(tile));
    let mut dims: Vec<_> = (view.dims().zip(periods))
        .map(|((size, stride), (period, tile_stride))| Dim {
            size,
            stride,
            period,
            tile_stride,
        })
        .filter(|dim| dim.size > 1 && (dim.stride > 0 || dim.period > 1))
        .collect();
    dims.sort_by_key(|dim| Reverse(dim.stride));
    dims
}

/// The elements of the buffer from the first that `dims` reach to the last.
fn extent(dims: &[Dim]) -> usize {
    1 + dims
        .iter()
        .map(|dim| (dim.size - 1) * dim.stride)
        .sum::<usize>()
}

/// Checks that [`fill`] can repeat a tile of this shape through `view`.
pub(super) fn validate(tile: &[usize], view: &Layout) -> Result<(), String> {
    let shape = view.shape();
    let fits = |(period, size): (&usize, &usize)| (1..=*size).contains(period);
    if tile.len() != shape.len() || !tile.iter().zip(shape).all(fits) {
        return Err(format!("the tile {tile:?} does not fit shape {shape:?}"));
    }
    let dims = dims(tile, view);
    match (0..dims.len()).all(|i| dims[i].stride >= extent(&dims[i + 1..])) {
        true => Ok(()),
        false => Err(format!(
            "a tile needs dims that nest, and strides {:?} interleave them",
            view.strides()
        )),
    }
}

/// Writes `tile`, repeated, to the places of `view` in `buffer`.
pub(super) fn fill(buffer: &mut [u8], tile: &Array, view: &Layout) {
    fn repeat(buffer: &mut [u8], tile: &[u8], dims: &[Dim], width: usize) {
        let Some((dim, inner)) = dims.split_first() else {
            return buffer[..width].copy_from_slice(&tile[..width]);
        };
        for i in 0..dim.period {
            let (to, from) = (i * dim.stride * width, i * dim.tile_stride * width);
            repeat(&mut buffer[to..], &tile[from..], inner, width);
        }
        let (mut done, end) = (dim.period * dim.stride * width, extent(dims) * width);
        while done < end {
            buffer.copy_within(..done.min(end - done), done);
            done *= 2;
        }
    }
    let width = tile.dtype.size();
    let start = &mut buffer[view.offset() * width..];
    repeat(start, &tile.to_bytes(), &dims(&tile.shape, view), width);
}

/// The position in a tile of a row-major position in `shape`.
pub(super) fn tile_position(mut position: usize, shape: &[usize], tile: &[usize]) -> usize {
    let (mut found, mut stride) = (0, 1);
    for (size, period) in shape.iter().zip(tile).rev() {
        found += position % size % period * stride;
        (position, stride) = (position / size, stride * period);
    }
    found
}

/// As [`compare`](crate::compare::compare), for a result that should repeat `expected`.
pub(crate) fn compare(actual: &Tensor, expected: &Estimate) -> Result<Result<f64, String>> {
    let (shape, tile) = (actual.shape(), &expected.exact.shape[..]);
    let (dtype, width) = (actual.dtype(), actual.dtype().size());
    // From the last repeated dim on, a stretch of the result repeats one stretch of the tile.
    let repeated = (0..shape.len()).rfind(|&dim| shape[dim] != tile[dim]);
    let inner = |shape: &[usize]| count(&shape[repeated.unwrap_or(0)..]);
    let (stretch, period) = (inner(shape), inner(tile));
    // Bytes that have been judged right, which most repeats equal.
    let mut accepted = expected.rounded().to_bytes();
    let (mut worst, flat) = (Worst::default(), actual.reshape([actual.numel()])?);
    let mut unchecked = "";
    for first in (0..actual.numel()).step_by(BYTES_AT_ONCE / width) {
        if worst.wrong() > 0 {
            unchecked = "; the parts after that were not read";
            break;
        }
        let length = (BYTES_AT_ONCE / width).min(actual.numel() - first);
        let bytes = flat.narrow(0, first, length)?.to_bytes()?;
        let (mut rest, mut position) = (&bytes[..], first);
        while !rest.is_empty() {
            let mut at = tile_position(position, shape, tile);
            let start = at - at % period;
            let end = (position - position % stretch + stretch).min(first + length);
            while position < end {
                let run = (start + period - at).min(end - position);
                let (given, known) = (&rest[..run * width], &mut accepted[at * width..]);
                if *given != known[..given.len()] {
                    let wrong = worst.wrong();
                    let values = Array::try_from_bytes(dtype, &[run], given)?;
                    for (i, value) in values.iter().enumerate() {
                        worst.add(position + i, value, expected.share(at + i, value));
                    }
                    if worst.wrong() == wrong {
                        known[..given.len()].copy_from_slice(given);
                    }
                }
                (rest, position, at) = (&rest[given.len()..], position + run, start);
            }
        }
    }
    let right = |position| -> Number {
        let exact = expected.exact.get(tile_position(position, shape, tile));
        exact.cast(dtype)
    };
    Ok(worst.verdict(shape, right).map_err(|why| {
        let first = worst.first_wrong();
        format!(
            "{why}, from {:?}, which is element {first}{unchecked}",
            index_of(first, shape)
        )
    }))
}
