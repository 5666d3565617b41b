//! Ops that make a tensor from attributes alone.

use std::f64::consts::TAU;

use tensorjack::DType;

use super::arguments::unknown;
use super::bound::{Estimate, Precision};
use crate::array::{Array, count};
use crate::case::call::create::Call;
use crate::number::{FloatFormat, Number};

pub fn apply(call: &Call, args: &[&Array]) -> Result<Vec<Estimate>, String> {
    let result: Estimate = match (call, args) {
        (
            Call::Full {
                shape,
                value,
                dtype,
            },
            [],
        ) => Array::from_fn(*dtype, shape, |_| value.cast(*dtype)).into(),
        (
            &Call::Arange {
                start,
                end,
                step,
                dtype,
            },
            [],
        ) => arange(start, end, step, dtype),
        (&Call::Eye { n, dtype }, []) => {
            Array::from_fn(dtype, &[n, n], |at| (at[0] == at[1]).into()).into()
        }
        (Call::Rand { shape, seed, dtype }, []) => rand(shape, *seed, *dtype).into(),
        (Call::Randn { shape, seed, dtype }, []) => randn(shape, *seed, *dtype),
        _ => return Err(unknown(call, args)),
    };
    Ok(vec![result])
}

pub fn arange(start: Number, end: Number, step: Number, dtype: DType) -> Estimate {
    if FloatFormat::of(dtype).is_none() {
        let [start, end, step] = [start, end, step].map(|number| i128::from(number.int()));
        let length = (end - start + step - step.signum()) / step;
        let values = (0..length).map(|i| Number::Int((start + i * step) as i64));
        return Array::new(dtype, &[length.max(0) as usize], values).into();
    }
    let (start, step) = (start.float(), step.float());
    let length = ((end.float() - start) / step).ceil() as usize;
    let epsilon = Precision::of(dtype).epsilon();
    Estimate::from_fn(dtype, &[length], |index| {
        let distance = index[0] as f64 * step;
        (
            start + distance,
            2.0 * epsilon * (start.abs() + distance.abs()),
        )
    })
}

pub fn rand(shape: &[usize], seed: u64, dtype: DType) -> Array {
    let bits = FloatFormat::of(dtype).map_or(32, |format| format.digits.min(32));
    let unit = |i| f64::from(random_word(seed, i) >> (32 - bits)) / 2f64.powi(bits);
    Array::new(dtype, shape, (0..count(shape)).map(unit).map(Number::Float))
}

pub fn randn(shape: &[usize], seed: u64, dtype: DType) -> Estimate {
    let epsilon = Precision::of(dtype).epsilon();
    let top_bits = |i| f64::from(random_word(seed, i) >> 8);
    let normal = |i| {
        let (u1, u2) = (
            (top_bits(2 * i) + 1.0) / 16777216.0,
            top_bits(2 * i + 1) / 16777216.0,
        );
        let radius = (-2.0 * libm::log(u1)).sqrt();
        // The square root magnifies the logarithm's error where the radius is small.
        let bound = epsilon * (24.0 * radius + 8.0 / radius.max(epsilon.sqrt()));
        (radius * libm::cos(TAU * u2), bound)
    };
    Estimate::new(dtype, shape, (0..count(shape)).map(normal).collect())
}

pub fn random_word(seed: u64, i: usize) -> u32 {
    let block = i as u64 / 4;
    philox(
        [block as u32, (block >> 32) as u32, 0, 0],
        [seed as u32, (seed >> 32) as u32],
    )[i % 4]
}

/// Philox4x32-10.
fn philox(mut words: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let first = u64::from(words[0]) * 0xd251_1f53;
        let second = u64::from(words[2]) * 0xcd9e_8d57;
        words = [
            (second >> 32) as u32 ^ words[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ words[3] ^ key[1],
            first as u32,
        ];
        key = [
            key[0].wrapping_add(0x9e37_79b9),
            key[1].wrapping_add(0xbb67_ae85),
        ];
    }
    words
}

#[cfg(test)]
mod tests {
    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(
            super::philox([0; 4], [0; 2]),
            [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]
        );
        assert_eq!(
            super::philox([u32::MAX; 4], [u32::MAX; 2]),
            [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]
        );
    }
}
