//! Resizing that gives Pillow's bytes: a pass along each axis, in fixed point, rounded after each.

use std::f64::consts::PI;
use std::ops::Range;

use image::{Rgb, RgbImage};

const FRACTION_BITS: u32 = 22;

#[derive(Debug, Clone, Copy)]
pub(super) enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, offset: f64) -> f64 {
        let x = offset.abs();
        let sinc = |x: f64| (PI * x).sin() / (PI * x);
        match self {
            _ if x == 0.0 => 1.0,
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            // The Catmull-Rom spline.
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0),
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// The run of input pixels that one output pixel mixes.
struct Taps {
    first: u32,
    weights: Vec<i32>,
}

impl Taps {
    fn for_each(outputs: Range<u64>, from: u32, to: u64, filter: Filter) -> Vec<Self> {
        let scale = f64::from(from) / to as f64;
        // Shrinking widens the filter, so that every input pixel counts.
        let stretch = scale.max(1.0);
        let reach = filter.radius() * stretch;
        let taps = |output: u64| {
            let centre = (output as f64 + 0.5) * scale;
            let first = (centre - reach + 0.5) as u32;
            let end = from.min((centre + reach + 0.5) as u32);
            let offsets = (first..end).map(|input| f64::from(input) - centre + 0.5);
            let weights: Vec<_> = offsets
                .map(|x| filter.weight(x * stretch.recip()))
                .collect();
            let total: f64 = weights.iter().sum();
            let fixed = |weight: &f64| (weight / total * f64::from(1 << FRACTION_BITS)).round();
            Self {
                first,
                weights: weights.iter().map(|weight| fixed(weight) as i32).collect(),
            }
        };
        outputs.map(taps).collect()
    }

    fn end(&self) -> u32 {
        self.first + self.weights.len() as u32
    }

    fn mix(&self, input: impl Fn(u32) -> Rgb<u8>) -> Rgb<u8> {
        let mut sums = [1 << (FRACTION_BITS - 1); 3];
        for (position, weight) in (self.first..).zip(&self.weights) {
            for (sum, level) in sums.iter_mut().zip(input(position).0) {
                *sum += weight * i32::from(level);
            }
        }
        Rgb(sums.map(|sum| (sum >> FRACTION_BITS).clamp(0, 255) as u8))
    }
}

/// The central square, `side` across, of `image` resized to `[width, height]`. Nothing outside the
/// square is computed, so a long thin image costs no more than another.
pub(super) fn resize_and_crop(
    image: &RgbImage,
    [width, height]: [u64; 2],
    side: u32,
    filter: Filter,
) -> RgbImage {
    let central = |len: u64| (len - u64::from(side)) / 2..(len + u64::from(side)) / 2;
    let columns = Taps::for_each(central(width), image.width(), width, filter);
    let rows = Taps::for_each(central(height), image.height(), height, filter);
    let lost = |from: u32, to: u64| i64::from(from) - to as i64;
    // The order changes the rounding. This is the choice that Pillow 13 makes.
    if lost(image.height(), height) > (2 * lost(image.width(), width)).max(0) {
        let transposed = two_passes(|y, x| image[(x, y)], &rows, &columns);
        RgbImage::from_fn(side, side, |x, y| transposed[(y, x)])
    } else {
        two_passes(|x, y| image[(x, y)], &columns, &rows)
    }
}

/// Resizes along the first coordinate of `pixel`, then along the second.
fn two_passes(pixel: impl Fn(u32, u32) -> Rgb<u8>, columns: &[Taps], rows: &[Taps]) -> RgbImage {
    let top = rows.first().map_or(0, |taps| taps.first);
    let bottom = rows.last().map_or(0, Taps::end);
    let narrowed = RgbImage::from_fn(columns.len() as u32, bottom - top, |x, y| {
        columns[x as usize].mix(|x| pixel(x, top + y))
    });
    RgbImage::from_fn(columns.len() as u32, rows.len() as u32, |x, y| {
        rows[y as usize].mix(|y| narrowed[(x, y - top)])
    })
}
