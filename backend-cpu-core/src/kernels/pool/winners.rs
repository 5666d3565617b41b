//! The gradient of max pooling, which finds each window's largest element again.

use std::sync::LazyLock;

use fearless_simd::prelude::*;
use tensorjack::backend::{Buffer, Operand};
use tensorjack::{Result, Spec};

use super::{Windows, each_plane, halving};
use crate::cpu::Cpu;
use crate::kernels::phases::Phases;
use crate::kernels::vector::{self, MAX_LANES, prefetch_far, splat};
use crate::simd::{array, dispatch};

/// Vectors of windows whose peaks and winners stay in registers through all the taps.
const VECTORS: usize = 4;
const BLOCK: usize = VECTORS * MAX_LANES;

/// The winner of a window that is all padding. It is past the end of any plane.
const NONE: u32 = u32::MAX;

/// What the search of any plane needs. Places are in the image.
struct Tables {
    phases: Phases,
    /// Each window's first element, and its corner, which may be in the padding.
    firsts: Vec<u32>,
    corners: Vec<u32>,
    /// Each tap's offset from a corner, and where it lies among the phases.
    taps: Vec<(u32, usize)>,
}

impl Tables {
    fn new(windows: &Windows) -> Self {
        let Windows {
            kernel,
            window,
            image,
            counts,
        } = *windows;
        let phases = Phases::new(image, kernel, window, counts);
        // Windows are taken as they lie in a plane, with the gaps between their rows.
        let len = ((counts[0] - 1) * phases.size[1] + counts[1]).next_multiple_of(BLOCK);
        let at = |index: usize| index / counts[1] * phases.size[1] + index % counts[1];
        // Padding ties with −∞ and must not win, so a window starts from its first element in the image.
        let mut firsts = vec![NONE; len];
        windows.each_tap(|range, start| {
            let own = &mut firsts[at(range.start)..][..range.len()];
            (0..).zip(own).for_each(|(index, first)| {
                *first = (*first).min((start + index * window.stride[1]) as u32)
            });
        });
        // These wrap, as an offset into the padding is negative.
        let place = |row: usize, column: usize| {
            (row as u32)
                .wrapping_mul(image[1] as u32)
                .wrapping_add(column as u32)
        };
        let corner = |at: usize| {
            place(
                at / phases.size[1] * window.stride[0],
                at % phases.size[1] * window.stride[1],
            )
        };
        let corners = Vec::from_iter(
            (0..len).map(|at| corner(at).wrapping_sub(place(window.padding[0], window.padding[1]))),
        );
        let offset = |tap: usize| {
            place(
                tap / kernel[1] * window.dilation[0],
                tap % kernel[1] * window.dilation[1],
            )
        };
        let taps = Vec::from_iter((0..).map(offset).zip(phases.taps.iter().copied()));
        Self {
            phases,
            firsts,
            corners,
            taps,
        }
    }
}

pub(crate) fn max_pool_backward(
    cpu: &Cpu,
    inputs: &[Operand],
    windows: Windows,
    output: &Spec,
) -> Result<Buffer> {
    const LINE: usize = 16;
    let Windows { image, counts, .. } = windows;
    let tables = LazyLock::new(|| Tables::new(&windows));
    let lines_a_row = (image[0] * image[1]).div_ceil(counts[0] * LINE);
    let halves = halving::suits(&windows);
    each_plane(cpu, inputs, output, |[x, g], out, [winners, planes, _]| {
        if halves && dispatch!(cpu.level, simd => halving::gradient(simd, &windows, [x, g], out)) {
            return;
        }
        let Tables {
            phases,
            firsts,
            corners,
            taps,
        } = &*tables;
        let (winners, planes) = (
            winners.values::<u32>(firsts.len()),
            planes.values::<f32>(phases.len() + BLOCK),
        );
        let next = [x.as_ptr_range().end, out.as_ptr_range().end];
        dispatch!(cpu.level, simd => {
            phases.split(simd, x, f32::NEG_INFINITY, planes);
            let may_have_nan = vector::sum(simd, x).is_nan();
            search(simd, planes, taps, [firsts, corners], may_have_nan, winners);
        });
        // Only now, so that it is still in the first cache for the sums.
        out.fill(0.0);
        let rows = winners
            .chunks(phases.size[1])
            .zip(g.chunks_exact(counts[1]));
        let area = g.len();
        for (row, (winners, g)) in rows.enumerate() {
            // This loop touches little new memory, so the next plane's can come meanwhile.
            for line in row * lines_a_row..(row + 1) * lines_a_row {
                next.iter()
                    .for_each(|plane| prefetch_far(plane.wrapping_add(line * LINE)));
            }
            g.iter()
                .step_by(LINE)
                .for_each(|g| prefetch_far((&raw const *g).wrapping_add(area)));
            add_at(&winners[..g.len()], g, out);
        }
    })
}

/// Adds each of `values` at its place, unless that is past the end.
#[inline(always)]
fn add_at(places: &[u32], values: &[f32], out: &mut [f32]) {
    let mut add = |places: &[u32], values: &[f32]| {
        for (&place, value) in places.iter().zip(values) {
            if let Some(sum) = out.get_mut(place as usize) {
                *sum += value;
            }
        }
    };
    // Reading a few places before any store spares each a wait for the store before it.
    let ((places, last_places), (values, last_values)) =
        (places.as_chunks::<4>(), values.as_chunks::<4>());
    for (&places, &values) in places.iter().zip(values) {
        add(&places, &values);
    }
    add(last_places, last_values);
}

/// A window goes to its first NaN, or else its first largest element.
#[inline(always)]
fn search<S: Simd>(
    simd: S,
    planes: &[f32],
    taps: &[(u32, usize)],
    places: [&[u32]; 2],
    may_have_nan: bool,
    winners: &mut [u32],
) {
    for start in (0..winners.len()).step_by(VECTORS * S::f32s::LEN) {
        let (planes, places, winners) = (
            &planes[start..],
            [&places[0][start..], &places[1][start..]],
            &mut winners[start..],
        );
        if may_have_nan {
            find_winners(
                simd,
                planes,
                taps,
                places,
                winners,
                #[inline(always)]
                |x, peak| !x.simd_le(peak) & peak.simd_eq(peak),
            );
        } else {
            find_winners(
                simd,
                planes,
                taps,
                places,
                winners,
                #[inline(always)]
                |x, peak| x.simd_gt(peak),
            );
        }
    }
}

/// Gives each window the last tap that `beats` the peak so far, or else its first element.
#[inline(always)]
fn find_winners<S: Simd>(
    simd: S,
    planes: &[f32],
    taps: &[(u32, usize)],
    [firsts, corners]: [&[u32]; 2],
    winners: &mut [u32],
    beats: impl Fn(S::f32s, S::f32s) -> S::mask32s,
) {
    let lanes = S::f32s::LEN;
    let mut peaks = [splat(simd, f32::NEG_INFINITY); VECTORS];
    let mut offsets: [_; VECTORS] = array(
        #[inline(always)]
        |vector| load(simd, firsts, vector) - load(simd, corners, vector),
    );
    for &(offset, start) in taps {
        let values = &planes[start..][..VECTORS * lanes];
        for vector in 0..VECTORS {
            let x = S::f32s::from_slice(simd, &values[vector * lanes..][..lanes]);
            let wins = beats(x, peaks[vector]);
            peaks[vector] = wins.select(x, peaks[vector]);
            offsets[vector] = wins.select(S::u32s::splat(simd, offset), offsets[vector]);
        }
    }
    for (vector, offsets) in offsets.into_iter().enumerate() {
        (offsets + load(simd, corners, vector))
            .store_slice(&mut winners[vector * lanes..][..lanes]);
    }
}

#[inline(always)]
fn load<S: Simd>(simd: S, all: &[u32], vector: usize) -> S::u32s {
    S::u32s::from_slice(simd, &all[vector * S::u32s::LEN..][..S::u32s::LEN])
}
