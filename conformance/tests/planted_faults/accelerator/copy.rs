//! Strided copies and slice writes.

use super::bug::Bug;
use super::element::Element;
use super::kernel::{Context, Input, axis};

const TILE: usize = 64;
/// The unit of the 2D copy engine, in bytes.
const BURST: usize = 32;
/// The elements of one vector load, and the shortest row that is worth such loads.
const VECTOR: usize = 4;
const MIN_VECTOR_ROW: usize = 512;

/// The positions that `(size, stride)` pairs reach from `offset`, in row-major order.
pub fn positions(dims: &[(usize, usize)], offset: usize) -> impl Iterator<Item = usize> {
    let (mut counts, mut next) = (vec![0; dims.len()], offset);
    (0..dims.iter().map(|dim| dim.0).product::<usize>()).map(move |_| {
        let position = next;
        for (count, &(size, stride)) in counts.iter_mut().zip(dims).rev() {
            *count += 1;
            next += stride;
            if *count < size {
                break;
            }
            *count = 0;
            next -= size * stride;
        }
        position
    })
}

/// `out[row][column] = x[column * pitch + row]`, a tile at a time so that both sides stay cached.
pub fn transpose<T: Copy>(x: &[T], pitch: usize, out: &mut [T], columns: usize) {
    for (band, rows) in out.chunks_mut(TILE * columns).enumerate() {
        for left in (0..columns).step_by(TILE) {
            for (row, line) in rows.chunks_exact_mut(columns).enumerate() {
                let source = x[left * pitch + band * TILE + row..].iter().step_by(pitch);
                line[left..]
                    .iter_mut()
                    .take(TILE)
                    .zip(source)
                    .for_each(|(y, &x)| *y = x);
            }
        }
    }
}

pub fn strided<T: Element>(context: &Context, input: &Input, out: &mut [T]) {
    let (x, mut offset) = (input.data::<T>(), input.layout.offset());
    // Merging dims makes the inner loop as long as it can be.
    let mut dims: Vec<(usize, usize)> = Vec::new();
    for (size, stride) in input.layout.dims().filter(|dim| dim.0 > 1) {
        match dims.last_mut() {
            Some(last) if last.1 == size * stride => *last = (last.0 * size, stride),
            _ => dims.push((size, stride)),
        }
    }
    let (columns, stride) = dims.pop().unwrap_or((1, 1));
    if let [ref batch @ .., (rows, 1)] = dims[..]
        && rows.min(columns) >= TILE
        && stride >= rows
    {
        let pitch = if context.has(Bug::TransposePitch) {
            rows
        } else {
            stride
        };
        for (matrix, start) in out
            .chunks_exact_mut(rows * columns)
            .zip(positions(batch, offset))
        {
            transpose(&x[start..], pitch, matrix, columns);
        }
        return;
    }
    let suits_vectors = stride == 1
        && columns >= MIN_VECTOR_ROW
        && columns.is_multiple_of(VECTOR)
        && dims.iter().all(|dim| dim.1.is_multiple_of(VECTOR));
    if suits_vectors && context.has(Bug::VectorCopyOffset) {
        offset -= offset % VECTOR;
    }
    for (row, start) in out.chunks_exact_mut(columns).zip(positions(&dims, offset)) {
        match stride {
            0 => row.fill(x[start]),
            1 => row.copy_from_slice(&x[start..start + columns]),
            _ => row
                .iter_mut()
                .zip(x[start..].iter().step_by(stride))
                .for_each(|(y, &x)| *y = x),
        }
    }
}

/// Writes `source` from `start` along `dim`, where `out` has `size` positions.
pub fn write_slice(
    context: &Context,
    source: &Input,
    dim: usize,
    start: usize,
    out: &mut [u8],
    size: usize,
) {
    let (length, inner) = axis(source.shape(), dim);
    let step = inner * source.dtype.size();
    let (first, run, mut gap) = (start * step, length * step, (size - length) * step);
    let is_aligned = [first, run, gap]
        .iter()
        .all(|bytes| bytes.is_multiple_of(BURST));
    if is_aligned && context.has(Bug::CopyGapOverflow) {
        gap = usize::from((gap / BURST) as u16) * BURST;
    }
    for (target, row) in out[first..]
        .chunks_mut(run + gap)
        .zip(source.bytes.chunks_exact(run))
    {
        target[..run].copy_from_slice(row);
    }
}
