//! Giving each workgroup a tile of a product's results, of the shape that the device runs fastest.

use tensorjack::{DType, Result};

use super::Sides;
use super::factors::{Factors, FactorsKind, Operands, Results};
use crate::device::{Arguments, Gpu, Kernel};
use crate::fusion::{Code, Fused, Program};
use crate::ir::{Value, group_index, parameters, when};
use crate::kernels::reduce::in_parts;

/// The most terms in one running sum, which bounds its error and the length of its loop.
pub(super) const MAX_DEPTH: usize = 1 << 15;
/// Multiplications below which a launch takes longer than the work, so that one kernel serves.
pub(super) const WORTH_FITTING: u64 = 1 << 21;
/// Multiplications below which a timing says more of the launch than of the tile.
const WORTH_TUNING: u64 = 1 << 27;

/// A shape of tile. Each adds the terms of a sum in the same order, so that all give the same bits.
pub(super) trait Tiling: Copy {
    type Kernel: Kernel;
    /// The fewest terms that are worth a workgroup of their own.
    const MIN_DEPTH: usize;

    /// Its rows and columns.
    fn sides(self) -> [u32; 2];

    /// How many neighbouring results a thread has.
    fn run(self) -> u32;

    /// A kernel that starts with [`Place::new`].
    fn kernel(self, factors: FactorsKind, results: Results) -> Self::Kernel;
}

impl Sides {
    pub(super) fn tiles(self, [rows, columns]: [u32; 2]) -> usize {
        self.batch * self.m.div_ceil(rows as usize) * self.n.div_ceil(columns as usize)
    }
}

impl Factors<'_> {
    /// The sides to rank tiles by. Products that share a timing must have the same candidates.
    pub(super) fn bucket(&self) -> Sides {
        let Sides { batch, m, n } = self.sides;
        let [batch, m, n] = [batch, m, n].map(|side| match self.multiply_adds() {
            WORTH_TUNING.. => side.next_power_of_two(),
            _ => side,
        });
        Sides { batch, m, n }
    }
}

/// `tilings` has the likeliest first.
pub(super) fn launch<T: Tiling>(
    gpu: &Gpu,
    factors: &Factors<'_>,
    tilings: &[T],
    results: (DType, &Fused),
) -> Result<()> {
    let (sides, k) = (factors.sides, factors.b.len);
    let splits = (gpu.busy_groups() / 2 / sides.tiles([64, 64]))
        .min(k / T::MIN_DEPTH)
        .max(k.div_ceil(MAX_DEPTH));
    let depth = k.div_ceil(splits).next_multiple_of(32);
    let kernel = |tiling: T, dtype: DType, epilogue: Program| {
        let run = tiling.run();
        let results = Results {
            epilogue,
            dtype,
            run: if sides.n.is_multiple_of(run as usize) {
                run
            } else {
                1
            },
        };
        tiling.kernel(factors.kind(), results)
    };
    let run = |gpu: &Gpu, tiling: T, depth: usize, dtype: DType, epilogue: &Fused| {
        let mut arguments = Arguments::for_groups(splits * sides.tiles(tiling.sides()));
        arguments.sizes([sides.batch, depth]);
        factors.add_to(&mut arguments);
        let epilogue = epilogue.add_to(&mut arguments);
        gpu.launch(kernel(tiling, dtype, epilogue), arguments)
    };
    in_parts(gpu, (splits, false), results, |dtype, epilogue| {
        let mut chosen = 0;
        if factors.multiply_adds() >= WORTH_TUNING {
            let bare = Program::storing(dtype);
            let kernels: Vec<_> = tilings.iter().map(|&it| kernel(it, dtype, bare)).collect();
            let bucket = [sides.batch, sides.m, sides.n, k].map(usize::next_power_of_two);
            chosen = gpu.fastest(
                &kernels,
                bucket,
                depth,
                (epilogue.count, dtype),
                |gpu, index, depth, scratch| {
                    run(gpu, tilings[index], depth, dtype, &Fused::storing(scratch))
                },
            );
        }
        run(gpu, tilings[chosen], depth, dtype, epilogue)
    })
}

/// A workgroup's tile.
pub(super) struct Place {
    pub(super) operands: Operands,
    results: Results,
    epilogue: Code,
    /// Which of the batch it is in, and its first row and column there.
    pub(super) pair: Value,
    pub(super) top: Value,
    pub(super) left: Value,
    /// The terms of each sum that it adds.
    pub(super) start: Value,
    pub(super) end: Value,
    split: Value,
    /// Its place among the `[splits, batch]` matrices of results.
    matrix: Value,
}

impl Place {
    pub(super) fn new(factors: FactorsKind, results: Results, [rows, columns]: [u32; 2]) -> Place {
        let ([batch, depth], operands) = (parameters(), Operands::new(factors, None));
        let (across, down) = (operands.n.div_ceil(columns), operands.m.div_ceil(rows));
        let (tile, matrix) = (
            group_index() % (across * down),
            group_index() / (across * down),
        );
        // Tiles that run together form a block, whose factors stay in the device's cache.
        const BAND: u32 = 8;
        let (band, within) = (tile / (across * BAND), tile % (across * BAND));
        let height = (down - band * BAND).min(BAND);
        let split = matrix / batch;
        Place {
            epilogue: results.declare(),
            results,
            pair: matrix % batch,
            top: (band * BAND + within % height) * rows,
            left: within / height * columns,
            start: split * depth,
            end: ((split + 1) * depth).min(operands.b.len),
            split,
            matrix,
            operands,
        }
    }

    /// Gives the epilogue some sums of one row, from `column` on, but not those past the edges.
    pub(super) fn store(&self, row: Value, column: Value, sums: &[Value]) {
        let Operands { m, n, .. } = self.operands;
        let Results { dtype, run, .. } = self.results;
        for (sums, first) in sums.chunks(run as usize).zip((0..).step_by(run as usize)) {
            let column = column + first;
            when(row.lt(m) & column.lt(n), || {
                let result = |(&sum, i): (&Value, u32)| {
                    self.operands
                        .result(dtype, sum, [self.pair * m + row, column + i, self.split])
                };
                let bits: Vec<_> = sums.iter().zip(0..).map(result).collect();
                self.epilogue
                    .store((self.matrix * m + row) * n + column, &bits);
            });
        }
    }
}
