//! Softmax and the norms. Each is one launch that stores nothing but its result.

use tensorjack::Result;

use super::lanes::{Lane, Lanes};
use super::rows::{Reader, Row, Rows, RowsKind};
use super::{Map, MapParameters, Rank};
use crate::device::{Array, Gpu, Kernel};
use crate::ir::{F32, Output, Value, Var, float, parameters};
use crate::numeric::{divide, encode, exp, is_finite, log, nan_if, size, sqrt};

/// The longest row. One workgroup reads a row, so longer ones are better decomposed.
pub(crate) const MAX_ROW: usize = 1 << 17;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Normalization {
    Softmax,
    LogSoftmax,
    Rms,
    Layer,
}

/// Normalizes along `dim`. Only the norms use `eps`, and may have a weight and a bias.
pub(crate) fn normalize(
    gpu: &Gpu,
    kind: Normalization,
    (x, dim): (&Array, usize),
    eps: f64,
    weight_and_bias: [Option<&Array>; 2],
) -> Result<Array> {
    let result = gpu.empty(x.shape(), x.dtype)?;
    let (starts, stride) = (
        Map::of_lines(&result.layout, dim),
        result.layout.strides()[dim],
    );
    let rows = Rows::along(x, dim);
    let rows = if stride == 1 { rows.in_runs(4) } else { rows };
    let run = rows.kind().run;
    let affine = weight_and_bias.map(|vector| {
        vector
            .map(Rows::along_last)
            .map(|vector| if run > 1 { vector.in_runs(run) } else { vector })
    });

    let mut arguments = Lanes::new(
        gpu,
        rows.count(),
        rows.len / run as usize,
        rows.is_contiguous(),
    )
    .unsplit()
    .arguments();
    affine
        .iter()
        .flatten()
        .chain([&rows])
        .for_each(|rows| rows.add_to(&mut arguments));
    let rank = Rank::general(&starts);
    starts.add_to(rank, &mut arguments);
    arguments.words([stride as u32, (eps as f32).to_bits()]);
    arguments.buffer(&result.memory);
    let affine_kinds = affine
        .each_ref()
        .map(|vector| vector.as_ref().map(Rows::kind));
    gpu.launch(
        Normalize {
            kind,
            x: rows.kind(),
            affine: affine_kinds,
            rank,
        },
        arguments,
    )?;
    Ok(result)
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Normalize {
    kind: Normalization,
    x: RowsKind,
    affine: [Option<RowsKind>; 2],
    rank: Rank,
}

impl Kernel for Normalize {
    const NAME: &'static str = "normalize";

    fn write(&self) {
        let (lane, affine, x) = (
            Lane::new(),
            self.affine.map(|kind| kind.map(Reader::new)),
            Reader::new(self.x),
        );
        let (start, [stride, eps]) = (MapParameters::new(self.rank).apply(lane.row), parameters());
        let (dtype, run) = (self.x.dtype(), self.x.run);
        let result = Output::in_runs(size(dtype), run);

        let share = Share {
            lane: &lane,
            row: x.row(lane.row),
            run,
            len: x.len.to(F32),
        };
        let normalized = match self.kind {
            Normalization::Softmax => share.softmax(false),
            Normalization::LogSoftmax => share.softmax(true),
            Normalization::Rms => share.rms_norm(eps.as_float()),
            Normalization::Layer => share.layer_norm(eps.as_float()),
        };
        let [weight, bias] = affine
            .each_ref()
            .map(|vector| vector.as_ref().map(Reader::only_row));
        lane.for_each_item(|item| {
            let first = item * run;
            let [weight, bias] =
                [weight, bias].map(|vector| vector.map(|vector| vector.numbers(first, run)));
            let results = share
                .row
                .numbers(first, run)
                .into_iter()
                .enumerate()
                .map(|(i, x)| {
                    let y = normalized(x);
                    let y = weight.as_ref().map_or(y, |weight| y * weight[i]);
                    encode(dtype, bias.as_ref().map_or(y, |bias| y + bias[i]))
                });
            result.store_run(start + first * stride, &results.collect::<Vec<_>>());
        });
    }
}

/// One lane's elements. Each method gathers the row's statistics, and gives the function to apply.
struct Share<'a> {
    lane: &'a Lane,
    row: Row<'a>,
    run: u32,
    len: Value,
}

type Function = Box<dyn Fn(Value) -> Value>;

impl Share<'_> {
    fn means<const N: usize>(&self, terms: impl Fn(Value) -> [Value; N]) -> [Value; N] {
        let sums = [float(0.0); N].map(Var::new);
        self.lane.for_each_item(|item| {
            for x in self.row.numbers(item * self.run, self.run) {
                sums.iter()
                    .zip(terms(x))
                    .for_each(|(sum, term)| sum.set(sum.get() + term));
            }
        });
        self.lane.add_up(&sums);
        sums.map(|sum| divide(sum.get(), self.len).opaque())
    }

    fn rms_norm(&self, eps: Value) -> Function {
        let [mean_square] = self.means(|x| [x * x]);
        let scale = divide(float(1.0), sqrt(mean_square + eps));
        Box::new(move |x| (x * scale).opaque())
    }

    /// The second pass also measures the rounding in the first, which matters when the mean is large.
    fn layer_norm(&self, eps: Value) -> Function {
        let [mean] = self.means(|x| [x]);
        let centred = move |x: Value| (x - mean).opaque();
        let [drift, mean_square] = self.means(|x| [centred(x), centred(x) * centred(x)]);
        let variance = mean_square - drift * drift;
        let variance = (is_finite(variance) & variance.lt(0.0)).select(float(0.0), variance);
        let scale = divide(float(1.0), sqrt(variance + eps));
        Box::new(move |x| ((centred(x) - drift) * scale).opaque())
    }

    /// Finds the largest element and the sum of exponentials in one pass.
    fn softmax(&self, takes_log: bool) -> Function {
        // Starting from the lowest finite float keeps -∞ from ever being taken from itself.
        let [peak, sum] = [float(f32::MIN.into()), float(0.0)].map(Var::new);
        self.lane.for_each_item(|item| {
            let numbers = self.row.numbers(item * self.run, self.run);
            let new_peak = numbers.iter().fold(peak.get(), |peak, &x| peak.max(x));
            let rescaled = sum.get() * exp(peak.get() - new_peak);
            sum.set(
                numbers
                    .iter()
                    .fold(rescaled, |sum, &x| sum + exp(x - new_peak)),
            );
            peak.set(new_peak);
        });
        self.lane.combine(&[peak, sum], |a, b| {
            let peak = a[0].max(b[0]);
            vec![
                peak,
                (a[1] * exp(a[0] - peak)).opaque() + (b[1] * exp(b[0] - peak)).opaque(),
            ]
        });

        let (peak, sum) = (peak.get(), sum.get());
        let is_undefined = !is_finite(peak) | !is_finite(sum) | sum.bits().eq(0);
        if takes_log {
            let log_sum = log(sum);
            Box::new(move |x| nan_if(is_undefined, (x - peak).opaque() - log_sum))
        } else {
            let scale = divide(float(1.0), sum);
            Box::new(move |x| nan_if(is_undefined, exp(x - peak) * scale))
        }
    }
}
