//! Normalization.

use tensorjack::{DType, Result, Tensor};

use super::Lowering::{self, Like, Many};
use super::shape::dims;
use super::{as_matrix, plus, wide};
use crate::ElementType::{F32, I32};
use crate::call::{Call, typed};
use crate::value::Value;

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "LayerNormalization" => Many(layer_norm),
        "RMSNormalization" | "SimplifiedLayerNormalization" => Like(1, |n| {
            let x = n.x(0)?;
            normalized(n, &x, n.axis(-1)?, [Some(n.x(1)?), None], false)
        }),
        "BatchNormalization" => Many(batch_norm),
        "InstanceNormalization" => Like(0, |n| n.x(0).and_then(|x| group_norm(n, &x, x.size(1)?))),
        "GroupNormalization" => Like(0, |n| group_norm(n, &n.x(0)?, n.count("num_groups", None)?)),
        "LpNormalization" => Like(0, |n| {
            let x = wide(&n.x(0)?)?;
            let norm = x.vector_norm(n.count("p", Some(2))? as f64, [n.axis(-1)?], true)?;
            x.div(&norm.masked_fill(&norm.eq(0)?, 1)?)
        }),
        "MeanVarianceNormalization" => Like(0, |n| {
            let x = wide(&n.x(0)?)?;
            let dims = dims(n.ints("axes")?.or(Some(&[0, 2, 3])), x.rank())?;
            x.sub(&x.mean(&dims, true)?)?
                .div(&x.std(&dims, true, 0)?.add(1e-9)?)
        }),
        "LRN" => Like(0, local_response),
        _ => return None,
    })
}

pub fn microsoft(name: &str) -> Option<Lowering> {
    Some(match name {
        "SkipLayerNormalization" => Many(|n| skip(n, true)),
        "SkipSimplifiedLayerNormalization" => Many(|n| skip(n, false)),
        "EmbedLayerNormalization" => Many(embed),
        _ => return None,
    })
}

/// Over the dims from `dim` on.
fn normalized(
    n: &Call<'_>,
    x: &Tensor,
    dim: usize,
    affine: [Option<Tensor>; 2],
    centres: bool,
) -> Result<Tensor> {
    let is_berts = microsoft(&n.node.op_type).is_some();
    let eps = n.float_or("epsilon", if is_berts { 1e-12 } else { 1e-5 })?;
    let is_fused = dim + 1 == x.rank()
        && affine
            .iter()
            .flatten()
            .all(|it| it.dtype() == x.dtype() && it.shape() == &x.shape()[dim..]);
    let [weight, bias] = affine.each_ref().map(|it| it.as_ref().filter(|_| is_fused));
    let rows = if is_fused {
        x.clone()
    } else {
        as_matrix(&wide(x)?, dim)?
    };
    let y = if centres {
        rows.layer_norm(weight, bias, eps)
    } else {
        rows.rms_norm(weight, eps)
    }?;
    if is_fused {
        return Ok(y);
    }
    let ([weight, bias], y) = (affine, y.reshape(x.shape())?);
    plus(
        weight.map_or(Ok(y.clone()), |weight| y.mul(&weight.cast(y.dtype())?))?,
        bias,
    )
}

fn layer_norm(n: &Call<'_>) -> Result<Vec<Value>> {
    let (x, dim) = (n.x(0)?, n.axis(-1)?);
    let mut results = n.like(
        0,
        [normalized(
            n,
            &x,
            dim,
            [Some(n.x(1)?), n.optional(2)?],
            true,
        )?],
    )?;
    if n.wants(1) || n.wants(2) {
        let (x, dims) = (wide(&x)?, Vec::from_iter(dim..x.rank()));
        let inverse = x
            .var(&dims, true, 0)?
            .add(n.float_or("epsilon", 1e-5)?)?
            .rsqrt()?;
        results.extend([typed(F32, &x.mean(&dims, true)?)?, typed(F32, &inverse)?]);
    }
    Ok(results)
}

/// The norm of a sum, two results that only training has, and the sum.
fn skip(n: &Call<'_>, centres: bool) -> Result<Vec<Value>> {
    let sum = plus(
        n.x(0)?.add(&n.x(1)?)?,
        n.optional(if centres { 4 } else { 3 })?,
    )?;
    let affine = [Some(n.x(2)?), n.optional(3)?.filter(|_| centres)];
    ensure!(sum.rank() > 0, "it needs a dim to normalize");
    let (y, kind) = (
        normalized(n, &sum, sum.rank() - 1, affine, centres)?,
        n.kind(0)?,
    );
    Ok(vec![
        typed(kind, &y)?,
        Value::Absent,
        Value::Absent,
        typed(kind, &sum)?,
    ])
}

fn embed(n: &Call<'_>) -> Result<Vec<Value>> {
    let (ids, kind) = (n.x(0)?, n.kind(2)?);
    let rows =
        |table: usize, ids: &Tensor| Tensor::embedding(&n.x(table)?, ids, kind.carrier(n.device));
    let [batch, len] = ids.sizes()?;
    let positions = n.optional(8)?.map_or_else(
        || n.x(3)?.narrow(0, 0, len),
        |positions| rows(3, &positions),
    )?;
    let sum = plus(
        rows(2, &ids)?.add(&positions)?,
        n.optional(1)?
            .map(|segments| rows(4, &segments))
            .transpose()?,
    )?;
    let lens = n.optional(7)?.map_or_else(
        || Tensor::zeros([batch], DType::I32, n.device),
        |mask| mask.sum([1], false),
    )?;
    let y = normalized(n, &sum, 2, [Some(n.x(5)?), Some(n.x(6)?)], true)?;
    Ok(vec![
        typed(kind, &y)?,
        typed(I32, &lens)?,
        typed(kind, &sum)?,
    ])
}

fn batch_norm(n: &Call<'_>) -> Result<Vec<Value>> {
    let (given, eps) = (n.x(0)?, n.float_or("epsilon", 1e-5)?);
    let is_mixed = (1..5).any(|place| n.kind(place).ok() != n.kind(0).ok());
    let x = if is_mixed { wide(&given)? } else { given };
    let vector = |place| n.x(place)?.cast(x.dtype());
    let (weight, bias, mean, variance) = (vector(1)?, vector(2)?, vector(3)?, vector(4)?);
    if !n.flag("training_mode", false)? {
        return n.like(0, [x.batch_norm(&mean, &variance, &weight, &bias, eps)?]);
    }
    let ([y, own_mean, own_variance], kept) = (
        x.batch_norm_training(&weight, &bias, eps)?,
        n.float_or("momentum", 0.9)?,
    );
    Ok([
        n.like(0, [y])?,
        n.like(
            3,
            [
                own_mean.lerp(&mean, kept)?,
                own_variance.lerp(&variance, kept)?,
            ],
        )?,
    ]
    .concat())
}

/// Before opset 21, the weight and the bias have a value for each group.
fn group_norm(n: &Call<'_>, x: &Tensor, groups: usize) -> Result<Tensor> {
    let vector = |place| {
        n.x(place)
            .and_then(|it| it.repeat_interleave(x.size(1)? / it.numel().max(1), 0))
    };
    x.group_norm(
        groups,
        Some(&vector(1)?),
        Some(&vector(2)?),
        n.float_or("epsilon", 1e-5)?,
    )
}

fn local_response(n: &Call<'_>) -> Result<Tensor> {
    let (x, size) = (wide(&n.image(0)?)?, n.count("size", None)?);
    let pads = Vec::from_iter((0..x.rank()).map(|dim| {
        if dim == 1 {
            [(size - 1) / 2, size / 2]
        } else {
            [0; 2]
        }
    }));
    let squares = x
        .mul(&x)?
        .pad(pads, 0)?
        .unfold(1, size, 1)?
        .mean([-1], false)?;
    x.div(
        &squares
            .mul(n.float_or("alpha", 1e-4)?)?
            .add(n.float_or("bias", 1.0)?)?
            .pow(n.float_or("beta", 0.75)?)?,
    )
}
