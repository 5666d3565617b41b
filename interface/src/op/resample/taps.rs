//! Resizing one axis, with weights that are worked out on the host.

use alloc::vec;
use alloc::vec::Vec;

use super::Interpolation;
use crate::op::steps::upload;
use crate::shape::with_size;
use crate::{Result, Tensor};

/// The slope of the cubic kernel at 1, as in OpenCV. With antialiasing it is Pillow's -0.5.
pub(super) const CUBIC: f64 = -0.75;

/// For each new position, the old ones that it mixes and their weights.
pub(super) struct Taps(Vec<Vec<(u32, f64)>>);

impl Taps {
    pub(super) fn interpolating(
        from: usize,
        to: usize,
        mode: Interpolation,
        align_corners: bool,
    ) -> Self {
        let tap = |place: i64, weight| (place.clamp(0, from as i64 - 1) as u32, weight);
        // PyTorch picks the nearest pixel in `f32`, and models have learned its choices.
        let nearest = |at: f32| vec![tap((at * (from as f32 / to as f32)) as i64, 1.0)];
        let taps = |at: usize| {
            let (at, from, to) = (at as i64, from as i64, to as i64);
            let (distance, unit) = match align_corners {
                true => (at * (from - 1), (to - 1).max(1)),
                false => ((2 * at + 1) * from - to, 2 * to),
            };
            let split = |distance: i64| {
                (
                    distance.div_euclid(unit),
                    distance.rem_euclid(unit) as f64 / unit as f64,
                )
            };
            match mode {
                Interpolation::Nearest => nearest(at as f32),
                Interpolation::NearestExact => nearest(at as f32 + 0.5),
                Interpolation::Linear => {
                    let (left, past) = split(distance.max(0));
                    vec![tap(left, 1.0 - past), tap(left + 1, past)]
                }
                Interpolation::Cubic => {
                    let (left, past) = split(distance);
                    (-1..3)
                        .map(|step| tap(left + step, cubic(step as f64 - past, CUBIC)))
                        .collect()
                }
            }
        };
        Self((0..to).map(taps).collect())
    }

    pub(super) fn antialiased(
        from: usize,
        to: usize,
        mode: Interpolation,
        align_corners: bool,
    ) -> Self {
        let scale = match align_corners {
            true if to == 1 => 0.0,
            true => (from - 1) as f64 / (to - 1) as f64,
            false => from as f64 / to as f64,
        };
        let (stretch, is_cubic) = (scale.max(1.0), mode == Interpolation::Cubic);
        let reach = stretch * if is_cubic { 2.0 } else { 1.0 };
        let taps = |at: usize| {
            let centre = scale * (at as f64 + 0.5);
            let places =
                (centre - reach + 0.5) as u32..((centre + reach + 0.5) as u32).min(from as u32);
            let weight = |place: u32| match (f64::from(place) + 0.5 - centre) / stretch {
                distance if is_cubic => cubic(distance, -0.5),
                distance => (1.0 - distance.abs()).max(0.0),
            };
            let total: f64 = places.clone().map(weight).sum();
            places.map(|place| (place, weight(place) / total)).collect()
        };
        Self((0..to).map(taps).collect())
    }

    pub(super) fn averaging(from: usize, to: usize) -> Self {
        let (from, to) = (from as u64, to as u64);
        let taps = |at: u64| {
            let places = (at * from / to) as u32..((at + 1) * from).div_ceil(to) as u32;
            let weight = 1.0 / places.len() as f64;
            places.map(|place| (place, weight)).collect()
        };
        Self((0..to).map(taps).collect())
    }

    pub(super) fn apply(&self, x: &Tensor, dim: usize) -> Result<Tensor> {
        let (to, width) = (self.0.len(), self.0.iter().map(Vec::len).max().unwrap_or(0));
        // Tap by tap, so that the sum is of whole rows.
        let all = || (0..width).flat_map(|tap| self.0.iter().map(move |taps| taps.get(tap)));
        let places = all().map(|tap| tap.map_or(0, |tap| tap.0)).collect();
        let picked = x.index_select(dim, &Tensor::from_vec(places, [width * to], x.device())?)?;
        if width == 1 {
            return Ok(picked);
        }
        let (outer, inner) = (
            x.shape()[..dim].iter().product(),
            x.shape()[dim + 1..].iter().product(),
        );
        let mut picked = picked.reshape([outer, width, to, inner])?;
        if all().any(|tap| tap.is_none()) {
            // A weight of zero would not stop an infinity.
            let is_spare = all().map(|tap| tap.is_none()).collect();
            picked =
                picked.masked_fill(&Tensor::from_vec(is_spare, [width, to, 1], x.device())?, 0)?;
        }
        picked.mul_assign(&upload(
            all().map(|tap| tap.map_or(0.0, |tap| tap.1)),
            [width, to, 1],
            x,
        )?)?;
        picked
            .sum([1], false)?
            .reshape(with_size(x.shape(), dim, to))
    }
}

/// Keys' kernel.
fn cubic(distance: f64, slope: f64) -> f64 {
    match distance.abs() {
        near @ ..1.0 => ((slope + 2.0) * near - (slope + 3.0)) * near * near + 1.0,
        far @ ..2.0 => (((far - 5.0) * far + 8.0) * far - 4.0) * slope,
        _ => 0.0,
    }
}
