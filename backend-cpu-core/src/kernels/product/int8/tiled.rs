//! The integer product for many rows. Weights are unpacked a block at a time into panels, laid out
//! as the float product's are, with four codes in each word.

use tensorjack::Result;

use super::Rounded;
use super::weights::{Weights, add_run, word};
use crate::kernels::product::blocked::{self, Sizes};
use crate::kernels::product::formats::{Block, Format, Kind};
use crate::kernels::product::tile::{self, Region};
use crate::kernels::vector::prefetch;
use crate::memory;
use crate::simd::{Isa, Level, Vector, array, with_isa, with_vectors};

/// Keeps a tile's rows of activations in the first cache while panels stream past.
const MAX_RUNS: usize = 64;
/// The runs of the longest block, at a multiple of which each part of the depth starts.
const RUN_STEP: usize = 8;
/// The words of each lane that keep the panels in the second cache, which is larger where vectors are.
const BLOCK_WORDS: usize = 5 << 10;

/// Rows of activations, of which the first `len` runs are used.
#[derive(Clone, Copy)]
struct Left<'a> {
    runs: &'a [Rounded],
    stride: usize,
    len: usize,
}

/// The kernels of one format.
pub(super) struct Kernels {
    /// For each run.
    words: usize,
    pack: fn(Level, &[u8], usize, bool, &mut [f32]),
    tiles: fn(Level, Left<'_>, &[f32], &mut Region<'_>, bool),
}

impl Kernels {
    pub(super) fn of<F: Format>() -> Self {
        Self {
            words: F::Kind::WORDS,
            pack: pack::<F>,
            tiles: tiles::<F::Kind>,
        }
    }

    pub(super) fn multiply(
        &self,
        level: Level,
        flip: bool,
        sizes: Sizes,
        x: &[Rounded],
        weights: Weights<'_>,
        out: &mut [f32],
    ) -> Result<()> {
        let (width, stride) = (tile::panel_width(level), sizes.depth / 32);
        let runs = blocked::even_parts(stride, MAX_RUNS, RUN_STEP, 1).min(stride);
        let most_columns = BLOCK_WORDS * level.lanes() / (runs * self.words);
        let rectangle = blocked::rectangle(
            sizes,
            (most_columns / width * width).clamp(width, 512),
            width,
        );
        let panels =
            || memory::Block::of::<f32>(runs * self.words * rectangle[1].next_multiple_of(width));
        blocked::share_out(sizes, rectangle, out, panels, |panels, mut share| {
            for first in (0..stride).step_by(runs) {
                let (len, panels) = (runs.min(stride - first), panels.get_mut());
                let columns = (share.column..share.column + share.out.columns).step_by(width);
                for (column, panel) in
                    columns.zip(panels.chunks_exact_mut(len * self.words * width))
                {
                    let (rows, row_bytes) = (weights.rows(column, width), weights.row_bytes);
                    (self.pack)(
                        level,
                        &rows[first * row_bytes / stride..],
                        row_bytes,
                        flip,
                        panel,
                    );
                }
                let left = Left {
                    runs: &x[share.row * stride + first..],
                    stride,
                    len,
                };
                (self.tiles)(level, left, panels, &mut share.out, first > 0);
            }
        })
    }
}

/// Fills a panel from rows that lie `stride` bytes apart.
fn pack<F: Format>(level: Level, rows: &[u8], stride: usize, flip: bool, panel: &mut [f32]) {
    with_vectors!(level, isa => {
        let lanes = isa.lanes();
        let run_len = F::Kind::WORDS * 2 * lanes;
        for side in 0..2 {
            for (index, out) in panel.chunks_exact_mut(F::RUNS * run_len).enumerate() {
                let blocks = &rows[side * lanes * stride + index * F::BYTES..];
                F::runs(Block::new(isa.splat(0), blocks, stride), #[inline(always)] |run, words| {
                    for lane in 0..lanes {
                        prefetch(blocks.as_ptr().wrapping_add((lanes + lane) * stride + run * F::BYTES / F::RUNS));
                    }
                    let out = &mut out[run * run_len..][..run_len];
                    for index in 0..F::Kind::WORDS {
                        word::<F::Kind, _>(&words, index, flip).store(&mut out[(2 * index + side) * lanes..]);
                    }
                });
            }
        }
    });
}

/// Writes, or adds, the product of `left` and `panels` to all of `out`.
fn tiles<K: Kind>(level: Level, left: Left<'_>, panels: &[f32], out: &mut Region<'_>, add: bool) {
    #[inline(always)]
    fn fitting<I: Isa, K: Kind>(
        isa: I,
        left: Left<'_>,
        panels: &[f32],
        out: &mut Region<'_>,
        add: bool,
    ) {
        if I::MANY_REGISTERS {
            bands::<I, K, 6>(isa, left, panels, out, add);
        } else {
            bands::<I, K, 4>(isa, left, panels, out, add);
        }
    }
    with_isa!(level, isa => fitting::<_, K>(isa, left, panels, out, add));
}

#[inline(always)]
fn bands<I: Isa, K: Kind, const ROWS: usize>(
    isa: I,
    left: Left<'_>,
    panels: &[f32],
    out: &mut Region<'_>,
    add: bool,
) {
    let (lanes, last) = (isa.lanes(), out.rows - 1);
    let run_len = K::WORDS * 2 * lanes;
    for row in (0..out.rows).step_by(ROWS) {
        // Past the last row the tile repeats it, and `put` drops those sums.
        let rows: [_; ROWS] = array(
            #[inline(always)]
            |line| &left.runs[(row + line).min(last) * left.stride..][..left.len],
        );
        for (column, panel) in (0..out.columns)
            .step_by(2 * lanes)
            .zip(panels.chunks_exact(left.len * run_len))
        {
            out.prefetch([row, column], ROWS);
            let mut sums = [[isa.splat(0); 2]; ROWS];
            for (run, words) in (0..left.len).zip(panel.chunks_exact(run_len)) {
                add_run::<I, K, ROWS, 2>(
                    isa,
                    array(
                        #[inline(always)]
                        |line| &rows[line][run],
                    ),
                    #[inline(always)]
                    |index, side| isa.load(&words[(2 * index + side) * lanes..]),
                    &mut sums,
                );
            }
            out.put(isa, [row, column], sums, add);
        }
    }
}
