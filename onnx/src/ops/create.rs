//! Tensors from shapes and numbers.

use tensorjack::{DType, Result, Scalar, Tensor};

use super::Lowering::{self, Like, Many};
use super::{along, counting};
use crate::ElementType::{self, F32, I64};
use crate::call::{Call, axis, count, counts, required, typed};
use crate::value::Value;

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "ConstantOfShape" => Many(constant_of_shape),
        "Range" => Like(0, range),
        "EyeLike" => Many(eye_like),
        "OneHot" => Like(2, one_hot),
        "RandomNormal" | "RandomNormalLike" => Many(|n| {
            random(n, |n, shape, seed| {
                Tensor::randn(shape, seed, DType::F32, n.device)?
                    .mul(n.float_or("scale", 1.0)?)?
                    .add(n.float_or("mean", 0.0)?)
            })
        }),
        "RandomUniform" | "RandomUniformLike" => Many(|n| {
            random(n, |n, shape, seed| {
                let (low, high) = (n.float_or("low", 0.0)?, n.float_or("high", 1.0)?);
                Tensor::rand(shape, seed, DType::F32, n.device)?
                    .mul(high - low)?
                    .add(low)
            })
        }),
        "Bernoulli" => Many(|n| {
            random(n, |n, shape, seed| {
                Tensor::rand(shape, seed, DType::F32, n.device)?.lt(&n.x(0)?.cast(DType::F32)?)
            })
        }),
        _ => return None,
    })
}

fn constant_of_shape(n: &Call<'_>) -> Result<Vec<Value>> {
    let (value, kind) = match n.tensor("value")? {
        Some(array) => (array.number()?, array.kind),
        None => (Scalar::Int(0), F32),
    };
    Ok(vec![typed(
        kind,
        &Tensor::full(
            counts(&n.wholes(0)?)?,
            value,
            kind.carrier(n.device),
            n.device,
        )?,
    )?])
}

fn range(n: &Call<'_>) -> Result<Tensor> {
    let (start, limit, delta) = (
        n.array(0)?.number()?,
        n.array(1)?.number()?,
        n.array(2)?.number()?,
    );
    ensure!(delta.to_f64() != 0.0, "its step is 0");
    let dtype = n.kind(0)?.carrier(n.device).accumulator();
    match (limit.to_f64() - start.to_f64()) * delta.to_f64() < 0.0 {
        true => Tensor::zeros([0], dtype, n.device),
        false => Tensor::arange(start, limit, delta, dtype, n.device),
    }
}

/// The attribute `dtype`, or else the type of the operand, or else `f32`.
fn asked_type(n: &Call<'_>) -> Result<ElementType> {
    Ok(n.element_type("dtype")?.or(n.kind(0).ok()).unwrap_or(F32))
}

fn eye_like(n: &Call<'_>) -> Result<Vec<Value>> {
    let (shape, diagonal) = (n.array(0)?.tensor.sizes::<2>()?, n.int("k")?.unwrap_or(0));
    Ok(vec![typed(
        asked_type(n)?,
        &Tensor::ones(shape, DType::I32, n.device)?
            .tril(diagonal)?
            .triu(diagonal)?,
    )?])
}

fn one_hot(n: &Call<'_>) -> Result<Tensor> {
    let (indices, depth, values) = (
        n.x(0)?.cast(I64.carrier(n.device))?,
        count(n.whole(1)?)?,
        n.x(2)?,
    );
    let (rank, indices) = (
        indices.rank() + 1,
        super::index::from_start(&indices, depth)?,
    );
    let dim = axis(n.int("axis")?.unwrap_or(-1), rank)?;
    let is_hot = indices
        .unsqueeze(dim)?
        .eq(&along(&counting(depth, &indices)?, dim, rank)?)?;
    let values = values.reshape([2])?;
    is_hot.where_cond(&values.select(0, 1)?, &values.select(0, 0)?)
}

fn random(
    n: &Call<'_>,
    draw: fn(&Call<'_>, &[usize], u64) -> Result<Tensor>,
) -> Result<Vec<Value>> {
    let shape = if n.has(0) {
        n.shape(0)?.into()
    } else {
        counts(required("shape", n.ints("shape")?)?)?
    };
    Ok(vec![typed(
        asked_type(n)?,
        &draw(n, &shape, n.seed ^ n.float_or("seed", 0.0)?.to_bits())?,
    )?])
}
