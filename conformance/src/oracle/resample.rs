//! Reading an image at new positions: each result is a weighted sum over some taps along each axis.

use tensorjack::{GridPadding, Interpolation};

use super::arguments::unknown;
use super::bound::{Estimate, Precision, Sum};
use crate::array::{Array, for_each_index};
use crate::case::call::resample::Call;

/// Positions along one axis, with their weights.
type Taps = Vec<(usize, f64)>;

pub fn apply(call: &Call, args: &[&Array]) -> Result<Estimate, String> {
    let x = args[0];
    let precision = Precision::of(x.dtype);
    let resized = |size: &[usize]| [&x.shape[..2], size].concat();
    // A kernel may work out its coordinates in the arithmetic, which moves each weight this much.
    let slack = (16 + 4 * x.shape[2..].iter().sum::<usize>()) as f64 * precision.epsilon();
    let is_smooth = |mode| matches!(mode, Interpolation::Linear | Interpolation::Cubic);
    Ok(match (call, args) {
        (
            &Call::Interpolate {
                ref size,
                mode,
                align_corners,
                antialias,
            },
            [_],
        ) => Estimate::from_fn(x.dtype, &resized(size), |at| {
            let axis = |i: usize| {
                resizing(
                    at[2 + i],
                    [x.shape[2 + i], size[i]],
                    mode,
                    align_corners,
                    antialias,
                )
            };
            let (sum, read) = mix(x, at, &Vec::from_iter((0..size.len()).map(axis)));
            (
                sum.value(),
                if is_smooth(mode) { slack * read } else { 0.0 },
            )
        }),
        (Call::AdaptiveAvgPool2d { output_size }, [_]) => {
            let size: [_; 2] = output_size.get()?;
            Estimate::from_fn(x.dtype, &resized(&size), |at| {
                let axes = [0, 1].map(|i| {
                    let [start, end] = [0, 1]
                        .map(|more| ((at[2 + i] + more) * x.shape[2 + i]) as f64 / size[i] as f64);
                    (start.floor() as usize..end.ceil() as usize)
                        .map(|place| (place, 1.0))
                        .collect()
                });
                let (sum, _) = mix(x, at, &axes);
                sum.mean(sum.terms, precision)
            })
        }
        (
            &Call::GridSample {
                mode,
                padding_mode,
                align_corners,
            },
            [_, grid],
        ) => {
            let largest = x.iter().fold(0.0, |most, it| it.float().abs().max(most));
            Estimate::from_fn(x.dtype, &resized(&grid.shape[1..3]), |at| {
                let point =
                    [1, 0].map(|coordinate| grid.at(&[at[0], at[2], at[3], coordinate]).float());
                let axes = [0, 1]
                    .map(|i| sampling(point[i], x.shape[2 + i], mode, padding_mode, align_corners));
                let reach = 1.0 + point[0].abs().max(point[1].abs());
                (
                    mix(x, at, &axes).0.value(),
                    if is_smooth(mode) {
                        slack * reach * largest
                    } else {
                        0.0
                    },
                )
            })
        }
        _ => return Err(unknown(call, args)),
    })
}

/// The weighted sum over the plane that `at` is in, and the sum of the magnitudes that it reads.
fn mix(x: &Array, at: &[usize], axes: &[Taps]) -> (Sum, f64) {
    let (mut sum, mut read, mut source) = (Sum::default(), 0.0, at.to_vec());
    for_each_index(&Vec::from_iter(axes.iter().map(Vec::len)), |tap| {
        let mut weight = 1.0;
        for (i, taps) in axes.iter().enumerate() {
            source[2 + i] = taps[tap[i]].0;
            weight *= taps[tap[i]].1;
        }
        sum.add(weight * x.at(&source).float());
        read += x.at(&source).float().abs();
    });
    (sum, read)
}

/// The filter at a distance, and how far it reaches. `a` is the parameter of Keys' cubic.
fn filter(mode: Interpolation, a: f64) -> (impl Fn(f64) -> f64, f64) {
    let is_cubic = mode == Interpolation::Cubic;
    let weight = move |distance: f64| match distance.abs() {
        d if !is_cubic => (1.0 - d).max(0.0),
        d if d <= 1.0 => (a + 2.0) * d.powi(3) - (a + 3.0) * d.powi(2) + 1.0,
        d if d < 2.0 => a * (d - 1.0) * (d - 2.0).powi(2),
        _ => 0.0,
    };
    (weight, if is_cubic { 2.0 } else { 1.0 })
}

/// The whole positions that the filter takes in around `centre`, with their weights.
fn around(centre: f64, mode: Interpolation) -> impl Iterator<Item = (f64, f64)> {
    let (weight, reach) = filter(mode, -0.75);
    let places = (0..2 * reach as usize).map(move |i| centre.floor() - reach + 1.0 + i as f64);
    places.map(move |place| (place, weight(place - centre)))
}

fn resizing(
    at: usize,
    [from, to]: [usize; 2],
    mode: Interpolation,
    align_corners: bool,
    antialias: bool,
) -> Taps {
    let inside = |place: f64| (place as usize).min(from - 1);
    let nearest = |at: f32| vec![(inside((at * (from as f32 / to as f32)).into()), 1.0)];
    let scale = match (align_corners, to) {
        (true, 1) => 0.0,
        (true, _) => (from - 1) as f64 / (to - 1) as f64,
        (false, _) => from as f64 / to as f64,
    };
    let middle = scale * (at as f64 + 0.5) - 0.5;
    match mode {
        Interpolation::Nearest => nearest(at as f32),
        Interpolation::NearestExact => nearest(at as f32 + 0.5),
        _ if antialias => {
            let (weight, _) = filter(mode, -0.5);
            let all =
                (0..from).map(|place| (place, weight((place as f64 - middle) / scale.max(1.0))));
            let taps: Taps = all.filter(|tap| tap.1 != 0.0).collect();
            let total: f64 = taps.iter().map(|tap| tap.1).sum();
            taps.iter().map(|tap| (tap.0, tap.1 / total)).collect()
        }
        _ => {
            let centre = if align_corners {
                scale * at as f64
            } else {
                middle
            };
            around(centre, mode)
                .map(|(place, weight)| (inside(place), weight))
                .collect()
        }
    }
}

fn sampling(
    point: f64,
    size: usize,
    mode: Interpolation,
    padding: GridPadding,
    align_corners: bool,
) -> Taps {
    let last = size as f64 - 1.0;
    let [low, high] = if align_corners {
        [0.0, last]
    } else {
        [-0.5, last + 0.5]
    };
    let padded = |at: f64| match padding {
        GridPadding::Zeros => at,
        GridPadding::Reflection if high > low => {
            let phase = (at - low).rem_euclid(2.0 * (high - low));
            (high - (high - low - phase).abs()).clamp(0.0, last)
        }
        _ => at.clamp(0.0, last),
    };
    let at = low + (point + 1.0) / 2.0 * (high - low);
    let taps: Vec<_> = match mode {
        Interpolation::Linear => around(padded(at), mode).collect(),
        Interpolation::Cubic => around(at, mode)
            .map(|(place, weight)| (padded(place), weight))
            .collect(),
        _ => vec![(padded(at).round_ties_even(), 1.0)],
    };
    let inside = taps.into_iter().filter(|tap| (0.0..=last).contains(&tap.0));
    inside
        .map(|(place, weight)| (place as usize, weight))
        .collect()
}
