//! Norms and losses.

use tensorjack::LossReduction;

use super::arguments::{broadcast_shape, unknown};
use super::bound::{Estimate, Precision, Sum};
use super::reduce::{Lanes, moments};
use crate::array::Array;
use crate::case::call::statistics::Call;

pub fn apply(call: &Call, args: &[&Array]) -> Result<Estimate, String> {
    let precision = Precision::of(args[0].dtype);
    let epsilon = precision.epsilon();
    let ulps = |y: f64, count: f64| (y, precision.ulps(count, y));
    Ok(match (call, args) {
        (
            Call::Std {
                dims,
                keepdim,
                correction,
            },
            [x],
        ) => Lanes::new(x, dims, *keepdim).fold(|lane| {
            let (variance, bound) = moments(lane, *correction, precision)[1];
            let (y, own) = ulps(variance.sqrt(), 4.0);
            (y, own + (bound / y).min(bound.sqrt()))
        }),
        (Call::VectorNorm { ord, dims, keepdim }, [x]) => {
            Lanes::new(x, dims, *keepdim).fold(|lane| norm(lane, ord.float(), precision))
        }
        (&Call::MseLoss { reduction }, &[x, target]) => {
            loss([x, target], reduction, |x, target| {
                ulps((x - target).powi(2), 4.0)
            })
        }
        (&Call::HuberLoss { reduction, delta }, &[x, target]) => {
            loss([x, target], reduction, |x, target| {
                match (x - target).abs() {
                    error if error <= delta => ulps(0.5 * error * error, 8.0),
                    error => ulps(delta * (error - 0.5 * delta), 8.0),
                }
            })
        }
        (&Call::BinaryCrossEntropyWithLogits { reduction }, &[x, target]) => {
            loss([x, target], reduction, |x, target| {
                let y = x.max(0.0) - x * target + libm::log1p(libm::exp(-x.abs()));
                (y, 32.0 * epsilon * (1.0 + x.abs()))
            })
        }
        (&Call::KlDiv { reduction }, &[x, target]) => loss([x, target], reduction, |x, target| {
            let log = if target == 0.0 {
                0.0
            } else {
                libm::log(target)
            };
            (
                target * (log - x),
                8.0 * epsilon * target.abs() * (log.abs().max(1.0) + x.abs()),
            )
        }),
        _ => return Err(unknown(call, args)),
    })
}

fn norm(lane: &[f64], ord: f64, precision: Precision) -> (f64, f64) {
    let sizes = || lane.iter().map(|x| x.abs());
    let extreme = |pick: fn(f64, f64) -> f64| {
        sizes().reduce(|a, b| {
            if a.is_nan() || b.is_nan() {
                f64::NAN
            } else {
                pick(a, b)
            }
        })
    };
    let exact = match ord {
        f64::INFINITY => extreme(f64::max),
        f64::NEG_INFINITY => extreme(f64::min),
        0.0 => Some(sizes().filter(|&size| size != 0.0).count() as f64),
        _ => None,
    };
    if let Some(exact) = exact {
        return (exact, 0.0);
    }
    let y = libm::pow(
        Sum::of(sizes().map(|size| libm::pow(size, ord))).value(),
        1.0 / ord,
    );
    let of_powers = match ord {
        1.0 | 2.0 => 4.0,
        _ => 64.0 + 16.0 * libm::log(y).abs(),
    };
    let relative = precision.gamma(lane.len()) + of_powers * precision.epsilon();
    (y, y * relative / ord.abs().min(1.0))
}

fn loss(
    [x, target]: [&Array; 2],
    reduction: LossReduction,
    element: impl Fn(f64, f64) -> (f64, f64),
) -> Estimate {
    let shape = broadcast_shape(&x.shape, &target.shape);
    let each = Estimate::from_fn(x.dtype, &shape, |at| {
        element(x.at(at).float(), target.at(at).float())
    });
    let divisor = match reduction {
        LossReduction::Mean => each.exact.len(),
        LossReduction::Sum => 1,
        LossReduction::BatchMean => *shape.first().unwrap_or(&1),
        _ => return each,
    };
    let (y, bound) =
        Sum::of(each.exact.iter().map(|it| it.float())).mean(divisor, Precision::of(x.dtype));
    let inherited: f64 = (0..each.exact.len()).map(|at| each.bound(at)).sum();
    Estimate::new(x.dtype, &[], vec![(y, bound + inherited / divisor as f64)])
}
