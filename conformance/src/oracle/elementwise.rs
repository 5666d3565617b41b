//! Unary and binary ops, with their bounds in units in the last place.

use std::cmp::Ordering;
use std::f64::consts::{FRAC_1_SQRT_2, PI};

use serde::Deserialize;
use serde_json::Value;
use tensorjack::op::BinaryOp;
use tensorjack::{DType, Scalar};

use super::arguments::broadcast_shape;
use super::arguments::unknown;
use super::bound::{Estimate, Precision};
use crate::array::Array;
use crate::case::call::elementwise::{Approximation, Binary, Call, Unary};
use crate::number::{Number, wrap};

pub fn apply(call: &Call, args: &[&Array]) -> Result<Vec<Estimate>, String> {
    let result: Estimate = match (call, args) {
        (&Call::Cast { dtype }, [x]) => cast(x, dtype),
        (&Call::Unary(op), [x]) => unary(op, x),
        (&Call::Gelu { approximate }, [x]) => gelu(x, approximate),
        (&Call::LeakyRelu { negative_slope }, [x]) => leaky_relu(x, negative_slope),
        (&Call::Clamp { min, max }, [x]) => clamp(x, min, max).into(),
        (&Call::Binary(op), [a, b]) => binary(op, a, b),
        (Call::Where {}, [condition, a, b]) => select(condition, a, b).into(),
        _ => return Err(unknown(call, args)),
    };
    Ok(vec![result])
}

pub fn unary(op: Unary, x: &Array) -> Estimate {
    let predicate = |test: fn(f64) -> bool| {
        Array::new(
            DType::Bool,
            &x.shape,
            x.iter().map(|value| test(value.float()).into()),
        )
        .into()
    };
    match op {
        Unary::Isnan => predicate(f64::is_nan),
        Unary::Isinf => predicate(f64::is_infinite),
        Unary::LogicalNot => predicate(|value| value == 0.0),
        _ if x.is_float() => map(x, |value, precision| float_unary(op, value, precision)),
        _ => {
            let result = |value: Number| wrap(integer_unary(op, value.int()), x.dtype);
            Array::new(x.dtype, &x.shape, x.iter().map(result).map(Number::Int)).into()
        }
    }
}

pub fn map(x: &Array, function: impl Fn(f64, Precision) -> (f64, f64)) -> Estimate {
    let precision = Precision::of(x.dtype);
    let pairs = x
        .iter()
        .map(|value| function(value.float(), precision))
        .collect();
    Estimate::new(x.dtype, &x.shape, pairs)
}

/// Rounding the argument of an exponential costs this many units in the result.
pub fn amplified(exponent: f64) -> f64 {
    2.0 * exponent.clamp(0.0, 1000.0)
}

fn float_unary(op: Unary, x: f64, precision: Precision) -> (f64, f64) {
    let ulps = |y: f64, count: f64| (y, precision.ulps(count, y));
    match op {
        Unary::Neg => (-x, 0.0),
        Unary::Abs => (x.abs(), 0.0),
        Unary::Sign => (if x == 0.0 { 0.0 } else { x.signum() }, 0.0),
        Unary::Floor => (x.floor(), 0.0),
        Unary::Ceil => (x.ceil(), 0.0),
        Unary::Round => (x.round_ties_even(), 0.0),
        Unary::Trunc => (x.trunc(), 0.0),
        Unary::Relu => (if x < 0.0 { 0.0 } else { x }, 0.0),
        Unary::Reciprocal => ulps(1.0 / x, 4.0),
        Unary::Sqrt => ulps(x.sqrt(), 4.0),
        Unary::Rsqrt => ulps(1.0 / x.sqrt(), 4.0),
        Unary::Exp => ulps(libm::exp(x), 8.0 + amplified(x.abs())),
        Unary::Expm1 => ulps(libm::expm1(x), 16.0 + amplified(x)),
        Unary::Log => (
            libm::log(x),
            precision.ulps(4.0, libm::log(x).abs().max(1.0)),
        ),
        Unary::Log1p => ulps(libm::log1p(x), 16.0),
        Unary::Sin => (libm::sin(x), precision.ulps(8.0, x.abs().min(1.0))),
        Unary::Cos => (libm::cos(x), precision.ulps(8.0, 1.0)),
        Unary::Tanh => ulps(libm::tanh(x), 16.0),
        Unary::Erf => ulps(libm::erf(x), 16.0),
        Unary::Sigmoid => ulps(1.0 / (1.0 + libm::exp(-x)), 16.0 + amplified(-x)),
        Unary::Silu => ulps(x / (1.0 + libm::exp(-x)), 32.0 + 2.0 * amplified(-x)),
        Unary::Softplus => {
            // PyTorch's threshold, which shows in f64.
            let y = if x > 20.0 {
                x
            } else {
                libm::log1p(libm::exp(x))
            };
            ulps(y, 32.0 + 2.0 * amplified(-x))
        }
        Unary::Isnan | Unary::Isinf | Unary::LogicalNot | Unary::BitwiseNot => {
            unreachable!("{op:?} gives no float")
        }
    }
}

fn integer_unary(op: Unary, x: i64) -> i64 {
    match op {
        Unary::Neg => x.wrapping_neg(),
        Unary::Abs => x.wrapping_abs(),
        Unary::Sign => x.signum(),
        Unary::Relu => x.max(0),
        Unary::BitwiseNot => !x,
        Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc => x,
        _ => unreachable!("{op:?} takes no integers"),
    }
}

pub fn gelu(x: &Array, approximate: Approximation) -> Estimate {
    map(x, |x, precision| {
        let gate = match approximate {
            Approximation::None => libm::erf(x * FRAC_1_SQRT_2),
            Approximation::Tanh => libm::tanh((2.0 / PI).sqrt() * (x + 0.044715 * x * x * x)),
        };
        // 1 + gate cancels for negative x, so the error scales with x and not with the result.
        (0.5 * x * (1.0 + gate), precision.ulps(16.0, x))
    })
}

/// The slope is rounded, and then the product.
fn leaky_relu(x: &Array, slope: f64) -> Estimate {
    map(x, |x, precision| match x > 0.0 {
        true => (x, 0.0),
        false => (slope * x, precision.ulps(2.0, slope * x)),
    })
}

pub fn clamp(x: &Array, min: Option<Number>, max: Option<Number>) -> Array {
    let limit = |value, end: Option<Number>, side| {
        end.map_or(value, |end| extreme(value, end.cast(x.dtype), side))
    };
    let clamped = |value| limit(limit(value, min, Ordering::Greater), max, Ordering::Less);
    Array::new(x.dtype, &x.shape, x.iter().map(clamped))
}

pub fn cast(x: &Array, dtype: DType) -> Estimate {
    if dtype.accumulator() == dtype {
        return x.cast(dtype).into();
    }
    // A value on its way to a half type may be rounded to f32 first.
    let pair = |value: Number| match value {
        // Nor does f32 hold an integer that f64 rounds, even onto a value that it does hold.
        Number::Int(whole) if whole as f64 as i128 != i128::from(whole) => {
            (whole as f64, Precision::of(dtype).ulps(1.0, whole as f64))
        }
        _ => (value.float(), rounding_to_f32(value.float())),
    };
    Estimate::new(dtype, &x.shape, x.iter().map(pair).collect())
}

/// The scalar is rounded to the accumulator, and so is the result before it is rounded to a half type.
pub fn with_scalar(
    op: BinaryOp,
    x: &Array,
    value: Scalar,
    reversed: bool,
) -> Result<Estimate, String> {
    let op = Binary::deserialize(Value::from(op.name())).map_err(|error| error.to_string())?;
    let value = if x.is_float() {
        Number::Float(value.to_f64())
    } else {
        Number::Int(value.to_i64())
    };
    let scalar = Array::new(x.dtype, &[], [value.cast(x.dtype.accumulator())]);
    let result = if reversed {
        binary(op, &scalar, x)
    } else {
        binary(op, x, &scalar)
    };
    if x.dtype.accumulator() == x.dtype {
        return Ok(result);
    }
    Ok(result.widened(|_, value| rounding_to_f32(value)))
}

fn rounding_to_f32(value: f64) -> f64 {
    if f64::from(value as f32) == value {
        0.0
    } else {
        Precision::of(DType::F32).ulps(1.0, value)
    }
}

pub fn select(condition: &Array, a: &Array, b: &Array) -> Array {
    let shape = broadcast_shape(&condition.shape, &broadcast_shape(&a.shape, &b.shape));
    Array::from_fn(a.dtype, &shape, |i| {
        if condition.at(i).is_true() {
            a.at(i)
        } else {
            b.at(i)
        }
    })
}

/// `None` if either is NaN.
pub fn compare(a: Number, b: Number) -> Option<Ordering> {
    match (a, b) {
        (Number::Int(a), Number::Int(b)) => Some(a.cmp(&b)),
        _ => a.float().partial_cmp(&b.float()),
    }
}

/// The greater or the lesser of the two, or NaN if either is.
pub fn extreme(a: Number, b: Number, side: Ordering) -> Number {
    if b.is_nan() || compare(b, a) == Some(side) {
        b
    } else {
        a
    }
}

pub fn binary(op: Binary, a: &Array, b: &Array) -> Estimate {
    use Ordering::{Equal, Greater, Less};
    let (dtype, shape) = (a.dtype, broadcast_shape(&a.shape, &b.shape));
    let exact = |dtype, function: &dyn Fn(Number, Number) -> Number| {
        Estimate::from(Array::from_fn(dtype, &shape, |i| {
            function(a.at(i), b.at(i))
        }))
    };
    let ordered = |accepted: &[Option<Ordering>]| {
        exact(DType::Bool, &|a, b| {
            accepted.contains(&compare(a, b)).into()
        })
    };
    let logical = |rule: fn(bool, bool) -> bool| {
        exact(DType::Bool, &|a, b| rule(a.is_true(), b.is_true()).into())
    };
    let float =
        |rule: fn(f64, f64) -> f64| exact(dtype, &|a, b| Number::Float(rule(a.float(), b.float())));
    let precision = Precision::of(dtype);
    let inexact = |rule: fn(f64, f64) -> f64, ulps: fn(f64, f64) -> f64| {
        Estimate::from_fn(dtype, &shape, |i| {
            let (a, b) = (a.at(i).float(), b.at(i).float());
            (rule(a, b), precision.ulps(ulps(a, b), rule(a, b)))
        })
    };
    match op {
        Binary::Eq => ordered(&[Some(Equal)]),
        Binary::Ne => ordered(&[Some(Less), Some(Greater), None]),
        Binary::Lt => ordered(&[Some(Less)]),
        Binary::Le => ordered(&[Some(Less), Some(Equal)]),
        Binary::Gt => ordered(&[Some(Greater)]),
        Binary::Ge => ordered(&[Some(Greater), Some(Equal)]),
        Binary::LogicalAnd => logical(|a, b| a && b),
        Binary::LogicalOr => logical(|a, b| a || b),
        Binary::LogicalXor => logical(|a, b| a != b),
        Binary::Maximum => exact(dtype, &|a, b| extreme(a, b, Greater)),
        Binary::Minimum => exact(dtype, &|a, b| extreme(a, b, Less)),
        _ if !a.is_float() => exact(dtype, &|a, b| {
            Number::Int(wrap(integer_binary(op, a.int(), b.int(), dtype), dtype))
        }),
        Binary::Add => float(|a, b| a + b),
        Binary::Sub => float(|a, b| a - b),
        Binary::Mul => float(|a, b| a * b),
        Binary::Fmod => float(libm::fmod),
        Binary::Remainder => float(remainder),
        Binary::Div => inexact(|a, b| a / b, |_, _| 4.0),
        Binary::FloorDivide => inexact(floor_divide, |_, _| 4.0),
        Binary::Pow => inexact(libm::pow, pow_ulps),
        _ => unreachable!("{op:?} takes no floats"),
    }
}

/// Allows for exp(b log a), where b multiplies the logarithm's error.
fn pow_ulps(a: f64, b: f64) -> f64 {
    16.0 + (8.0 * b.abs() * libm::log(a.abs()).abs().max(1.0)).min(8000.0)
}

fn remainder(a: f64, b: f64) -> f64 {
    let rest = libm::fmod(a, b);
    if rest != 0.0 && (rest < 0.0) != (b < 0.0) {
        rest + b
    } else {
        rest
    }
}

/// The floor of the true quotient, which the rounded quotient can overshoot.
fn floor_divide(a: f64, b: f64) -> f64 {
    if b == 0.0 {
        return a / b;
    }
    let rest = libm::fmod(a, b);
    let truncated = ((a - rest) / b).round();
    if rest != 0.0 && (rest < 0.0) != (b < 0.0) {
        truncated - 1.0
    } else {
        truncated
    }
}

fn integer_binary(op: Binary, a: i64, b: i64, dtype: DType) -> i64 {
    let shift_in_range = (0..8 * dtype.size() as i64).contains(&b);
    let rounds_down = || a.wrapping_rem(b) != 0 && (a < 0) != (b < 0);
    match op {
        Binary::Add => a.wrapping_add(b),
        Binary::Sub => a.wrapping_sub(b),
        Binary::Mul => a.wrapping_mul(b),
        Binary::Div | Binary::FloorDivide | Binary::Remainder | Binary::Fmod if b == 0 => 0,
        Binary::Div => a.wrapping_div(b),
        Binary::Fmod => a.wrapping_rem(b),
        Binary::FloorDivide => a.wrapping_div(b) - i64::from(rounds_down()),
        Binary::Remainder => a.wrapping_rem(b) + if rounds_down() { b } else { 0 },
        Binary::Pow if b < 0 && a.unsigned_abs() != 1 => 0,
        Binary::Pow => (0..64).rev().fold(1, |power: i64, bit| {
            let factor = if b.unsigned_abs() >> bit & 1 == 1 {
                a
            } else {
                1
            };
            power.wrapping_mul(power).wrapping_mul(factor)
        }),
        Binary::BitwiseAnd => a & b,
        Binary::BitwiseOr => a | b,
        Binary::BitwiseXor => a ^ b,
        Binary::BitwiseLeftShift if shift_in_range => a << b,
        Binary::BitwiseLeftShift => 0,
        Binary::BitwiseRightShift if shift_in_range => a >> b,
        Binary::BitwiseRightShift => a >> 63,
        _ => unreachable!("{op:?} is the same for every dtype"),
    }
}
