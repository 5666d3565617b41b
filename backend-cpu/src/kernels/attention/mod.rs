//! Attention that reads the keys and values where they lie, a block at a time, in any float dtype.
//! It never holds the whole matrix of scores.

mod cached;
mod few;
mod many;

use std::ops::Range;

use tensorjack::backend::{Buffer, Operand};
use tensorjack::{DType, Result, Spec};

use super::copy::f32_rows;
use super::product::Matrices;
use super::rows::exponentiate;
use super::vector;
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::simd::{Level, dispatch};

/// With no more queries than this, packing the keys costs more than it saves.
const FEW_QUERIES: usize = 3;

/// One call. A "head" counts through the batch as well.
struct Attention<'a> {
    level: Level,
    q: Matrices<'a>,
    mask: Option<Input<'a>>,
    causal: bool,
    scale: f32,
    heads: usize,
    /// Query heads for each key head.
    group: usize,
    queries: usize,
    keys: usize,
    width: usize,
    value_width: usize,
}

pub(crate) fn attention(
    cpu: &Cpu,
    inputs: &[Operand],
    causal: bool,
    scale: f32,
    output: &Spec,
) -> Result<Buffer> {
    let (q, k, v) = (f32_rows(cpu, &inputs[0])?, &inputs[1], &inputs[2]);
    let call = Attention {
        level: cpu.level,
        q: Matrices::new(cpu, &q)?,
        mask: inputs.get(3).map(Input::new).transpose()?,
        causal,
        scale,
        heads: q.shape()[0] * q.shape()[1],
        group: q.shape()[1] / k.shape()[1],
        queries: q.shape()[2],
        keys: k.shape()[2],
        width: k.shape()[3],
        value_width: v.shape()[3],
    };
    let (k, v) = (Matrices::new(cpu, k)?, Matrices::new(cpu, v)?);
    let in_vectors = [(&k, call.width), (&v, call.value_width)]
        .iter()
        .all(|(rows, width)| rows.has_dense_rows() && width.is_multiple_of(cpu.level.lanes()));
    cpu.filled_as_f32(output, |out| {
        if call.queries <= FEW_QUERIES && in_vectors {
            few::attend(&call, &k, &v, out)
        } else {
            many::attend(&call, &k.transposed(), &v, out)
        }
    })
}

/// One query's softmax over some of the keys, whose weights are `exp(score - peak)`.
#[derive(Clone, Copy)]
struct Softmax {
    peak: f32,
    /// The sum of the weights.
    total: f32,
}

impl Softmax {
    const EMPTY: Self = Self {
        peak: f32::NEG_INFINITY,
        total: 0.0,
    };

    /// Raises the peak to at least `peak`, and gives the factor by which earlier weights shrink.
    #[inline]
    fn raise(&mut self, peak: f32) -> f32 {
        if peak > self.peak {
            let factor = (self.peak - peak).exp();
            (self.peak, self.total) = (peak, self.total * factor);
            factor
        } else {
            1.0
        }
    }

    /// Turns a sum of weighted values into their mean. A query that saw no key gives zeros.
    fn normalize(self, sums: &mut [f32]) {
        scale(
            sums,
            if self.total == 0.0 {
                0.0
            } else {
                1.0 / self.total
            },
        );
    }
}

#[inline(always)]
fn scale(values: &mut [f32], factor: f32) {
    if factor != 1.0 {
        values.iter_mut().for_each(|value| *value *= factor);
    }
}

impl Attention<'_> {
    /// How many of `keys` a query can see before the mask.
    fn visible(&self, query: usize, keys: &Range<usize>) -> usize {
        let end = if self.causal {
            (query + 1 + self.keys).saturating_sub(self.queries)
        } else {
            self.keys
        };
        end.min(keys.end).saturating_sub(keys.start)
    }

    /// Turns one query's products with the keys from `first` into weights, and adds them to
    /// `softmax`. `sums`, of the values weighted so far, is rescaled to match.
    fn weigh(
        &self,
        [head, query, first]: [usize; 3],
        scores: &mut [f32],
        softmax: &mut Softmax,
        sums: &mut [f32],
        scratch: &mut Scratch,
    ) {
        let len = self.visible(query, &(first..first + scores.len()));
        let (scores, hidden) = scores.split_at_mut(len);
        hidden.fill(0.0);
        if len == 0 {
            return;
        }
        let (factor, start) = (
            self.scale,
            (head * self.queries + query) * self.keys + first,
        );
        dispatch!(self.level, simd => {
            match &self.mask {
                None => scale(scores, factor),
                Some(mask) if mask.dtype == DType::Bool => {
                    for (score, &seen) in scores.iter_mut().zip(mask.stored(start, len, scratch)) {
                        *score = if seen != 0 { *score * factor } else { f32::NEG_INFINITY };
                    }
                }
                Some(mask) => {
                    let biases = mask.read::<f32>(self.level, start, len, scratch);
                    scores.iter_mut().zip(biases).for_each(|(score, bias)| *score = *score * factor + bias);
                }
            }
            let peak = vector::peak(simd, scores);
            if peak == f32::NEG_INFINITY && scores.iter().all(|&score| score == peak) {
                scores.fill(0.0);
            } else {
                scale(sums, softmax.raise(peak));
                softmax.total += exponentiate(simd, scores, softmax.peak);
            }
        });
    }
}
