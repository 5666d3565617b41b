//! Reductions, scans and sorts along one dim.

use bytemuck::cast_slice_mut;
use tensorjack::op::{Extreme, ReduceOp};

use super::bug::Bug;
use super::element::Element;
use super::elementwise::{map, update};
use super::kernel::{Context, Input, axis};

/// The elements that one workgroup reduces.
const PART: usize = 4096;
/// The sort keys that fit in shared memory.
const SHARED_KEYS: usize = 2048;
/// The threads that run in step.
pub const WARP: usize = 32;
/// With a larger `k`, the parts of a `topk` discard too little to beat a sort.
const MAX_TOP_K: usize = 1024;

/// The first position of each lane, in the order of the results.
fn lane_starts(total: usize, len: usize, inner: usize) -> impl Iterator<Item = usize> {
    (0..total)
        .step_by(len * inner)
        .flat_map(move |slab| slab..slab + inner)
}

fn fold<T: Copy, A: Copy>(
    x: &[T],
    (len, inner): (usize, usize),
    out: &mut [T],
    open: impl Fn(T) -> A,
    combine: impl Fn(A, A) -> A,
    close: impl Fn(A) -> T,
) {
    let mut totals = vec![open(x[0]); inner];
    for (slab, out) in x.chunks_exact(len * inner).zip(out.chunks_exact_mut(inner)) {
        map(slab, &mut totals, &open);
        if let [total] = &mut totals[..] {
            *total = slab[1..]
                .iter()
                .fold(*total, |total, &x| combine(total, open(x)));
        } else {
            for row in slab[inner..].chunks_exact(inner) {
                update(&mut totals, row, |total, x| combine(total, open(x)));
            }
        }
        map(&totals, out, &close);
    }
}

pub fn reduce<T: Element>(
    context: &Context,
    op: ReduceOp,
    input: &Input,
    dim: usize,
    out: &mut [T],
) {
    let (x, axis) = (input.data::<T>(), axis(input.shape(), dim));
    match op {
        ReduceOp::Sum if axis.1 >= WARP && context.has(Bug::ColumnSumInF32) => {
            let add = |a: T, b: T| T::narrow(T::plus(a.widen(), b.widen()));
            fold(x, axis, out, |x| x, add, |x| x)
        }
        ReduceOp::Sum => fold(x, axis, out, T::widen, T::plus, T::narrow),
        ReduceOp::Prod => fold(x, axis, out, T::widen, T::times, T::narrow),
        ReduceOp::Max => fold(x, axis, out, |x| x, T::larger, |x| x),
        ReduceOp::Min => fold(x, axis, out, |x| x, T::smaller, |x| x),
    }
}

pub fn arg_reduce<T: Element>(
    context: &Context,
    op: Extreme,
    input: &Input,
    dim: usize,
    out: &mut [u32],
) {
    let (x, (len, inner)) = (input.data::<T>(), axis(input.shape(), dim));
    let beats =
        |a: T, b: T| !b.is_nan() && (a.is_nan() || if op == Extreme::Max { a > b } else { a < b });
    let later_wins = context.has(Bug::SplitArgReduceTie);
    for (y, start) in out.iter_mut().zip(lane_starts(x.len(), len, inner)) {
        let at = |i: usize| x[start + i * inner];
        let winners = (0..len).step_by(PART).map(|first| {
            (first..len.min(first + PART)).fold(first, |best, i| {
                if beats(at(i), at(best)) { i } else { best }
            })
        });
        *y = winners.fold(0, |best, i| {
            if beats(at(i), at(best)) || (later_wins && at(i) == at(best)) {
                i
            } else {
                best
            }
        }) as u32;
    }
}

pub fn scan<T: Element>(input: &Input, dim: usize, out: &mut [T]) {
    let (x, (len, inner)) = (input.data::<T>(), axis(input.shape(), dim));
    let mut totals = vec![T::Wide::default(); inner];
    for (slab, out) in x
        .chunks_exact(len * inner)
        .zip(out.chunks_exact_mut(len * inner))
    {
        totals.fill(T::Wide::default());
        for (row, out) in slab.chunks_exact(inner).zip(out.chunks_exact_mut(inner)) {
            update(&mut totals, row, |total, x| T::plus(total, x.widen()));
            map(&totals, out, T::narrow);
        }
    }
}

/// The device memory that a sort needs for the keys of a lane, if it needs any.
pub fn sort_scratch_bytes(len: usize) -> Option<usize> {
    (len > SHARED_KEYS).then_some(len * size_of::<u64>())
}

/// Whether picking `k` from each part of a lane is faster than sorting it.
pub fn suits_top_k(len: usize, k: usize) -> bool {
    len > PART && k <= MAX_TOP_K
}

/// Moves each part's candidates for the `k` least keys to the front, and gives them.
fn shortlist<'a>(context: &Context, keys: &'a mut [u64], k: usize) -> &'a mut [u64] {
    let (len, mut quota, mut kept) = (keys.len(), k, 0);
    if context.has(Bug::TopKQuota) {
        quota = (2 * k.div_ceil(len.div_ceil(PART))).max(WARP).min(k);
    }
    for first in (0..len).step_by(PART) {
        let part = &mut keys[first..len.min(first + PART)];
        let count = quota.min(part.len());
        part.select_nth_unstable(count - 1);
        keys.copy_within(first..first + count, kept);
        kept += count;
    }
    &mut keys[..kept]
}

/// The first `k` of each sorted lane. `rest` is the positions, and then the scratch if there is one.
pub fn sort<T: Element>(
    context: &Context,
    input: &Input,
    dim: usize,
    descending: bool,
    k: usize,
    values: &mut [T],
    rest: &mut [&mut [u8]],
) {
    let (x, (len, inner)) = (input.data::<T>(), axis(input.shape(), dim));
    let (positions, scratch) = rest.split_at_mut(1);
    let positions = cast_slice_mut::<_, u32>(positions[0]);
    let mut shared = [0_u64; SHARED_KEYS];
    let keys = match scratch {
        [scratch] => cast_slice_mut(scratch),
        _ => &mut shared[..len],
    };
    let flip = if descending { u32::MAX } else { 0 };
    for (start, target) in lane_starts(x.len(), len, inner).zip(lane_starts(values.len(), k, inner))
    {
        // The position in the low half makes the sort stable.
        for (i, key) in keys.iter_mut().enumerate() {
            *key = u64::from(x[start + i * inner].radix_key() ^ flip) << 32 | i as u64;
        }
        let keys = if k < len {
            shortlist(context, keys, k)
        } else {
            &mut *keys
        };
        keys.sort_unstable();
        for (i, &key) in keys[..k].iter().enumerate() {
            positions[target + i * inner] = key as u32;
            values[target + i * inner] = x[start + key as u32 as usize * inner];
        }
    }
}
