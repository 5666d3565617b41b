//! Linear quantization, and products of 8-bit integers.

use tensorjack::{DType, Result, Tensor};

use super::Lowering::{self, Like, Many, Typed};
use super::conv::convolve;
use super::pool::{average_pool, image_dims};
use super::product::turned;
use super::{along, as_matrix, plus, product};
use crate::ElementType::{self, F32, I32, U8};
use crate::call::{Call, axis, count, typed};
use crate::value::Value;

/// So many products of two differences of 8 bits sum exactly in `f32`, which every backend is fast in.
const EXACT_TERMS: usize = 256;

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "QuantizeLinear" => Many(|n| quantized(n, &n.x(0)?, 1)),
        "DequantizeLinear" => Many(|n| {
            Ok(vec![typed(
                n.element_type("output_dtype")?.unwrap_or(n.kind(1)?),
                &real(n, 0)?,
            )?])
        }),
        "DynamicQuantizeLinear" => Many(|n| {
            let [y, scale, zero] = dynamic(&n.x(0)?)?;
            Ok(vec![typed(U8, &y)?, typed(F32, &scale)?, typed(U8, &zero)?])
        }),
        "MatMulInteger" => Typed(I32, |n| {
            matmul(&centred(n, [0, 2], -2)?, &weight(n, [1, 3], -1)?)
        }),
        "ConvInteger" => Typed(I32, |n| conv(n, [0, 2], [1, 3])),
        "QLinearMatMul" => Many(|n| {
            let sums = matmul(&centred(n, [0, 2], -2)?, &weight(n, [3, 5], -1)?)?;
            requantized(n, &sums, [(1, -2), (4, -1)], 6)
        }),
        "QLinearConv" => Many(|n| {
            let sums = conv(n, [0, 2], [3, 5])?;
            let bias = n
                .optional(8)?
                .map(|bias| along(&bias, 1, sums.rank()))
                .transpose()?;
            requantized(n, &plus(sums, bias)?, [(1, 1), (4, 1)], 6)
        }),
        _ => return None,
    })
}

pub fn microsoft(name: &str) -> Option<Lowering> {
    Some(match name {
        "QuantizeLinear" | "DequantizeLinear" => return find(name),
        "QLinearAdd" => Many(|n| quantized(n, &real(n, 0)?.add(&real(n, 3)?)?, 6)),
        "QLinearMul" => Many(|n| quantized(n, &real(n, 0)?.mul(&real(n, 3)?)?, 6)),
        "QLinearSigmoid" => Many(|n| quantized(n, &real(n, 0)?.sigmoid()?, 3)),
        "QLinearLeakyRelu" => {
            Many(|n| quantized(n, &real(n, 0)?.leaky_relu(n.float_or("alpha", 0.01)?)?, 3))
        }
        "QLinearSoftmax" => Many(|n| {
            let (x, dim) = (real(n, 0)?, n.axis(-1)?);
            let is_old = n.int("opset")?.is_some_and(|opset| opset < 13);
            quantized(
                n,
                &if is_old {
                    as_matrix(&x, dim)?.softmax(1)?.reshape(x.shape())
                } else {
                    x.softmax(dim)
                }?,
                3,
            )
        }),
        "QLinearAveragePool" => Many(|n| pooled(n, |x| average_pool(n, x))),
        "QLinearGlobalAveragePool" => Many(|n| pooled(n, |x| x.mean(image_dims(x), true))),
        "QLinearConcat" => Many(|n| {
            let parts = (2..n.inputs.len())
                .step_by(3)
                .map(|place| real(n, place))
                .collect::<Result<Vec<_>>>()?;
            quantized(n, &Tensor::cat(&parts, n.int("axis")?.unwrap_or(0))?, 0)
        }),
        "QGemm" => Many(gemm),
        "MatMulIntegerToFloat" => Like(2, |n| {
            let sums = matmul(&centred(n, [0, 4], -2)?, &weight(n, [1, 5], -1)?)?;
            plus(
                sums.cast(DType::F32)?
                    .mul(&scales(n, &sums, [(2, -2), (3, -1)])?)?,
                n.optional(6)?,
            )
        }),
        "DynamicQuantizeMatMul" => Like(0, |n| {
            let [x, scale, zero] = dynamic(&n.x(0)?)?;
            let sums = matmul(&x.sub(&zero)?, &weight(n, [1, 3], -1)?)?.cast(DType::F32)?;
            plus(sums.mul(&scale.mul(&n.x(2)?)?)?, n.optional(4)?)
        }),
        _ => return None,
    })
}

/// A scale or a zero point in `f32`, shaped for `x`: one number, one for each place along `dim`, or
/// one for each block.
fn spread(n: &Call<'_>, place: usize, x: &Tensor, dim: i64) -> Result<Tensor> {
    let (given, block) = (
        n.x(place)?.cast(DType::F32)?,
        count(n.int("block_size")?.unwrap_or(0))?,
    );
    match given.rank() {
        _ if given.numel() == 1 => given.reshape::<usize>([]),
        _ if block > 0 => given
            .repeat_interleave(block.min(x.size(dim)?), dim)?
            .narrow(dim, 0, x.size(dim)?),
        1 => along(&given, axis(dim, x.rank())?, x.rank()),
        _ => Ok(given),
    }
}

/// An operand less its zero point, in `f32`.
fn centred(n: &Call<'_>, [place, zero]: [usize; 2], dim: i64) -> Result<Tensor> {
    let x = n.x(place)?.cast(DType::F32)?;
    if n.has(zero) {
        x.sub(&spread(n, zero, &x, dim)?)
    } else {
        Ok(x)
    }
}

fn weight(n: &Call<'_>, places: [usize; 2], dim: i64) -> Result<Tensor> {
    n.prepared(&places, || centred(n, places, dim))
}

/// What the operand at `place` stands for. Its scale and its zero point follow it.
fn real(n: &Call<'_>, place: usize) -> Result<Tensor> {
    let dim = n.int("axis")?.unwrap_or(1);
    let x = centred(n, [place, place + 2], dim)?;
    x.mul(&spread(n, place + 1, &x, dim)?)
}

/// Rounds `steps`, and adds the zero point at `place`.
fn rounded(n: &Call<'_>, steps: &Tensor, place: usize) -> Result<Vec<Value>> {
    let own = if n.node.op_type == "QuantizeLinear" {
        Some(U8)
    } else {
        n.kind(0).ok()
    };
    let kind: ElementType = n
        .kind(place)
        .ok()
        .or(n.element_type("output_dtype")?)
        .or(own)
        .unwrap_or(U8);
    ensure!(!kind.is_float(), "it cannot quantize to {kind}");
    let zero = n
        .has(place)
        .then(|| spread(n, place, steps, n.int("axis")?.unwrap_or(1)))
        .transpose()?;
    let [least, most] = kind.range();
    Ok(vec![typed(
        kind,
        &plus(steps.round()?, zero)?.clamp(least, most)?,
    )?])
}

/// By the scale at `place`, and the zero point after it.
fn quantized(n: &Call<'_>, x: &Tensor, place: usize) -> Result<Vec<Value>> {
    rounded(
        n,
        &x.cast(DType::F32)?
            .div(&spread(n, place, x, n.int("axis")?.unwrap_or(1))?)?,
        place + 1,
    )
}

/// The product of two scales, each a place and the dim of `sums` that it may lie along.
fn scales(n: &Call<'_>, sums: &Tensor, [a, b]: [(usize, i64); 2]) -> Result<Tensor> {
    spread(n, a.0, sums, a.1)?.mul(&spread(n, b.0, sums, b.1)?)
}

fn requantized(
    n: &Call<'_>,
    sums: &Tensor,
    own: [(usize, i64); 2],
    place: usize,
) -> Result<Vec<Value>> {
    let factor = scales(n, sums, own)?.div(&spread(n, place, sums, -2)?)?;
    rounded(n, &sums.cast(DType::F32)?.mul(&factor)?, place + 1)
}

/// The codes, the scale and the zero point, all in `f32`.
fn dynamic(x: &Tensor) -> Result<[Tensor; 3]> {
    let least = x.amin::<usize>([], false)?.clamp_max(0)?;
    let range = x.amax::<usize>([], false)?.clamp_min(0)?.sub(&least)?;
    let scale = range.div(255)?.masked_fill(&range.eq(0)?, 1)?;
    let zero = least.neg()?.div(&scale)?.clamp(0, 255)?.round()?;
    Ok([
        x.div(&scale)?.round()?.add(&zero)?.clamp(0, 255)?,
        scale,
        zero,
    ])
}

/// Sums `part(start, len)` over runs of `step` in `0..total`, in `i32`.
fn in_runs(
    total: usize,
    step: usize,
    part: impl Fn(usize, usize) -> Result<Tensor>,
) -> Result<Tensor> {
    let run = |start: usize| part(start, step.min(total - start))?.cast(DType::I32);
    (step..total)
        .step_by(step)
        .try_fold(run(0)?, |sum, start| sum.add(&run(start)?))
}

fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let inner = b.rank().saturating_sub(2);
    ensure!(
        a.size(-1)? == b.size(inner)?,
        "shapes {:?} and {:?} cannot be multiplied",
        a.shape(),
        b.shape()
    );
    in_runs(a.size(-1)?, EXACT_TERMS, |start, len| {
        a.narrow(-1, start, len)?
            .matmul(&b.narrow(inner, start, len)?)
    })
}

fn conv(n: &Call<'_>, image: [usize; 2], filters: [usize; 2]) -> Result<Tensor> {
    n.image(image[0]).and(n.image(filters[0]))?;
    let (x, weight, groups) = (
        centred(n, image, 1)?,
        weight(n, filters, 0)?,
        n.count("group", Some(1))?,
    );
    let grouped = x.reshape([&[x.size(0)?, groups, weight.size(1)?], &x.shape()[2..]].concat())?;
    in_runs(
        weight.size(1)?,
        (EXACT_TERMS / product(&weight.shape()[2..]).max(1)).max(1),
        |start, len| {
            convolve(
                n,
                &grouped.narrow(2, start, len)?.flatten(1, 2)?,
                &weight.narrow(1, start, len)?,
                None,
            )
        },
    )
}

fn gemm(n: &Call<'_>) -> Result<Vec<Value>> {
    let columns = if n.flag("transB", false)? { 0 } else { 1 };
    let (a, b) = (
        turned(n, "transA", centred(n, [0, 2], 0)?)?,
        turned(n, "transB", weight(n, [3, 5], columns)?)?,
    );
    let sums = super::times(
        plus(matmul(&a, &b)?, n.optional(6)?)?.cast(DType::F32)?,
        n.float_or("alpha", 1.0)?,
    )?;
    match n.has(7) {
        true => requantized(n, &sums, [(1, 0), (4, 1)], 7),
        false => Ok(vec![typed(
            F32,
            &sums.mul(&scales(n, &sums, [(1, 0), (4, 1)])?)?,
        )?]),
    }
}

fn pooled(n: &Call<'_>, pool: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Vec<Value>> {
    ensure!(
        !n.flag("channels_last", false)?,
        "channels_last is not supported"
    );
    n.image(0)?;
    quantized(n, &pool(&real(n, 0)?)?, 3)
}
