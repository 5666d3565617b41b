//! Choosing the examples of each step.

use tensorjack::{CoreError, Result};

use crate::random::derive;

const MAX_BATCH_SIZE: usize = 1 << 28;

/// Endless batches of indices into a data set, which goes through every example once an epoch.
///
/// Every batch is full, so one may span two epochs. The seed and the [`position`](Self::position)
/// are its whole state.
#[derive(Debug, Clone)]
pub struct Batcher {
    batch_size: usize,
    seed: Option<u64>,
    position: u64,
    /// The order of the epoch that `position` is in.
    order: Vec<usize>,
}

impl Batcher {
    /// Batches of `batch_size` from `0..examples`, shuffled anew each epoch, or in order if there is no seed.
    ///
    /// A batch has from 1 to 2²⁸ examples.
    pub fn new(examples: usize, batch_size: usize, seed: Option<u64>) -> Result<Self> {
        if examples == 0 || !(1..=MAX_BATCH_SIZE).contains(&batch_size) {
            return Err(CoreError::invalid_config(format!(
                "cannot make batches of {batch_size} from {examples} examples"
            )));
        }
        let mut order = Vec::new();
        order.try_reserve_exact(examples).map_err(|error| {
            CoreError::oom(format!("no room for the order of {examples} examples"))
                .with_source(error)
        })?;
        order.extend(0..examples);
        let mut batcher = Self {
            batch_size,
            seed,
            position: 0,
            order,
        };
        batcher.seek(0);
        Ok(batcher)
    }

    /// The next batch.
    pub fn next_batch(&mut self) -> Vec<usize> {
        (0..self.batch_size).map(|_| self.next_example()).collect()
    }

    /// How many examples have been given out.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Goes on as if `position` examples had been given out.
    pub fn seek(&mut self, position: u64) {
        self.position = position;
        let Some(seed) = self.seed else { return };
        let seed = derive(seed, position / self.order.len() as u64);
        for index in 0..self.order.len() {
            // Fisher and Yates' shuffle, building the order as it goes.
            self.order[index] = index;
            self.order.swap(
                index,
                (derive(seed, index as u64) % (index as u64 + 1)) as usize,
            );
        }
    }

    fn next_example(&mut self) -> usize {
        let examples = self.order.len() as u64;
        let example = self.order[(self.position % examples) as usize];
        self.position = self.position.wrapping_add(1);
        if self.position.is_multiple_of(examples) {
            self.seek(self.position);
        }
        example
    }
}
