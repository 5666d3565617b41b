//! Fused kernels that give each row of the last dim a workgroup.

use super::bug::Bug;
use super::element::Element;
use super::elementwise::map;
use super::kernel::{Context, Input};
use super::queue::lock;
use super::reduce::WARP;
use super::scheduler::late_warp;

/// The widest row that a workgroup holds in registers. A wider one is read in tiles of this size.
const TILE: usize = 1024;
const MAX_GRID: usize = 65_535;

fn rows<'a>(x: &'a Input, out: &'a mut [f32]) -> impl Iterator<Item = (&'a [f32], &'a mut [f32])> {
    x.data()
        .chunks_exact(x.width())
        .zip(out.chunks_exact_mut(x.width()))
}

pub fn softmax(context: &Context, x: &Input, out: &mut [f32]) {
    let is_padded = x.width() > TILE && !x.width().is_multiple_of(TILE);
    let padding = if is_padded && context.has(Bug::SoftmaxPadsWithZero) {
        0.0
    } else {
        f32::NEG_INFINITY
    };
    let width = lock(&context.softmax_pipelines).bind(context, x.width());
    for (row, out) in x
        .data::<f32>()
        .chunks_exact(width)
        .zip(out.chunks_exact_mut(width))
    {
        let peak = row.iter().copied().fold(padding, f32::larger);
        map(row, out, |x| (x - peak).exp());
        if width > TILE
            && context.has(Bug::SoftmaxMissingBarrier)
            && let Some(late) = late_warp(TILE / WARP)
        {
            let columns = |warp| (0..width).filter(move |i| i % TILE / WARP == warp);
            let slot: f32 = columns(0).map(|i| out[i]).sum();
            columns(late).for_each(|i| out[i] = (row[i] - slot).exp());
        }
        let total: f64 = out.iter().copied().map(f64::from).sum();
        out.iter_mut()
            .for_each(|y| *y = (f64::from(*y) / total) as f32);
    }
}

/// Layer norm if `centred`, and otherwise RMS norm. `affine` is the weight and the bias.
pub fn norm(
    context: &Context,
    x: &Input,
    affine: [Option<&Input>; 2],
    centred: bool,
    eps: f64,
    out: &mut [f32],
) {
    let [weight, bias] = affine.map(|vector| vector.map(Input::data::<f32>));
    let grid = if context.has(Bug::NormGridClamped) {
        MAX_GRID
    } else {
        usize::MAX
    };
    let eps = if context.has(Bug::EpsPrintedShort) {
        format!("{eps:.6}").parse().unwrap_or(eps)
    } else {
        eps
    };
    let is_one_pass = centred && x.width() > TILE && context.has(Bug::OnePassVariance);
    for (row, out) in rows(x, out).take(grid) {
        let mean_about = |centre: f64, power: i32| {
            let deviations = row.iter().map(|&x| f64::from(x) - centre);
            deviations
                .map(|x| if power == 2 { x * x } else { x })
                .sum::<f64>()
                / row.len() as f64
        };
        let mean = if centred { mean_about(0.0, 1) } else { 0.0 };
        let variance = if is_one_pass {
            (mean_about(0.0, 2) as f32 - (mean as f32).powi(2))
                .max(0.0)
                .into()
        } else {
            mean_about(mean, 2)
        };
        let scale = (variance + eps).sqrt().recip();
        for (i, (y, &x)) in out.iter_mut().zip(row).enumerate() {
            let scaled = (f64::from(x) - mean) * scale * weight.map_or(1.0, |it| it[i].into());
            *y = (scaled + bias.map_or(0.0, |it| it[i].into())) as f32;
        }
    }
}

pub fn rope(inputs: &[Input], interleaved: bool, out: &mut [f32]) {
    let half = inputs[0].width() / 2;
    let [cos, sin] = [1, 2].map(|table| inputs[table].data::<f32>().chunks_exact(half));
    for ((row, out), (cos, sin)) in rows(&inputs[0], out).zip(cos.zip(sin)) {
        for pair in 0..half {
            let (i, j) = if interleaved {
                (2 * pair, 2 * pair + 1)
            } else {
                (pair, pair + half)
            };
            let [a, b, cos, sin] = [row[i], row[j], cos[pair], sin[pair]].map(f64::from);
            out[i] = (a * cos - b * sin) as f32;
            out[j] = (a * sin + b * cos) as f32;
        }
    }
}
