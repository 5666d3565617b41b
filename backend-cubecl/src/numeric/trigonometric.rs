//! Sine and cosine of any angle, within 2 ULP.

use super::exact::{has_library, multiply_high};
use super::{is_finite, magnitude, nan_if, polynomial, sign_bit, unless};
use crate::ir::{F32, Value, uint};

/// The binary digits of 2/π, after a word of zeros for its integer part.
const TWO_OVER_PI: [u32; 8] = [
    0,
    0xa2f9_836e,
    0x4e44_1529,
    0xfc27_57d1,
    0xf534_ddc0,
    0xdb62_9599,
    0x3c43_9041,
    0xfe51_63ab,
];
/// π/2, times 2^31.
const HALF_PI: u32 = 0xc90f_daa2;

/// The high word of `high:low` shifted left by less than 32.
fn shift_pair(high: Value, low: Value, by: Value) -> Value {
    (high << by) | ((low >> 1) >> (uint(31) - by))
}

/// `|x|` as a count of quarter turns and an angle within an eighth of a turn.
///
/// This is Payne and Hanek's reduction: of the digits of 2/π, only those that affect the last two
/// bits of the count and the 62 after the point are multiplied, in integers.
fn reduce(x: Value) -> (Value, Value) {
    let size = magnitude(x);
    let significand = (size & 0x7f_ffff) | 0x80_0000;
    let first_digit = (size >> 23).max(120) - 120;
    let (first_word, by) = (first_digit / 32, first_digit % 32);
    let words: [Value; 4] = std::array::from_fn(|i| {
        (1..5).fold(uint(TWO_OVER_PI[i]), |word, skip| {
            first_word
                .eq(skip)
                .select(uint(TWO_OVER_PI[i + skip as usize]), word)
        })
    });
    let [top, middle, bottom] = [0, 1, 2].map(|i| shift_pair(words[i], words[i + 1], by));
    let carried = multiply_high(significand, bottom);
    let low = significand * middle + carried;
    let high =
        significand * top + multiply_high(significand, middle) + low.lt(carried).select(uint(1), 0);

    let quarter_turns = (high + (1 << 29)) >> 30;
    let (high, low) = (shift_pair(high, low, uint(2)), low << 2);
    let negative = (high.signed() >> 31).bits();
    let (high, low) = (high ^ negative, low ^ negative);
    // No f32 is closer to a quarter turn than 2^-30 of one, so the high word is never zero.
    let zeros = (high | 1).leading_zeros();
    let radians = multiply_high(shift_pair(high, low, zeros), uint(HALF_PI)).to(F32);
    let angle = ((radians.bits() - ((zeros + 31) << 23)) | (negative << 31)).as_float();

    let is_small = size.lt(0.78f32.to_bits());
    (
        is_small.select(uint(0), quarter_turns),
        unless(is_small, size, angle),
    )
}

/// The sine of `|x|` plus some quarter turns.
fn shifted_sine(x: Value, shift: u32) -> Value {
    const SINE: [f64; 4] = [-1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0];
    const COSINE: [f64; 6] = [
        1.0,
        -0.5,
        1.0 / 24.0,
        -1.0 / 720.0,
        1.0 / 40_320.0,
        -1.0 / 3_628_800.0,
    ];
    let (quarter_turns, angle) = reduce(x);
    let (quadrant, square) = (quarter_turns + shift, angle * angle);
    let sine = (angle * square).mul_add(polynomial(square, &SINE), angle);
    let result = (quadrant & 1)
        .eq(0)
        .select(sine, polynomial(square, &COSINE));
    nan_if(
        !is_finite(x),
        (result.bits() ^ ((quadrant & 2) << 30)).as_float(),
    )
}

pub(crate) fn sin(x: Value) -> Value {
    if has_library(x) {
        return x.device_sin();
    }
    let result = (shifted_sine(x, 0).bits() ^ sign_bit(x)).as_float();
    unless(magnitude(x).lt(1e-8f32.to_bits()), x.bits(), result)
}

pub(crate) fn cos(x: Value) -> Value {
    if has_library(x) {
        x.device_cos()
    } else {
        shifted_sine(x, 1)
    }
}
