//! Losses and metrics, which stay on the device until several can be read at once.

use std::collections::BTreeMap;

use tensorjack::{CoreError, DType, Result, Tensor};
use tensorjack_collective::Communicator;

use super::ranks::gather;

pub(super) const LOSS: &str = "loss";

/// What a model makes of one batch: a loss, and any metrics. Nothing here waits for the device.
#[derive(Debug, Clone)]
pub struct Score {
    pub(super) loss: Tensor,
    pub(super) count: usize,
    ratios: Vec<(String, Tensor)>,
}

impl Score {
    /// `loss` is a mean over `count` examples or tokens. Batches are weighed by their counts.
    pub fn new(loss: Tensor, count: usize) -> Self {
        Self {
            loss,
            count,
            ratios: Vec::new(),
        }
    }

    /// Adds a metric that is the mean of `values` over all batches. A `bool` counts as 0 or 1.
    pub fn with_mean(self, name: &str, values: &Tensor) -> Result<Self> {
        let count = Tensor::full([], values.numel() as f64, DType::F32, values.device())?;
        self.with_ratio(name, values, &count)
    }

    /// Adds a metric that is one sum over all batches divided by another, as precision and recall
    /// are. Where it is 0 / 0, it is left out.
    pub fn with_ratio(mut self, name: &str, above: &Tensor, below: &Tensor) -> Result<Self> {
        if name == LOSS || self.ratios.iter().any(|(other, _)| other == name) {
            return Err(CoreError::invalid_config(format!(
                "two metrics are called {name}"
            )));
        }
        self.ratios.push((
            name.into(),
            Tensor::stack(&[total(above)?, total(below)?], 0)?,
        ));
        Ok(self)
    }

    /// Adds the metric `accuracy`: how often the highest of `logits` along dim 1 is that of `classes`.
    pub fn with_accuracy(self, logits: &Tensor, classes: &Tensor) -> Result<Self> {
        let guesses = logits.argmax(1, false)?.cast(classes.dtype())?;
        if guesses.shape() != classes.shape() {
            return Err(CoreError::dim_mismatch(format!(
                "logits of {:?} need classes of {:?}, got {:?}",
                logits.shape(),
                guesses.shape(),
                classes.shape()
            )));
        }
        self.with_mean("accuracy", &guesses.eq(classes)?)
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.loss.numel() != 1 || self.count == 0 {
            let (shape, count) = (self.loss.shape(), self.count);
            return Err(CoreError::invalid_config(format!(
                "a score needs one loss and a count above 0, got shape {shape:?} and count {count}"
            )));
        }
        Ok(())
    }

    pub(super) fn into_tally(self) -> Result<Tally> {
        let loss = total(&self.loss)?.reshape([1])?;
        let pairs = self
            .ratios
            .iter()
            .map(|(_, pair)| pair.to_device(loss.device()));
        let parts: Vec<_> = [Ok(loss.clone())]
            .into_iter()
            .chain(pairs)
            .collect::<Result<_>>()?;
        Ok(Tally {
            numbers: Tensor::cat(&parts, 0)?,
            count: self.count,
            names: self.ratios.into_iter().map(|(name, _)| name).collect(),
        })
    }
}

fn total(values: &Tensor) -> Result<Tensor> {
    values.without_interceptors().cast(DType::F32)?.sum_all()
}

/// A [`Score`] that holds no graph.
pub(super) struct Tally {
    /// The loss, then both sums of each metric.
    pub numbers: Tensor,
    count: usize,
    names: Vec<String>,
}

/// Reads vectors of `f32` with one wait.
pub(super) fn read(vectors: &[&Tensor]) -> Result<std::vec::IntoIter<f32>> {
    let Some(first) = vectors.first() else {
        return Ok(Vec::new().into_iter());
    };
    let together = vectors.iter().map(|it| it.to_device(first.device()));
    Ok(Tensor::cat(&together.collect::<Result<Vec<_>>>()?, 0)?
        .to_vec()?
        .into_iter())
}

/// The sums of scores, on the host.
#[derive(Default)]
pub(super) struct Totals {
    loss: [f64; 2],
    metrics: BTreeMap<String, [f64; 2]>,
}

impl Totals {
    /// Takes the numbers of each of `tallies` from the front of `numbers`.
    pub fn add(&mut self, tallies: &[Tally], numbers: &mut impl Iterator<Item = f32>) {
        let mut next = || numbers.next().map_or(f64::NAN, f64::from);
        for tally in tallies {
            self.loss[0] += next() * tally.count as f64;
            self.loss[1] += tally.count as f64;
            for name in &tally.names {
                let sums = self.metrics.entry(name.clone()).or_default();
                *sums = sums.map(|sum| sum + next());
            }
        }
    }

    /// The sums over all ranks.
    pub fn across(self, ranks: &Communicator) -> Result<Self> {
        // As bits, since JSON has no NaN.
        let named = self.metrics.into_iter().chain([(LOSS.into(), self.loss)]);
        let bits = BTreeMap::from_iter(named.map(|(name, sums)| (name, sums.map(f64::to_bits))));
        let mut metrics = BTreeMap::<String, [f64; 2]>::new();
        for theirs in gather(ranks, &bits)? {
            for (name, [above, below]) in theirs {
                let sums = metrics.entry(name).or_default();
                *sums = [
                    sums[0] + f64::from_bits(above),
                    sums[1] + f64::from_bits(below),
                ];
            }
        }
        Ok(Self {
            loss: metrics.remove(LOSS).unwrap_or_default(),
            metrics,
        })
    }

    pub fn loss(&self) -> f32 {
        (self.loss[0] / self.loss[1]) as f32
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        [LOSS]
            .into_iter()
            .chain(self.metrics.keys().map(String::as_str))
    }

    /// Those that are finite.
    pub fn metrics(&self) -> BTreeMap<String, f64> {
        let ratios = self
            .metrics
            .iter()
            .map(|(name, [above, below])| (name.clone(), above / below));
        ratios.filter(|(_, value)| value.is_finite()).collect()
    }
}
