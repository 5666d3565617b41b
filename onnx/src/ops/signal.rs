//! Fourier transforms, windows and mel filters.

use std::f64::consts::TAU;

use tensorjack::{DType, Result, Tensor};

use super::Lowering::{self, Like, Many};
use super::{product, wide};
use crate::ElementType::F32;
use crate::call::{Call, axis, count, typed};
use crate::value::Value;

/// The host lists the weights.
const MAX_MEL_WEIGHTS: usize = 1 << 26;

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "DFT" => Like(0, dft),
        "STFT" => Like(0, stft),
        "HannWindow" => Many(|n| window(n, [0.5, 0.5, 0.0])),
        "HammingWindow" => Many(|n| window(n, [25.0 / 46.0, 21.0 / 46.0, 0.0])),
        "BlackmanWindow" => Many(|n| window(n, [0.42, 0.5, 0.08])),
        "MelWeightMatrix" => Many(mel_weights),
        _ => return None,
    })
}

fn conjugate(x: &Tensor) -> Result<Tensor> {
    Tensor::stack(&[x.select(-1, 0)?, x.select(-1, 1)?.neg()?], -1)
}

/// Transforms `[..., samples, 1 or 2]` at the length `len`.
fn transform(x: &Tensor, len: usize, is_one_sided: bool) -> Result<Tensor> {
    ensure!(
        matches!(x.size(-1)?, 1 | 2),
        "a signal's last dim must be 1 or 2, got shape {:?}",
        x.shape()
    );
    let spectrum = |part: usize| {
        let half = x.select(-1, part)?.rfft(Some(len))?;
        match is_one_sided {
            true => Ok(half),
            false => Tensor::cat(
                &[
                    &half,
                    &conjugate(&half.slice(-2, 1..len.div_ceil(2) as i64, 1)?.flip([-2])?)?,
                ],
                -2,
            ),
        }
    };
    match x.size(-1)? {
        1 => spectrum(0),
        // Swapping the parts of a conjugate multiplies by i.
        _ => spectrum(0)?.add(&conjugate(&spectrum(1)?)?.flip([-1])?),
    }
}

fn dft(n: &Call<'_>) -> Result<Tensor> {
    let x = wide(&n.x(0)?)?;
    let given = n
        .number(2)?
        .map(|it| it.to_i64())
        .or(n.int("axis")?)
        .unwrap_or(if n.node.opset < 20 { 1 } else { -2 });
    let (dim, is_one_sided) = (axis(given, x.rank())?, n.flag("onesided", false)?);
    ensure!(
        dim + 1 < x.rank(),
        "the last dim is for the parts of a number"
    );
    let (x, asked) = (
        x.transpose(dim as i64, -2)?,
        n.number(1)?.map(|it| count(it.to_i64())).transpose()?,
    );
    let len = asked.unwrap_or(x.size(-2)?);
    let y = match (n.flag("inverse", false)?, is_one_sided) {
        (false, _) => transform(&x, len, is_one_sided),
        (true, true) => x.irfft(asked)?.unsqueeze(-1),
        (true, false) => conjugate(&transform(
            &if x.size(-1)? == 2 { conjugate(&x)? } else { x },
            len,
            false,
        )?)?
        .div(len),
    };
    y?.transpose(dim as i64, -2)
}

fn stft(n: &Call<'_>) -> Result<Tensor> {
    let (x, window) = (wide(&n.x(0)?)?, n.optional(2)?);
    let x = if x.rank() == 2 { x.unsqueeze(2)? } else { x };
    let len = window
        .as_ref()
        .map_or_else(|| count(n.whole(3)?), |window| window.size(0))?;
    let frames = x.unfold(1, len, count(n.whole(1)?)?)?;
    let frames = window.map_or(Ok(frames.clone()), |window| {
        frames.mul(&window.cast(x.dtype())?)
    })?;
    transform(&frames.transpose(2, 3)?, len, n.flag("onesided", true)?)
}

fn result(n: &Call<'_>, x: &Tensor) -> Result<Vec<Value>> {
    Ok(vec![typed(
        n.element_type("output_datatype")?.unwrap_or(F32),
        x,
    )?])
}

fn window(n: &Call<'_>, [level, first, second]: [f64; 3]) -> Result<Vec<Value>> {
    let len = count(n.whole(0)?)?;
    let period = len as f64 - if n.flag("periodic", true)? { 0.0 } else { 1.0 };
    let angles = Tensor::arange(0, len, 1, DType::F32, n.device)?.mul(TAU / period)?;
    result(
        n,
        &angles
            .mul(2)?
            .cos()?
            .mul(second)?
            .sub(&angles.cos()?.mul(first)?)?
            .add(level)?,
    )
}

fn mel_weights(n: &Call<'_>) -> Result<Vec<Value>> {
    let (filters, len, rate) = (count(n.whole(0)?)?, count(n.whole(1)?)?, n.whole(2)? as f64);
    let shape = [len / 2 + 1, filters];
    ensure!(
        product(&shape) <= MAX_MEL_WEIGHTS && filters > 0,
        "a matrix of {shape:?} is empty, or over the limit of {MAX_MEL_WEIGHTS} weights"
    );
    let mel = |place| {
        n.array(place)?
            .number()
            .map(|hertz| 2595.0 * (1.0 + hertz.to_f64() / 700.0).log10())
    };
    let (low, high) = (mel(3)?, mel(4)?);
    let edge = |at: usize| {
        let hertz = 700.0
            * (10_f64.powf((low + at as f64 * (high - low) / (filters + 2) as f64) / 2595.0) - 1.0);
        ((len + 1) as f64 * hertz / rate).floor() as f32
    };
    let edges = Vec::from_iter((0..filters + 2).map(edge));
    let weight = |place: usize| match ((place / filters) as f32, &edges[place % filters..]) {
        (bin, edges) if bin == edges[1] => 1.0,
        (bin, edges) if bin < edges[1] => ((bin - edges[0]) / (edges[1] - edges[0])).max(0.0),
        (bin, edges) => ((edges[2] - bin) / (edges[2] - edges[1])).max(0.0),
    };
    result(
        n,
        &Tensor::from_vec((0..product(&shape)).map(weight).collect(), shape, n.device)?,
    )
}
