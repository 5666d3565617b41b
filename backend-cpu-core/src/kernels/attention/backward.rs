//! The gradients of attention, as five tiled products for each band of queries.
//!
//! A band's scores are held whole, so the softmax needs nothing that the forward pass kept. The gradients
//! of the keys and values are summed transposed, so that scores are multiplied as they lie.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use fearless_simd::prelude::*;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::ReduceOp;
use tensorjack::{DType, Layout, Result, Spec};

use super::call::{Attention, Softmax};
use crate::cpu::Cpu;
use crate::input::Scratch;
use crate::kernels::copy::{cast, f32_rows};
use crate::kernels::product::tile::{self, Panels, ROWS, Region, Rows};
use crate::kernels::product::{Matrices, blocked};
use crate::kernels::reduce::reduce;
use crate::kernels::vector::{MAX_LANES, splat};
use crate::memory::Block;
use crate::parallel::{self, Disjoint};
use crate::simd::dispatch;

const BAND: usize = 8 * ROWS;
/// Keys in one product, whose panels stay in a cache while the band passes.
const KEY_BLOCK: usize = 256;
/// With fewer heads, each is shared out by bands. It is fixed, since the parts are summed.
const TASKS: usize = 8;
/// Bands that repay packing the keys and values again.
const LEAST_BANDS: usize = 4;

pub(crate) fn gradients(
    cpu: &Cpu,
    inputs: &[Operand],
    causal: bool,
    scale: f32,
    outputs: &[Spec],
) -> Result<Vec<Buffer>> {
    let (q, grad) = (f32_rows(cpu, &inputs[0])?, f32_rows(cpu, &inputs[3])?);
    let [k, v] = [&inputs[1], &inputs[2]];
    let call = Attention::new(cpu, [&q, k, v], inputs.get(4), causal, scale)?;
    let operands = Operands {
        keys: Matrices::new(cpu, k)?,
        key_columns: Matrices::new(cpu, k)?.transposed(),
        value_columns: Matrices::new(cpu, v)?.transposed(),
        grad: Matrices::new(cpu, &grad)?,
    };
    let most = call.queries.div_ceil(LEAST_BANDS * BAND);
    let parts = TASKS.div_ceil(call.heads).min(most);
    // A task's sums have a row for each feature of the keys, and then of the values.
    let (stride, tasks) = (stride(&call), call.heads * parts);
    let len = (call.width + call.value_width) * stride;
    let mut by_q = None;
    let sums = cpu.filled((tasks * len).saturating_mul(size_of::<f32>()), |sums| {
        let sums = Disjoint::new(cast_slice_mut::<_, f32>(sums));
        by_q = Some(cpu.filled_as_f32(&outputs[0], |by_q| {
            let by_q = Disjoint::new(by_q);
            parallel::run(tasks, &|tasks| {
                let mut worker = Worker::new(&call, &operands)?;
                for task in tasks {
                    let head = task / parts;
                    // SAFETY: each task is claimed once, and has its own sums.
                    let sums = unsafe { sums.slice(task * len, len) };
                    sums.fill(0.0);
                    worker.pack(head / call.group);
                    for first in (task % parts * BAND..call.queries).step_by(parts * BAND) {
                        let band = first..call.queries.min(first + BAND);
                        let start = (head * call.queries + first) * call.width;
                        // SAFETY: it has its own bands too.
                        let by_q = unsafe { by_q.slice(start, band.len() * call.width) };
                        worker.add_band(head, band, by_q, sums);
                    }
                }
                Ok(())
            })
        })?);
        Ok(())
    })?;

    let (heads, shares) = (call.heads / call.group, call.group * parts);
    let sums = if shares == 1 {
        sums
    } else {
        let all = Operand::new(sums, Layout::dense(&[heads, shares, len]), DType::F32);
        reduce(
            cpu,
            ReduceOp::Sum,
            &all,
            1..2,
            &Spec::new([heads, 1, len], DType::F32),
        )?
    };
    let untransposed = |first: usize, output: &Spec| {
        let dims = [(heads, len), (call.keys, 1), (output.shape()[3], stride)];
        let layout = Layout::strided(dims, first * stride);
        cast(
            cpu,
            &Operand::new(sums.clone(), layout, DType::F32),
            output.dtype(),
        )
    };
    let rest = [
        untransposed(0, &outputs[1])?,
        untransposed(call.width, &outputs[2])?,
    ];
    Ok(by_q.into_iter().chain(rest).collect())
}

/// Between rows that have an element for each key: whole panels, and off a power of two.
fn stride(call: &Attention<'_>) -> usize {
    call.keys.next_multiple_of(2 * MAX_LANES) + MAX_LANES
}

struct Operands<'a> {
    keys: Matrices<'a>,
    key_columns: Matrices<'a>,
    value_columns: Matrices<'a>,
    grad: Matrices<'a>,
}

/// One thread's room.
struct Worker<'a> {
    call: &'a Attention<'a>,
    operands: &'a Operands<'a>,
    panel: usize,
    /// The operands of the same names, packed.
    keys: Block,
    key_columns: Block,
    value_columns: Block,
    /// A band's weights, and the gradients of its scores.
    scores: [Block; 2],
    /// Some of those, packed.
    panels: Block,
    /// A band's gradient and its queries, transposed.
    columns: [Block; 2],
    scratch: [Scratch; 8],
}

impl<'a> Worker<'a> {
    fn new(call: &'a Attention<'a>, operands: &'a Operands<'a>) -> Result<Self> {
        let (panel, stride) = (tile::panel_width(call.level), stride(call));
        let (room, band) = (Block::of::<f32>, BAND.min(call.queries));
        Ok(Self {
            call,
            operands,
            panel,
            keys: room(call.keys * call.width.next_multiple_of(panel))?,
            key_columns: room(call.width * stride)?,
            value_columns: room(call.value_width * stride)?,
            scores: [room(band * stride)?, room(band * stride)?],
            panels: room(band * KEY_BLOCK.min(stride))?,
            columns: [room(band * call.value_width)?, room(band * call.width)?],
            scratch: Default::default(),
        })
    }

    fn pack(&mut self, key_head: usize) {
        let Attention {
            level,
            keys,
            width,
            value_width,
            ..
        } = *self.call;
        for (matrices, [depth, columns], packed) in [
            (&self.operands.keys, [keys, width], &mut self.keys),
            (
                &self.operands.key_columns,
                [width, keys],
                &mut self.key_columns,
            ),
            (
                &self.operands.value_columns,
                [value_width, keys],
                &mut self.value_columns,
            ),
        ] {
            let (packed, scratch) = (packed.get_mut(), &mut self.scratch);
            blocked::pack(
                level,
                matrices,
                key_head,
                [0, depth],
                [0, columns],
                packed,
                scratch,
            );
        }
    }

    /// Writes the gradient of the queries of `band`, and adds their share to `sums`.
    fn add_band(&mut self, head: usize, band: Range<usize>, by_q: &mut [f32], sums: &mut [f32]) {
        let (call, panel, rows) = (self.call, self.panel, band.len());
        let (level, stride) = (call.level, stride(call));
        let seen = call.visible(band.end - 1, &(0..call.keys));
        let blocks = (0..seen)
            .step_by(KEY_BLOCK)
            .map(|first| (first, KEY_BLOCK.min(seen - first)));
        let [q, grad] = [&call.q, &self.operands.grad].map(|it| it.left(head).from(band.start, 0));
        let [weights, by_scores] = self
            .scores
            .each_mut()
            .map(|it| &mut it.get_mut()[..rows * stride]);

        for (left, packed, depth, out) in [
            (q, &self.key_columns, call.width, &mut *weights),
            (grad, &self.value_columns, call.value_width, &mut *by_scores),
        ] {
            for (first, count) in blocks.clone() {
                let panels = Panels {
                    values: &packed.get()[first * depth..],
                    stride: depth * panel,
                    depth,
                };
                let out =
                    &mut Region::part(out, stride, first..first + count.next_multiple_of(panel));
                tile::multiply(level, left, panels, out, false);
            }
        }
        let lines = weights
            .chunks_exact_mut(stride)
            .zip(by_scores.chunks_exact_mut(stride));
        for (query, (weights, by_scores)) in band.zip(lines) {
            let mut softmax = Softmax::EMPTY;
            call.weigh(
                [head, query, 0],
                &mut weights[..seen],
                &mut softmax,
                &mut [],
                &mut self.scratch[0],
            );
            let (visible, end) = (
                call.visible(query, &(0..seen)),
                seen.next_multiple_of(panel),
            );
            weights[seen..end].fill(0.0);
            by_scores[visible..end].fill(0.0);
            dispatch!(level, simd => {
                softmax.normalize(&mut weights[..end]);
                softmax_backward(simd, &weights[..end], call.scale, &mut by_scores[..end]);
            });
        }

        by_q.fill(0.0);
        for (first, depth) in blocks.clone() {
            let left = Rows {
                values: &by_scores[first..],
                stride,
            };
            let panels = Panels {
                values: &self.keys.get()[first * panel..],
                stride: call.keys * panel,
                depth,
            };
            tile::multiply(
                level,
                left,
                panels,
                &mut Region::of(by_q, call.width, call.width),
                true,
            );
        }
        let (by_k, by_v) = sums.split_at_mut(call.width * stride);
        let products = [(grad, &*weights, by_v), (q, &*by_scores, by_k)];
        for ((lines, scores, sums), columns) in products.into_iter().zip(&mut self.columns) {
            let (columns, features) = (columns.get_mut(), sums.len() / stride);
            for row in 0..rows {
                let places = columns[row..].iter_mut().step_by(rows);
                places
                    .zip(lines.row(row, features))
                    .for_each(|(place, x)| *place = *x);
            }
            for (first, count) in blocks.clone() {
                let (count, scores) = (
                    count.next_multiple_of(panel),
                    Rows {
                        values: &scores[first..],
                        stride,
                    },
                );
                tile::pack_steps(
                    level,
                    scores,
                    [rows, count],
                    self.panels.get_mut(),
                    rows * panel,
                );
                let panels = Panels {
                    values: self.panels.get(),
                    stride: rows * panel,
                    depth: rows,
                };
                let out = &mut Region::part(sums, stride, first..first + count);
                tile::multiply(
                    level,
                    Rows {
                        values: columns,
                        stride: rows,
                    },
                    panels,
                    out,
                    true,
                );
            }
        }
    }
}

/// Turns the gradient of a query's weights into that of its products with the keys.
#[inline(always)]
fn softmax_backward<S: Simd>(simd: S, weights: &[f32], scale: f32, grad: &mut [f32]) {
    let (mut weight_parts, mut parts) = (
        weights.chunks_exact(S::f32s::LEN),
        grad.chunks_exact(S::f32s::LEN),
    );
    let mut sums = splat(simd, 0.0);
    for (weights, grad) in (&mut weight_parts).zip(&mut parts) {
        sums = S::f32s::from_slice(simd, weights).mul_add(S::f32s::from_slice(simd, grad), sums);
    }
    let rest = weight_parts.remainder().iter().zip(parts.remainder());
    let mean = rest.fold(sums.reduce_sum(), |sum, (weight, grad)| sum + weight * grad);
    grad.iter_mut()
        .zip(weights)
        .for_each(|(grad, weight)| *grad = (*grad - mean) * weight * scale);
}
