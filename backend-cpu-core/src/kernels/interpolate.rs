//! Resizing over one or two axes: across each row, and then down.

use tensorjack::backend::{Buffer, Operand};
use tensorjack::{Interpolation, Result, Spec};

use super::pool::each_plane;
use crate::cpu::Cpu;
use crate::simd::dispatch;

/// For each tap, the old position that each new one reads, and with what weight.
type Taps = Vec<(Vec<u32>, Vec<f32>)>;

pub(crate) fn knows(mode: Interpolation) -> bool {
    use Interpolation::*;
    matches!(mode, Nearest | NearestExact | Linear | Cubic)
}

fn taps(from: usize, to: usize, mode: Interpolation, align_corners: bool) -> Taps {
    // Where a new pixel's centre lies among the old ones', as a fraction.
    let centre = |at: i64| match (from as i64, to as i64) {
        (from, to) if align_corners => (at * (from - 1), (to - 1).max(1)),
        (from, to) => ((2 * at + 1) * from - to, 2 * to),
    };
    let read = |at: i64, tap: i64| {
        let (distance, unit) = centre(at);
        let distance = if mode == Interpolation::Linear {
            distance.max(0)
        } else {
            distance
        };
        let away = (tap as f64 - distance.rem_euclid(unit) as f64 / unit as f64).abs();
        // PyTorch picks the nearest pixel in `f32`.
        let nearest = |at: f32| ((at * (from as f32 / to as f32)) as i64, 1.0);
        let (place, weight) = match mode {
            _ if from == to => (at, 1.0),
            Interpolation::Nearest => nearest(at as f32),
            Interpolation::NearestExact => nearest(at as f32 + 0.5),
            Interpolation::Linear => (distance.div_euclid(unit) + tap, 1.0 - away),
            _ => (distance.div_euclid(unit) + tap, cubic(away)),
        };
        (place.clamp(0, from as i64 - 1) as u32, weight as f32)
    };
    let taps = match mode {
        Interpolation::Linear if from != to => 0..2,
        Interpolation::Cubic if from != to => -1..3,
        _ => 0..1,
    };
    taps.map(|tap| (0..to as i64).map(|at| read(at, tap)).unzip())
        .collect()
}

/// Keys' kernel, with a slope of -0.75 at 1, up to a distance of 2.
fn cubic(away: f64) -> f64 {
    match away < 1.0 {
        true => (1.25 * away - 2.25) * away * away + 1.0,
        false => -0.75 * (away - 1.0) * (away - 2.0) * (away - 2.0),
    }
}

pub(crate) fn interpolate(
    cpu: &Cpu,
    inputs: &[Operand],
    mode: Interpolation,
    align_corners: bool,
    output: &Spec,
) -> Result<Buffer> {
    let sizes = |shape: &[usize]| {
        [
            shape[2..shape.len() - 1].iter().product(),
            shape[shape.len() - 1],
        ]
    };
    let (from, to) = (sizes(inputs[0].shape()), sizes(output.shape()));
    let [down, across] = [0, 1].map(|axis| taps(from[axis], to[axis], mode, align_corners));
    each_plane(cpu, inputs, output, |[x], out, [rows, ..]| {
        // The last few rows that were resized, each in the slot of its number.
        let (rows, mut held) = (rows.values::<f32>(4 * to[1]), [u32::MAX; 4]);
        // Adding to it keeps a zero's sign.
        out.fill(-0.0);
        dispatch!(cpu.level, _ => for (at, out) in out.chunks_exact_mut(to[1]).enumerate() {
            for (places, weights) in &down {
                let (place, weight, slot) = (places[at], weights[at], places[at] as usize % 4);
                let row = &mut rows[slot * to[1]..][..to[1]];
                if std::mem::replace(&mut held[slot], place) != place {
                    let old = &x[place as usize * from[1]..][..from[1]];
                    row.fill(-0.0);
                    for (places, weights) in &across {
                        let taps = row.iter_mut().zip(places).zip(weights);
                        taps.for_each(|((sum, &place), weight)| *sum += old[place as usize] * weight);
                    }
                }
                out.iter_mut().zip(&*row).for_each(|(sum, x)| *sum += x * weight);
            }
        })
    })
}
