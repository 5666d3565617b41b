//! The less common elementwise functions.

use super::arguments::{broadcast_shape, unknown};
use super::bound::{Estimate, Precision};
use super::elementwise::{amplified, map, select};
use crate::array::Array;
use crate::case::call::math::{Call, Function};
use crate::number::{FloatFormat, Number};

pub fn apply(call: &Call, args: &[&Array]) -> Result<Estimate, String> {
    Ok(match (call, args) {
        (&Call::Plain(function), [x]) => map(x, |x, precision| plain(function, x, precision)),
        (&Call::Elu { alpha }, [x]) => map(x, |x, precision| match alpha * libm::expm1(x) {
            _ if x > 0.0 => (x, 0.0),
            y => (y, precision.ulps(20.0, y)),
        }),
        (Call::Atan2 {}, [_, _]) => joint(args, |point, precision| {
            let angle = libm::atan2(point[0], point[1]);
            (angle, precision.ulps(32.0, angle))
        }),
        (Call::Lerp {}, [_, _, _]) => joint(args, |values, precision| {
            let (start, end, weight) = (values[0], values[1], values[2]);
            let magnitude = (start.abs() + end.abs()) * (1.0 + weight.abs());
            let is_end = weight == 0.0 || weight == 1.0;
            let bound = if is_end {
                0.0
            } else {
                4.0 * precision.epsilon() * magnitude
            };
            ((1.0 - weight) * start + weight * end, bound)
        }),
        (Call::Prelu {}, [x, weight]) => Estimate::from_fn(x.dtype, &x.shape, |at| {
            let slope = weight
                .get(if weight.len() == 1 { 0 } else { at[1] })
                .float();
            let x = x.at(at).float();
            (if x > 0.0 { x } else { slope * x }, 0.0)
        }),
        (
            &Call::NanToNum {
                nan,
                posinf,
                neginf,
            },
            &[x],
        ) => match FloatFormat::of(x.dtype) {
            None => x.clone().into(),
            Some(format) => map(x, |x, _| match x {
                f64::INFINITY => (posinf.unwrap_or(format.max()), 0.0),
                f64::NEG_INFINITY => (neginf.unwrap_or(-format.max()), 0.0),
                _ => (if x.is_nan() { nan } else { x }, 0.0),
            }),
        },
        (&Call::MaskedFill { value }, [x, mask]) => select(
            mask,
            &Array::new(x.dtype, &[], [Number::cast(value, x.dtype)]),
            x,
        )
        .into(),
        _ => return Err(unknown(call, args)),
    })
}

/// A function of several operands that broadcast together.
fn joint(args: &[&Array], element: impl Fn(&[f64], Precision) -> (f64, f64)) -> Estimate {
    let shape = args
        .iter()
        .fold(Vec::new(), |shape, x| broadcast_shape(&shape, &x.shape));
    Estimate::from_fn(args[0].dtype, &shape, |at| {
        let values: Vec<_> = args.iter().map(|x| x.at(at).float()).collect();
        element(&values, Precision::of(args[0].dtype))
    })
}

fn plain(function: Function, x: f64, precision: Precision) -> (f64, f64) {
    let ulps = |y: f64, count: f64| (y, precision.ulps(count, y));
    let logarithm = |y: f64| (y, precision.ulps(16.0, y.abs().max(1.0)));
    let softplus = |x: f64| (if x > 0.0 { x } else { 0.0 }) + libm::log1p(libm::exp(-x.abs()));
    let gate = (x + 3.0).clamp(0.0, 6.0) / 6.0;
    match function {
        Function::Tan => {
            let y = libm::tan(x);
            let of_parts =
                precision.ulps(8.0, x.abs().min(1.0)) + y.abs() * precision.ulps(8.0, 1.0);
            (y, of_parts / libm::cos(x).abs() + precision.ulps(4.0, y))
        }
        Function::Asin => ulps(libm::asin(x), 32.0),
        Function::Acos => ulps(libm::acos(x), 32.0),
        Function::Atan => ulps(libm::atan(x), 32.0),
        Function::Sinh => ulps(libm::sinh(x), 32.0 + amplified(x.abs())),
        Function::Cosh => ulps(libm::cosh(x), 32.0 + amplified(x.abs())),
        Function::Asinh => ulps(libm::asinh(x), 32.0),
        Function::Acosh => ulps(if x < 1.0 { f64::NAN } else { libm::acosh(x) }, 32.0),
        Function::Atanh => ulps(libm::atanh(x), 32.0),
        Function::Log2 => logarithm(libm::log2(x)),
        Function::Log10 => logarithm(libm::log10(x)),
        Function::Exp2 => ulps(libm::exp2(x), 16.0 + amplified(x.abs())),
        Function::Hardsigmoid => (gate, precision.ulps(4.0, 1.0)),
        Function::Hardswish => (x * gate, precision.ulps(8.0, x.clamp(-3.0, 3.0))),
        Function::Mish => ulps(x * libm::tanh(softplus(x)), 64.0 + 2.0 * amplified(-x)),
        Function::Logsigmoid => ulps(-softplus(-x), 32.0 + amplified(x)),
    }
}
