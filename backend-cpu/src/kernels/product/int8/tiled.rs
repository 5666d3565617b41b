//! The integer product for many rows. Weights are packed into panels as the float product's are,
//! with a pair of 16-bit codes in each word.

use fearless_simd::Level;
use fearless_simd::prelude::*;
use tensorjack::Result;

use super::Rounded;
use crate::input::Scratch;
use crate::kernels::product::blocked::{self, Right, Sizes};
use crate::kernels::product::tile::{self, Region};
use crate::kernels::product::unpack::Format;
use crate::kernels::vector::splat;
use crate::memory::Block;
use crate::simd::dispatch;

/// Words for each run: sixteen pairs of codes, two scales and an offset.
const WORDS: usize = 19;
pub(super) const ROWS: usize = 4;
const MAX_RUNS: usize = 32;
/// Keeps the packed block in the second cache.
const BLOCK_WORDS: usize = 40 << 10;

/// Packed rows, read as lines of words.
pub(super) struct Weights<'a> {
    pub(super) level: Level,
    pub(super) bytes: &'a [u8],
    pub(super) row_bytes: usize,
    /// Words for each run.
    pub(super) words: usize,
    /// Writes the words of a row's runs, from a first run.
    pub(super) spread: fn(Level, &[u8], usize, &mut [f32]),
}

fn spread<F: Format>(level: Level, row: &[u8], first: usize, out: &mut [f32]) {
    dispatch!(level, simd => {
        for (index, words) in (first..).zip(out.as_chunks_mut::<WORDS>().0) {
            let run = F::run(&row[index / F::RUNS * F::BYTES..][..F::BYTES], index % F::RUNS);
            let (low, high) = fearless_simd::i8x32::load_array(simd, run.codes).widen();
            words[..16].copy_from_slice(&bytemuck::cast::<_, [f32; 16]>([low.to_array(), high.to_array()]));
            words[16..].copy_from_slice(&[run.scales[0], run.scales[1], run.offset]);
        }
    });
}

impl Right for Weights<'_> {
    fn along_depth(&self) -> bool {
        true
    }

    fn line<'s>(
        &'s self,
        _: usize,
        line: usize,
        start: usize,
        len: usize,
        scratch: &'s mut Scratch,
    ) -> &'s [f32] {
        let out = scratch.values(len);
        (self.spread)(
            self.level,
            &self.bytes[line * self.row_bytes..],
            start / self.words,
            out,
        );
        out
    }
}

pub(super) fn multiply<F: Format>(
    level: Level,
    sizes: Sizes,
    x: &[Rounded],
    bytes: &[u8],
    out: &mut [f32],
) -> Result<()> {
    let row_bytes = sizes.depth / 32 / F::RUNS * F::BYTES;
    let tile = if F::HALVES || F::OFFSETS {
        tile::<true>
    } else {
        tile::<false>
    };
    let weights = Weights {
        level,
        bytes,
        row_bytes,
        words: WORDS,
        spread: spread::<F>,
    };
    in_blocks(sizes, x, &weights, out, |rows, panel, out, at, add| {
        tile(level, rows, panel, out, at, add)
    })
}

/// Packs the weights a block at a time, and calls `tile(rows, panel, out, [row, column], add)` to
/// write, or add, each tile.
pub(super) fn in_blocks<Run: Sync>(
    sizes: Sizes,
    x: &[Run],
    weights: &Weights<'_>,
    out: &mut [f32],
    tile: impl Fn([&[Run]; ROWS], &[f32], &mut Region<'_>, [usize; 2], bool) + Sync,
) -> Result<()> {
    let (level, words) = (weights.level, weights.words);
    let (width, row_runs) = (tile::panel_width(level), sizes.depth / 32);
    let runs = blocked::even_parts(row_runs, MAX_RUNS, 1, 1);
    let rectangle = blocked::rectangle(sizes, (BLOCK_WORDS / (runs * words)).min(512), width);
    let state = || {
        Ok((
            Block::of::<f32>(runs * words * rectangle[1].next_multiple_of(width))?,
            <[Scratch; 8]>::default(),
        ))
    };
    blocked::share_out(
        sizes,
        rectangle,
        out,
        state,
        |(packed, scratch), mut share| {
            let (rows, columns) = (share.out.rows, share.out.columns);
            for first in (0..row_runs).step_by(runs) {
                let (runs, panels) = (runs.min(row_runs - first), packed.get_mut());
                blocked::pack(
                    level,
                    weights,
                    0,
                    [first * words, runs * words],
                    [share.column, columns],
                    panels,
                    scratch,
                );
                for row in (0..rows).step_by(ROWS) {
                    let x = std::array::from_fn(|line| {
                        &x[(share.row + (row + line).min(rows - 1)) * row_runs + first..][..runs]
                    });
                    for (column, panel) in (0..columns)
                        .step_by(width)
                        .zip(panels.chunks_exact(runs * words * width))
                    {
                        share.out.prefetch([row, column], ROWS);
                        tile(x, panel, &mut share.out, [row, column], first > 0);
                    }
                }
            }
        },
    )
}

/// `ELABORATE` runs need their second scale or their offset.
fn tile<const ELABORATE: bool>(
    level: Level,
    rows: [&[Rounded]; ROWS],
    panel: &[f32],
    out: &mut Region<'_>,
    at: [usize; 2],
    add: bool,
) {
    dispatch!(level, simd => {
        let mut sums = [[splat(simd, 0.0); 2]; ROWS];
        for (run, words) in panel.chunks_exact(WORDS * 2 * sums[0][0].len()).enumerate() {
            add_run::<_, ELABORATE>(simd, [&rows[0][run], &rows[1][run], &rows[2][run], &rows[3][run]], words, &mut sums);
        }
        out.put(simd, at, sums, add);
    });
}

/// Adds the products of one run of each row with one run of each of a panel's columns.
#[inline(always)]
fn add_run<S: Simd, const ELABORATE: bool>(
    simd: S,
    x: [&Rounded; ROWS],
    words: &[f32],
    sums: &mut [[S::f32s; 2]; ROWS],
) {
    let lanes = S::f32s::LEN;
    let word = |step: usize, side: usize| {
        S::f32s::from_slice(simd, &words[(2 * step + side) * lanes..][..lanes])
    };
    let steps = if ELABORATE { 8 } else { 16 };
    for half in 0..16 / steps {
        let mut products = [[S::i32s::splat(simd, 0); 2]; ROWS];
        for step in half * steps..(half + 1) * steps {
            let codes: [S::i16s; 2] = [word(step, 0).bitcast(), word(step, 1).bitcast()];
            for row in 0..ROWS {
                let pair: S::i16s = S::i32s::splat(
                    simd,
                    bytemuck::cast([x[row].codes[2 * step], x[row].codes[2 * step + 1]]),
                )
                .bitcast();
                products[row][0] += codes[0].pairwise_dot_product(pair);
                products[row][1] += codes[1].pairwise_dot_product(pair);
            }
        }
        for row in 0..ROWS {
            for side in 0..2 {
                let scale = word(16 + half, side) * x[row].scale;
                sums[row][side] = products[row][side]
                    .to_float::<S::f32s>()
                    .mul_add(scale, sums[row][side]);
            }
        }
    }
    if ELABORATE {
        for (sums, x) in sums.iter_mut().zip(x) {
            *sums = [
                word(18, 0).mul_add(splat(simd, -x.sum), sums[0]),
                word(18, 1).mul_add(splat(simd, -x.sum), sums[1]),
            ];
        }
    }
}
