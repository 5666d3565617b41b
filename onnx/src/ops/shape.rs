//! Asking for shapes, and rearranging.

use tensorjack::{PadMode, Result, Tensor};

use super::Lowering::{self, Like, Many};
use super::{as_matrix, product};
use crate::ElementType::I64;
use crate::call::{Call, axis, count, counts, required};
use crate::host::HOST;
use crate::value::{Array, Value};

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "Identity" => Many(|n| Ok(vec![n.value(0).clone()])),
        "Shape" => Many(shape),
        "Size" => Many(|n| on_host(&[product(n.shape(0)?)], &[])),
        "Reshape" => Like(0, reshape),
        "Flatten" => Like(0, flatten),
        "Squeeze" => Like(0, squeeze),
        "Unsqueeze" => Like(0, unsqueeze),
        "Transpose" => Like(0, transpose),
        "Expand" => Like(0, expand),
        "Tile" => Like(0, tile),
        "Concat" => Like(0, |n| {
            Tensor::cat(
                &(0..n.inputs.len())
                    .map(|place| n.x(place))
                    .collect::<Result<Vec<_>>>()?,
                n.axis(1)?,
            )
        }),
        "Split" => Many(split),
        "Slice" => Like(0, slice),
        "Pad" => Like(0, pad),
        "CenterCropPad" => Like(0, center_crop_pad),
        "Trilu" => Like(0, triangle),
        "DepthToSpace" => Like(0, depth_to_space),
        "SpaceToDepth" => Like(0, space_to_depth),
        _ => return None,
    })
}

pub fn on_host(sizes: &[usize], shape: &[usize]) -> Result<Vec<Value>> {
    Ok(vec![
        Array::from_numbers(I64, sizes.iter().copied(), shape, &HOST)?.into(),
    ])
}

/// The dims that `axes` name, each once; or with none, all.
pub fn dims(axes: Option<&[i64]>, rank: usize) -> Result<Vec<usize>> {
    let Some(axes) = axes else {
        return Ok((0..rank).collect());
    };
    let dims = axes
        .iter()
        .take(rank + 1)
        .map(|&it| axis(it, rank))
        .collect::<Result<Vec<_>>>()?;
    ensure!(
        (1..dims.len()).all(|at| !dims[..at].contains(&dims[at])),
        "the axes {dims:?} repeat"
    );
    Ok(dims)
}

fn shape(n: &Call<'_>) -> Result<Vec<Value>> {
    let (shape, rank) = (n.shape(0)?, n.shape(0)?.len() as i64);
    let bound = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
    let part = shape
        .get(bound(n.int("start")?.unwrap_or(0))..bound(n.int("end")?.unwrap_or(rank)))
        .unwrap_or(&[]);
    on_host(part, &[part.len()])
}

fn reshape(n: &Call<'_>) -> Result<Tensor> {
    let (x, mut shape) = (n.x(0)?, required("the shape", n.listed("shape", 1)?)?);
    if !n.flag("allowzero", false)? {
        for (dim, size) in shape.iter_mut().enumerate().filter(|it| *it.1 == 0) {
            *size = x.size(dim)? as i64;
        }
    }
    // An empty cache is often reshaped so. The open size is then what it would be with any length.
    if x.numel() == 0 && shape.contains(&0) {
        let filled = |sizes: &mut dyn Iterator<Item = i64>| {
            sizes.filter(|&it| it > 0).fold(1, i64::saturating_mul)
        };
        let open =
            filled(&mut x.shape().iter().map(|&it| it as i64)) / filled(&mut shape.iter().copied());
        shape
            .iter_mut()
            .filter(|size| **size == -1)
            .for_each(|size| *size = open);
    }
    x.reshape(shape)
}

fn flatten(n: &Call<'_>) -> Result<Tensor> {
    let x = n.x(0)?;
    as_matrix(
        &x,
        if n.int("axis")?.unwrap_or(1) == x.rank() as i64 {
            x.rank()
        } else {
            n.axis(1)?
        },
    )
}

fn squeeze(n: &Call<'_>) -> Result<Tensor> {
    let (x, axes) = (n.x(0)?, n.listed("axes", 1)?.filter(|it| !it.is_empty()));
    let (dims, shape) = (dims(axes.as_deref(), x.rank())?, x.shape());
    ensure!(
        axes.is_none() || dims.iter().all(|&dim| shape[dim] == 1),
        "dims {dims:?} of {shape:?} are not all of size 1"
    );
    x.reshape(Vec::from_iter(
        (0..x.rank())
            .filter(|dim| !dims.contains(dim) || shape[*dim] != 1)
            .map(|dim| shape[dim]),
    ))
}

fn unsqueeze(n: &Call<'_>) -> Result<Tensor> {
    let (x, axes) = (n.x(0)?, required("axes", n.listed("axes", 1)?)?);
    ensure!(
        axes.len() <= tensorjack::MAX_RANK,
        "{} axes are too many",
        axes.len()
    );
    let (mut dims, mut shape) = (
        dims(Some(&axes), x.rank() + axes.len())?,
        x.shape().to_vec(),
    );
    dims.sort_unstable();
    dims.into_iter().for_each(|dim| shape.insert(dim, 1));
    x.reshape(shape)
}

fn transpose(n: &Call<'_>) -> Result<Tensor> {
    let x = n.x(0)?;
    x.permute(
        n.ints("perm")?
            .map_or_else(|| (0..x.rank() as i64).rev().collect(), Vec::from),
    )
}

/// Unlike ours, this one also broadcasts the shape to the tensor.
fn expand(n: &Call<'_>) -> Result<Tensor> {
    let (x, asked) = (n.x(0)?, counts(&n.wholes(1)?)?);
    let mut shape = [vec![1; x.rank().saturating_sub(asked.len())], asked].concat();
    for (size, &own) in shape
        .iter_mut()
        .rev()
        .zip(x.shape().iter().rev())
        .filter(|it| *it.0 == 1)
    {
        *size = own;
    }
    x.expand(shape)
}

fn tile(n: &Call<'_>) -> Result<Tensor> {
    let (x, repeats) = (n.x(0)?, counts(&n.wholes(1)?)?);
    ensure!(
        repeats.len() == x.rank(),
        "{repeats:?} is not one count for each dim of {:?}",
        x.shape()
    );
    x.repeat(repeats)
}

fn split(n: &Call<'_>) -> Result<Vec<Value>> {
    let (x, dim, parts) = (n.x(0)?, n.axis(0)?, n.node.outputs.len().max(1));
    let (len, each) = (x.size(dim)?, x.size(dim)?.div_ceil(parts));
    let sizes = match n.listed("split", 1)?.filter(|it| !it.is_empty()) {
        Some(sizes) => counts(&sizes)?,
        None => (0..parts)
            .map(|part| each.min(len.saturating_sub(part * each)))
            .collect(),
    };
    ensure!(
        sizes.len() == parts,
        "it has {parts} results, and {} sizes",
        sizes.len()
    );
    n.like(0, x.split(sizes, dim)?)
}

fn slice(n: &Call<'_>) -> Result<Tensor> {
    let mut x = n.x(0)?;
    let (starts, ends) = (
        required("starts", n.listed("starts", 1)?)?,
        required("ends", n.listed("ends", 2)?)?,
    );
    let axes = n
        .listed("axes", 3)?
        .unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = n
        .listed("steps", 4)?
        .unwrap_or_else(|| vec![1; starts.len()]);
    let is_paired = [&ends, &axes, &steps]
        .iter()
        .all(|it| it.len() == starts.len());
    ensure!(
        is_paired && !steps.contains(&0),
        "expected as many starts, ends, axes and steps, and no step of 0"
    );
    for (at, dim) in dims(Some(&axes), x.rank())?.into_iter().enumerate() {
        let (len, start, end) = (x.size(dim)? as i64, starts[at], ends[at]);
        let step = steps[at].unsigned_abs().min(len.max(1) as u64) as usize;
        if steps[at] > 0 {
            x = x.slice(dim, start..end, step)?;
        } else if len > 0 {
            let bound = |at: i64, least| (if at < 0 { at + len } else { at }).clamp(least, len - 1);
            x = x
                .slice(dim, bound(end, -1) + 1..bound(start, 0) + 1, 1)?
                .flip([dim])?
                .slice(dim, .., step)?;
        }
    }
    Ok(x)
}

fn pad(n: &Call<'_>) -> Result<Tensor> {
    let (x, given) = (n.x(0)?, required("pads", n.listed("pads", 1)?)?);
    let dims = dims(n.listed("axes", 3)?.as_deref(), x.rank())?;
    ensure!(
        given.len() == 2 * dims.len(),
        "{given:?} is not two pads for each of {} axes",
        dims.len()
    );
    let mut pads = vec![[0; 2]; x.rank()];
    dims.iter()
        .enumerate()
        .for_each(|(at, &dim)| pads[dim] = [given[at], given[dims.len() + at]]);
    let modes = [
        ("constant", None),
        ("reflect", Some(PadMode::Reflect)),
        ("edge", Some(PadMode::Replicate)),
        ("wrap", Some(PadMode::Circular)),
    ];
    let Some(mode) = n.choice("mode", &modes)? else {
        let is_given = n.has(2) && product(n.shape(2)?) > 0;
        return x.pad(
            pads,
            if is_given {
                n.array(2)?.number()?
            } else {
                n.float_or("value", 0.0)?.into()
            },
        );
    };
    let cropped = x.pad(
        Vec::from_iter(pads.iter().map(|pair| pair.map(|it| it.min(0)))),
        0,
    )?;
    let added = pads
        .iter()
        .map(|&[before, after]| Ok([count(before.max(0))?, count(after.max(0))?]));
    cropped.pad_with(added.collect::<Result<Vec<_>>>()?, mode)
}

fn center_crop_pad(n: &Call<'_>) -> Result<Tensor> {
    let (x, sizes) = (n.x(0)?, counts(&n.wholes(1)?)?);
    let (dims, mut pads) = (dims(n.ints("axes")?, x.rank())?, vec![[0; 2]; x.rank()]);
    ensure!(
        sizes.len() == dims.len(),
        "{sizes:?} is not a size for each of {} axes",
        dims.len()
    );
    for (dim, size) in dims.into_iter().zip(sizes) {
        let change = size as i64 - x.size(dim)? as i64;
        pads[dim] = [change / 2, change - change / 2];
    }
    x.pad(pads, 0)
}

fn triangle(n: &Call<'_>) -> Result<Tensor> {
    let (x, diagonal) = (n.x(0)?, n.number(1)?.map_or(0, |it| it.to_i64()));
    if n.flag("upper", true)? {
        x.triu(diagonal)
    } else {
        x.tril(diagonal)
    }
}

fn depth_to_space(n: &Call<'_>) -> Result<Tensor> {
    let (x, block) = (n.x(0)?, n.count("blocksize", None)?);
    if n.choice("mode", &[("DCR", false), ("CRD", true)])? {
        return x.pixel_shuffle(block);
    }
    let [batch, channels, height, width] = x.sizes()?;
    let blocks = x.reshape([batch, block, block, channels / block / block, height, width])?;
    blocks
        .permute([0, 3, 4, 1, 5, 2])?
        .flatten(4, 5)?
        .flatten(2, 3)
}

fn space_to_depth(n: &Call<'_>) -> Result<Tensor> {
    let (x, block) = (n.x(0)?, n.count("blocksize", None)?);
    let [batch, channels, height, width] = x.sizes()?;
    let blocks = x.reshape([batch, channels, height / block, block, width / block, block])?;
    blocks.permute([0, 3, 5, 1, 2, 4])?.flatten(1, 3)
}
