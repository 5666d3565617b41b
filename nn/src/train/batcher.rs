//! Choosing the examples of each step.

use tensorjack::{CoreError, Result};

use crate::random::derive;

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
    pub fn new(examples: usize, batch_size: usize, seed: Option<u64>) -> Result<Self> {
        if examples == 0 || batch_size == 0 {
            return Err(CoreError::invalid_config(format!(
                "cannot make batches of {batch_size} from {examples} examples"
            )));
        }
        let mut batcher = Self {
            batch_size,
            seed,
            position: 0,
            order: (0..examples).collect(),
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
