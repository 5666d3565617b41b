//! Shuffling and batching.

mod prefetch;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use prefetch::{Job, Make, Prefetch};
use serde_json::{Value, json};
use tensorjack::{CoreError, Result};
use tensorjack_collective::Communicator;
use tensorjack_nn::Batcher;

use crate::Dataset;

const MAX_THREADS: usize = 1024;

/// What becomes of the examples at the end of an epoch that do not fill a batch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remainder {
    /// They make a smaller batch.
    #[default]
    Keep,
    /// They are left out of this epoch.
    #[doc(alias = "drop_last")]
    Drop,
    /// The next epoch's first examples fill their batch.
    Carry,
}

/// Makes batches of type `B` from a [`Dataset`].
///
/// A batch depends only on its number and the settings, not on the threads. So a loader has no state
/// to save: resume with [`batches`](Self::batches) at the number of the next one.
#[must_use]
#[doc(alias = "DataLoader")]
pub struct Loader<B> {
    make: Make<B>,
    order: Order,
    threads: usize,
}

#[derive(Debug, Clone, Copy)]
struct Order {
    examples: usize,
    batch_size: usize,
    seed: Option<u64>,
    remainder: Remainder,
}

impl Order {
    fn batches_an_epoch(self) -> usize {
        match self.remainder {
            Remainder::Drop => self.examples / self.batch_size,
            _ => self.examples.div_ceil(self.batch_size),
        }
    }

    /// The place in a batch of this rank's first example. Dropped ones take no turn, or a rank might never get any.
    fn first_own(self, batch: usize, ranks: &Communicator) -> usize {
        let given = match self.remainder {
            Remainder::Drop => (batch as u64).wrapping_mul(self.batch_size as u64),
            _ => self.span(batch).0,
        };
        (ranks.rank() + ranks.size() - (given % ranks.size() as u64) as usize) % ranks.size()
    }

    /// The examples given out or passed over before a batch, and those in it.
    fn span(self, batch: usize) -> (u64, usize) {
        let (epoch, first) = match self.remainder {
            Remainder::Carry => {
                return (
                    (batch as u64).wrapping_mul(self.batch_size as u64),
                    self.batch_size,
                );
            }
            _ => (
                batch / self.batches_an_epoch(),
                batch % self.batches_an_epoch() * self.batch_size,
            ),
        };
        let before = (epoch as u64).wrapping_mul(self.examples as u64);
        (
            before.wrapping_add(first as u64),
            self.batch_size.min(self.examples - first),
        )
    }
}

impl<B: Send + 'static> Loader<B> {
    /// Takes the examples in order, and prepares batches on one thread.
    ///
    /// `collate` joins examples into a batch. It also gets a seed that is new for each batch, for
    /// random augmentation that a resumed run repeats.
    pub fn new<D: Dataset>(
        dataset: D,
        batch_size: usize,
        collate: impl Fn(Vec<D::Item>, u64) -> Result<B> + Send + Sync + 'static,
    ) -> Result<Self> {
        let examples = dataset.len();
        Batcher::new(examples, batch_size, None)?;
        let make = move |job: Job| {
            let examples = job.indices.into_iter().map(|index| dataset.example(index));
            collate(examples.collect::<Result<_>>()?, job.seed)
        };
        let order = Order {
            examples,
            batch_size,
            seed: None,
            remainder: Remainder::Keep,
        };
        Ok(Self {
            make: Arc::new(make),
            order,
            threads: 1,
        })
    }

    /// Shuffles anew for each epoch.
    pub fn with_shuffle(mut self, seed: u64) -> Self {
        self.order.seed = Some(seed);
        self
    }

    /// Says how an epoch ends.
    pub fn with_remainder(mut self, remainder: Remainder) -> Self {
        self.order.remainder = remainder;
        self
    }

    /// Up to 1,024 threads, each of which works two batches ahead. With 0, the caller does the work.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// How many batches go through the data once.
    pub fn batches_per_epoch(&self) -> usize {
        self.order.batches_an_epoch()
    }

    /// The batches of one epoch. Epochs count from 0.
    pub fn epoch(&self, epoch: usize) -> Result<Batches<B>> {
        let first = epoch.saturating_mul(self.batches_per_epoch());
        self.batches(first..first.saturating_add(self.batches_per_epoch()))
    }

    /// The batches with these numbers, which count from 0 and go on across epochs.
    pub fn batches(&self, numbers: Range<usize>) -> Result<Batches<B>> {
        self.shares(numbers, &Communicator::default())
    }

    /// Whether this rank has any examples of a batch.
    pub(crate) fn has_share(&self, number: usize, ranks: &Communicator) -> bool {
        self.order.first_own(number, ranks) < self.order.span(number).1
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.order.batch_size
    }

    /// This rank's examples of each batch of which it has any. They are dealt out in turn.
    pub(crate) fn shares(&self, numbers: Range<usize>, ranks: &Communicator) -> Result<Batches<B>> {
        let (
            Order {
                examples,
                batch_size,
                seed,
                ..
            },
            threads,
        ) = (self.order, self.threads);
        if self.batches_per_epoch() == 0 {
            let problem = format!(
                "{examples} examples do not fill a batch of {batch_size}, and the remainder is dropped"
            );
            return Err(CoreError::invalid_config(problem));
        }
        if threads > MAX_THREADS {
            let problem = format!("a loader has up to {MAX_THREADS} threads, got {threads}");
            return Err(CoreError::invalid_config(problem));
        }
        let (order, mut batcher) = (self.order, Batcher::new(examples, 1, seed)?);
        let ranks = ranks.clone();
        let jobs = numbers.filter_map(move |number| {
            let (position, size) = order.span(number);
            if batcher.position() != position {
                batcher.seek(position);
            }
            let all = Vec::from_iter((0..size).flat_map(|_| batcher.next_batch()));
            let first = order.first_own(number, &ranks);
            (first < size).then(|| Job {
                indices: all.into_iter().skip(first).step_by(ranks.size()).collect(),
                seed: batch_seed(seed.unwrap_or(0), number).wrapping_add((first as u64) << 32),
            })
        });
        Ok(Batches(Prefetch::start(
            Box::new(jobs),
            self.make.clone(),
            threads,
        )?))
    }

    /// What gives a batch's number its meaning, by name.
    pub(crate) fn settings(&self) -> [(&'static str, Value); 4] {
        let remainder = match self.order.remainder {
            Remainder::Keep => "keep",
            Remainder::Drop => "drop",
            Remainder::Carry => "carry",
        };
        [
            ("examples", json!(self.order.examples)),
            ("batch-size", json!(self.order.batch_size)),
            ("shuffle", json!(self.order.seed)),
            ("remainder", json!(remainder)),
        ]
    }
}

/// Odd factors keep the seeds of one run apart, and far from the small ones that people pick.
fn batch_seed(seed: u64, number: usize) -> u64 {
    let stream = (!seed).wrapping_mul(0xd134_2543_de82_ef95);
    stream
        .wrapping_add(number as u64)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl<B> fmt::Debug for Loader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Loader");
        fields
            .field("order", &self.order)
            .field("threads", &self.threads)
            .finish_non_exhaustive()
    }
}

/// A [`Loader`]'s batches, in order. Dropping it ends its threads.
pub struct Batches<B>(Prefetch<B>);

impl<B> Iterator for Batches<B> {
    type Item = Result<B>;

    fn next(&mut self) -> Option<Result<B>> {
        self.0.next()
    }
}
