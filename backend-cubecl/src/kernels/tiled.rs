//! Products of whole matrices, a tile of results for each workgroup.

use tensorjack::Result;

use super::product::{Operands, Product, ProductKind};
use super::reduce::{add_parts, parts};
use super::tile::{Grid, SIDE, Sums, Tile, sweep};
use crate::device::{Arguments, Array, Gpu, Kernel};
use crate::ir::{Output, group_index, parameters, when};
use crate::numeric::{encode, size, working_type};

/// The most terms in one running sum, which bounds its error and the length of its loop.
const MAX_DEPTH: usize = 1 << 15;
/// The fewest terms that are worth a workgroup of their own.
const MIN_DEPTH: usize = 256;

/// Multiplications below which a launch takes longer than the work, so that one kernel serves.
const WORTH_FITTING: usize = 1 << 21;

/// A tile of results, of which each thread owns a square.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Tiling {
    grid: Grid,
    owned_side: u32,
}

impl Tiling {
    /// 64 by 64.
    const USUAL: Tiling = Tiling::new(16, 4);
    /// Also 16 by 256, 128 by 128, 64 by 256, and their transposes.
    const ALL: [Tiling; 6] = [
        Tiling::USUAL,
        Tiling::new(64, 4),
        Tiling::new(4, 4),
        Tiling::new(16, 8),
        Tiling::new(32, 8),
        Tiling::new(8, 8),
    ];

    const fn new(threads_across: u32, owned_side: u32) -> Tiling {
        Tiling {
            grid: Grid::with_width(threads_across),
            owned_side,
        }
    }

    fn rows(self) -> u32 {
        self.grid.down * self.owned_side
    }

    fn columns(self) -> u32 {
        self.grid.across * self.owned_side
    }

    fn count(self, product: &Product<'_>) -> usize {
        product.batch
            * product.m.div_ceil(self.rows() as usize)
            * product.n.div_ceil(self.columns() as usize)
    }

    /// The one that does the least work, counting what it computes past the edges.
    fn best(gpu: &Gpu, product: &Product<'_>) -> Tiling {
        let element_size = product.a.kind().dtype().size().max(4);
        if product.count().saturating_mul(product.a.len) < WORTH_FITTING || element_size > 4 {
            return Tiling::USUAL;
        }
        let suits = |tiling: &Tiling| {
            let fills_device =
                tiling.owned_side == 4 || 2 * tiling.count(product) >= gpu.busy_groups();
            fills_device
                && Tile::bytes(tiling.rows() + tiling.columns(), element_size)
                    <= gpu.properties.hardware.max_shared_memory_size
        };
        // A thread's multiplications, its loads from shared memory, and its part in filling that.
        let cost = |tiling: &Tiling| {
            let (side, fetched) = (tiling.owned_side, tiling.rows() + tiling.columns());
            tiling.count(product) * (side * side + 4 * side + fetched / 32) as usize
        };
        Tiling::ALL
            .into_iter()
            .filter(suits)
            .min_by_key(cost)
            .unwrap_or(Tiling::USUAL)
    }
}

pub(super) fn run(gpu: &Gpu, product: Product<'_>) -> Result<Array> {
    let product = Product {
        a: product.a.in_runs(4),
        b: product.b.in_runs(4),
        ..product
    };
    let (dtype, k) = (product.a.kind().dtype(), product.a.len);
    let tiling = Tiling::best(gpu, &product);
    let tiles = tiling.count(&product);
    let splits = (gpu.busy_groups() / 2 / tiles)
        .min(k / MIN_DEPTH)
        .max(k.div_ceil(MAX_DEPTH));
    let depth = k.div_ceil(splits).next_multiple_of(SIDE as usize);

    let result = parts(gpu, splits, product.count(), dtype)?;
    let mut arguments = Arguments::for_groups(splits * tiles);
    arguments.sizes([product.batch, depth]);
    let kind = product.add_to(&result, &mut arguments);
    gpu.launch(Tiled { kind, tiling }, arguments)?;
    add_parts(gpu, result, dtype)
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Tiled {
    kind: ProductKind,
    tiling: Tiling,
}

impl Kernel for Tiled {
    const NAME: &'static str = "tiled_product";

    fn write(&self) {
        let ([batch, depth], operands) = (parameters(), Operands::new(self.kind));
        let (dtype, m, n) = (self.kind.result, operands.m, operands.n);
        let (grid, rows, columns) = (self.tiling.grid, self.tiling.rows(), self.tiling.columns());
        let (result, ty) = (Output::new(size(dtype)), working_type(dtype));

        let (across, down) = (n.div_ceil(columns), m.div_ceil(rows));
        let (left, top) = (
            group_index() % across * columns,
            group_index() / across % down * rows,
        );
        let matrix = group_index() / (across * down);
        let (pair, split) = (matrix % batch, matrix / batch);

        let (a, b, sums) = (
            Tile::new(ty, rows),
            Tile::new(ty, columns),
            Sums::new(ty, grid, rows, columns),
        );
        let a_feed = a.feed(&operands.a, |row| pair * m + (top + row).min(m - 1));
        let b_feed = b.feed(&operands.b, |row| pair * n + (left + row).min(n - 1));
        let (start, end) = (split * depth, ((split + 1) * depth).min(operands.a.len));
        sweep(&[&a_feed, &b_feed], start, end, |_| {
            sums.add_products(|row, quad| a.load(row, quad), b)
        });

        let (first_row, first_column) = (top + grid.row(), left + grid.column());
        for j in 0..self.tiling.owned_side {
            let column = first_column + j * grid.across;
            let bias = operands.bias(column, split);
            for (sums, i) in sums.0.iter().zip(0..) {
                let (row, sum) = (first_row + i * grid.down, sums[j as usize].get());
                when(row.lt(m) & column.lt(n), || {
                    result.store(
                        (matrix * m + row) * n + column,
                        encode(dtype, bias.map_or(sum, |bias| sum + bias)),
                    );
                });
            }
        }
    }
}
