//! Products of whole matrices on tensor cores. Factors pass through shared memory, where any layout
//! or format becomes the one that fragments load, and ragged edges become zeros.

use tensorjack::Result;

use super::factors::{Factors, FactorsKind, Results};
use super::tiling::{self, Place, Tiling, WORTH_FITTING};
use crate::device::{Gpu, Kernel, Variant};
use crate::fusion::Fused;
use crate::ir::{
    Cores, FRAGMENT, Fragment, barrier, for_range, plane_and_lane, prefetch, uint, when,
};
use crate::kernels::rows::RowsKind;
use crate::kernels::stage::{PLANES, Scratch, Stage, StageShape};

/// A tile of results, of which each plane owns a block of fragments.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Blocks {
    cores: Cores,
    /// How many numbers of the cores' type add up to one of the right factor's.
    parts: u32,
    planes_across: u32,
    /// The fragments down and across a block.
    owned: [u32; 2],
}

impl Blocks {
    /// 64 by 64, 32 by 128, 128 by 128 and 128 by 256.
    const SHAPES: [(u32, [u32; 2]); 4] = [(4, [2, 1]), (8, [2, 1]), (4, [4, 2]), (4, [4, 4])];

    /// Two copies of each factor, so that one is filled while the other is multiplied.
    fn stages(self, factors: FactorsKind) -> [StageShape; 2] {
        let shape = |kind: RowsKind, rows, parts: u32| StageShape {
            cores: self.cores,
            rows,
            depth: 2 * self.cores.depth(),
            is_along_sum: kind.rows_per_load == 1,
            copies: 2 * parts,
        };
        let [rows, columns] = self.sides();
        [
            shape(factors.a, rows, 1),
            shape(factors.b, columns, self.parts),
        ]
    }

    /// Those that fit the device, by the time that its busiest multiprocessor would take.
    fn likeliest(gpu: &Gpu, factors: &Factors<'_>, (cores, parts): (Cores, u32)) -> Vec<Blocks> {
        let all = Blocks::SHAPES.map(|(planes_across, owned)| Blocks {
            cores,
            parts,
            planes_across,
            owned,
        });
        if factors.multiply_adds() < WORTH_FITTING {
            return vec![all[0]];
        }
        let fits = |tiling: &Blocks| {
            let stages = tiling.stages(factors.kind()).map(StageShape::bytes);
            stages[0] + stages[1] + Scratch::bytes(1)
                <= gpu.properties.hardware.max_shared_memory_size
        };
        let mut tilings: Vec<_> = all.into_iter().filter(fits).collect();
        tilings.sort_by_key(|tiling| {
            let [rows, columns] = tiling.sides();
            let rounds = factors
                .bucket()
                .tiles([rows, columns])
                .div_ceil(gpu.multiprocessors());
            // Fetching a row takes about as long as multiplying it by 128 others.
            rounds * (rows * columns + 128 * (rows + columns)) as usize
        });
        tilings.truncate(3);
        tilings
    }
}

impl Tiling for Blocks {
    type Kernel = Mma;
    const MIN_DEPTH: usize = 512;

    fn sides(self) -> [u32; 2] {
        let planes = [PLANES / self.planes_across, self.planes_across];
        [0, 1].map(|axis| planes[axis] * self.owned[axis] * FRAGMENT)
    }

    fn run(self) -> u32 {
        4
    }

    fn kernel(self, factors: FactorsKind, results: Results) -> Mma {
        Mma {
            factors,
            results,
            tiling: self,
        }
    }
}

pub(super) fn launch(
    gpu: &Gpu,
    factors: Factors<'_>,
    cores: (Cores, u32),
    epilogue: &Fused,
) -> Result<()> {
    let item = cores.0.per_item();
    let factors = Factors {
        a: factors
            .a
            .in_runs(item)
            .with_rows_per_load(item, factors.sides.m),
        b: factors
            .b
            .in_runs(item)
            .with_rows_per_load(item, factors.sides.n),
        ..factors
    };
    tiling::launch(
        gpu,
        &factors,
        &Blocks::likeliest(gpu, &factors, cores),
        (factors.dtype(), epilogue),
    )
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Mma {
    factors: FactorsKind,
    results: Results,
    tiling: Blocks,
}

impl Kernel for Mma {
    const NAME: &'static str = "tensor_core_product";

    fn variant(&self) -> Option<String> {
        let [rows, columns] = self.tiling.sides();
        Some(format!(
            "{}-{rows}x{columns}",
            Variant::Product(self.tiling.cores)
        ))
    }

    fn write(&self) {
        let Blocks {
            cores,
            parts,
            planes_across,
            owned: [down, across],
        } = self.tiling;
        let place = Place::new(self.factors, self.results, self.tiling.sides());
        let (operands, (plane, lane)) = (&place.operands, plane_and_lane());
        let (first_row, first_column) = (
            plane / planes_across * (down * FRAGMENT),
            plane % planes_across * (across * FRAGMENT),
        );
        let shapes = self.tiling.stages(self.factors);
        let ([a, b], depth) = (shapes.map(Stage::new), shapes[0].depth);
        let feeds = [
            (
                a.feed(&operands.a, place.pair * operands.m, place.top, operands.m),
                1,
            ),
            (
                b.feed(&operands.b, place.pair * operands.n, place.left, operands.n),
                parts,
            ),
        ];
        let sums: Vec<_> = (0..down * across).map(|_| Fragment::sums(cores)).collect();

        for (feed, parts) in &feeds {
            feed.store(uint(0), *parts, &feed.fetch(place.start, place.end));
        }
        for_range(place.start, place.end, depth, |first| {
            let fetch = || {
                feeds
                    .each_ref()
                    .map(|(feed, _)| feed.fetch(first + depth, place.end))
            };
            let next = prefetch(fetch);
            barrier();
            let copy = (first - place.start) / depth % 2;
            for term in (0..depth).step_by(cores.depth() as usize) {
                let lefts =
                    (0..down).map(|i| a.fragment(true, copy, first_row + i * FRAGMENT, term));
                let lefts: Vec<_> = lefts.collect();
                for (j, part) in (0..across).flat_map(|j| (0..parts).map(move |part| (j, part))) {
                    let right = b.fragment(
                        false,
                        copy * parts + part,
                        first_column + j * FRAGMENT,
                        term,
                    );
                    for (&left, i) in lefts.iter().zip(0..) {
                        sums[(i * across + j) as usize].add_product(left, right);
                    }
                }
            }
            for ((feed, parts), next) in feeds.iter().zip(&next.issue()) {
                feed.store((copy ^ 1) * *parts, *parts, next);
            }
        });

        // Loops, so that the epilogue is compiled once.
        let scratch = Scratch::new(cores, 1);
        for_range(0, down * across, 1, |index| {
            for (&sum, i) in sums.iter().zip(0..) {
                when(index.eq(i), || scratch.put(&[sum]));
            }
            let top = place.top + first_row + index / across * FRAGMENT;
            let (left, column) = (
                place.left + first_column + index % across * FRAGMENT,
                lane % 4 * 4,
            );
            for_range(lane / 4, FRAGMENT, 8, |row| {
                place.store(top + row, left + column, &scratch.load(row, column));
            });
        });
    }
}
