//! The primitive elementwise functions, over strips of each type that kernels compute in.

use std::hint::select_unpredictable;

use tensorjack::op::{BinaryOp, CompareOp, UnaryOp};

use super::math;
use crate::convert::{Wide, each};
use crate::simd::{Level, dispatch};

/// A type with the primitives' arithmetic. Ops that the interface refuses for it do nothing.
pub(crate) trait Arithmetic: Wide {
    fn unary(level: Level, op: UnaryOp, x: &[Self], out: &mut [Self]);
    fn binary(level: Level, op: BinaryOp, a: &[Self], b: &[Self], out: &mut [Self]);
}

/// `out[i] = function(a[i], b[i])`, vectorized.
#[inline(always)]
fn pairs<T: Copy, Out>(
    level: Level,
    a: &[T],
    b: &[T],
    out: &mut [Out],
    function: impl Fn(T, T) -> Out,
) {
    dispatch!(level, _ => out.iter_mut().zip(a).zip(b).for_each(|((out, &a), &b)| *out = function(a, b)));
}

/// For functions that call a library, and so gain nothing from vector instructions.
fn one_by_one<T: Copy>(x: &[T], out: &mut [T], function: impl Fn(T) -> T) {
    out.iter_mut()
        .zip(x)
        .for_each(|(out, &x)| *out = function(x));
}

fn pair_by_pair<T: Copy>(a: &[T], b: &[T], out: &mut [T], function: impl Fn(T, T) -> T) {
    out.iter_mut()
        .zip(a)
        .zip(b)
        .for_each(|((out, &a), &b)| *out = function(a, b));
}

#[inline(always)]
pub(crate) fn maximum<W: Wide>(a: W, b: W) -> W {
    select_unpredictable((a > b) | a.is_nan(), a, b)
}

#[inline(always)]
pub(crate) fn minimum<W: Wide>(a: W, b: W) -> W {
    select_unpredictable((a < b) | a.is_nan(), a, b)
}

pub(crate) fn compare<W: Wide>(level: Level, op: CompareOp, a: &[W], b: &[W], out: &mut [u8]) {
    match op {
        CompareOp::Eq => pairs(level, a, b, out, |a, b| u8::from(a == b)),
        CompareOp::Ne => pairs(level, a, b, out, |a, b| u8::from(a != b)),
        CompareOp::Lt => pairs(level, a, b, out, |a, b| u8::from(a < b)),
        CompareOp::Le => pairs(level, a, b, out, |a, b| u8::from(a <= b)),
        CompareOp::Gt => compare(level, CompareOp::Lt, b, a, out),
        CompareOp::Ge => compare(level, CompareOp::Le, b, a, out),
    }
}

/// Maps a strip through a function of `math`.
macro_rules! vectorized {
    ($level:expr, $x:expr, $out:expr, |$simd:ident, $value:ident| $body:expr) => {
        $crate::simd::dispatch!($level, $simd => $crate::kernels::vector::map($simd, $x, $out, #[inline(always)] |$value| $body))
    };
}
pub(crate) use vectorized;

macro_rules! float_arithmetic {
    ($float:ty, $transcendental:ident) => {
        impl Arithmetic for $float {
            fn unary(level: Level, op: UnaryOp, x: &[Self], out: &mut [Self]) {
                match op {
                    UnaryOp::Neg => each(level, x, out, |x| -x),
                    UnaryOp::Abs => each(level, x, out, Self::abs),
                    UnaryOp::Sqrt => each(level, x, out, Self::sqrt),
                    UnaryOp::Floor => each(level, x, out, Self::floor),
                    UnaryOp::Ceil => each(level, x, out, Self::ceil),
                    UnaryOp::Round => each(level, x, out, Self::round_ties_even),
                    UnaryOp::Trunc => each(level, x, out, Self::trunc),
                    _ => $transcendental(level, op, x, out),
                }
            }

            fn binary(level: Level, op: BinaryOp, a: &[Self], b: &[Self], out: &mut [Self]) {
                match op {
                    BinaryOp::Add => pairs(level, a, b, out, |a, b| a + b),
                    BinaryOp::Sub => pairs(level, a, b, out, |a, b| a - b),
                    BinaryOp::Mul => pairs(level, a, b, out, |a, b| a * b),
                    BinaryOp::Div => pairs(level, a, b, out, |a, b| a / b),
                    BinaryOp::Maximum => pairs(level, a, b, out, maximum),
                    BinaryOp::Minimum => pairs(level, a, b, out, minimum),
                    BinaryOp::Fmod => pair_by_pair(a, b, out, |a, b| a % b),
                    BinaryOp::Pow => pair_by_pair(a, b, out, Self::powf),
                    BinaryOp::And
                    | BinaryOp::Or
                    | BinaryOp::Xor
                    | BinaryOp::ShiftLeft
                    | BinaryOp::ShiftRight => {}
                }
            }
        }
    };
}
float_arithmetic!(f32, transcendental_f32);
float_arithmetic!(f64, transcendental_f64);

fn library_function(op: UnaryOp) -> fn(f64) -> f64 {
    match op {
        UnaryOp::Exp => f64::exp,
        UnaryOp::Expm1 => f64::exp_m1,
        UnaryOp::Log => f64::ln,
        UnaryOp::Log1p => f64::ln_1p,
        // MinGW's own are wrong for large angles.
        UnaryOp::Sin if cfg!(windows) => libm::sin,
        UnaryOp::Cos if cfg!(windows) => libm::cos,
        UnaryOp::Sin => f64::sin,
        UnaryOp::Cos => f64::cos,
        UnaryOp::Tanh => f64::tanh,
        _ => libm::erf,
    }
}

fn transcendental_f64(_: Level, op: UnaryOp, x: &[f64], out: &mut [f64]) {
    one_by_one(x, out, library_function(op));
}

fn transcendental_f32(level: Level, op: UnaryOp, x: &[f32], out: &mut [f32]) {
    let library = library_function(op);
    match op {
        UnaryOp::Exp => vectorized!(level, x, out, |simd, x| math::exp(simd, x)),
        UnaryOp::Log => vectorized!(level, x, out, |simd, x| math::log(simd, x)),
        UnaryOp::Tanh => vectorized!(level, x, out, |simd, x| math::tanh(simd, x)),
        UnaryOp::Erf => vectorized!(level, x, out, |simd, x| math::erf(simd, x)),
        UnaryOp::Sin | UnaryOp::Cos => {
            each(
                level,
                x,
                out,
                #[inline(always)]
                |x| math::sine(x, u32::from(op == UnaryOp::Cos)),
            );
            if dispatch!(level, _ => x.iter().fold(false, |any, x| any | (x.abs() > math::MAX_ANGLE)))
            {
                let large = out
                    .iter_mut()
                    .zip(x)
                    .filter(|(_, x)| x.abs() > math::MAX_ANGLE);
                large.for_each(|(out, &x)| *out = library(x.into()) as f32);
            }
        }
        _ => one_by_one(x, out, |x| library(x.into()) as f32),
    }
}

impl Arithmetic for i64 {
    fn unary(level: Level, op: UnaryOp, x: &[Self], out: &mut [Self]) {
        match op {
            UnaryOp::Neg => each(level, x, out, Self::wrapping_neg),
            _ => each(level, x, out, Self::wrapping_abs),
        }
    }

    fn binary(level: Level, op: BinaryOp, a: &[Self], b: &[Self], out: &mut [Self]) {
        match op {
            BinaryOp::Add => pairs(level, a, b, out, Self::wrapping_add),
            BinaryOp::Sub => pairs(level, a, b, out, Self::wrapping_sub),
            BinaryOp::Mul => pairs(level, a, b, out, Self::wrapping_mul),
            BinaryOp::Div => {
                pair_by_pair(a, b, out, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) })
            }
            BinaryOp::Fmod => {
                pair_by_pair(a, b, out, |a, b| if b == 0 { 0 } else { a.wrapping_rem(b) })
            }
            BinaryOp::Pow => pair_by_pair(a, b, out, integer_power),
            BinaryOp::Maximum => pairs(level, a, b, out, maximum),
            BinaryOp::Minimum => pairs(level, a, b, out, minimum),
            BinaryOp::And => pairs(level, a, b, out, |a, b| a & b),
            BinaryOp::Or => pairs(level, a, b, out, |a, b| a | b),
            BinaryOp::Xor => pairs(level, a, b, out, |a, b| a ^ b),
            BinaryOp::ShiftLeft => {
                pairs(
                    level,
                    a,
                    b,
                    out,
                    |a, b| if (b as u64) < 64 { a << b } else { 0 },
                )
            }
            BinaryOp::ShiftRight => pairs(level, a, b, out, |a, b| a >> (b as u64).min(63)),
        }
    }
}

fn integer_power(mut base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    let (mut result, mut bits) = (1_i64, exponent.unsigned_abs());
    while bits > 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        (base, bits) = (base.wrapping_mul(base), bits >> 1);
    }
    result
}
