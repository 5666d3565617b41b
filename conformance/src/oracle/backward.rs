//! The backward ops.

use tensorjack::op::{self, BackwardOp};

use super::bound::{Estimate, Precision, Sum};
use super::channel_norm::batch_norm_gradients;
use super::recurrent::lstm_gradients;
use super::reduce::moments;
use super::transformer::{attention_weights, cross_entropy, layer_norm, rms_norm, scores, softmax};
use super::vision::{Window, padded_size, places};
use crate::array::{Array, count, for_each_index};

pub fn apply(op: &BackwardOp, args: &[&Array]) -> Result<Vec<Estimate>, String> {
    let windows = |shape: &[usize], kernel, window: op::Window| {
        Window::pair(
            shape,
            kernel,
            [window.stride, window.padding, window.dilation],
        )
    };
    let gradient = match (op, args) {
        (&BackwardOp::Attention { causal, scale }, &[q, k, v, grad, ..]) => {
            return Ok(attention([q, k, v, grad], args.get(4).copied(), causal, scale).into());
        }
        (&BackwardOp::CrossEntropy { ignore_index }, [logits, target, grad]) => {
            loss(logits, target, ignore_index.unwrap_or(i64::MIN), grad)?
        }
        (&BackwardOp::LayerNorm { eps }, [x, grad, ..]) => {
            norm(x, grad, args.get(2).copied(), eps, true)
        }
        (&BackwardOp::RmsNorm { eps }, [x, grad, ..]) => {
            norm(x, grad, args.get(2).copied(), eps, false)
        }
        (
            &BackwardOp::MaxPool2d {
                kernel_size,
                window,
                ..
            },
            [x, grad],
        ) => max_pool(x, windows(&x.shape, kernel_size, window), grad),
        (
            &BackwardOp::AvgPool2d {
                input_size: [height, width],
                kernel_size,
                window,
                count_include_pad,
                ..
            },
            [grad],
        ) => {
            let shape = [grad.shape[0], grad.shape[1], height, width];
            avg_pool(
                &shape,
                windows(&shape, kernel_size, window),
                count_include_pad,
                grad,
            )
        }
        (
            &BackwardOp::Conv2dWeight {
                kernel_size,
                window,
                groups,
            },
            [x, grad],
        ) => {
            let shape = [
                grad.shape[1],
                x.shape[1] / groups,
                kernel_size[0],
                kernel_size[1],
            ];
            conv_weight(
                x,
                shape,
                windows(&x.shape, kernel_size, window),
                groups,
                grad,
            )
        }
        (&BackwardOp::BatchNormTraining { eps }, [x, grad, weight]) => {
            return Ok(batch_norm_gradients(x, grad, weight, eps).into());
        }
        (BackwardOp::Lstm, &[gates, weight, cells, by_hiddens, by_cells]) => {
            return Ok(lstm_gradients([gates, weight, cells, by_hiddens, by_cells]).into());
        }
        _ => return Err(format!("the oracle does not know {op:?}")),
    };
    Ok(vec![gradient])
}

/// A gradient whose elements are sums of terms that have errors of their own.
struct Gradient<'a> {
    shape: &'a [usize],
    sums: Vec<(Sum, f64)>,
}

impl<'a> Gradient<'a> {
    fn new(shape: &'a [usize]) -> Self {
        let sums = vec![Default::default(); count(shape)];
        Self { shape, sums }
    }

    fn position(&self, index: &[usize]) -> usize {
        let dims = index.iter().zip(self.shape);
        dims.fold(0, |position, (i, size)| position * size + i)
    }

    /// Adds `factor` times each of `values` to the elements from `first` on.
    fn add(&mut self, first: &[usize], (factor, bound): (f64, f64), values: &[f64]) {
        let first = self.position(first);
        for ((sum, inherited), value) in self.sums[first..].iter_mut().zip(values) {
            sum.add(factor * value);
            *inherited += bound * value.abs();
        }
    }

    fn estimate(self, grad: &Array) -> Estimate {
        let pairs = self.sums.iter().map(|(sum, inherited)| {
            let (value, bound) = sum.estimate(Precision::of(grad.dtype));
            (value, bound + inherited)
        });
        Estimate::new(grad.dtype, self.shape, pairs.collect())
    }
}

/// With the weights *p* of a query and the gradients *d* of those weights, the gradient of each
/// score is *p* (*d* − Σ *p d*).
fn attention(
    [q, k, v, grad]: [&Array; 4],
    mask: Option<&Array>,
    causal: bool,
    scale: f64,
) -> [Estimate; 3] {
    let precision = Precision::of(grad.dtype);
    let [mut by_q, mut by_k, mut by_v] = [q, k, v].map(|x| Gradient::new(&x.shape));
    let row = |x: &Array, first: &[usize]| -> Vec<f64> {
        let first = x.position(first);
        (0..x.shape[3]).map(|i| x.get(first + i).float()).collect()
    };
    for_each_index(&q.shape[..3], |index| {
        let query = [index[0], index[1], index[2], 0];
        let key = |key| [index[0], index[1] / (q.shape[1] / k.shape[1]), key, 0];
        let (own_q, own_grad) = (row(q, &query), row(grad, &query));
        let weights = attention_weights(&scores([q, k], mask, causal, scale, index), precision);
        let by_weight = |j| {
            let terms = row(v, &key(j)).into_iter().zip(&own_grad);
            Sum::of(terms.map(|(v, grad)| v * grad)).estimate(precision)
        };
        let pairs: Vec<_> = weights.into_iter().zip((0..).map(by_weight)).collect();
        let (mean, rounding) = Sum::of(pairs.iter().map(|(p, d)| p.0 * d.0)).estimate(precision);
        let inherited = pairs.iter().map(|(p, d)| p.1 * d.0.abs() + p.0 * d.1);
        let mean_bound = rounding + inherited.sum::<f64>();
        for (j, &(p, d)) in pairs.iter().enumerate() {
            let rounding = 4.0 * precision.epsilon() * (d.0.abs() + mean.abs());
            let bound = p.1 * (d.0 - mean).abs() + p.0 * (d.1 + mean_bound + rounding);
            let by_score = (scale * p.0 * (d.0 - mean), scale.abs() * bound);
            by_q.add(&query, by_score, &row(k, &key(j)));
            by_k.add(&key(j), by_score, &own_q);
            by_v.add(&key(j), p, &own_grad);
        }
    });
    [by_q, by_k, by_v].map(|gradient| gradient.estimate(grad))
}

fn loss(logits: &Array, target: &Array, ignored: i64, grad: &Array) -> Result<Estimate, String> {
    cross_entropy(logits, target, ignored)?;
    let counted = target.iter().filter(|class| class.int() != ignored).count();
    let (weights, precision) = (softmax(logits, 1), Precision::of(grad.dtype));
    Ok(Estimate::from_fn(grad.dtype, &logits.shape, |at| {
        let (class, position) = (target.get(at[0]).int(), logits.position(at));
        let share = match class == ignored {
            true => 0.0,
            false => grad.get(0).float() / counted as f64,
        };
        let (weight, wanted) = (
            weights.exact.get(position).float(),
            f64::from(class == at[1] as i64),
        );
        let bound = weights.bound(position) + 8.0 * precision.epsilon() * (weight + wanted);
        ((weight - wanted) * share, bound * share.abs())
    }))
}

/// With a normalized row *z* and its gradient *g*, this is (*g* − mean *g* − *z* mean *g z*) / σ.
/// A norm that does not centre its row lacks the middle term.
pub(super) fn norm(
    x: &Array,
    grad: &Array,
    weight: Option<&Array>,
    eps: f64,
    centres: bool,
) -> Estimate {
    let (precision, width) = (Precision::of(grad.dtype), x.shape[x.rank() - 1]);
    let normalized = match centres {
        true => layer_norm(x, None, None, eps),
        false => rms_norm(x, None, eps),
    };
    let mut pairs = Vec::new();
    for first in (0..x.len()).step_by(width.max(1)) {
        let row = || first..first + width;
        let lane: Vec<_> = row().map(|i| x.get(i).float()).collect();
        let (spread, spread_bound) = match centres {
            true => moments(&lane, 0, precision)[1],
            false => Sum::of(lane.iter().map(|x| x * x)).mean(width, precision),
        };
        let relative_error = spread_bound / (spread + eps) + 16.0 * precision.epsilon();
        let g =
            |i| grad.get(i).float() * weight.map_or(1.0, |weight| weight.get(i - first).float());
        let z = |i| normalized.exact.get(i).float();
        let (shift, shift_bound) = Sum::of(row().filter(|_| centres).map(g)).mean(width, precision);
        let (along, rounding) = Sum::of(row().map(|i| g(i) * z(i))).mean(width, precision);
        let inherited: f64 = row().map(|i| g(i).abs() * normalized.bound(i)).sum();
        let along_bound = rounding + inherited / width as f64;
        pairs.extend(row().map(|i| {
            let terms = Sum::of([g(i), -shift, -z(i) * along]);
            let carried =
                shift_bound + z(i).abs() * along_bound + normalized.bound(i) * along.abs();
            let sigma = (spread + eps).sqrt();
            (
                terms.value() / sigma,
                (carried + relative_error * terms.magnitude) / sigma,
            )
        }));
    }
    Estimate::new(grad.dtype, &x.shape, pairs)
}

fn conv_weight(
    x: &Array,
    shape: [usize; 4],
    [rows, columns]: [Window; 2],
    groups: usize,
    grad: &Array,
) -> Estimate {
    Estimate::from_fn(grad.dtype, &shape, |at| {
        let (channel, mut sum) = (
            at[0] / (shape[0] / groups) * shape[1] + at[1],
            Sum::default(),
        );
        for image in 0..x.shape[0] {
            for down in 0..grad.shape[2] {
                let line = rows
                    .source(down, at[2])
                    .map(|row| x.position(&[image, channel, row, 0]));
                let first = grad.position(&[image, at[0], down, 0]);
                for across in 0..grad.shape[3] {
                    let place = line.zip(columns.source(across, at[3]));
                    let input = place.map_or(0.0, |(line, column)| x.get(line + column).float());
                    sum.add(input * grad.get(first + across).float());
                }
            }
        }
        sum.estimate(Precision::of(grad.dtype))
    })
}

fn max_pool(x: &Array, windows: [Window; 2], grad: &Array) -> Estimate {
    let mut gradient = Gradient::new(&x.shape);
    for_each_index(&grad.shape, |at| {
        let winner = places(windows, at).into_iter().reduce(|best, other| {
            let [held, value] = [best, other].map(|place| x.at(&place).float());
            let is_beaten = value > held || (value.is_nan() && !held.is_nan());
            if is_beaten { other } else { best }
        });
        if let Some(winner) = winner {
            gradient.add(&winner, (1.0, 0.0), &[grad.at(at).float()]);
        }
    });
    gradient.estimate(grad)
}

fn avg_pool(shape: &[usize], windows: [Window; 2], counts_padding: bool, grad: &Array) -> Estimate {
    let (mut gradient, precision) = (Gradient::new(shape), Precision::of(grad.dtype));
    for_each_index(&grad.shape, |at| {
        let places = places(windows, at);
        let divisor = match counts_padding {
            true => padded_size(windows, at),
            false => places.len(),
        };
        let share = grad.at(at).float() / divisor as f64;
        for place in places {
            gradient.add(&place, (share, precision.ulps(4.0, share)), &[1.0]);
        }
    });
    gradient.estimate(grad)
}
