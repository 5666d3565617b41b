//! Resizing, an axis at a time.

use tensorjack::{DType, InterpolateOptions, Interpolation, Result, Tensor};

use super::Lowering::{self, Like};
use super::shape::dims;
use super::{along, product, wide};
use crate::call::{Call, counts};

/// The most positions along an axis, times the pixels that each mixes. The host lists them all.
const MAX_TAPS: usize = 1 << 26;

pub fn find(name: &str) -> Option<Lowering> {
    matches!(name, "Resize" | "Upsample").then_some(Like(0, resize))
}

#[derive(Clone, Copy, PartialEq)]
enum Coordinates {
    HalfPixel,
    Symmetric,
    PyTorch,
    Corners,
    Asymmetric,
    Centres,
    Crop,
}

/// Coordinates are in `f32`, as in ONNX Runtime, so that a nearest pixel is the same one.
#[derive(Clone, Copy)]
struct Stretch {
    dim: usize,
    from: usize,
    to: usize,
    scale: f32,
    /// The new size before it is rounded.
    exact: f32,
    crop: [f32; 2],
}

impl Stretch {
    fn source(self, way: Coordinates, at: usize) -> f32 {
        let (at, last) = (at as f32, self.from as f32 - 1.0);
        let centred = (at + 0.5) / self.scale - 0.5;
        match way {
            Coordinates::HalfPixel => centred,
            Coordinates::Symmetric => {
                centred + self.from as f32 / 2.0 * (1.0 - self.to as f32 / self.exact)
            }
            Coordinates::PyTorch if self.to > 1 => centred,
            Coordinates::Corners if self.to > 1 => at * last / (self.exact - 1.0),
            Coordinates::PyTorch | Coordinates::Corners => 0.0,
            Coordinates::Asymmetric => at / self.scale,
            Coordinates::Centres => (at + 0.5) / self.scale,
            Coordinates::Crop if self.to > 1 => {
                self.crop[0] * last + at * (self.crop[1] - self.crop[0]) * last / (self.exact - 1.0)
            }
            Coordinates::Crop => (self.crop[0] + self.crop[1]) / 2.0 * last,
        }
    }
}

fn stretches(n: &Call<'_>, shape: &[usize], is_old: bool) -> Result<Vec<Stretch>> {
    let dims = dims(n.ints("axes")?, shape.len())?;
    let given = |place| {
        n.shape(place)
            .is_ok_and(|it| product(it) > 0)
            .then(|| n.reals(place))
            .transpose()
    };
    let crop = if is_old { None } else { given(1)? };
    let mut scales = given(if is_old { 1 } else { 2 })?.or(n.floats("scales")?.map(Vec::from));
    let sizes = if scales.is_none() {
        counts(&n.wholes(3)?)?
    } else {
        Vec::new()
    };
    ensure!(
        scales.as_ref().map_or(sizes.len(), Vec::len) == dims.len(),
        "expected a scale or a size for each of {} axes",
        dims.len()
    );
    let ratios = || {
        sizes
            .iter()
            .zip(&dims)
            .map(|(&size, &dim)| size as f64 / shape[dim] as f64)
    };
    let shared = match n.choice(
        "keep_aspect_ratio_policy",
        &[
            ("stretch", None),
            ("not_larger", Some(true)),
            ("not_smaller", Some(false)),
        ],
    )? {
        Some(fits_within) => ratios().reduce(if fits_within { f64::min } else { f64::max }),
        None => None,
    };
    scales = scales.or(shared.map(|scale| vec![scale; dims.len()]));
    let stretch = |(at, &dim): (usize, &usize)| {
        let from = shape[dim];
        let (scale, exact) = match &scales {
            Some(scales) => (scales[at] as f32, scales[at] as f32 * from as f32),
            None => (sizes[at] as f32 / from as f32, sizes[at] as f32),
        };
        let to = if shared.is_some() {
            exact.round()
        } else {
            exact
        } as usize;
        ensure!(
            scale >= 0.0 && from > 0 || to == 0,
            "it cannot scale {from} pixels by {scale}"
        );
        let bound = |at: usize, or| {
            crop.as_ref()
                .and_then(|it| it.get(at))
                .map_or(or, |&it| it as f32)
        };
        Ok(Stretch {
            dim,
            from,
            to,
            scale,
            exact,
            crop: [bound(at, 0.0), bound(dims.len() + at, 1.0)],
        })
    };
    dims.iter().enumerate().map(stretch).collect()
}

fn resize(n: &Call<'_>) -> Result<Tensor> {
    use Coordinates::*;
    let (mut x, is_old) = (n.x(0)?, n.node.opset < 11 || n.node.op_type == "Upsample");
    let ways = [
        ("half_pixel", HalfPixel),
        ("half_pixel_symmetric", Symmetric),
        ("pytorch_half_pixel", PyTorch),
        ("align_corners", Corners),
        ("asymmetric", Asymmetric),
        ("tf_half_pixel_for_nn", Centres),
        ("tf_crop_and_resize", Crop),
    ];
    let way = if is_old {
        Asymmetric
    } else {
        n.choice("coordinate_transformation_mode", &ways)?
    };
    let radius = n.choice(
        "mode",
        &[("nearest", 0), ("linear", 1), ("bilinear", 1), ("cubic", 2)],
    )?;
    let mut stretches = stretches(n, x.shape(), is_old)?;
    let is_plain = |it: &Stretch| {
        it.exact == it.to as f32
            && if it.dim < 2 {
                it.to == it.from
            } else {
                it.to > 1
            }
    };
    let is_ours = x.dtype().is_float()
        && x.rank() > 2
        && radius == 1
        && !n.flag("antialias", false)?
        && stretches.iter().all(is_plain);
    if is_ours && matches!(way, HalfPixel | PyTorch | Corners) {
        let mut shape = x.shape().to_vec();
        stretches.iter().for_each(|it| shape[it.dim] = it.to);
        return x.interpolate(
            &shape[2..],
            InterpolateOptions::new(Interpolation::Linear).with_align_corners(way == Corners),
        );
    }
    let is_rounded = radius > 0 && !x.dtype().is_float();
    if radius > 0 {
        x = if is_rounded {
            x.cast(DType::F32)
        } else {
            wide(&x)
        }?;
    }
    stretches
        .retain(|it| it.scale != 1.0 || it.to != it.from || (way == Crop && it.crop != [0.0, 1.0]));
    // The last axis is the slowest to gather along, so it goes while the others are still short.
    for &stretch in stretches.iter().rev() {
        ensure!(
            stretch.to <= MAX_TAPS,
            "a size of {} is over the limit of {MAX_TAPS}",
            stretch.to
        );
        let sources = Vec::from_iter((0..stretch.to).map(|at| stretch.source(way, at)));
        x = if radius == 0 {
            nearest(n, &x, stretch, &sources, is_old)
        } else {
            mixed(n, &x, stretch, &sources, radius)
        }?;
    }
    for stretch in stretches.iter().filter(|_| way == Crop) {
        let is_outside = (0..stretch.to)
            .map(|at| !(0.0..=stretch.from as f32 - 1.0).contains(&stretch.source(way, at)));
        let is_outside = Tensor::from_vec(is_outside.collect(), [stretch.to], n.device)?;
        x = x.masked_fill(
            &along(&is_outside, stretch.dim, x.rank())?,
            n.float_or("extrapolation_value", 0.0)?,
        )?;
    }
    let [least, most] = n.kind(0)?.range();
    if is_rounded {
        x.round()?.clamp(least, most)
    } else {
        Ok(x)
    }
}

fn nearest(
    n: &Call<'_>,
    x: &Tensor,
    stretch: Stretch,
    sources: &[f32],
    is_old: bool,
) -> Result<Tensor> {
    type Rounding = fn(f32) -> f32;
    let roundings: [(_, Rounding); 4] = [
        ("round_prefer_floor", |at| (at - 0.5).ceil()),
        ("round_prefer_ceil", |at| (at + 0.5).floor()),
        ("floor", f32::floor),
        ("ceil", f32::ceil),
    ];
    let round = if is_old {
        roundings[if stretch.scale < 1.0 { 3 } else { 2 }].1
    } else {
        n.choice("nearest_mode", &roundings)?
    };
    x.index_select(
        stretch.dim,
        &n.positions(
            sources
                .iter()
                .map(|&at| (round(at) as usize).min(stretch.from - 1)),
        )?,
    )
}

/// By a triangle of radius 1, or a cubic of radius 2. Antialiasing widens either.
fn mixed(
    n: &Call<'_>,
    x: &Tensor,
    stretch: Stretch,
    sources: &[f32],
    radius: usize,
) -> Result<Tensor> {
    let shrink = if n.flag("antialias", false)? {
        f64::from(stretch.scale).min(1.0)
    } else {
        1.0
    };
    let (a, excludes) = (
        n.float_or("cubic_coeff_a", -0.75)?,
        n.flag("exclude_outside", false)?,
    );
    let weigh = |offset: f64| match offset.abs() * shrink {
        x if x >= radius as f64 => 0.0,
        x if radius == 1 => 1.0 - x,
        x if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        x => a * (((x - 5.0) * x + 8.0) * x - 4.0),
    };
    let reach = if sources.is_empty() {
        1
    } else {
        (radius as f64 / shrink).ceil() as usize
    };
    ensure!(
        product(&[2, reach, sources.len()]) <= MAX_TAPS,
        "it would mix more than the limit of {MAX_TAPS} pixels along an axis"
    );
    let (mut places, mut weights) = (Vec::new(), Vec::new());
    for source in sources.iter().map(|&it| f64::from(it)) {
        let taps = (0..2 * reach).map(|tap| source.floor() + 1.0 + tap as f64 - reach as f64);
        let is_left_out = |at: f64| excludes && !(0.0..stretch.from as f64).contains(&at);
        let own = taps.clone().map(|at| {
            if is_left_out(at) {
                0.0
            } else {
                weigh(at - source)
            }
        });
        let total: f64 = own.clone().sum();
        weights.extend(own.map(|weight| weight / total));
        places.extend(taps.map(|at| (at as usize).min(stretch.from - 1)));
    }
    let (dim, shape) = (stretch.dim, [sources.len(), 2 * reach]);
    let (places, weights) = (
        n.positions(places)?.reshape(shape)?,
        n.vector(weights, x)?.reshape(shape)?,
    );
    let tap = |tap: usize| {
        x.index_select(dim, &places.select(1, tap)?)?.mul(&along(
            &weights.select(1, tap)?,
            dim,
            x.rank(),
        )?)
    };
    (1..2 * reach).try_fold(tap(0)?, |sum, at| sum.add(&tap(at)?))
}
