//! Softmax and the norms. Each is one launch that stores nothing but its result.

use tensorjack::{Layout, Result};

use super::partition::{RowPartition, RowThread};
use super::rows::{Reader, Row, Rows, RowsKind};
use super::{Map, MapParameters, Rank};
use crate::device::{Arguments, Gpu, Kernel};
use crate::fusion::{Code, Fused, Program, Source, View};
use crate::ir::{
    F32, GROUP_SIZE, Shared, U32, Value, Var, barrier, float, for_range, parameter, thread_in_group,
};
use crate::numeric::{divide, encode, exp, is_finite, log, nan_if, sqrt};

/// The longest row. One workgroup reads a row, so longer ones are better decomposed.
pub(crate) const MAX_ROW: usize = 1 << 17;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Normalization {
    Softmax,
    LogSoftmax,
    Rms,
    Layer,
}

/// A normalization along one dim.
pub(crate) struct Normalize {
    kind: Normalization,
    x: Source,
    dim: usize,
    eps: f64,
    weight_and_bias: [Option<Source>; 2],
}

impl Normalize {
    /// Only the norms use `eps`, and may have a weight and a bias.
    pub(crate) fn new(
        gpu: &Gpu,
        kind: Normalization,
        (x, dim): (&View, usize),
        eps: f64,
        [weight, bias]: [Option<&View>; 2],
    ) -> Result<Normalize> {
        let rows = x.layout.numel() / x.shape()[dim];
        let vector = |view: Option<&View>| view.map(|view| view.source(gpu, rows)).transpose();
        Ok(Normalize {
            kind,
            x: x.source(gpu, 2)?,
            dim,
            eps,
            weight_and_bias: [vector(weight)?, vector(bias)?],
        })
    }

    pub(super) fn x(&self) -> &Source {
        &self.x
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = &Source> {
        self.weight_and_bias.iter().flatten().chain([&self.x])
    }

    /// The distance between the results of one row.
    fn stride(&self) -> usize {
        self.x.shape()[self.dim + 1..].iter().product()
    }

    fn rows(&self) -> Rows<'_> {
        let rows = Rows::along(&self.x, self.dim);
        if self.stride() == 1 {
            rows.in_runs(4)
        } else {
            rows
        }
    }

    fn lanes(&self, gpu: &Gpu) -> RowPartition {
        let rows = self.rows();
        let items = rows.len / rows.kind().run as usize;
        RowPartition::new(gpu, rows.count(), items, rows.is_contiguous()).unsplit()
    }

    /// Adds what [`Norm::new`] declares.
    fn add_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> NormKind {
        let x = self.rows();
        let affine = self.weight_and_bias.each_ref().map(|vector| {
            let vector = Rows::along_last(vector.as_ref()?);
            Some(if x.kind().run > 1 {
                vector.in_runs(4)
            } else {
                vector
            })
        });
        let operands = affine.iter().flatten().chain([&x]);
        operands.for_each(|rows| rows.add_to(arguments));
        arguments.words([(self.eps as f32).to_bits()]);
        NormKind {
            kind: self.kind,
            x: x.kind(),
            affine: affine.each_ref().map(|it| it.as_ref().map(Rows::kind)),
        }
    }

    pub(super) fn launch(&self, gpu: &Gpu, epilogue: &Fused) -> Result<()> {
        let starts = Map::of_lines(&Layout::dense(self.x.shape()), self.dim);
        let (rank, mut arguments) = (Rank::general(&starts), self.lanes(gpu).arguments());
        let norm = self.add_to(&mut arguments);
        starts.add_to(rank, &mut arguments);
        arguments.sizes([self.stride()]);
        let epilogue = epilogue.add_to(&mut arguments);
        gpu.launch(
            NormalizeRows {
                norm,
                rank,
                epilogue,
            },
            arguments,
        )
    }

    /// The words of shared memory that hold every result. Few sizes, so that few kernels serve.
    fn capacity(&self) -> usize {
        self.x.layout.numel().next_power_of_two().max(1024)
    }

    /// Whether a workgroup can compute every result for itself, with [`Staging`].
    pub(crate) fn fits_shared_memory(&self, gpu: &Gpu) -> bool {
        const MOST: usize = 32 << 10;
        const FOR_REDUCTIONS: usize = 8 << 10;
        let (rows, limit) = (self.rows(), gpu.properties.hardware.max_shared_memory_size);
        rows.kind().run == 4
            && rows.count() <= 4
            && 4 * self.capacity() <= MOST.min(limit.saturating_sub(FOR_REDUCTIONS))
    }

    /// Adds what [`Staging::fill`] declares.
    pub(super) fn stage<'a>(&'a self, gpu: &Gpu, arguments: &mut Arguments<'a>) -> Staging {
        self.lanes(gpu).add_row_group_to(arguments);
        arguments.sizes([self.rows().count()]);
        Staging {
            norm: self.add_to(arguments),
            capacity: self.capacity() as u32,
        }
    }
}

/// What a kernel's code depends on, of a [`Normalize`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct NormKind {
    kind: Normalization,
    x: RowsKind,
    affine: [Option<RowsKind>; 2],
}

/// A [`Normalize`] inside a kernel.
struct Norm {
    kind: Normalization,
    affine: [Option<Reader>; 2],
    x: Reader,
    eps: Value,
}

impl Norm {
    fn new(NormKind { kind, x, affine }: NormKind) -> Norm {
        Norm {
            kind,
            affine: affine.map(|kind| kind.map(Reader::new)),
            x: Reader::new(x),
            eps: parameter().as_float(),
        }
    }

    /// Gathers a row's statistics, and gives the bits of the run of results at any place in it.
    fn row(&self, lane: &RowThread, index: Value) -> impl Fn(Value) -> Vec<Value> {
        let (row, run, dtype) = (self.x.row(index), self.x.kind.run, self.x.dtype());
        let len = self.x.len.to(F32);
        let share = Share {
            lane,
            row,
            run,
            len,
        };
        let normalized = match self.kind {
            Normalization::Softmax => share.softmax(false),
            Normalization::LogSoftmax => share.softmax(true),
            Normalization::Rms => share.rms_norm(self.eps),
            Normalization::Layer => share.layer_norm(self.eps),
        };
        let affine = self
            .affine
            .each_ref()
            .map(|it| it.as_ref().map(Reader::only_row));
        move |first| {
            let [weight, bias] = affine.map(|vector| Some(vector?.numbers(first, run)));
            let result = |(i, x): (usize, Value)| {
                let y = normalized(x);
                let y = match (&weight, &bias) {
                    (Some(weight), Some(bias)) => y.mul_add(weight[i], bias[i]),
                    (Some(weight), None) => y * weight[i],
                    (None, Some(bias)) => y + bias[i],
                    (None, None) => y,
                };
                encode(dtype, y)
            };
            row.numbers(first, run)
                .into_iter()
                .enumerate()
                .map(result)
                .collect()
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct NormalizeRows {
    norm: NormKind,
    rank: Rank,
    epilogue: Program,
}

impl Kernel for NormalizeRows {
    const NAME: &'static str = "normalize";

    fn write(&self) {
        let (lane, norm, run) = (RowThread::new(), Norm::new(self.norm), self.norm.x.run);
        let (start, stride) = (MapParameters::new(self.rank).apply(lane.row), parameter());
        let (epilogue, results) = (Code::new(self.epilogue, run), norm.row(&lane, lane.row));
        lane.for_each_item(|item| {
            epilogue.store(start + item * run * stride, &results(item * run));
        });
    }
}

/// A normalization at the start of another kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Staging {
    norm: NormKind,
    capacity: u32,
}

impl Staging {
    /// Gives the bits that a launch of its own would have stored. The whole workgroup must call it.
    pub(super) fn fill(self) -> Shared {
        let (lane, rows, norm) = (
            RowThread::in_every_row_group(),
            parameter(),
            Norm::new(self.norm),
        );
        let (stage, items) = (Shared::new(U32, 4, self.capacity / 4), norm.x.len / 4);
        for_range(0, rows, 1, |row| {
            let results = norm.row(&lane, row);
            for_range(thread_in_group(), items, GROUP_SIZE, |item| {
                stage.store(row * items + item, &results(item * 4));
            });
        });
        barrier();
        stage
    }
}

/// One lane's elements. Each method gathers the row's statistics, and gives the function to apply.
pub(super) struct Share<'a> {
    pub(super) lane: &'a RowThread,
    pub(super) row: Row<'a>,
    pub(super) run: u32,
    pub(super) len: Value,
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
    pub(super) fn softmax(&self, takes_log: bool) -> Function {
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
