//! Ops in which one value decides the result. Each is tried with it first, last and in between.

use tensorjack::DType::F32;
use tensorjack::{AttentionOptions, Tensor};

use super::line::{is, is_near};
use super::{Check, Takes};

pub(super) const CHECKS: &[(&str, Takes, Check)] = &[
    ("argmax", Takes::Countable, |line, device| {
        line.is_places(&line.marked(device)?.argmax(0, false)?)
    }),
    ("argmin", Takes::Words, |line, device| {
        line.is_places(&line.scaled(-1.0, device)?.argmin(0, false)?)
    }),
    ("amax", Takes::Any, |line, device| {
        is(&line.marked(device)?.amax([0], false)?, 1.0)
    }),
    ("amin", Takes::Words, |line, device| {
        is(&line.scaled(-1.0, device)?.amin([0], false)?, -1.0)
    }),
    ("any", Takes::Any, |line, device| {
        is(&line.marked(device)?.any([0], false)?, 1.0)
    }),
    ("all", Takes::Any, |line, device| {
        is(&line.marked(device)?.eq(0)?.all([0], false)?, 0.0)
    }),
    ("logsumexp", Takes::Words, |line, device| {
        is_near(
            &line.scaled(PEAK, device)?.logsumexp([0], false)?,
            PEAK,
            line,
        )
    }),
    ("cross_entropy", Takes::Words, |line, device| {
        let logits = line.scaled(-PEAK, device)?.unsqueeze(0)?;
        let loss = logits.cross_entropy(&line.index(device)?, None)?;
        is_near(&loss, PEAK + (line.length as f64 - 1.0).ln(), line)
    }),
    ("attention", Takes::Words, |line, device| {
        let keys = line.marked(device)?.reshape([1, 1, line.length, 1])?;
        let query = Tensor::full([1, 1, 1, 1], PEAK, F32, device)?;
        is_near(
            &query.attention(&keys, &keys, AttentionOptions::new())?,
            1.0,
            line,
        )
    }),
];

/// A logit beside which billions of zeros weigh nothing.
const PEAK: f64 = 64.0;
