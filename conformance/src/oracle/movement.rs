//! Views and copies: ops that only rearrange elements.

use tensorjack::{DType, PadMode};

use super::Estimate;
use super::arguments::axis;
use super::arguments::unknown;
use crate::array::{Array, count, with};
use crate::case::call::movement::Call;
use crate::number::Number;

pub fn apply(call: &Call, args: &[&Array]) -> Result<Vec<Estimate>, String> {
    let result: Estimate = match (call, args) {
        (Call::Detach {} | Call::Contiguous {} | Call::ToDevice {}, &[x]) => x.clone().into(),
        (Call::Reshape { shape }, [x]) => reshape(x, shape).into(),
        (Call::Permute { dims }, [x]) => permute(x, dims).into(),
        (&Call::Transpose { dim0, dim1 }, [x]) => transpose(x, dim0, dim1).into(),
        (&Call::Squeeze { dim }, [x]) => squeeze(x, dim).into(),
        (&Call::Unsqueeze { dim }, [x]) => unsqueeze(x, dim).into(),
        (Call::Expand { shape }, [x]) => expand(x, shape).into(),
        (&Call::Narrow { dim, start, length }, [x]) => narrow(x, dim, start, length).into(),
        (
            &Call::Slice {
                dim,
                start,
                end,
                step,
            },
            [x],
        ) => slice(x, dim, [start, end, step]).into(),
        (&Call::Unfold { dim, size, step }, [x]) => unfold(x, dim, size, step).into(),
        (&Call::Bitcast { dtype }, [x]) => bitcast(x, dtype).into(),
        (Call::Flip { dims }, [x]) => flip(x, dims).into(),
        (Call::Repeat { repeats }, [x]) => repeat(x, repeats).into(),
        (&Call::Cat { dim }, parts) => cat(parts, dim).into(),
        (&Call::Stack { dim }, parts) => stack(parts, dim).into(),
        (Call::Pad { pads, value, mode }, [x]) => {
            pad(x, pads, value.unwrap_or(Number::Int(0)), *mode).into()
        }
        (&Call::Tril { diagonal }, [x]) => triangle(x, |above| above <= diagonal).into(),
        (&Call::Triu { diagonal }, [x]) => triangle(x, |above| above >= diagonal).into(),
        (&Call::SliceScatter { dim, start }, [x, source]) => {
            slice_scatter(x, source, dim, start).into()
        }
        _ => return Err(unknown(call, args)),
    };
    Ok(vec![result])
}

pub fn reshape(x: &Array, shape: &[isize]) -> Array {
    let known: Vec<_> = shape
        .iter()
        .filter_map(|&size| usize::try_from(size).ok())
        .collect();
    let resolve = |&size| usize::try_from(size).unwrap_or_else(|_| x.len() / count(&known));
    x.clone()
        .reshaped(&shape.iter().map(resolve).collect::<Vec<_>>())
}

pub fn permute(x: &Array, dims: &[isize]) -> Array {
    let dims: Vec<_> = dims.iter().map(|&dim| axis(dim, x.rank())).collect();
    let shape: Vec<_> = dims.iter().map(|&dim| x.shape[dim]).collect();
    let mut source = vec![0; x.rank()];
    Array::from_fn(x.dtype, &shape, |index| {
        dims.iter()
            .zip(index)
            .for_each(|(&dim, &i)| source[dim] = i);
        x.at(&source)
    })
}

pub fn transpose(x: &Array, dim0: isize, dim1: isize) -> Array {
    let mut dims: Vec<_> = (0..x.rank() as isize).collect();
    dims.swap(axis(dim0, x.rank()), axis(dim1, x.rank()));
    permute(x, &dims)
}

pub fn squeeze(x: &Array, dim: isize) -> Array {
    let (mut shape, dim) = (x.shape.clone(), axis(dim, x.rank()));
    if shape[dim] == 1 {
        shape.remove(dim);
    }
    x.clone().reshaped(&shape)
}

pub fn unsqueeze(x: &Array, dim: isize) -> Array {
    let mut shape = x.shape.clone();
    shape.insert(axis(dim, x.rank() + 1), 1);
    x.clone().reshaped(&shape)
}

pub fn expand(x: &Array, shape: &[isize]) -> Array {
    let added = shape.len() - x.rank();
    let resolve = |(dim, &size)| usize::try_from(size).unwrap_or_else(|_| x.shape[dim - added]);
    let shape: Vec<_> = shape.iter().enumerate().map(resolve).collect();
    Array::from_fn(x.dtype, &shape, |index| x.at(index))
}

pub fn narrow(x: &Array, dim: isize, start: isize, length: usize) -> Array {
    let dim = axis(dim, x.rank());
    x.take(dim, axis(start, x.shape[dim]), length, 1)
}

pub fn slice(x: &Array, dim: isize, [start, end, step]: [Option<isize>; 3]) -> Array {
    let dim = axis(dim, x.rank());
    let size = x.shape[dim] as isize;
    let place = |at: isize| (if at < 0 { at + size } else { at }).clamp(0, size) as usize;
    let (start, end) = (place(start.unwrap_or(0)), place(end.unwrap_or(size)));
    let step = step.unwrap_or(1) as usize;
    x.take(dim, start, end.saturating_sub(start).div_ceil(step), step)
}

pub fn unfold(x: &Array, dim: isize, size: usize, step: usize) -> Array {
    let dim = axis(dim, x.rank());
    let shape = [
        with(&x.shape, dim, (x.shape[dim] - size) / step + 1),
        vec![size],
    ]
    .concat();
    Array::from_fn(x.dtype, &shape, |index| {
        x.at(&with(
            &index[..x.rank()],
            dim,
            index[dim] * step + index[x.rank()],
        ))
    })
}

pub fn bitcast(x: &Array, dtype: DType) -> Array {
    let mut shape = x.shape.clone();
    if let Some(last) = shape.last_mut() {
        *last = *last * x.dtype.size() / dtype.size();
    }
    Array::from_bytes(dtype, &shape, &x.to_bytes())
}

pub fn flip(x: &Array, dims: &[isize]) -> Array {
    Array::from_fn(x.dtype, &x.shape, |index| {
        let mut source = index.to_vec();
        for dim in dims.iter().map(|&dim| axis(dim, x.rank())) {
            source[dim] = x.shape[dim] - 1 - index[dim];
        }
        x.at(&source)
    })
}

pub fn repeat(x: &Array, repeats: &[usize]) -> Array {
    let tile = [vec![1; repeats.len() - x.rank()], x.shape.clone()].concat();
    let shape: Vec<_> = tile
        .iter()
        .zip(repeats)
        .map(|(size, times)| size * times)
        .collect();
    Array::from_fn(x.dtype, &shape, |index| {
        x.get(
            index
                .iter()
                .zip(&tile)
                .fold(0, |position, (i, size)| position * size + i % size),
        )
    })
}

pub fn cat(parts: &[&Array], dim: isize) -> Array {
    let dim = axis(dim, parts[0].rank());
    let slabs: Vec<_> = parts
        .iter()
        .flat_map(|part| (0..part.shape[dim]).map(move |i| (part, i)))
        .collect();
    Array::from_fn(
        parts[0].dtype,
        &with(&parts[0].shape, dim, slabs.len()),
        |index| {
            let (part, i) = slabs[index[dim]];
            part.at(&with(index, dim, i))
        },
    )
}

pub fn stack(parts: &[&Array], dim: isize) -> Array {
    let parts: Vec<_> = parts.iter().map(|part| unsqueeze(part, dim)).collect();
    cat(&parts.iter().collect::<Vec<_>>(), dim)
}

pub fn pad(x: &Array, pads: &[[isize; 2]], value: Number, mode: Option<PadMode>) -> Array {
    let padded = |(&size, [before, after]): (&usize, &[isize; 2])| size as isize + before + after;
    let shape: Vec<_> = x
        .shape
        .iter()
        .zip(pads)
        .map(|dim| padded(dim) as usize)
        .collect();
    Array::from_fn(x.dtype, &shape, |index| {
        let source = |dim: usize| {
            let (at, last) = (
                index[dim] as isize - pads[dim][0],
                x.shape[dim] as isize - 1,
            );
            let at = match mode {
                Some(PadMode::Reflect) => last - (last - at.abs()).abs(),
                Some(PadMode::Replicate) => at.clamp(0, last),
                Some(PadMode::Circular) => at.rem_euclid(last + 1),
                _ => at,
            };
            (0..=last).contains(&at).then_some(at as usize)
        };
        let source: Option<Vec<_>> = (0..x.rank()).map(source).collect();
        source.map_or(value.cast(x.dtype), |source| x.at(&source))
    })
}

/// Zeroes the elements for which `keep(column - row)` is false.
pub fn triangle(x: &Array, keep: impl Fn(isize) -> bool) -> Array {
    Array::from_fn(x.dtype, &x.shape, |index| {
        let (row, column) = (index[x.rank() - 2], index[x.rank() - 1]);
        if keep(column as isize - row as isize) {
            x.at(index)
        } else {
            Number::Int(0)
        }
    })
}

pub fn slice_scatter(x: &Array, source: &Array, dim: isize, start: isize) -> Array {
    let dim = axis(dim, x.rank());
    let start = axis(start, x.shape[dim]);
    Array::from_fn(x.dtype, &x.shape, |index| {
        match index[dim].checked_sub(start) {
            Some(i) if i < source.shape[dim] => source.at(&with(index, dim, i)),
            _ => x.at(index),
        }
    })
}
