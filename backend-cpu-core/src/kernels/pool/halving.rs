//! The gradient of the two max pools that halve an image in most nets: 2×2, and 3×3 with a padding of 1.
//!
//! A window's winner is that of its rows' winners. So a strip of windows goes down the image
//! in registers, and each element is read once and written once.

use fearless_simd::prelude::*;

use super::Windows;
use crate::kernels::vector::{MAX_LANES, prefetch_far, splat};

/// In a wider image, a strip's lines would leave the cache before the next strip shares them.
const MOST_WIDTH: usize = 512;

pub(super) fn suits(windows: &Windows) -> bool {
    let window = windows.window;
    matches!(
        (windows.kernel, window.padding),
        ([2, 2], [0, 0]) | ([3, 3], [1, 1])
    ) && (window.stride, window.dilation) == ([2; 2], [1; 2])
        && windows.image == windows.counts.map(|count| 2 * count)
        && (2 * MAX_LANES..=MOST_WIDTH).contains(&windows.image[1])
}

/// The first largest of three.
#[derive(Clone, Copy)]
struct Winner<S: Simd> {
    peak: S::f32s,
    second_leads: S::mask32s,
    third_wins: S::mask32s,
}

impl<S: Simd> Winner<S> {
    #[inline(always)]
    fn of([first, second, third]: [S::f32s; 3]) -> Self {
        let second_leads = second.simd_gt(first);
        let lead = second_leads.select(second, first);
        let third_wins = third.simd_gt(lead);
        Self {
            peak: third_wins.select(third, lead),
            second_leads,
            third_wins,
        }
    }

    /// `g` for the winner, and zero for the others.
    #[inline(always)]
    fn shares(self, simd: S, g: S::f32s) -> [S::f32s; 3] {
        let zero = splat(simd, 0.0);
        let rest = self.third_wins.select(zero, g);
        [
            self.second_leads.select(zero, rest),
            self.second_leads.select(rest, zero),
            self.third_wins.select(g, zero),
        ]
    }
}

/// Writes the gradient of one plane, and tells whether it is right: it may not be if `x` is not all finite.
#[inline(always)]
pub(super) fn gradient<S: Simd>(
    simd: S,
    windows: &Windows,
    [x, g]: [&[f32]; 2],
    out: &mut [f32],
) -> bool {
    let (lanes, [rows, columns]) = (S::f32s::LEN, windows.counts);
    let (width, overlaps) = (2 * columns, windows.kernel[0] == 3);
    let (zero, padding) = (splat(simd, 0.0), splat(simd, f32::NEG_INFINITY));
    let (next, mut total) = ([x, &*out, g].map(|it| it.as_ptr_range().end), zero);
    // A strip's last column lacks the next window's share, so the next strip writes it again.
    for strip in 0..(columns - 1).div_ceil(lanes - 1) {
        let first = (strip * (lanes - 1)).min(columns - lanes);
        let mut read = {
            #[inline(always)]
            |line: usize| {
                let at = line * width + 2 * first;
                let (low, high) = x[at..][..2 * lanes].split_at(lanes);
                let (even, odd) =
                    S::f32s::from_slice(simd, low).deinterleave(S::f32s::from_slice(simd, high));
                total += even + odd;
                let before = match (overlaps, first) {
                    (false, _) => padding,
                    (true, 0) => odd.shift_elements_right::<1>(f32::NEG_INFINITY),
                    (true, _) => odd.shift_elements_right::<1>(x[at - 1]),
                };
                Winner::<S>::of([before, even, odd])
            }
        };
        let mut write = {
            #[inline(always)]
            |line: usize, winner: Winner<S>, g: S::f32s| {
                let [before, even, odd] = winner.shares(simd, g);
                let (low, high) = even.interleave(odd + before.shift_elements_left::<1>(0.0));
                let out = &mut out[line * width + 2 * first..][..2 * lanes];
                low.store_slice(&mut out[..lanes]);
                high.store_slice(&mut out[lanes..]);
            }
        };
        let (mut above, mut owed) = (Winner::of([padding; 3]), zero);
        for row in 0..rows {
            let done = (strip * rows + row) * lanes;
            for line in (4 * done..4 * (done + lanes)).step_by(16) {
                prefetch_far(next[0].wrapping_add(line));
                prefetch_far(next[1].wrapping_add(line));
            }
            prefetch_far(next[2].wrapping_add(done));
            let (middle, below) = (read(2 * row), read(2 * row + 1));
            let top = if overlaps { above.peak } else { padding };
            let g = S::f32s::from_slice(simd, &g[row * columns + first..][..lanes]);
            let shares = Winner::<S>::of([top, middle.peak, below.peak]).shares(simd, g);
            if row > 0 {
                write(2 * row - 1, above, owed + shares[0]);
            }
            write(2 * row, middle, shares[1]);
            (above, owed) = (below, shares[2]);
        }
        write(2 * rows - 1, above, owed);
    }
    total.reduce_sum().is_finite()
}
