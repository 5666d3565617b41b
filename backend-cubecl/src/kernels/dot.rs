//! Thin products, such as a matrix times a vector: each result is a reduction of its own.

use tensorjack::Result;

use super::lanes::{Lane, Lanes};
use super::product::{Operands, Product, ProductKind};
use super::reduce::{add_parts, parts};
use crate::device::{Array, Gpu, Kernel};
use crate::ir::{Output, Value, Var, when};
use crate::numeric::{encode, size, working_type};

pub(super) fn run(gpu: &Gpu, product: Product<'_>) -> Result<Array> {
    // Eight elements of a half type fill one load, and eight packed ones share their scales.
    let product = Product {
        a: product.a.in_runs(4),
        b: product.b.in_runs(8),
        ..product
    };
    let (dtype, count) = (product.a.kind().dtype(), product.count());
    gpu.bytes_for(count, dtype)?;
    let step = product.a.kind().run.max(product.b.kind().run) as usize;
    let larger = if product.n >= product.m {
        &product.b
    } else {
        &product.a
    };
    let lanes = Lanes::new(gpu, count, product.a.len / step, larger.is_contiguous());

    let result = parts(gpu, lanes.splits, count, dtype)?;
    let mut arguments = lanes.arguments();
    let kind = product.add_to(&result, &mut arguments);
    gpu.launch(Dot(kind), arguments)?;
    add_parts(gpu, result, dtype)
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Dot(ProductKind);

impl Kernel for Dot {
    const NAME: &'static str = "dot";

    fn write(&self) {
        let (lane, operands, dtype) = (Lane::new(), Operands::new(self.0), self.0.result);
        let (result, step) = (Output::new(size(dtype)), self.0.a.run.max(self.0.b.run));
        let (row, column) = (lane.row / operands.n, lane.row % operands.n);
        let (a, b) = (
            operands.a.row(row),
            operands.b.row(row / operands.m * operands.n + column),
        );

        let zero = Value::constant(working_type(dtype), 0);
        let sum = Var::new(zero);
        lane.for_each_item(|item| {
            let pairs = a
                .numbers(item * step, step)
                .into_iter()
                .zip(b.numbers(item * step, step));
            sum.set(sum.get() + pairs.fold(zero, |sum, (a, b)| a.mul_add(b, sum)));
        });
        lane.add_up(&[sum]);
        when(lane.leads, || {
            let total = operands
                .bias(column, lane.split)
                .map_or(sum.get(), |bias| sum.get() + bias);
            result.store(lane.job, encode(dtype, total));
        });
    }
}
