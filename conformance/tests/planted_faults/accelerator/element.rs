//! The arithmetic of each dtype. A `bool` is a `u8` of 0 or 1.

use bytemuck::Pod;
use tensorjack::op::{BinaryOp, UnaryOp};

use super::elementwise::{map, update};

pub trait Element: Pod + PartialOrd {
    /// What sums and products accumulate in.
    type Wide: Copy + Default;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
    fn plus(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn times(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn to_f64(self) -> f64;
    fn from_f64(value: f64) -> Self;
    /// An unsigned key in the order of the sort.
    fn radix_key(self) -> u32;
    fn unary(op: UnaryOp, x: &[Self], out: &mut [Self]);
    fn binary(op: BinaryOp, a: &mut [Self], b: &[Self]);

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    fn larger(self, other: Self) -> Self {
        if self > other || self.is_nan() {
            self
        } else {
            other
        }
    }

    fn smaller(self, other: Self) -> Self {
        if self < other || self.is_nan() {
            self
        } else {
            other
        }
    }
}

impl Element for f32 {
    type Wide = f64;

    fn widen(self) -> f64 {
        self.into()
    }

    fn narrow(wide: f64) -> Self {
        wide as f32
    }

    fn plus(a: f64, b: f64) -> f64 {
        a + b
    }

    fn times(a: f64, b: f64) -> f64 {
        a * b
    }

    fn to_f64(self) -> f64 {
        self.into()
    }

    fn from_f64(value: f64) -> Self {
        value as f32
    }

    fn radix_key(self) -> u32 {
        match self {
            _ if self.is_nan() => u32::MAX,
            _ if self < 0.0 => !self.to_bits(),
            _ => self.to_bits() | 1 << 31,
        }
    }

    fn unary(op: UnaryOp, x: &[Self], out: &mut [Self]) {
        match op {
            UnaryOp::Neg => map(x, out, |x| -x),
            UnaryOp::Abs => map(x, out, f32::abs),
            UnaryOp::Sqrt => map(x, out, f32::sqrt),
            UnaryOp::Exp => map(x, out, f32::exp),
            UnaryOp::Expm1 => map(x, out, f32::exp_m1),
            UnaryOp::Log => map(x, out, f32::ln),
            UnaryOp::Log1p => map(x, out, f32::ln_1p),
            UnaryOp::Sin => map(x, out, f32::sin),
            UnaryOp::Cos => map(x, out, f32::cos),
            UnaryOp::Tanh => map(x, out, f32::tanh),
            UnaryOp::Erf => map(x, out, libm::erff),
            UnaryOp::Floor => map(x, out, f32::floor),
            UnaryOp::Ceil => map(x, out, f32::ceil),
            UnaryOp::Round => map(x, out, f32::round_ties_even),
            UnaryOp::Trunc => map(x, out, f32::trunc),
        }
    }

    fn binary(op: BinaryOp, a: &mut [Self], b: &[Self]) {
        match op {
            BinaryOp::Add => update(a, b, |a, b| a + b),
            BinaryOp::Sub => update(a, b, |a, b| a - b),
            BinaryOp::Mul => update(a, b, |a, b| a * b),
            BinaryOp::Div => update(a, b, |a, b| a / b),
            BinaryOp::Fmod => update(a, b, |a, b| a % b),
            BinaryOp::Pow => update(a, b, f32::powf),
            BinaryOp::Maximum => update(a, b, Self::larger),
            BinaryOp::Minimum => update(a, b, Self::smaller),
            _ => unreachable!("the interface gives bitwise ops no floats"),
        }
    }
}

macro_rules! integer {
    ($type:ty, $from_f64:expr) => {
        impl Element for $type {
            type Wide = Self;

            fn widen(self) -> Self {
                self
            }

            fn narrow(wide: Self) -> Self {
                wide
            }

            fn plus(a: Self, b: Self) -> Self {
                a.wrapping_add(b)
            }

            fn times(a: Self, b: Self) -> Self {
                a.wrapping_mul(b)
            }

            fn to_f64(self) -> f64 {
                self.into()
            }

            fn from_f64(value: f64) -> Self {
                $from_f64(value)
            }

            fn radix_key(self) -> u32 {
                (i64::from(self) - i64::from(Self::MIN)) as u32
            }

            fn unary(op: UnaryOp, x: &[Self], out: &mut [Self]) {
                match op {
                    UnaryOp::Neg => map(x, out, Self::wrapping_neg),
                    _ => map(x, out, |x| i64::from(x).unsigned_abs() as Self),
                }
            }

            fn binary(op: BinaryOp, a: &mut [Self], b: &[Self]) {
                // In 64 bits, a count of 32 shifts every bit out and no quotient overflows.
                let wide = i64::from;
                let count = |b: Self| (wide(b) as u64).min(32);
                match op {
                    BinaryOp::Add => update(a, b, Self::wrapping_add),
                    BinaryOp::Sub => update(a, b, Self::wrapping_sub),
                    BinaryOp::Mul => update(a, b, Self::wrapping_mul),
                    BinaryOp::Div => {
                        update(a, b, |a, b| wide(a).checked_div(wide(b)).unwrap_or(0) as _)
                    }
                    BinaryOp::Fmod => update(a, b, |a, b| a.checked_rem(b).unwrap_or(0)),
                    BinaryOp::Pow => update(a, b, |a, b| match (wide(a), wide(b)) {
                        (_, exponent @ 0..) => a.wrapping_pow(exponent as u32),
                        (1 | -1, exponent) => a.wrapping_pow(exponent as u32 & 1),
                        _ => 0,
                    }),
                    BinaryOp::Maximum => update(a, b, Self::max),
                    BinaryOp::Minimum => update(a, b, Self::min),
                    BinaryOp::And => update(a, b, |a, b| a & b),
                    BinaryOp::Or => update(a, b, |a, b| a | b),
                    BinaryOp::Xor => update(a, b, |a, b| a ^ b),
                    BinaryOp::ShiftLeft => update(a, b, |a, b| (wide(a) << count(b)) as _),
                    BinaryOp::ShiftRight => update(a, b, |a, b| (wide(a) >> count(b)) as _),
                }
            }
        }
    };
}
integer!(i32, |value| value as i32);
integer!(u32, |value| value as u32);
integer!(u8, |value| u8::from(value != 0.0));
