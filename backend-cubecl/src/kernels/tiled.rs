//! Products of whole matrices, a square of results for each workgroup.

use tensorjack::Result;

use super::product::{Operands, Product, ProductKind};
use super::reduce::{add_parts, parts};
use super::tile::{SIDE, Sums, Tile, sweep, thread_column, thread_row};
use crate::device::{Arguments, Array, Gpu, Kernel};
use crate::ir::{Output, group_index, parameters, when};
use crate::numeric::{encode, size, working_type};

/// The most terms in one running sum, which bounds its error and the length of its loop.
const MAX_DEPTH: usize = 1 << 15;
/// The fewest terms that are worth a workgroup of their own.
const MIN_DEPTH: usize = 256;

pub(super) fn run(gpu: &Gpu, product: Product<'_>) -> Result<Array> {
    let product = Product {
        a: product.a.in_runs(4),
        b: product.b.in_runs(4),
        ..product
    };
    let (dtype, k) = (product.a.kind().dtype(), product.a.len);
    let tiles = |side: usize| product.batch * product.m.div_ceil(side) * product.n.div_ceil(side);
    // A large tile loads half as much for each result, if there are enough to fill the device.
    let fits_large =
        dtype.size() <= 4 && gpu.properties.hardware.max_shared_memory_size >= 20 << 10;
    let wastes_little = 4 * tiles(128) <= tiles(64) + tiles(64) / 4;
    let side = if fits_large && wastes_little && 2 * tiles(128) >= gpu.busy_groups() {
        128
    } else {
        64
    };
    let splits = (gpu.busy_groups() / 2 / tiles(side))
        .min(k / MIN_DEPTH)
        .max(k.div_ceil(MAX_DEPTH));
    let depth = k.div_ceil(splits).next_multiple_of(SIDE as usize);

    let result = parts(gpu, splits, product.count(), dtype)?;
    let mut arguments = Arguments::for_groups(splits * tiles(side));
    arguments.sizes([product.batch, depth]);
    let kind = product.add_to(&result, &mut arguments);
    gpu.launch(
        Tiled {
            kind,
            side: side as u32,
        },
        arguments,
    )?;
    add_parts(gpu, result, dtype)
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Tiled {
    kind: ProductKind,
    side: u32,
}

impl Kernel for Tiled {
    const NAME: &'static str = "tiled_product";

    fn write(&self) {
        let ([batch, depth], operands) = (parameters(), Operands::new(self.kind));
        let (dtype, side, m, n) = (self.kind.result, self.side, operands.m, operands.n);
        let (result, ty) = (Output::new(size(dtype)), working_type(dtype));

        let (across, down) = (n.div_ceil(side), m.div_ceil(side));
        let (left, top) = (
            group_index() % across * side,
            group_index() / across % down * side,
        );
        let matrix = group_index() / (across * down);
        let (pair, split) = (matrix % batch, matrix / batch);

        let (a, b, sums) = (
            Tile::new(ty, side),
            Tile::new(ty, side),
            Sums::new(ty, side, side),
        );
        let a_feed = a.feed(&operands.a, |row| pair * m + (top + row).min(m - 1));
        let b_feed = b.feed(&operands.b, |row| pair * n + (left + row).min(n - 1));
        let (start, end) = (split * depth, ((split + 1) * depth).min(operands.a.len));
        sweep(&[&a_feed, &b_feed], start, end, |_| {
            sums.add_products(|row, quad| a.load(row, quad), b)
        });

        let (first_row, first_column) = (top + thread_row(), left + thread_column());
        for j in 0..side / SIDE {
            let column = first_column + j * SIDE;
            let bias = operands.bias(column, split);
            for (sums, i) in sums.0.iter().zip(0..) {
                let (row, sum) = (first_row + i * SIDE, sums[j as usize].get());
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
