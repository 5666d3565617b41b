//! Reading images at points that a tensor gives.

use alloc::vec;
use alloc::vec::Vec;

use super::taps::CUBIC;
use super::{GridPadding, Interpolation};
use crate::{DType, Result, Tensor};

pub(super) fn sample(
    x: &Tensor,
    grid: &Tensor,
    mode: Interpolation,
    padding: GridPadding,
    align_corners: bool,
) -> Result<Tensor> {
    let ([batch, channels, height, width], [_, rows, columns, _]) = (x.sizes()?, grid.sizes()?);
    let taps = |coordinate: usize, size| {
        let points = grid
            .select(3, coordinate)?
            .reshape([batch, 1, rows * columns])?;
        Axis {
            size,
            padding,
            align_corners,
        }
        .taps(&points, mode)
    };
    let (across, down) = (taps(0, width)?, taps(1, height)?);
    let (pixels, shape) = (x.flatten(2, 3)?, [batch, channels, rows * columns]);
    let mut sum = x.constant(0)?;
    for row in &down {
        for column in &across {
            let places = row.place.mul(width)?.add(&column.place)?.expand(shape)?;
            let values = pixels
                .gather(2, &places)?
                .masked_fill(&row.is_outside.bitwise_or(&column.is_outside)?, 0)?;
            sum = sum.add(&values.mul(&row.weight.mul(&column.weight)?)?)?;
        }
    }
    sum.reshape([batch, channels, rows, columns])
}

struct Tap {
    place: Tensor,
    is_outside: Tensor,
    weight: Tensor,
}

struct Axis {
    size: usize,
    padding: GridPadding,
    align_corners: bool,
}

impl Axis {
    /// Where the point -1 is, in pixels, and how far the point 1 is from there.
    fn extent(&self) -> (f64, f64) {
        match self.align_corners {
            true => (0.0, self.size as f64 - 1.0),
            false => (-0.5, self.size as f64),
        }
    }

    fn taps(&self, points: &Tensor, mode: Interpolation) -> Result<Vec<Tap>> {
        let (start, span) = self.extent();
        let mut at = points.add(1)?.mul(span / 2.0)?.add(start)?;
        // The cubic mode pads each of its taps instead.
        if mode != Interpolation::Cubic {
            at = self.padded(&at)?;
        }
        let left = at.floor()?;
        let past = at.sub(&left)?;
        let taps = match mode {
            // The weight is 1, and gives the grid its gradient of zero.
            Interpolation::Nearest | Interpolation::NearestExact => vec![(
                at.round()?,
                left.isnan()?.where_cond(&left, &at.constant(1)?)?,
            )],
            Interpolation::Linear => vec![(left.clone(), (1.0 - &past)?), (left.add(1)?, past)],
            Interpolation::Cubic => {
                let near =
                    |d: &Tensor| d.mul(CUBIC + 2.0)?.sub(CUBIC + 3.0)?.mul(d)?.mul(d)?.add(1);
                let far = |d: &Tensor, rest: &Tensor| d.mul(rest)?.mul(rest)?.mul(CUBIC);
                let short = (1.0 - &past)?;
                let weights = [
                    far(&past, &short)?,
                    near(&past)?,
                    near(&short)?,
                    far(&short, &past)?,
                ];
                let tap = |(step, weight)| Ok((self.padded(&left.add(step)?)?, weight));
                (-1..3).zip(weights).map(tap).collect::<Result<_>>()?
            }
        };
        let tap = |(at, weight): (Tensor, Tensor)| {
            let inside = at.clamp(0, self.size - 1)?;
            Ok(Tap {
                is_outside: inside.ne(&at)?,
                place: inside.cast(DType::U32)?,
                weight,
            })
        };
        taps.into_iter().map(tap).collect()
    }

    fn padded(&self, at: &Tensor) -> Result<Tensor> {
        let (start, span) = self.extent();
        match self.padding {
            GridPadding::Zeros => return Ok(at.clone()),
            GridPadding::Reflection if span > 0.0 => {
                let phase = at.sub(start)?.abs()?.fmod(2.0 * span)?;
                phase
                    .gt(span)?
                    .where_cond(&(2.0 * span - &phase)?, &phase)?
                    .add(start)?
            }
            GridPadding::Border | GridPadding::Reflection => at.clone(),
        }
        .clamp(0, self.size - 1)
    }
}
