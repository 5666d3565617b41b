//! Attention that holds the scores of a few queries at a time, never the whole matrix.

use fearless_simd::Level;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::{DType, Result, Spec};

use super::copy::f32_rows;
use super::product::tile::{self, Panels, ROWS, Region};
use super::product::{Matrices, blocked, dot};
use super::rows::exponentiate;
use super::vector;
use crate::backend::Cpu;
use crate::input::{Input, Scratch};
use crate::memory::Block;
use crate::parallel::{self, Disjoint};
use crate::simd::dispatch;

/// Queries that share each pass over the keys.
const QUERY_BLOCK: usize = 4 * ROWS;
/// Keys that stay in the cache while a block of queries passes over them.
const KEY_BLOCK: usize = 256;
/// With no more queries than this, packing the keys costs more than it saves.
const FEW_QUERIES: usize = 3;
/// Multiplications that are worth handing to another thread.
const TASK_WORK: usize = 16 << 10;

/// One call. A "head" counts through the batch as well.
struct Attention<'a> {
    level: Level,
    q: Matrices<'a>,
    /// A row for each key if there are few queries, and otherwise a column.
    k: Matrices<'a>,
    v: Matrices<'a>,
    mask: Option<Input<'a>>,
    causal: bool,
    scale: f32,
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
    let few = q.shape()[2] <= FEW_QUERIES;
    let unpacked = few
        .then(|| Ok::<_, tensorjack::CoreError>((f32_rows(cpu, k)?, f32_rows(cpu, v)?)))
        .transpose()?;
    let (k, v) = unpacked.as_ref().map_or((k, v), |(k, v)| (k, v));
    let call = Attention {
        level: cpu.level,
        q: Matrices::new(cpu, &q)?,
        k: if few {
            Matrices::new(cpu, k)?
        } else {
            Matrices::new(cpu, k)?.transposed()
        },
        v: Matrices::new(cpu, v)?,
        mask: inputs.get(3).map(Input::new).transpose()?,
        causal,
        scale,
        group: q.shape()[1] / k.shape()[1],
        queries: q.shape()[2],
        keys: k.shape()[2],
        width: k.shape()[3],
        value_width: v.shape()[3],
    };
    cpu.filled_as_f32(output, |out| {
        if few {
            call.query_by_query(out)
        } else {
            call.in_blocks(out)
        }
    })
}

impl Attention<'_> {
    /// How many keys a query can see before the mask.
    fn visible(&self, query: usize) -> usize {
        if self.causal {
            (query + 1 + self.keys).saturating_sub(self.queries)
        } else {
            self.keys
        }
    }

    /// Turns one query's products with the keys into weights, and gives what to scale their sum by.
    fn weigh(&self, head: usize, query: usize, scores: &mut [f32], scratch: &mut Scratch) -> f32 {
        let (scores, hidden) = scores.split_at_mut(self.visible(query));
        hidden.fill(0.0);
        let (scale, start, len) = (
            self.scale,
            (head * self.queries + query) * self.keys,
            scores.len(),
        );
        dispatch!(self.level, simd => {
            match &self.mask {
                None => scores.iter_mut().for_each(|score| *score *= scale),
                Some(mask) if mask.dtype == DType::Bool => {
                    for (score, &seen) in scores.iter_mut().zip(mask.stored(start, len, scratch)) {
                        *score = if seen != 0 { *score * scale } else { f32::NEG_INFINITY };
                    }
                }
                Some(mask) => {
                    let biases = mask.read::<f32>(self.level, start, len, scratch);
                    scores.iter_mut().zip(biases).for_each(|(score, bias)| *score = *score * scale + bias);
                }
            }
            let peak = vector::peak(simd, scores);
            if peak == f32::NEG_INFINITY && scores.iter().all(|&score| score == peak) {
                scores.fill(0.0);
                0.0
            } else {
                1.0 / exponentiate(simd, scores, peak)
            }
        })
    }

    fn query_by_query(&self, out: &mut [f32]) -> Result<()> {
        let width = self.value_width;
        let rows = TASK_WORK.div_ceil(self.keys * (self.width + width));
        parallel::chunks(
            out,
            rows * width,
            |[scores, scratch]: &mut [Scratch; 2], first, chunk| {
                for (row, out) in (first / width..).zip(chunk.chunks_exact_mut(width)) {
                    let (head, query) = (row / self.queries, row % self.queries);
                    let (keys, values) = (
                        self.k.left(head / self.group),
                        self.v.left(head / self.group),
                    );
                    let scores = scores.values(self.visible(query));
                    dot::dots(
                        self.level,
                        self.q.left(head).row(query, self.width),
                        keys.values,
                        keys.stride,
                        scores,
                    );
                    let scale = self.weigh(head, query, scores, scratch);
                    out.fill(0.0);
                    for (block, weights) in scores.chunks(KEY_BLOCK).enumerate() {
                        dot::add_weighted(
                            self.level,
                            weights,
                            values.from(block * KEY_BLOCK, 0),
                            out,
                        );
                    }
                    out.iter_mut().for_each(|out| *out *= scale);
                }
                Ok(())
            },
        )
    }

    fn in_blocks(&self, out: &mut [f32]) -> Result<()> {
        let (level, panel, heads) = (
            self.level,
            tile::panel_width(self.level),
            out.len() / (self.queries * self.value_width),
        );
        let key_floats = self.width * self.keys.next_multiple_of(panel);
        let head_floats = key_floats + self.keys * self.value_width.next_multiple_of(panel);
        let mut packed = Block::of::<f32>(heads / self.group * head_floats)?;
        parallel::chunks(
            packed.get_mut(),
            head_floats,
            |scratch, start, packed: &mut [f32]| {
                let (head, (keys, values)) = (start / head_floats, packed.split_at_mut(key_floats));
                blocked::pack(
                    level,
                    &self.k,
                    head,
                    [0, self.width],
                    [0, self.keys],
                    keys,
                    scratch,
                );
                blocked::pack(
                    level,
                    &self.v,
                    head,
                    [0, self.keys],
                    [0, self.value_width],
                    values,
                    scratch,
                );
                Ok(())
            },
        )?;
        let (blocks, out) = (self.queries.div_ceil(QUERY_BLOCK), Disjoint::new(out));
        // Whole panels a row, and off a power of two, at which rows would evict one another.
        let stride = self.keys.next_multiple_of(panel) + panel;
        parallel::run(heads * blocks, &|tasks| {
            let (mut scores, mut scratch) =
                (Block::of::<f32>(QUERY_BLOCK * stride)?, Scratch::default());
            for task in tasks {
                // Later queries see more keys, so they go first and the last tasks are short.
                let (head, first) = (task / blocks, (blocks - 1 - task % blocks) * QUERY_BLOCK);
                let count = QUERY_BLOCK.min(self.queries - first);
                // SAFETY: each task is claimed once, and has its own rows of the result.
                let out = unsafe {
                    out.slice(
                        (head * self.queries + first) * self.value_width,
                        count * self.value_width,
                    )
                };
                let packed = packed.get()[head / self.group * head_floats..][..head_floats]
                    .split_at(key_floats);
                self.block(
                    [head, first],
                    packed,
                    &mut scores.get_mut()[..count * stride],
                    out,
                    &mut scratch,
                );
            }
            Ok(())
        })
    }

    /// Attends from the queries of `head` from `first`, one for each row of `out` and of `scores`.
    fn block(
        &self,
        [head, first]: [usize; 2],
        (keys, values): (&[f32], &[f32]),
        scores: &mut [f32],
        out: &mut [f32],
        scratch: &mut Scratch,
    ) {
        let (level, panel, count) = (
            self.level,
            tile::panel_width(self.level),
            out.len() / self.value_width,
        );
        let (stride, seen) = (scores.len() / count, self.visible(first + count - 1));
        let keys = Panels {
            values: keys,
            stride: self.width * panel,
            depth: self.width,
        };
        let mut products = Region::of(scores, stride, seen.next_multiple_of(panel));
        tile::multiply(
            level,
            self.q.left(head).from(first, 0),
            keys,
            &mut products,
            false,
        );
        let mut scales = [0.0; QUERY_BLOCK];
        for ((query, scale), row) in (first..)
            .zip(&mut scales)
            .zip(scores.chunks_exact_mut(stride))
        {
            *scale = self.weigh(head, query, &mut row[..seen], scratch);
        }
        out.fill(0.0);
        let mut sums = Region::of(out, self.value_width, self.value_width);
        for start in (0..seen).step_by(KEY_BLOCK) {
            let values = Panels {
                values: &values[start * panel..],
                stride: self.keys * panel,
                depth: KEY_BLOCK.min(seen - start),
            };
            tile::multiply(
                level,
                tile::Rows {
                    values: &scores[start..],
                    stride,
                },
                values,
                &mut sums,
                true,
            );
        }
        for (out, scale) in out.chunks_exact_mut(self.value_width).zip(scales) {
            out.iter_mut().for_each(|out| *out *= scale);
        }
    }
}
