//! One call, and the running softmax that its kernels keep.

use std::ops::Range;

use tensorjack::backend::Operand;
use tensorjack::{DType, Result};

use super::super::product::Matrices;
use super::super::rows::exponentiate;
use super::super::vector;
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::simd::{Level, dispatch};

/// One call. A "head" counts through the batch as well.
pub(super) struct Attention<'a> {
    pub(super) level: Level,
    pub(super) q: Matrices<'a>,
    pub(super) mask: Option<Input<'a>>,
    pub(super) causal: bool,
    pub(super) scale: f32,
    pub(super) heads: usize,
    /// Query heads for each key head.
    pub(super) group: usize,
    pub(super) queries: usize,
    pub(super) keys: usize,
    pub(super) width: usize,
    pub(super) value_width: usize,
}

/// One query's softmax over some of the keys, whose weights are `exp(score - peak)`.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    pub(super) peak: f32,
    /// The sum of the weights.
    pub(super) total: f32,
}

impl Softmax {
    pub(super) const EMPTY: Self = Self {
        peak: f32::NEG_INFINITY,
        total: 0.0,
    };

    /// Raises the peak to at least `peak`, and gives the factor by which earlier weights shrink.
    #[inline]
    pub(super) fn raise(&mut self, peak: f32) -> f32 {
        if peak > self.peak {
            let factor = (self.peak - peak).exp();
            (self.peak, self.total) = (peak, self.total * factor);
            factor
        } else {
            1.0
        }
    }

    /// Turns a sum of weighted values into their mean. A query that saw no key gives zeros.
    #[inline(always)]
    pub(super) fn normalize(self, sums: &mut [f32]) {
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
pub(super) fn scale(values: &mut [f32], factor: f32) {
    if factor != 1.0 {
        values.iter_mut().for_each(|value| *value *= factor);
    }
}

impl<'a> Attention<'a> {
    /// `q` has rows of `f32`.
    pub(super) fn new(
        cpu: &Cpu,
        [q, k, v]: [&'a Operand; 3],
        mask: Option<&'a Operand>,
        causal: bool,
        scale: f32,
    ) -> Result<Self> {
        Ok(Self {
            level: cpu.level,
            q: Matrices::new(cpu, q)?,
            mask: mask.map(Input::new).transpose()?,
            causal,
            scale,
            heads: q.shape()[0] * q.shape()[1],
            group: q.shape()[1] / k.shape()[1],
            queries: q.shape()[2],
            keys: k.shape()[2],
            width: k.shape()[3],
            value_width: v.shape()[3],
        })
    }

    /// How many of `keys` a query can see before the mask.
    pub(super) fn visible(&self, query: usize, keys: &Range<usize>) -> usize {
        let end = if self.causal {
            (query + 1 + self.keys).saturating_sub(self.queries)
        } else {
            self.keys
        };
        end.min(keys.end).saturating_sub(keys.start)
    }

    /// Turns one query's products with the keys from `first` into weights, and adds them to
    /// `softmax`. `sums`, of the values weighted so far, is rescaled to match.
    pub(super) fn weigh(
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
