//! The integer product for a row or two, which reads each weight once and is bound by memory.

use tensorjack::Result;

use super::Rounded;
use super::weights::{Weights, add_run, word};
use crate::kernels::product::blocked::{self, Sizes};
use crate::kernels::product::formats::{Block, Format};
use crate::kernels::vector::{MAX_LANES, prefetch};
use crate::simd::{Isa, Level, Vector, with_isa};

/// How far ahead of each lane its cache lines are asked for. Hardware prefetchers stop at each page boundary.
const PREFETCH_BYTES: usize = 512;

/// Writes the dot product of `x` with each packed row. The rows fill whole vectors.
pub(super) type Dots = fn(Level, &[Rounded], &[u8], &mut [f32]);

pub(super) fn multiply(
    level: Level,
    dots: Dots,
    sizes: Sizes,
    x: &[Rounded],
    weights: Weights<'_>,
    out: &mut [f32],
) -> Result<()> {
    let lanes = level.lanes();
    let rectangle = [sizes.rows, blocked::streamed_columns(sizes, MAX_LANES)];
    blocked::share_out(
        sizes,
        rectangle,
        out,
        || Ok(()),
        |(), mut share| {
            let whole = share.out.columns / lanes * lanes;
            for (row, x) in x.chunks_exact(sizes.depth / 32).enumerate() {
                let (out, rest) = share.out.row(row).split_at_mut(whole);
                dots(level, x, &weights.rows(share.column, whole), out);
                if !rest.is_empty() {
                    let padded = &mut [0.0; MAX_LANES][..lanes];
                    dots(level, x, &weights.rows(share.column + whole, lanes), padded);
                    rest.copy_from_slice(&padded[..rest.len()]);
                }
            }
        },
    )
}

/// Each lane takes its own range of rows, and so reads one long stream. On a recent Zen, small
/// blocks come faster if the lanes take neighbouring rows, and ask for the next such rows meanwhile.
pub(super) fn dots<F: Format>(level: Level, x: &[Rounded], rows: &[u8], out: &mut [f32]) {
    let (lanes, row_bytes) = (level.lanes(), x.len() / F::RUNS * F::BYTES);
    let (mut done, mut sums) = (0, [0.0; MAX_LANES]);
    while done < out.len() {
        let (apart, ahead) = match F::RUNS == 1 && level.is_recent_zen() {
            true => (1, lanes * row_bytes),
            // An odd distance keeps the streams out of one another's cache sets.
            false => (((out.len() - done) / lanes - 1) | 1, PREFETCH_BYTES),
        };
        for first in done..done + apart {
            let rows = &rows[first * row_bytes..];
            with_isa!(level, isa => side_by_side::<_, F>(isa, x, rows, apart * row_bytes, ahead).store(&mut sums));
            for (lane, &sum) in sums[..lanes].iter().enumerate() {
                out[first + lane * apart] = sum;
            }
        }
        done += lanes * apart;
    }
}

/// The dot product of `x` with a row in each lane. The rows start `stride` bytes apart, and
/// each lane asks for what lies `ahead` bytes on.
#[inline(always)]
fn side_by_side<I: Isa, F: Format>(
    isa: I,
    x: &[Rounded],
    rows: &[u8],
    stride: usize,
    ahead: usize,
) -> I::Vector {
    let (run_bytes, mut sums) = (F::BYTES / F::RUNS, [[isa.splat(0)]]);
    // Where two runs fit a cache line, each prefetches for half of the lanes.
    let turns = if run_bytes <= 32 { 2 } else { 1 };
    for (block, x) in x.chunks_exact(F::RUNS).enumerate() {
        let bytes = &rows[block * F::BYTES..];
        F::runs(
            Block::new(isa.splat(0), bytes, stride),
            #[inline(always)]
            |index, run| {
                add_run::<_, F::Kind, 1, 1>(
                    isa,
                    [&x[index]],
                    #[inline(always)]
                    |index, _| word::<F::Kind, _>(&run, index, I::UNSIGNED_ONLY),
                    &mut sums,
                );
                let (lanes, turn) = (isa.lanes() / turns, (block * F::RUNS + index) % turns);
                let ahead = ahead + index * run_bytes + turn * lanes * stride;
                let ahead = bytes.as_ptr().wrapping_add(ahead);
                for lane in 0..lanes {
                    prefetch(ahead.wrapping_add(lane * stride));
                }
            },
        );
    }
    sums[0][0]
}
