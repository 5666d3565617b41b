//! Attention for a few queries, as in decoding, which is bound by reading the cache.
//!
//! The keys are cut into spans, so that there is work for more threads than heads. All the queries
//! that share a span take it together.

use half::{bf16, f16};
use tensorjack::{DType, Result};

use super::cached::{self, Cached, Lines, SPAN};
use super::call::{Attention, Softmax, scale};
use crate::input::Scratch;
use crate::kernels::product::Matrices;
use crate::memory::Block;
use crate::parallel;
use crate::simd::{Isa, Vector, array, with_vectors};

/// Multiplications that are worth handing to another thread.
const TASK_WORK: usize = 16 << 10;

pub(super) fn attend(
    call: &Attention<'_>,
    k: &Matrices<'_>,
    v: &Matrices<'_>,
    out: &mut [f32],
) -> Result<()> {
    let (spans, rows) = (call.keys.div_ceil(SPAN), call.group * call.queries);
    // For each key head, span and row: a peak, a total, and the weighted values.
    let record = 2 + call.value_width;
    let mut parts = Block::of::<f32>(call.heads * call.queries * spans * record)?;
    let attend_to_span = match k.dtype() {
        DType::F16 => attend_to_span::<f16>,
        DType::BF16 => attend_to_span::<bf16>,
        _ => attend_to_span::<f32>,
    };
    let together = TASK_WORK.div_ceil(rows * call.keys.min(SPAN) * (call.width + call.value_width));
    // Spans that follow one another in a task are prefetched by the one before.
    let together = together.max(call.heads / call.group * spans / (8 * parallel::threads()));
    let part_len = rows * record;
    parallel::chunks(
        parts.get_mut(),
        together * part_len,
        |scratch, start, chunk| {
            for (part, out) in (start / part_len..).zip(chunk.chunks_exact_mut(part_len)) {
                attend_to_span(
                    call,
                    [k, v],
                    [part / spans, part % spans * SPAN],
                    out,
                    scratch,
                );
            }
            Ok(())
        },
    )?;
    let (parts, width) = (parts.get::<f32>(), call.value_width);
    parallel::chunks(
        out,
        TASK_WORK.div_ceil(spans * width) * width,
        |(), start, chunk| {
            for (row, out) in (start / width..).zip(chunk.chunks_exact_mut(width)) {
                let own = &parts[row / rows * spans * part_len + row % rows * record..];
                merge(own.chunks(part_len).take(spans), out);
            }
            Ok(())
        },
    )
}

/// Writes a record for each query of each head that shares `key_head`, over the span from `first`.
fn attend_to_span<T: Cached>(
    call: &Attention<'_>,
    matrices: [&Matrices<'_>; 2],
    [key_head, first]: [usize; 2],
    records: &mut [f32],
    scratch: &mut Scratch,
) {
    let [keys, values] =
        [(matrices[0], call.width), (matrices[1], call.value_width)].map(|(matrices, width)| {
            let (values, stride) = matrices.stored::<T>(key_head, first);
            Lines {
                values,
                stride,
                count: SPAN.min(call.keys - first),
                width,
            }
        });
    let span = Span {
        call,
        key_head,
        first,
        keys,
        values,
    };
    with_vectors!(call.level, isa => span.attend(isa, records, scratch));
}

struct Span<'a, T> {
    call: &'a Attention<'a>,
    key_head: usize,
    first: usize,
    keys: Lines<'a, T>,
    values: Lines<'a, T>,
}

impl<T: Cached> Span<'_, T> {
    #[inline(always)]
    fn attend<I: Isa>(&self, isa: I, records: &mut [f32], scratch: &mut Scratch) {
        let (record, most) = (2 + self.values.width, if I::MANY_REGISTERS { 4 } else { 2 });
        for (row, records) in (0..).step_by(most).zip(records.chunks_mut(most * record)) {
            if records.len() == record {
                self.attend_rows::<I, 1>(isa, row, records, scratch);
            } else if I::MANY_REGISTERS {
                self.attend_rows::<I, 4>(isa, row, records, scratch);
            } else {
                self.attend_rows::<I, 2>(isa, row, records, scratch);
            }
        }
    }

    /// Fills up to `ROWS` records, from row `first`. The last row stands in for any that are missing.
    #[inline(always)]
    fn attend_rows<I: Isa, const ROWS: usize>(
        &self,
        isa: I,
        first: usize,
        records: &mut [f32],
        scratch: &mut Scratch,
    ) {
        let (call, lanes, width) = (self.call, isa.lanes(), self.values.width);
        let last = records.len() / (2 + width) - 1;
        let rows: [_; ROWS] = array(|row| {
            let row = first + row.min(last);
            (
                self.key_head * call.group + row / call.queries,
                row % call.queries,
            )
        });
        let (queries, mut scores) = (
            rows.map(|(head, query)| call.q.left(head).row(query, call.width)),
            [[0.0; SPAN]; ROWS],
        );
        cached::scores(isa, queries, self.keys, &mut scores);
        for ((record, scores), (head, query)) in records
            .chunks_exact_mut(2 + width)
            .zip(&mut scores)
            .zip(rows)
        {
            let (mut softmax, scores) = (Softmax::EMPTY, &mut scores[..self.keys.count]);
            call.weigh(
                [head, query, self.first],
                scores,
                &mut softmax,
                &mut [],
                scratch,
            );
            record[..2].copy_from_slice(&[softmax.peak, softmax.total]);
        }
        let wide = width / (4 * lanes) * 4 * lanes;
        for column in (0..wide).step_by(4 * lanes) {
            self.sum_columns::<I, ROWS, 4>(isa, &scores, column, records);
        }
        for column in (wide..width).step_by(lanes) {
            self.sum_columns::<I, ROWS, 1>(isa, &scores, column, records);
        }
    }

    #[inline(always)]
    fn sum_columns<I: Isa, const ROWS: usize, const N: usize>(
        &self,
        isa: I,
        weights: &[[f32; SPAN]; ROWS],
        column: usize,
        records: &mut [f32],
    ) {
        let sums = cached::weighted_sums::<I, T, ROWS, N>(isa, weights, self.values, column);
        for (record, sums) in records.chunks_exact_mut(2 + self.values.width).zip(sums) {
            for (out, sum) in record[2 + column..].chunks_mut(isa.lanes()).zip(sums) {
                sum.store(out);
            }
        }
    }
}

/// Joins the records of one query.
fn merge<'a>(records: impl Iterator<Item = &'a [f32]>, out: &mut [f32]) {
    let mut whole = Softmax::EMPTY;
    out.fill(0.0);
    for record in records {
        let mut part = Softmax {
            peak: record[0],
            total: record[1],
        };
        scale(out, whole.raise(part.peak));
        let factor = part.raise(whole.peak);
        whole.total += part.total;
        out.iter_mut()
            .zip(&record[2..])
            .for_each(|(out, sum)| *out += factor * sum);
    }
    whole.normalize(out);
}
