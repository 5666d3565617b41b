//! Seeded values for the inputs of cases.

use tensorjack::DType;
use tensorjack::quant::QuantFormat;

use crate::array::{Array, count};
use crate::number::{FloatFormat, Number, integer_range};

/// SplitMix64. It is written out because a case's name must mean the same values in every release.
pub(crate) struct Rng(u64);

impl Rng {
    pub fn from_name(name: &str) -> Self {
        let hash = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self(name.bytes().fold(0xcbf2_9ce4_8422_2325, hash))
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A size from 1 to `most`, with a logarithm that is uniform, and often beside a round number.
    pub fn size(&mut self, most: usize) -> usize {
        let size = libm::exp(self.between(0.0, libm::log(most as f64 + 1.0))) as usize;
        let round = match self.below(4) {
            0 => size.next_power_of_two(),
            1 => size.next_multiple_of(16),
            _ => return size.clamp(1, most),
        };
        (round + self.pick(&[0, 1, 1, 2]) - 1).clamp(1, most)
    }

    /// Of either sign, with a logarithm that is uniform between those of the limits.
    fn magnitude(&mut self, low: f64, high: f64) -> f64 {
        self.pick(&[-1.0, 1.0]) * libm::exp(self.between(libm::log(low), libm::log(high)))
    }
}

/// How many values [`Fill::Special`] cycles through.
pub(crate) const SPECIALS: usize = 19;

/// The kind of values in an input.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fill {
    /// Floats within ±4, and integers within ±100.
    Ordinary,
    /// From the first limit up to the second, which integers never reach.
    Between(f64, f64),
    /// Large, but with finite squares in the accumulator. Integers take their whole range.
    Huge,
    /// Small, but with normal squares in the accumulator.
    Tiny,
    /// Every magnitude that the dtype holds, except those that a backend may flush.
    Wide,
    /// A few whole numbers and halves, repeated.
    Ties,
    /// NaN, the infinities, both zeros and the ends of the range, or their like for integers.
    Special,
    /// Ordinary values, with one in `.1` replaced by one of these.
    Sprinkled(&'static [f64], usize),
    /// These values, over and over.
    Cycle(&'static [f64]),
    /// Indices of 0 to 2, but for this value at this position.
    Once(f64, usize),
    /// A mask that shows only the positions from the first up to the second.
    Showing(usize, usize),
    /// Masks of this height and width, each of which hides its own squares of 64, but for a rare position.
    Patches([usize; 2]),
    /// The bytes of packed blocks: random, but with finite scales.
    Blocks(QuantFormat),
    /// Values at and beside those where a cast to this dtype rounds the other way, saturates or wraps.
    Boundaries(DType),
    /// Each value of a 16-bit float in turn, but for those that a backend may flush.
    Every,
    /// Matrices of this size that are far from singular: one large element a row, this far right of the diagonal.
    Dominant(usize, usize),
    /// Rows of this length that never fall, and have each value twice.
    Ascending(usize),
}

impl Fill {
    /// Valid indices into a dim of this size.
    pub fn below(size: usize) -> Self {
        Self::Between(0.0, size as f64)
    }

    pub fn array(self, dtype: DType, shape: &[usize], rng: &mut Rng) -> Array {
        let values = (0..count(shape)).map(|position| match FloatFormat::of(dtype) {
            _ if let Self::Boundaries(to) = self => boundary(dtype, to, position, rng),
            _ if let Self::Ascending(len) = self => {
                Number::Int((position % len / 2 + position / len % 3) as i64).cast(dtype)
            }
            Some(format) => Number::Float(format.round(self.float(format, position, rng))),
            None => Number::Int(self.integer(dtype, position, rng)).cast(dtype),
        });
        Array::new(dtype, shape, values)
    }

    fn float(self, format: FloatFormat, position: usize, rng: &mut Rng) -> f64 {
        let (max, is_f16) = (format.max(), format == FloatFormat::F16);
        let least = if is_f16 {
            format.ulp(0.0)
        } else {
            format.min_normal()
        };
        match self {
            Self::Between(low, high) => rng.between(low, high),
            Self::Huge if is_f16 => rng.magnitude(1e3, 6e4),
            Self::Huge => rng.magnitude(libm::pow(max, 0.4), libm::pow(max, 0.44)),
            Self::Tiny if is_f16 => rng.magnitude(least, 1e-3),
            Self::Tiny => rng.magnitude(libm::pow(max, -0.44), libm::pow(max, -0.4)),
            Self::Wide => rng.magnitude(2.0 * least, max / 2.0),
            Self::Ties => (rng.below(11) as f64 - 5.0) / 2.0,
            Self::Special => {
                let magnitudes = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, least, max, f64::INFINITY];
                let (pair, sign) = (
                    position % SPECIALS / 2,
                    [1.0, -1.0][position % SPECIALS % 2],
                );
                magnitudes
                    .get(pair)
                    .map_or(f64::NAN, |magnitude| sign * magnitude)
            }
            Self::Sprinkled(values, period) if rng.below(period) == 0 => rng.pick(values),
            Self::Cycle(values) => values[position % values.len()],
            Self::Showing(start, end) if (start..end).contains(&position) => 0.0,
            Self::Showing(..) => f64::NEG_INFINITY,
            Self::Patches(size) if shows(size, position, rng) => 0.0,
            Self::Patches(_) => f64::NEG_INFINITY,
            Self::Dominant(n, shift) if (position / n + shift) % n == position % n => {
                rng.between(1.2, 2.0)
            }
            Self::Dominant(n, _) => rng.between(-1.0, 1.0) / n as f64,
            Self::Every if is_f16 => half::f16::from_bits(position as u16).into(),
            Self::Every => unflushed(half::bf16::from_bits(position as u16).into()),
            Self::Ordinary
            | Self::Sprinkled(..)
            | Self::Blocks(_)
            | Self::Boundaries(_)
            | Self::Ascending(_)
            | Self::Once(..) => rng.between(-4.0, 4.0),
        }
    }

    fn integer(self, dtype: DType, position: usize, rng: &mut Rng) -> i64 {
        let (min, max) = integer_range(dtype);
        let within = |low: i64, high: i64, rng: &mut Rng| {
            let (low, high) = (low.clamp(min, max), high.clamp(min, max));
            low + rng.below((high - low + 1).max(1) as usize) as i64
        };
        match self {
            Self::Cycle(values) => values[position % values.len()] as i64,
            Self::Sprinkled(values, period) if rng.below(period) == 0 => rng.pick(values) as i64,
            Self::Once(value, at) if position == at => value as i64,
            Self::Once(..) => within(0, 2, rng),
            Self::Showing(start, end) => (start..end).contains(&position).into(),
            Self::Patches(size) => shows(size, position, rng).into(),
            _ if dtype == DType::Bool => within(0, 1, rng),
            Self::Between(low, high) => within(low.ceil() as i64, high.ceil() as i64 - 1, rng),
            Self::Blocks(format) => block_byte(format, position % format.block_bytes(), rng).into(),
            Self::Huge => rng.bits() as i64,
            Self::Wide => rng.bits() as i64 >> rng.below(64),
            Self::Ties | Self::Tiny => within(-2, 2, rng),
            Self::Special => {
                let small = [0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 63, 64, (1 << 24) + 1];
                let ends = [min, min + 1, max / 2 + 1, max - 1, max];
                small
                    .into_iter()
                    .chain(ends)
                    .nth(position % SPECIALS)
                    .unwrap_or(0)
            }
            Self::Ordinary
            | Self::Sprinkled(..)
            | Self::Boundaries(_)
            | Self::Every
            | Self::Dominant(..)
            | Self::Ascending(_) => within(-100, 100, rng),
        }
    }
}

/// Whether [`Fill::Patches`] shows a position.
fn shows([rows, columns]: [usize; 2], position: usize, rng: &mut Rng) -> bool {
    let (matrix, row) = (position / (rows * columns), position / columns % rows);
    let patch =
        ((matrix as u64) << 40) + ((row as u64 / 64) << 20) + (position % columns / 64) as u64;
    Rng(patch).below(2) == 0 || rng.below(10_000) == 0
}

/// Zero in place of a value that is subnormal in `f32`.
fn unflushed(value: f64) -> f64 {
    match value.abs() < FloatFormat::F32.min_normal() {
        true => 0.0,
        false => value,
    }
}

/// A value of `from` at a boundary of `to`, or next to it on either side, by turns.
fn boundary(from: DType, to: DType, position: usize, rng: &mut Rng) -> Number {
    let (side, sign) = (position as i64 % 3 - 1, rng.pick(&[-1, 1]));
    let power = position / 3;
    // The boundary is `odd` times 2 to the power `exponent`.
    let (odd, exponent) = match (FloatFormat::of(to), FloatFormat::of(from)) {
        (Some(to), from) => {
            // Halfway between two values: the first, the last or any with one exponent.
            let (least, any) = (1 << to.digits, rng.bits() as i64);
            let odd = least | rng.pick(&[0, 2, least - 1, any & (least - 1)]) | 1;
            match (from, to == FloatFormat::F16) {
                (None, _) => (odd, (power % (63 - to.digits as usize)) as i32),
                // The subnormals of f16 have fewer digits.
                (_, true) if power.is_multiple_of(4) => (odd >> (1 + rng.below(11)) | 1, -25),
                (_, true) => (odd, (power % 31) as i32 - 25),
                (_, false) => (odd, (power % 127) as i32 * 2 - 125 - to.digits),
            }
        }
        (None, Some(_)) if power.is_multiple_of(2) => (1 + rng.below(600) as i64, -1),
        (None, _) => (1, rng.pick(&[0, 7, 8, 15, 16, 23, 24, 31, 32, 53, 63, 64])),
    };
    match FloatFormat::of(from) {
        None => {
            let at = (i128::from(odd) << exponent) + i128::from(side);
            Number::Int((at as i64).wrapping_mul(sign)).cast(from)
        }
        Some(from) => {
            let at = from
                .round(libm::ldexp(odd as f64, exponent))
                .min(from.max());
            let step = from.ulp(if side < 0 { at.next_down() } else { at });
            Number::Float(unflushed(from.round(at + side as f64 * step) * sign as f64))
        }
    }
}

fn block_byte(format: QuantFormat, place: usize, rng: &mut Rng) -> u8 {
    use QuantFormat::*;
    let byte = rng.bits() as u8;
    match (format, place) {
        // The top byte of an f32: a scale from 1/128 to 2.
        (Nf4, 3) => 0x3c | byte & 0x03,
        // An exponent: a scale from 1/256 to 2^7.
        (MXFP4, 0) => 120 + byte % 16,
        // The top byte of an f16: a scale of either sign, mostly near 1/64, and at times subnormal.
        (Q8_0 | Q4_0 | Q5_0 | IQ4_NL | IQ4_XS, 1)
        | (Q2_K, 81 | 83)
        | (Q3_K, 109)
        | (Q4_1 | Q5_1 | Q4_K | Q5_K, 1 | 3)
        | (Q6_K, 209) => match rng.below(8) {
            0 => byte & 0x83,
            _ => 0x20 | byte & 0x8f,
        },
        _ => byte,
    }
}
