//! Thin products, such as a matrix times a vector: each result is a reduction of its own.
//!
//! The threads of one reduction can therefore compute whichever results an epilogue asks for, from
//! one product or two: a pair to rotate, or a gate and what it lets through.

use std::sync::Arc;

use tensorjack::Result;

use super::Product;
use super::factors::{Factors, FactorsKind, Operands, Results};
use crate::device::{Gpu, Kernel};
use crate::fusion::{Contents, Fused};
use crate::ir::{Value, Var, when};
use crate::kernels::Producer;
use crate::kernels::normalize::Staging;
use crate::kernels::partition::{RowPartition, RowThread};
use crate::kernels::reduce::in_parts;
use crate::numeric::working_type;

impl FactorsKind {
    /// The terms that a thread adds at once.
    fn step(self) -> u32 {
        self.a.run.max(self.b.run)
    }
}

impl Product {
    /// It depends on the product alone, so that fusing changes no bit.
    fn shared_out(&self, gpu: &Gpu) -> (Factors<'_>, RowPartition) {
        let (factors, sides) = (self.factors(), self.sides);
        let factors = Factors {
            a: factors.a.in_runs(4),
            // Eight elements of a half type fill one load, and eight packed ones share their scales.
            b: factors.b.in_runs(8).four_rows_per_load(sides.n),
            ..factors
        };
        let (kind, larger) = (
            factors.kind(),
            if sides.n >= sides.m {
                &factors.b
            } else {
                &factors.a
            },
        );
        let lanes = RowPartition::new(
            gpu,
            sides.count() / kind.b.rows_per_load as usize,
            factors.a.len / kind.step() as usize,
            larger.is_contiguous(),
        );
        (factors, lanes)
    }

    pub(in crate::kernels) fn runs_anywhere(&self, gpu: &Gpu) -> bool {
        self.sides.is_thin() && {
            let (factors, lanes) = self.shared_out(gpu);
            lanes.splits == 1 && factors.b.kind().rows_per_load == 1
        }
    }

    pub(in crate::kernels) fn joins(&self, gpu: &Gpu, other: &Product) -> bool {
        let plan = |product: &Product| {
            let (factors, lanes) = product.shared_out(gpu);
            (
                lanes,
                factors.kind().step(),
                product.dtype(),
                product.staged().map(Arc::as_ptr),
            )
        };
        // Prologues would take too many arguments.
        let is_plain = |product: &Product| {
            let has_prologue = [&product.a, &product.b]
                .iter()
                .any(|factor| matches!(factor.contents, Contents::Computed(_)));
            product.runs_anywhere(gpu) && !has_prologue
        };
        is_plain(self) && is_plain(other) && plan(self) == plan(other)
    }

    fn staged(&self) -> Option<&Arc<Producer>> {
        match &self.a.contents {
            Contents::Normalized(producer) => Some(producer),
            _ => None,
        }
    }
}

pub(super) fn launch(gpu: &Gpu, products: &[&Product], epilogue: &Fused) -> Result<()> {
    let plans: Vec<_> = products.iter().map(|it| it.shared_out(gpu)).collect();
    let (run, lanes) = (plans[0].0.b.kind().rows_per_load, plans[0].1);
    let lanes = lanes.for_rows(epilogue.count / run as usize);
    let results = (products[0].dtype(), epilogue);
    in_parts(gpu, (lanes.splits, false), results, |dtype, epilogue| {
        let mut arguments = lanes.arguments();
        let staging = match products[0].staged().map(|it| &**it) {
            Some(Producer::Normalize(normalize)) => Some(normalize.stage(gpu, &mut arguments)),
            _ => None,
        };
        let products = plans
            .iter()
            .map(|(factors, _)| factors.add_to(&mut arguments));
        let kernel = Dot {
            staging,
            products: products.collect(),
            results: Results {
                epilogue: epilogue.add_to(&mut arguments),
                dtype,
                run,
            },
        };
        gpu.launch(kernel, arguments)
    })
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Dot {
    staging: Option<Staging>,
    products: Vec<FactorsKind>,
    results: Results,
}

impl Kernel for Dot {
    const NAME: &'static str = "dot";

    fn variant(&self) -> Option<String> {
        Some("dot-products".into())
    }

    fn write(&self) {
        let (lane, stage) = (RowThread::new(), self.staging.map(Staging::fill));
        let products = self.products.iter().map(|&kind| Operands::new(kind, stage));
        let (products, epilogue): (Vec<_>, _) = (products.collect(), self.results.declare());
        let (step, rows_per_load) = (self.products[0].step(), self.results.run);

        let zero = Value::constant(working_type(self.results.dtype), 0);
        let wanted = epilogue
            .wanted(lane.row * rows_per_load)
            .into_iter()
            .map(|(product, at)| {
                let operands = &products[product];
                let (row, column) = (at / operands.n, at % operands.n);
                let rows = [
                    operands.a.row(row),
                    operands.b.row(row / operands.m * operands.n + column),
                ];
                let sums: Vec<_> = (0..rows_per_load).map(|_| Var::new(zero)).collect();
                (operands, [row, column], rows, sums)
            });
        let wanted: Vec<_> = wanted.collect();
        lane.for_each_item(|item| {
            for (_, _, rows, sums) in &wanted {
                let [a, b] = rows.map(|row| row.numbers(item * step, step));
                for (column, sum) in sums.iter().enumerate() {
                    let pairs = a.iter().zip(b[column..].iter().step_by(sums.len()));
                    sum.set(sum.get() + pairs.fold(zero, |sum, (&a, &b)| a.mul_add(b, sum)));
                }
            }
        });
        let sums: Vec<_> = wanted.iter().flat_map(|(.., sums)| sums).copied().collect();
        lane.add_up(&sums);

        when(lane.leads, || {
            let produced = wanted
                .iter()
                .map(|&(operands, [row, column], _, ref sums)| {
                    let result = |(sum, i): (&Var, u32)| {
                        operands.result(
                            self.results.dtype,
                            sum.get(),
                            [row, column + i, lane.split],
                        )
                    };
                    sums.iter().zip(0..).map(result).collect()
                });
            epilogue.run(lane.job * rows_per_load, &produced.collect::<Vec<_>>());
        });
    }
}
