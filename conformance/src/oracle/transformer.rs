//! Softmax, the norms, rotary embedding, attention and the loss.

use tensorjack::DType;

use super::arguments::unknown;
use super::bound::{Estimate, Precision, Sum};
use super::create::rand;
use super::reduce::{Exponentials, Lanes, moments};
use crate::array::{Array, for_each_index, with};
use crate::case::call::transformer::Call;

pub fn apply(call: &Call, args: &[&Array]) -> Result<Vec<Estimate>, String> {
    let optional = |place: usize| args.get(place).copied();
    let result: Estimate = match (call, args) {
        (&Call::Softmax { dim }, [x]) => softmax(x, dim),
        (&Call::LogSoftmax { dim }, [x]) => log_softmax(x, dim),
        (&Call::LayerNorm { eps }, [x, ..]) => layer_norm(x, optional(1), optional(2), eps),
        (&Call::RmsNorm { eps }, [x, ..]) => rms_norm(x, optional(1), eps),
        (&Call::Rope { interleaved }, [x, cos, sin]) => rope(x, cos, sin, interleaved),
        (
            &Call::Attention {
                causal,
                scale,
                dropout,
                seed,
            },
            &[q, k, v, ..],
        ) => attention([q, k, v], optional(3), causal, scale, (dropout, seed)),
        (&Call::CrossEntropy { ignore_index }, [logits, target]) => {
            cross_entropy(logits, target, ignore_index)?
        }
        _ => return Err(unknown(call, args)),
    };
    Ok(vec![result])
}

pub fn softmax(x: &Array, dim: isize) -> Estimate {
    let precision = Precision::of(x.dtype);
    Lanes::new(x, &[dim], false).map(|lane| {
        let exponentials = Exponentials::of(lane, precision);
        lane.iter()
            .map(|&x| exponentials.weight(x, precision))
            .collect()
    })
}

pub fn log_softmax(x: &Array, dim: isize) -> Estimate {
    let precision = Precision::of(x.dtype);
    Lanes::new(x, &[dim], false).map(|lane| {
        let exponentials = Exponentials::of(lane, precision);
        let (log_total, bound) = exponentials.log_total(precision);
        let values = lane.iter().map(|x| x - exponentials.peak - log_total);
        values
            .map(|y| (y, bound + precision.ulps(4.0, y)))
            .collect()
    })
}

fn element_or(array: Option<&Array>, i: usize, default: f64) -> f64 {
    array.map_or(default, |array| array.get(i).float())
}

pub fn layer_norm(x: &Array, weight: Option<&Array>, bias: Option<&Array>, eps: f64) -> Estimate {
    let precision = Precision::of(x.dtype);
    Lanes::new(x, &[-1], false).map(|lane| {
        let [(mean, drift), (variance, variance_bound)] = moments(lane, 0, precision);
        let relative_error = variance_bound / (variance + eps) + 8.0 * precision.epsilon();
        let normalize = |(i, x): (usize, &f64)| {
            let scale = element_or(weight, i, 1.0) / (variance + eps).sqrt();
            let y = (x - mean) * scale + element_or(bias, i, 0.0);
            let bound = scale.abs() * (drift + (x - mean).abs() * relative_error);
            (y, bound + precision.ulps(2.0, y))
        };
        lane.iter().enumerate().map(normalize).collect()
    })
}

pub fn rms_norm(x: &Array, weight: Option<&Array>, eps: f64) -> Estimate {
    let precision = Precision::of(x.dtype);
    Lanes::new(x, &[-1], false).map(|lane| {
        let mean_square = Sum::of(lane.iter().map(|x| x * x)).value() / lane.len() as f64;
        let relative_error = precision.gamma(lane.len()) + 8.0 * precision.epsilon();
        let scaled = lane
            .iter()
            .enumerate()
            .map(|(i, x)| x * element_or(weight, i, 1.0));
        let values = scaled.map(|x| x / (mean_square + eps).sqrt());
        values.map(|y| (y, y.abs() * relative_error)).collect()
    })
}

pub fn rope(x: &Array, cos: &Array, sin: &Array, interleaved: bool) -> Estimate {
    let last = x.rank() - 1;
    let half = x.shape[last] / 2;
    Estimate::from_fn(x.dtype, &x.shape, |index| {
        let i = index[last];
        let pair = if interleaved { i / 2 } else { i % half };
        let (first, second) = if interleaved {
            (2 * pair, 2 * pair + 1)
        } else {
            (pair, pair + half)
        };
        let read = |array: &Array, i| array.at(&with(index, last, i)).float();
        let (a, b, cos, sin) = (
            read(x, first),
            read(x, second),
            read(cos, pair),
            read(sin, pair),
        );
        let terms = if i == first {
            [a * cos, -b * sin]
        } else {
            [a * sin, b * cos]
        };
        Sum::of(terms).estimate(Precision::of(x.dtype))
    })
}

pub fn attention(
    [q, k, v]: [&Array; 3],
    mask: Option<&Array>,
    causal: bool,
    scale: Option<f64>,
    (dropout, seed): (f64, u64),
) -> Estimate {
    let draws = (dropout > 0.0).then(|| rand(&with(&q.shape, 3, k.shape[2]), seed, DType::F32));
    let precision = Precision::of(q.dtype);
    let scale = scale.unwrap_or(1.0 / (q.shape[3] as f64).sqrt());
    let mut pairs = Vec::new();
    for_each_index(&q.shape[..3], |index| {
        let (batch, key_head) = (index[0], index[1] / (q.shape[1] / k.shape[1]));
        let mut weights = attention_weights(&scores([q, k], mask, causal, scale, index), precision);
        if let Some(draws) = &draws {
            for (key, (weight, bound)) in weights.iter_mut().enumerate() {
                let is_kept = draws.at(&[index, &[key]].concat()).float() as f32 >= dropout as f32;
                let gain = f64::from(u8::from(is_kept)) / (1.0 - dropout);
                (*weight, *bound) = (
                    *weight * gain,
                    (*bound + precision.ulps(4.0, *weight)) * gain,
                );
            }
        }
        let (first, width) = (v.position(&[batch, key_head, 0, 0]), v.shape[3]);
        for column in 0..width {
            let value = |key| v.get(first + key * width + column).float();
            let terms = weights
                .iter()
                .enumerate()
                .map(|(key, weight)| weight.0 * value(key));
            let (y, bound) = Sum::of(terms).estimate(precision);
            let inherited = weights
                .iter()
                .enumerate()
                .map(|(key, w)| w.1 * value(key).abs());
            pairs.push((y, bound + inherited.sum::<f64>()));
        }
    });
    Estimate::new(q.dtype, &with(&q.shape, 3, v.shape[3]), pairs)
}

/// The score of each key, with its bound, for the query at `[batch, head, position]`.
pub(super) fn scores(
    [q, k]: [&Array; 2],
    mask: Option<&Array>,
    causal: bool,
    scale: f64,
    index: &[usize],
) -> Vec<(f64, f64)> {
    let (queries, keys, width) = (q.shape[2], k.shape[2], q.shape[3]);
    let (batch, head, query) = (index[0], index[1], index[2]);
    let key_head = head / (q.shape[1] / k.shape[1]);
    let score = |key: usize| {
        let masking = mask.map(|mask| (mask.dtype, mask.at(&[batch, head, query, key]).float()));
        if (causal && key + queries > query + keys) || masking == Some((DType::Bool, 0.0)) {
            return (f64::NEG_INFINITY, 0.0);
        }
        let (q_row, k_row) = (
            q.position(&[batch, head, query, 0]),
            k.position(&[batch, key_head, key, 0]),
        );
        let mut sum = Sum::of(
            (0..width).map(|i| q.get(q_row + i).float() * k.get(k_row + i).float() * scale),
        );
        sum.add(masking.filter(|m| m.0 != DType::Bool).map_or(0.0, |m| m.1));
        sum.estimate(Precision::of(q.dtype))
    };
    (0..keys).map(score).collect()
}

/// The softmax of scores that have errors of their own. A query that sees no key has no weights.
pub(super) fn attention_weights(scores: &[(f64, f64)], precision: Precision) -> Vec<(f64, f64)> {
    let values: Vec<_> = scores.iter().map(|score| score.0).collect();
    if values.iter().all(|&score| score == f64::NEG_INFINITY) {
        return Vec::new();
    }
    let exponentials = Exponentials::of(&values, precision);
    let weights = scores.iter().map(|&(score, score_error)| {
        let (weight, bound) = exponentials.weight(score, precision);
        (
            weight,
            bound,
            if weight > 0.0 {
                weight * score_error
            } else {
                0.0
            },
        )
    });
    let total_error: f64 = weights.clone().map(|weight| weight.2).sum();
    weights
        .map(|(weight, bound, own)| (weight, bound + own + weight * total_error))
        .collect()
}

pub fn cross_entropy(logits: &Array, target: &Array, ignored: i64) -> Result<Estimate, String> {
    let class_dim = usize::from(logits.rank() > 1);
    let classes = logits.shape[class_dim];
    if let Some(bad) = target
        .iter()
        .find(|t| t.int() != ignored && !(0..classes as i64).contains(&t.int()))
    {
        return Err(format!(
            "target {bad} is out of range for {classes} classes"
        ));
    }
    let log_probabilities = log_softmax(logits, class_dim as isize);
    let (mut losses, mut inherited) = (Sum::default(), 0.0);
    for_each_index(&target.shape, |index| {
        let class = target.at(index).int();
        if class != ignored {
            let mut index = index.to_vec();
            index.insert(class_dim, class as usize);
            let position = logits.position(&index);
            losses.add(-log_probabilities.exact.get(position).float());
            inherited += log_probabilities.bound(position);
        }
    });
    let (loss, bound) = losses.mean(losses.terms, Precision::of(logits.dtype));
    Ok(Estimate::new(
        logits.dtype,
        &[],
        vec![(loss, bound + inherited / losses.terms as f64)],
    ))
}
