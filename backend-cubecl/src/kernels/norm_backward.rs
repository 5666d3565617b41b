//! The gradient of a norm's input, in one launch that stores nothing but its result.

use tensorjack::Result;

use super::partition::{RowPartition, RowThread};
use super::rows::{Reader, Rows, RowsKind};
use crate::device::{Array, Gpu, Kernel};
use crate::ir::{F32, Output, Value, Var, float, parameter};
use crate::numeric::{divide, encode, is_finite, size, sqrt};

/// For `layer_norm` if it `centres` its rows, and otherwise for `rms_norm`.
pub(crate) fn norm_backward(
    gpu: &Gpu,
    [x, grad]: [&Array; 2],
    weight: Option<&Array>,
    eps: f64,
    centres: bool,
) -> Result<Array> {
    let result = gpu.empty(x.shape(), grad.dtype)?;
    let mut operands: Vec<_> = [x, grad]
        .into_iter()
        .chain(weight)
        .map(Rows::along_last)
        .collect();
    let vectors: Vec<_> = operands
        .iter()
        .map(|rows| rows.clone().in_runs(4))
        .collect();
    if vectors.iter().all(|rows| rows.kind().run > 1) {
        operands = vectors;
    }
    let rows = &operands[0];
    let items = rows.len / rows.kind().run as usize;
    let mut arguments = RowPartition::new(gpu, rows.count(), items, rows.is_contiguous())
        .unsplit()
        .arguments();
    operands.iter().for_each(|rows| rows.add_to(&mut arguments));
    arguments.words([(eps as f32).to_bits()]);
    arguments.buffer(&result.memory);
    let operands = operands.iter().map(Rows::kind).collect();
    gpu.launch(NormBackward { operands, centres }, arguments)?;
    Ok(result)
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct NormBackward {
    /// The input, the gradient and any weight.
    operands: Vec<RowsKind>,
    centres: bool,
}

impl Kernel for NormBackward {
    const NAME: &'static str = "norm_backward";

    fn write(&self) {
        let lane = RowThread::new();
        let readers: Vec<_> = self.operands.iter().copied().map(Reader::new).collect();
        let (eps, run, dtype) = (
            parameter().as_float(),
            self.operands[0].run,
            readers[1].dtype(),
        );
        let (result, len) = (Output::in_runs(size(dtype), run), readers[0].len);
        let [x, grad] = [0, 1].map(|operand| readers[operand].row(lane.row));
        let weight = readers.get(2).map(Reader::only_row);
        // Some elements, each with the gradient of its normalized form.
        let pairs = |item: Value| {
            let mut g = grad.numbers(item * run, run);
            if let Some(weight) = weight {
                let scaled = g.iter().zip(weight.numbers(item * run, run));
                g = scaled.map(|(&g, weight)| (g * weight).opaque()).collect();
            }
            x.numbers(item * run, run).into_iter().zip(g)
        };
        let means = |terms: &dyn Fn(Value, Value) -> [Value; 4], count: usize| {
            let sums: Vec<_> = (0..count).map(|_| Var::new(float(0.0))).collect();
            lane.for_each_item(|item| {
                for (x, g) in pairs(item) {
                    sums.iter()
                        .zip(terms(x, g))
                        .for_each(|(sum, term)| sum.set(sum.get() + term));
                }
            });
            lane.add_up(&sums);
            let mut means = [float(0.0); 4];
            for (mean, sum) in means.iter_mut().zip(sums) {
                *mean = divide(sum.get(), len.to(F32)).opaque();
            }
            means
        };

        let mean = self.centres.then(|| means(&|x, _| [x; 4], 1)[0]);
        let centred = |x: Value| mean.map_or(x, |mean| (x - mean).opaque());
        // The drift is the rounding in the mean, which matters when that is large.
        let [square, product, drift, shift] = means(
            &|x, g| [centred(x) * centred(x), centred(x) * g, centred(x), g],
            if self.centres { 4 } else { 2 },
        );
        let spread = square - drift * drift;
        let spread = (is_finite(spread) & spread.lt(0.0)).select(float(0.0), spread);
        let scale = divide(float(1.0), sqrt(spread + eps)).opaque();
        let along = ((product - drift * shift) * scale).opaque();
        lane.for_each_item(|item| {
            let gradients = pairs(item).map(|(x, g)| {
                let normalized = ((centred(x) - drift) * scale).opaque();
                encode(dtype, (g - shift - normalized * along).opaque() * scale)
            });
            result.store_run(lane.row * len + item * run, &gradients.collect::<Vec<_>>());
        });
    }
}
