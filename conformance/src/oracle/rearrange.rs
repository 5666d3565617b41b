//! Ops that rearrange or pick elements, by where each one comes from.

use tensorjack::DType;

use super::Estimate;
use super::arguments::{axis, broadcast_shape, unknown};
use super::index::check;
use crate::array::{Array, for_each_index, with};
use crate::case::call::rearrange::Call;
use crate::number::Number;

pub fn apply(call: &Call, args: &[&Array]) -> Result<Estimate, String> {
    let result = match (call, args) {
        (Call::Roll { shifts, dims }, &[x]) if dims.is_empty() => {
            roll(&x.clone().reshaped(&[x.len()]), shifts, &[0]).reshaped(&x.shape)
        }
        (Call::Roll { shifts, dims }, [x]) => roll(x, shifts, dims),
        (&Call::Diagonal { offset, dim1, dim2 }, [x]) => diagonal(x, offset, [dim1, dim2]),
        (&Call::RepeatInterleave { repeats, dim }, [x]) => {
            let dim = axis(dim, x.rank());
            let shape = with(&x.shape, dim, x.shape[dim] * repeats);
            Array::from_fn(x.dtype, &shape, |at| {
                x.at(&with(at, dim, at[dim] / repeats))
            })
        }
        (&Call::PixelShuffle { upscale_factor }, [x]) => pixel_shuffle(x, upscale_factor),
        (&Call::OneHot { num_classes, dtype }, [ids]) => {
            check(ids, num_classes)?;
            Array::from_fn(dtype, &[&ids.shape[..], &[num_classes]].concat(), |at| {
                (ids.at(&at[..ids.rank()]).int() == at[ids.rank()] as i64).into()
            })
        }
        (Call::Nonzero {}, [x]) => {
            let found = true_indices(x, &x.shape);
            let values = found.iter().flatten().map(|&it| Number::Int(it as i64));
            Array::new(DType::U32, &[found.len(), x.rank()], values)
        }
        (Call::MaskedSelect {}, [x, mask]) => {
            let found = true_indices(mask, &broadcast_shape(&x.shape, &mask.shape));
            Array::new(x.dtype, &[found.len()], found.iter().map(|at| x.at(at)))
        }
        _ => return Err(unknown(call, args)),
    };
    Ok(result.into())
}

fn roll(x: &Array, shifts: &[i64], dims: &[isize]) -> Array {
    Array::from_fn(x.dtype, &x.shape, |at| {
        let mut source = at.to_vec();
        for (shift, &dim) in shifts.iter().zip(dims) {
            let dim = axis(dim, x.rank());
            source[dim] = (source[dim] as i64 - shift).rem_euclid(x.shape[dim] as i64) as usize;
        }
        x.at(&source)
    })
}

fn diagonal(x: &Array, offset: i64, dims: [isize; 2]) -> Array {
    let dims = dims.map(|dim| axis(dim, x.rank()));
    let starts = [-offset, offset].map(|it| it.max(0) as usize);
    let [rows, columns] = [0, 1].map(|side| x.shape[dims[side]].saturating_sub(starts[side]));
    let others: Vec<_> = (0..x.rank()).filter(|dim| !dims.contains(dim)).collect();
    let shape: Vec<_> = others
        .iter()
        .map(|&dim| x.shape[dim])
        .chain([rows.min(columns)])
        .collect();
    Array::from_fn(x.dtype, &shape, |at| {
        let mut source = vec![0; x.rank()];
        others.iter().zip(at).for_each(|(&dim, &i)| source[dim] = i);
        (0..2).for_each(|side| source[dims[side]] = starts[side] + at[others.len()]);
        x.at(&source)
    })
}

fn pixel_shuffle(x: &Array, factor: usize) -> Array {
    let (batch, image) = x.shape.split_at(x.rank() - 3);
    let sizes = [
        image[0] / (factor * factor),
        image[1] * factor,
        image[2] * factor,
    ];
    Array::from_fn(x.dtype, &[batch, &sizes].concat(), |at| {
        let (batch, at) = at.split_at(batch.len());
        let channel = (at[0] * factor + at[1] % factor) * factor + at[2] % factor;
        x.at(&[batch, &[channel, at[1] / factor, at[2] / factor]].concat())
    })
}

fn true_indices(x: &Array, shape: &[usize]) -> Vec<Vec<usize>> {
    let mut found = Vec::new();
    for_each_index(shape, |at| {
        found.extend(x.at(at).is_true().then(|| at.to_vec()))
    });
    found
}
