//! Attention for a tile of half-precision queries, on tensor cores.
//!
//! Each plane owns 16 rows, and each of its threads half of one row's scores. A weight rounded to a
//! half type would miss the op's bound, so it is split into parts that add up to it.

use tensorjack::DType;

use super::operands::{Kind, Operands, lowest};
use crate::device::{Gpu, Kernel, Variant};
use crate::ir::{
    Cores, FRAGMENT, Fragment, PLANE, Var, barrier, float, for_range, plane_and_lane,
    plane_barrier, uint, when,
};
use crate::kernels::stage::{PLANES, Scratch, Stage, StageShape};
use crate::numeric::{exp, split};

pub(super) const QUERIES: u32 = PLANES * FRAGMENT;
const KEYS: u32 = 2 * FRAGMENT;
const MAX_DEPTH: usize = 256;
/// Rescaling the sums takes them through shared memory, so it waits until a score passes the peak by this.
const SLACK: f64 = 5.5;
/// Keeps small weights out of the subnormals of `f16`, and those of `e^SLACK` below its largest number.
const GAIN: f64 = 128.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub(super) cores: Cores,
    /// The width of a key, padded.
    depth: u32,
    columns: u32,
}

impl Shape {
    /// `None` unless the kernel takes these operands, and fits the device.
    pub(super) fn new(gpu: &Gpu, dtype: DType, depth: usize, columns: u32) -> Option<Shape> {
        let cores = match dtype {
            DType::F16 if depth <= MAX_DEPTH => Cores::F16,
            DType::BF16 if depth <= MAX_DEPTH => Cores::Bf16,
            _ => return None,
        };
        let depth = depth.next_power_of_two().max(64) as u32;
        let shape = Shape {
            cores,
            depth,
            columns,
        };
        let bytes = shape
            .stages(true)
            .map(StageShape::bytes)
            .iter()
            .sum::<usize>()
            + Scratch::bytes(2);
        (bytes <= gpu.properties.hardware.max_shared_memory_size).then_some(shape)
    }

    fn parts(self) -> u32 {
        if self.cores == Cores::F16 { 2 } else { 3 }
    }

    /// For the keys, the weights and the values.
    fn stages(self, has_values_along_sum: bool) -> [StageShape; 3] {
        let stage = |rows, depth, is_along_sum, copies| StageShape {
            cores: self.cores,
            rows,
            depth,
            is_along_sum,
            copies,
        };
        [
            stage(KEYS, self.depth, true, 1),
            stage(QUERIES, KEYS, true, self.parts()),
            stage(self.columns, KEYS, has_values_along_sum, 1),
        ]
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Attention {
    pub(super) kind: Kind,
    pub(super) shape: Shape,
}

impl Kernel for Attention {
    const NAME: &'static str = "tensor_core_attention";

    fn variant(&self) -> Option<String> {
        Some(Variant::Attention(self.shape.cores).to_string())
    }

    fn write(&self) {
        let (
            Shape {
                cores,
                depth,
                columns,
            },
            parts,
        ) = (self.shape, self.shape.parts());
        let (operands, (plane, lane), only) =
            (Operands::new(self.kind, QUERIES), plane_and_lane(), uint(0));
        let Operands {
            head,
            rows,
            keys,
            width,
            end,
            ..
        } = operands;
        let [k_stage, weights, v_stage] = self
            .shape
            .stages(operands.v.kind.rows_per_load == 1)
            .map(Stage::new);
        let (scratch, first_row) = (Scratch::new(cores, 2), plane * FRAGMENT);
        let (row, half) = (lane / 2, lane % 2 * FRAGMENT);
        let quads = || (0..FRAGMENT).step_by(4).map(|i| half + i);
        let terms = || (0..depth).step_by(FRAGMENT as usize);

        // The queries pass through the keys' stage, and then stay in registers.
        let queries: Vec<_> = terms()
            .map(|_| Fragment::factor(cores, true, true))
            .collect();
        for_range(0, QUERIES, KEYS, |first| {
            let feed = k_stage.feed(&operands.q, head * rows, operands.top + first, rows);
            feed.store(only, 1, &feed.fetch(only, operands.q.len));
            barrier();
            when((first_row - first).lt(KEYS), || {
                for (&query, term) in queries.iter().zip(terms()) {
                    k_stage.load(query, only, first_row - first, term);
                }
            });
            barrier();
        });

        let v_feed = v_stage.feed(&operands.v, head * width, operands.left, width);
        let sums: Vec<_> = (0..columns / FRAGMENT)
            .map(|_| Fragment::sums(cores))
            .collect();
        let [peak, total] = [lowest(), float(0.0)].map(Var::new);
        let scoring = operands.scoring(first_row + row);
        let has_rows = (operands.top + first_row).lt(rows);
        let plane_end = has_rows.select(operands.end_for(first_row + (FRAGMENT - 1)), 0);

        for_range(operands.start, end, KEYS, |first| {
            let k_feed = k_stage.feed(&operands.k, head * keys, first, keys);
            let fetched = [k_feed.fetch(only, operands.k.len), v_feed.fetch(first, end)];
            barrier();
            k_feed.store(only, 1, &fetched[0]);
            v_feed.store(only, 1, &fetched[1]);
            barrier();
            when(first.lt(plane_end), || {
                let dots = [0, FRAGMENT].map(|key| {
                    let dots = Fragment::sums(cores);
                    for (&query, term) in queries.iter().zip(terms()) {
                        dots.add_product(query, k_stage.fragment(false, only, uint(key), term));
                    }
                    dots
                });
                scratch.put(&dots);
                let dots = quads().flat_map(|column| scratch.load(row, column));
                let scores = dots
                    .zip(0..)
                    .map(|(dot, j)| scoring.score(first + half + j, dot));
                let scores: Vec<_> = scores.collect();

                let highest = scores
                    .iter()
                    .fold(peak.get(), |peak, score| peak.max(score.value));
                let highest = highest.max(highest.shuffle_xor(1));
                let passes = (highest - peak.get()).gt(SLACK).select(uint(1), 0);
                let masks = (1..PLANE.ilog2()).map(|bit| 1 << bit);
                let any_passes = masks.fold(passes, |any, mask| any | any.shuffle_xor(mask));
                when(any_passes.ne(0), || {
                    let rescale = exp(peak.get() - highest);
                    peak.set(highest);
                    total.set(total.get() * rescale);
                    for pair in sums.chunks(2) {
                        scratch.put(pair);
                        for column in quads() {
                            let sums = scratch.load(row, column).into_iter();
                            scratch.store(
                                row,
                                column,
                                &sums.map(|sum| sum * rescale).collect::<Vec<_>>(),
                            );
                        }
                        scratch.take(pair);
                    }
                });

                for (scores, key) in scores.chunks(8).zip([0, 8]) {
                    let split = scores.iter().map(|score| {
                        let weight = score.weight(peak.get()) * GAIN;
                        total.set(total.get() + weight);
                        split(weight, operands.q.dtype(), parts)
                    });
                    let split: Vec<_> = split.collect();
                    for part in 0..parts {
                        let bits: Vec<_> = split.iter().map(|it| it[part as usize]).collect();
                        weights.store(uint(part), first_row + row, half + key, &bits);
                    }
                }
                plane_barrier();
                for key in [0, FRAGMENT] {
                    let lefts =
                        (0..parts).map(|part| weights.fragment(true, uint(part), first_row, key));
                    let lefts: Vec<_> = lefts.collect();
                    for (sum, j) in sums.iter().zip(0..) {
                        let values = v_stage.fragment(false, only, uint(j * FRAGMENT), key);
                        lefts.iter().for_each(|&left| sum.add_product(left, values));
                    }
                }
            });
        });

        let total = total.get() + total.get().shuffle_xor(1);
        for (pair, left) in sums.chunks(2).zip((0..).step_by(KEYS as usize)) {
            scratch.put(pair);
            for_range(half, half + FRAGMENT, 4, |column| {
                let sums = scratch.load(row, column).into_iter().zip(0..);
                operands.store(
                    first_row + row,
                    total,
                    sums.map(|(sum, i)| (column + (left + i), sum)),
                );
            });
        }
        operands.store_statistics(first_row + row, half.eq(0), [peak.get(), total]);
    }
}
