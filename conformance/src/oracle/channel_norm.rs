//! The norms with a weight for each channel.

use super::backward::norm;
use super::bound::{Estimate, Precision, Sum};
use super::reduce::moments;
use super::transformer::layer_norm;
use crate::array::{Array, count};

pub fn batch_norm(x: &Array, statistics: [&Array; 4], eps: f64) -> Estimate {
    let epsilon = Precision::of(x.dtype).epsilon();
    Estimate::from_fn(x.dtype, &x.shape, |at| {
        let [mean, variance, weight, bias] = statistics.map(|array| array.get(at[1]).float());
        let (x, scale) = (x.at(at).float(), weight / (variance + eps).sqrt());
        // Wide enough for a kernel that folds the statistics into one scale and one shift.
        let magnitude = (x.abs() + mean.abs()) * scale.abs() + bias.abs();
        ((x - mean) * scale + bias, 8.0 * epsilon * magnitude)
    })
}

pub fn group_norm(
    x: &Array,
    groups: usize,
    [weight, bias]: [Option<&Array>; 2],
    eps: f64,
) -> Estimate {
    let rows = x.shape[0] * groups;
    let normal = layer_norm(
        &x.clone().reshaped(&[rows, x.len() / rows.max(1)]),
        None,
        None,
        eps,
    );
    affine(x, &normal, |at| x.position(at), [weight, bias])
}

/// `place` finds an index of `x` in `normal`.
fn affine(
    x: &Array,
    normal: &Estimate,
    place: impl Fn(&[usize]) -> usize,
    [weight, bias]: [Option<&Array>; 2],
) -> Estimate {
    Estimate::from_fn(x.dtype, &x.shape, |at| {
        let [scale, shift] = [(weight, 1.0), (bias, 0.0)]
            .map(|(given, or)| given.map_or(or, |it| it.get(at[1]).float()));
        let y = normal.exact.get(place(at)).float() * scale + shift;
        let rounding = Precision::of(x.dtype).ulps(2.0, y);
        (y, normal.bound(place(at)) * scale.abs() + rounding)
    })
}

/// A matrix with a row for each channel of `x`.
fn by_channel(x: &Array) -> Array {
    let (channels, plane) = (x.shape[1], count(&x.shape[2..]));
    Array::from_fn(x.dtype, &[channels, x.shape[0] * plane], |at| {
        x.get((at[1] / plane * channels + at[0]) * plane + at[1] % plane)
    })
}

/// Where [`by_channel`] puts an index of `x`.
fn place_in_rows(x: &Array, at: &[usize]) -> usize {
    let plane = count(&x.shape[2..]);
    (at[1] * x.shape[0] + at[0]) * plane + x.position(at) % plane
}

fn row(rows: &Array, channel: usize) -> std::ops::Range<usize> {
    channel * rows.shape[1]..(channel + 1) * rows.shape[1]
}

pub fn batch_norm_training(x: &Array, weight: &Array, bias: &Array, eps: f64) -> [Estimate; 3] {
    let rows = by_channel(x);
    let normal = layer_norm(&rows, None, None, eps);
    let [mean, variance] = [0, 1].map(|moment| {
        Estimate::from_fn(x.dtype, &weight.shape, |at| {
            let lane: Vec<_> = row(&rows, at[0]).map(|i| rows.get(i).float()).collect();
            moments(&lane, 0, Precision::of(x.dtype))[moment]
        })
    });
    let place = |at: &[usize]| place_in_rows(x, at);
    [
        affine(x, &normal, place, [Some(weight), Some(bias)]),
        mean,
        variance,
    ]
}

pub fn batch_norm_gradients(x: &Array, grad: &Array, weight: &Array, eps: f64) -> [Estimate; 3] {
    let (rows, g, precision) = (by_channel(x), by_channel(grad), Precision::of(grad.dtype));
    let (normal, by_rows) = (
        layer_norm(&rows, None, None, eps),
        norm(&rows, &g, None, eps, true),
    );
    let by_weight = Estimate::from_fn(grad.dtype, &weight.shape, |at| {
        let terms = row(&g, at[0]).map(|i| g.get(i).float() * normal.exact.get(i).float());
        let inherited = row(&g, at[0]).map(|i| g.get(i).float().abs() * normal.bound(i));
        let (value, bound) = Sum::of(terms).estimate(precision);
        (value, bound + inherited.sum::<f64>())
    });
    let by_bias = Estimate::from_fn(grad.dtype, &weight.shape, |at| {
        Sum::of(row(&g, at[0]).map(|i| g.get(i).float())).estimate(precision)
    });
    let place = |at: &[usize]| place_in_rows(x, at);
    [
        affine(grad, &by_rows, place, [Some(weight), None]),
        by_weight,
        by_bias,
    ]
}
