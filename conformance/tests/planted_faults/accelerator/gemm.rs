//! Matrix products.

use std::collections::HashMap;

use super::bug::Bug;
use super::copy::transpose;
use super::element::Element;
use super::elementwise::update;
use super::kernel::{Context, Input};
use super::queue::lock;

const TILE_ROWS: usize = 4;
const TILE_COLUMNS: usize = 256;
const LANES: usize = 8;
/// With fewer rows, `linear` is bound by reading the weight, so packing it does not pay.
const MIN_PACKED_ROWS: usize = 8;
/// The depth that one workgroup of a matrix-vector product takes.
const SPLIT_DEPTH: usize = 4096;
const MIN_CACHED_ELEMENTS: usize = 16 << 10;
const MAX_CACHED_ELEMENTS: usize = 16 << 20;

/// Transposed weights, by version and shape.
pub type PackedWeights = HashMap<(u64, [usize; 2]), Vec<f32>>;

pub fn dot<T: Element>(a: &[T], b: &[T]) -> T::Wide {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [T::Wide::default(); LANES];
    let mut add = |a: &[T], b: &[T]| {
        for (sum, (a, b)) in sums.iter_mut().zip(a.iter().zip(b)) {
            *sum = T::plus(*sum, T::times(a.widen(), b.widen()));
        }
    };
    a.iter().zip(b).for_each(|(a, b)| add(a, b));
    add(a_tail, b_tail);
    sums.into_iter().fold(T::Wide::default(), T::plus)
}

/// Multiplies `[m, k]` by `[k, n]`, and hands `store` each run of sums with its row and column.
pub fn gemm<T: Element>(
    a: &[T],
    b: &[T],
    [k, n]: [usize; 2],
    mut store: impl FnMut(usize, usize, &[T::Wide]),
) {
    if n == 1 {
        for (row, a) in a.chunks_exact(k).enumerate() {
            store(row, 0, &[dot(a, b)]);
        }
        return;
    }
    let mut tile = [[T::Wide::default(); TILE_COLUMNS]; TILE_ROWS];
    let mut line = [T::Wide::default(); TILE_COLUMNS];
    for left in (0..n).step_by(TILE_COLUMNS) {
        let width = TILE_COLUMNS.min(n - left);
        let line = &mut line[..width];
        for (band, a) in a.chunks(TILE_ROWS * k).enumerate() {
            let tile = &mut tile[..a.len() / k];
            tile.iter_mut()
                .for_each(|sums| sums[..width].fill(T::Wide::default()));
            for (depth, b) in b.chunks_exact(n).enumerate() {
                update(line, &b[left..], |_, b| b.widen());
                for (row, sums) in tile.iter_mut().enumerate() {
                    let a = a[row * k + depth].widen();
                    update(sums, line, |sum, b| T::plus(sum, T::times(a, b)));
                }
            }
            for (row, sums) in tile.iter().enumerate() {
                store(band * TILE_ROWS + row, left, &sums[..width]);
            }
        }
    }
}

pub fn matmul<T: Element>(context: &Context, a: &Input, b: &Input, out: &mut [T]) {
    let (m, k, n) = (a.shape()[a.shape().len() - 2], a.width(), b.width());
    let is_batched = out.len() > m * n;
    let beta = (is_batched && context.has(Bug::BetaZeroReadsOutput)).then(T::Wide::default);
    let pairs = a
        .data::<T>()
        .chunks_exact(m * k)
        .zip(b.data::<T>().chunks_exact(k * n));
    for ((a, b), out) in pairs.zip(out.chunks_exact_mut(m * n)) {
        gemm(a, b, [k, n], |row, left, sums| {
            update(&mut out[row * n + left..], sums, |old, sum| {
                T::narrow(beta.map_or(sum, |beta| T::plus(sum, T::times(beta, old.widen()))))
            });
        });
    }
}

pub fn linear(context: &Context, inputs: &[Input], out: &mut [f32]) {
    let (x, weight, [n, k]) = (inputs[0].data::<f32>(), &inputs[1], inputs[1].sizes());
    let bias = inputs.get(2).map(Input::data::<f32>);
    let finish =
        |sum: f64, column: usize| (sum + bias.map_or(0.0, |bias| bias[column].into())) as f32;
    let is_short = x.len() / k < MIN_PACKED_ROWS;
    if is_short || n * k > MAX_CACHED_ELEMENTS {
        // A few rows fill the device only if their depth is shared out too.
        let parts = if is_short { k.div_ceil(SPLIT_DEPTH) } else { 1 };
        let part = if context.has(Bug::SplitKRemainder) {
            k / parts
        } else {
            k.div_ceil(parts)
        };
        let epilogues = if context.has(Bug::SplitKRepeatsBias) {
            parts
        } else {
            1
        };
        for (column, weights) in weight.data::<f32>().chunks_exact(k).enumerate() {
            for (row, x) in x.chunks_exact(k).enumerate() {
                let pairs = x.chunks(part).zip(weights.chunks(part)).take(parts);
                let sum = pairs.map(|(x, w)| dot(x, w)).sum();
                let sum = (1..epilogues).fold(sum, |sum, _| finish(sum, column).into());
                out[row * n + column] = finish(sum, column);
            }
        }
        return;
    }
    let (mut cache, key) = (lock(&context.packed_weights), (weight.version, [n, k]));
    let packed = cache.remove(&key).unwrap_or_else(|| {
        let mut packed = vec![0.0; n * k];
        transpose(weight.data(), k, &mut packed, n);
        packed
    });
    gemm(x, &packed, [k, n], |row, left, sums| {
        for (column, &sum) in (left..).zip(sums) {
            out[row * n + column] = finish(sum, column);
        }
    });
    if packed.len() >= MIN_CACHED_ELEMENTS {
        if cache.values().map(Vec::len).sum::<usize>() + packed.len() > MAX_CACHED_ELEMENTS {
            cache.clear();
        }
        cache.insert(key, packed);
    }
}
