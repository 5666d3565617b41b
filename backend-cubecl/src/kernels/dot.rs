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
    let b = product.b.in_runs(8);
    let takes_fours = product.bias.is_none() && product.n.is_multiple_of(4);
    let product = Product {
        a: product.a.in_runs(4),
        b: if takes_fours { b.four_abreast() } else { b },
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
    let lanes = Lanes::new(
        gpu,
        count / product.b.kind().abreast as usize,
        product.a.len / step,
        larger.is_contiguous(),
    );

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
        let (step, abreast) = (self.0.a.run.max(self.0.b.run), self.0.b.abreast);
        let (result, first) = (Output::in_runs(size(dtype), abreast), lane.row * abreast);
        let (row, column) = (first / operands.n, first % operands.n);
        let (a, b) = (
            operands.a.row(row),
            operands.b.row(row / operands.m * operands.n + column),
        );

        let zero = Value::constant(working_type(dtype), 0);
        let sums: Vec<_> = (0..abreast).map(|_| Var::new(zero)).collect();
        lane.for_each_item(|item| {
            let (a, b) = (a.numbers(item * step, step), b.numbers(item * step, step));
            for (column, sum) in sums.iter().enumerate() {
                let pairs = a.iter().zip(b[column..].iter().step_by(sums.len()));
                sum.set(sum.get() + pairs.fold(zero, |sum, (&a, &b)| a.mul_add(b, sum)));
            }
        });
        lane.add_up(&sums);
        when(lane.leads, || {
            let bias = operands.bias(column, lane.split);
            let total = |sum: &Var| encode(dtype, bias.map_or(sum.get(), |bias| sum.get() + bias));
            result.store_run(
                lane.job * abreast,
                &sums.iter().map(total).collect::<Vec<_>>(),
            );
        });
    }
}
