//! Small building blocks over slices of `f32`, written once for every instruction set.
//!
//! Each must be inlined into a `dispatch!` body to be compiled with that body's instructions.

use fearless_simd::f32x8;
use fearless_simd::prelude::*;

/// The lanes of the widest vector of `f32`.
pub(crate) const MAX_LANES: usize = 16;

#[inline(always)]
pub(crate) fn splat<S: Simd>(simd: S, value: f32) -> S::f32s {
    S::f32s::splat(simd, value)
}

/// Up to one vector of values, with `fill` in the lanes that are left.
#[inline(always)]
pub(crate) fn load_partial<S: Simd>(simd: S, values: &[f32], fill: f32) -> S::f32s {
    let mut lanes = [fill; MAX_LANES];
    lanes[..values.len()].copy_from_slice(values);
    S::f32s::from_slice(simd, &lanes[..S::f32s::LEN])
}

/// `out[i] = function(x[i])`.
#[inline(always)]
pub(crate) fn map<S: Simd>(
    simd: S,
    x: &[f32],
    out: &mut [f32],
    function: impl Fn(S::f32s) -> S::f32s,
) {
    let (mut from, mut to) = (
        x.chunks_exact(S::f32s::LEN),
        out.chunks_exact_mut(S::f32s::LEN),
    );
    for (from, to) in (&mut from).zip(&mut to) {
        function(S::f32s::from_slice(simd, from)).store_slice(to);
    }
    let rest = from.remainder();
    if !rest.is_empty() {
        to.into_remainder()
            .copy_from_slice(&function(load_partial(simd, rest, 1.0)).as_slice()[..rest.len()]);
    }
}

/// Folds `x` into one vector through four accumulators. Lanes past the end read as `fill`.
#[inline(always)]
pub(crate) fn fold<S: Simd>(
    simd: S,
    x: &[f32],
    [start, fill]: [f32; 2],
    step: impl Fn(S::f32s, S::f32s) -> S::f32s,
    merge: impl Fn(S::f32s, S::f32s) -> S::f32s,
) -> S::f32s {
    let lanes = S::f32s::LEN;
    let mut totals = [splat(simd, start); 4];
    let mut groups = x.chunks_exact(4 * lanes);
    for group in &mut groups {
        for (total, part) in totals.iter_mut().zip(group.chunks_exact(lanes)) {
            *total = step(*total, S::f32s::from_slice(simd, part));
        }
    }
    let mut total = merge(merge(totals[0], totals[1]), merge(totals[2], totals[3]));
    let mut parts = groups.remainder().chunks_exact(lanes);
    for part in &mut parts {
        total = step(total, S::f32s::from_slice(simd, part));
    }
    if parts.remainder().is_empty() {
        total
    } else {
        step(total, load_partial(simd, parts.remainder(), fill))
    }
}

/// Strips add up in `f64`, so length costs no accuracy.
#[inline(always)]
pub(crate) fn sum<S: Simd>(simd: S, x: &[f32]) -> f64 {
    let mut total = 0.0;
    for strip in x.chunks(super::STRIP) {
        let lanes = fold(
            simd,
            strip,
            [0.0; 2],
            #[inline(always)]
            |a, b| a + b,
            #[inline(always)]
            |a, b| a + b,
        );
        total += f64::from(lanes.reduce_sum());
    }
    total
}

/// The sum of `x - centre` and of its squares. It also prefetches as many floats from each of
/// `wanted_next`.
#[inline(always)]
pub(crate) fn moments_about<S: Simd>(
    simd: S,
    x: &[f32],
    centre: f32,
    mut wanted_next: [*const f32; 2],
) -> [f64; 2] {
    let (lanes, mut totals) = (S::f32s::LEN, [0.0; 2]);
    for strip in x.chunks(super::STRIP) {
        let (mut sums, mut squares) = ([splat(simd, 0.0); 4], [splat(simd, 0.0); 4]);
        let mut groups = strip.chunks_exact(4 * lanes);
        for group in &mut groups {
            for next in &mut wanted_next {
                (0..4 * lanes)
                    .step_by(16)
                    .for_each(|line| prefetch(next.wrapping_add(line)));
                *next = next.wrapping_add(4 * lanes);
            }
            for part in 0..4 {
                let deviation = S::f32s::from_slice(simd, &group[part * lanes..][..lanes]) - centre;
                sums[part] += deviation;
                squares[part] = deviation.mul_add(deviation, squares[part]);
            }
        }
        for part in groups.remainder().chunks(lanes) {
            let deviation = load_partial(simd, part, centre) - centre;
            sums[0] += deviation;
            squares[0] = deviation.mul_add(deviation, squares[0]);
        }
        for (total, [a, b, c, d]) in totals.iter_mut().zip([sums, squares]) {
            *total += f64::from(((a + b) + (c + d)).reduce_sum());
        }
    }
    totals
}

/// The largest value, or -inf for none. With a NaN among them, it is NaN or one of the others.
#[inline(always)]
pub(crate) fn peak<S: Simd>(simd: S, x: &[f32]) -> f32 {
    let lanes = fold(
        simd,
        x,
        [f32::NEG_INFINITY; 2],
        #[inline(always)]
        |a, b| a.max(b),
        #[inline(always)]
        |a, b| a.max(b),
    );
    lanes.reduce_max()
}

/// Writes the first eight values of each line as a column of the rows of `out`, `stride` apart.
#[inline(always)]
pub(crate) fn transpose<S: Simd>(simd: S, lines: [&[f32]; 8], out: &mut [f32], stride: usize) {
    // Joining halves while loading leaves only shuffles within 128 bits, which are the cheap ones.
    for half in [0, 4] {
        let mut rows = [f32x8::splat(simd, 0.0); 4];
        for (line, row) in rows.iter_mut().enumerate() {
            let low = fearless_simd::f32x4::from_slice(simd, &lines[line][half..half + 4]);
            *row = low.combine(fearless_simd::f32x4::from_slice(
                simd,
                &lines[line + 4][half..half + 4],
            ));
        }
        let [a, b, c, d] = rows.map(
            #[inline(always)]
            |row| row.to_array(),
        );
        for row in 0..4 {
            let column = [
                a[row],
                b[row],
                c[row],
                d[row],
                a[row + 4],
                b[row + 4],
                c[row + 4],
                d[row + 4],
            ];
            f32x8::load_array(simd, column).store_slice(&mut out[(half + row) * stride..][..8]);
        }
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// As [`prefetch`], into the second cache, for a line that is not needed soon.
#[inline(always)]
pub(crate) fn prefetch_far<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
