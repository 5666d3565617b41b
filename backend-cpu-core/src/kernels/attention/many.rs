//! Attention for many queries, as two tiled products with a running softmax between them.

use std::ops::Range;

use tensorjack::Result;

use super::call::{Attention, Softmax};
use crate::input::Scratch;
use crate::kernels::product::tile::{self, Panels, ROWS, Region, Rows};
use crate::kernels::product::{Matrices, blocked};
use crate::memory::Block;
use crate::parallel::{self, Disjoint};

/// Queries whose scores stay in the first cache.
const BAND: usize = 4 * ROWS;
/// The most queries that share one packing of the keys and values.
const MAX_QUERIES: usize = 22 * BAND;
/// Keys that are packed at once.
const KEY_BLOCK: usize = 256;
/// Between rows of scores: off a power of two, at which rows would evict one another.
const STRIDE: usize = KEY_BLOCK + 16;

/// `k` has a column for each key.
pub(super) fn attend(
    call: &Attention<'_>,
    k: &Matrices<'_>,
    v: &Matrices<'_>,
    out: &mut [f32],
) -> Result<()> {
    let wanted = (4 * parallel::threads()).div_ceil(call.heads);
    let queries = blocked::even_parts(call.queries, MAX_QUERIES, BAND, wanted);
    let (blocks, out) = (call.queries.div_ceil(queries), Disjoint::new(out));
    parallel::run(call.heads * blocks, &|tasks| {
        let mut worker = Worker::new(call)?;
        for task in tasks {
            // Later queries see more keys, so they go first and the last task is short.
            let (head, first) = (task / blocks, (blocks - 1 - task % blocks) * queries);
            let (count, width) = (queries.min(call.queries - first), call.value_width);
            // SAFETY: each task is claimed once, and has its own rows of the result.
            let out = unsafe { out.slice((head * call.queries + first) * width, count * width) };
            worker.attend([k, v], head, first..first + count, out);
        }
        Ok(())
    })
}

/// One thread's room.
struct Worker<'a> {
    call: &'a Attention<'a>,
    panel: usize,
    keys: Block,
    values: Block,
    scores: Block,
    scratch: [Scratch; 8],
}

impl<'a> Worker<'a> {
    fn new(call: &'a Attention<'a>) -> Result<Self> {
        let (panel, keys) = (tile::panel_width(call.level), call.keys.min(KEY_BLOCK));
        Ok(Self {
            call,
            panel,
            keys: Block::of::<f32>(call.width * keys.next_multiple_of(panel))?,
            values: Block::of::<f32>(keys * call.value_width.next_multiple_of(panel))?,
            scores: Block::of::<f32>(BAND * STRIDE)?,
            scratch: Default::default(),
        })
    }

    fn attend(
        &mut self,
        [k, v]: [&Matrices<'_>; 2],
        head: usize,
        queries: Range<usize>,
        out: &mut [f32],
    ) {
        let (call, mut softmaxes) = (self.call, [Softmax::EMPTY; MAX_QUERIES]);
        let (level, key_head, width) = (call.level, head / call.group, call.value_width);
        let (softmaxes, seen) = (
            &mut softmaxes[..queries.len()],
            call.visible(queries.end - 1, &(0..call.keys)),
        );
        out.fill(0.0);
        for first in (0..seen).step_by(KEY_BLOCK) {
            let keys = [first, KEY_BLOCK.min(seen - first)];
            blocked::pack(
                level,
                k,
                key_head,
                [0, call.width],
                keys,
                self.keys.get_mut(),
                &mut self.scratch,
            );
            blocked::pack(
                level,
                v,
                key_head,
                keys,
                [0, width],
                self.values.get_mut(),
                &mut self.scratch,
            );
            let bands = softmaxes.chunks_mut(BAND).zip(out.chunks_mut(BAND * width));
            for (query, (softmaxes, sums)) in queries.clone().step_by(BAND).zip(bands) {
                self.add_band([head, query], first..first + keys[1], softmaxes, sums);
            }
        }
        for (softmax, out) in softmaxes.iter().zip(out.chunks_exact_mut(width)) {
            softmax.normalize(out);
        }
    }

    /// Adds the packed `keys` to the queries from `query`, one for each of `softmaxes`.
    fn add_band(
        &mut self,
        [head, query]: [usize; 2],
        keys: Range<usize>,
        softmaxes: &mut [Softmax],
        sums: &mut [f32],
    ) {
        let (call, width) = (self.call, self.call.value_width);
        let seen = call.visible(query + softmaxes.len() - 1, &keys);
        if seen == 0 {
            return;
        }
        let scores = &mut self.scores.get_mut()[..softmaxes.len() * STRIDE];
        let panels = Panels {
            values: self.keys.get(),
            stride: call.width * self.panel,
            depth: call.width,
        };
        let products = &mut Region::of(scores, STRIDE, seen.next_multiple_of(self.panel));
        tile::multiply(
            call.level,
            call.q.left(head).from(query, 0),
            panels,
            products,
            false,
        );
        let rows = scores
            .chunks_exact_mut(STRIDE)
            .zip(sums.chunks_exact_mut(width));
        for ((query, softmax), (scores, sums)) in (query..).zip(softmaxes).zip(rows) {
            call.weigh(
                [head, query, keys.start],
                &mut scores[..seen],
                softmax,
                sums,
                &mut self.scratch[0],
            );
        }
        let panels = Panels {
            values: self.values.get(),
            stride: keys.len() * self.panel,
            depth: seen,
        };
        let weights = Rows {
            values: scores,
            stride: STRIDE,
        };
        tile::multiply(
            call.level,
            weights,
            panels,
            &mut Region::of(sums, width, width),
            true,
        );
    }
}
