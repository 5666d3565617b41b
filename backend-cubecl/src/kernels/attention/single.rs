//! Attention for one query a head, as in decoding. Each thread scores a key, and then some threads
//! share the columns of each value.

use super::operands::{Kind, Operands, lowest};
use crate::device::Kernel;
use crate::ir::{
    F32, GROUP_SIZE, Shared, Var, barrier, float, for_range, thread_in_group, uint, when,
};
use crate::kernels::partition::RowGroup;
use crate::numeric::exp;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Attention(pub(super) Kind);

impl Kernel for Attention {
    const NAME: &'static str = "single_query_attention";

    fn variant(&self) -> Option<String> {
        Some("attention-single-query".into())
    }

    fn write(&self) {
        let (operands, thread, only) = (Operands::new(self.0, 1), thread_in_group(), uint(0));
        let [q, k, v] = self.0.operands;
        let (step, across) = (q.run.max(k.run), self.0.columns / v.rows_per_load);
        let group = |spacing: u32| RowGroup {
            lanes: uint(GROUP_SIZE / spacing),
            spacing: uint(spacing),
        };
        let (query, scoring) = (
            operands.q.row(operands.query_index(only)),
            operands.scoring(only),
        );
        let column = thread % across * v.rows_per_load;
        let last = operands.width - v.rows_per_load;
        let values = operands
            .v
            .row(operands.head * operands.width + (operands.left + column).min(last));

        let weights = Shared::new(F32, 1, GROUP_SIZE);
        let [peak, total] = [lowest(), float(0.0)].map(Var::new);
        let sums: Vec<_> = (0..v.rows_per_load).map(|_| Var::new(float(0.0))).collect();
        for_range(operands.start, operands.end, GROUP_SIZE, |first| {
            let (key, dot) = (first + thread, Var::new(float(0.0)));
            let row = operands.k.row(operands.key_index(key));
            for_range(
                0,
                key.lt(operands.end).select(operands.q.len, 0),
                step,
                |at| {
                    let pairs = query
                        .numbers(at, step)
                        .into_iter()
                        .zip(row.numbers(at, step));
                    dot.set(pairs.fold(dot.get(), |sum, (a, b)| a.mul_add(b, sum)));
                },
            );
            let score = scoring.score(key, dot.get());
            let new_peak = Var::new(peak.get().max(score.value));
            group(1).combine(&[new_peak], |ours, theirs| vec![ours[0].max(theirs[0])]);

            let (rescale, weight) = (
                exp(peak.get() - new_peak.get()),
                score.weight(new_peak.get()),
            );
            peak.set(new_peak.get());
            total.set(total.get().mul_add(rescale, weight));
            sums.iter().for_each(|sum| sum.set(sum.get() * rescale));
            // The barriers in `combine` have let every thread finish with the last weights.
            weights.store(thread, &[weight]);
            barrier();
            let count = (operands.end - first).min(GROUP_SIZE);
            for_range(thread / across, count, GROUP_SIZE / across, |at| {
                let weight = weights.load(at)[0];
                for (sum, value) in sums.iter().zip(values.numbers(first + at, 1)) {
                    sum.set(weight.mul_add(value, sum.get()));
                }
            });
        });
        group(1).add_up(&[total]);
        group(across).add_up(&sums);

        when(thread.lt(across), || {
            let sums = sums.iter().zip(0..).map(|(sum, i)| (column + i, sum.get()));
            operands.store(only, total.get(), sums);
        });
        operands.store_statistics(only, thread.eq(0), [peak.get(), total.get()]);
    }
}
