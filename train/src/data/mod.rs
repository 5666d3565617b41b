//! Examples, by index.

#[cfg(feature = "csv")]
mod csv;
#[cfg(feature = "image")]
mod images;
#[cfg(feature = "jsonl")]
mod jsonl;
#[cfg(feature = "parquet")]
mod parquet;
mod records;

use std::sync::Arc;

#[cfg(feature = "image")]
pub use images::ImageFolder;
pub use records::Records;
use tensorjack::{CoreError, Result};
use tensorjack_nn::Batcher;

/// A fixed number of examples, which any thread may ask for in any order. A `Vec` is one.
pub trait Dataset: Send + Sync + 'static {
    /// One example.
    type Item;

    /// How many there are.
    fn len(&self) -> usize;

    /// The example at `index`. It must be the same each time, or a resumed run will differ.
    fn example(&self, index: usize) -> Result<Self::Item>;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What a message calls the example at `index`, such as its file and line.
    fn place(&self, index: usize) -> String {
        format!("example {index}")
    }

    /// Passes each example through `change` when it is asked for. An error gains its [place](Self::place).
    fn map<T, F>(self, change: F) -> impl Dataset<Item = T>
    where
        Self: Sized,
        F: Fn(Self::Item) -> Result<T, Box<dyn std::error::Error>> + Send + Sync + 'static,
    {
        Mapped(self, change)
    }

    /// The rest, and `held_out` examples that `seed` picks. Both keep their order.
    fn hold_out(self, held_out: usize, seed: u64) -> Result<[impl Dataset<Item = Self::Item>; 2]>
    where
        Self: Sized,
    {
        let len = self.len();
        if !(1..len).contains(&held_out) {
            let problem = format!("cannot hold out {held_out} of {len} examples");
            return Err(CoreError::invalid_config(problem));
        }
        let mut rest = Batcher::new(len, len, Some(seed))?.next_batch();
        let (picked, whole) = (rest.split_off(len - held_out), Arc::new(self));
        Ok([rest, picked].map(|mut indices| {
            indices.sort_unstable();
            Subset(whole.clone(), indices)
        }))
    }
}

fn element<T>(all: &[T], index: usize) -> Result<&T> {
    let missing =
        || CoreError::index_out_of_range("Dataset::example", index.try_into().ok(), all.len());
    all.get(index).ok_or_else(missing)
}

impl<T: Clone + Send + Sync + 'static> Dataset for Vec<T> {
    type Item = T;

    fn len(&self) -> usize {
        self.len()
    }

    fn example(&self, index: usize) -> Result<T> {
        element(self, index).cloned()
    }
}

struct Mapped<D, F>(D, F);

impl<D: Dataset, T, F> Dataset for Mapped<D, F>
where
    F: Fn(D::Item) -> Result<T, Box<dyn std::error::Error>> + Send + Sync + 'static,
{
    type Item = T;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn example(&self, index: usize) -> Result<T> {
        (self.1)(self.0.example(index)?)
            .map_err(|error| CoreError::io(format!("{}: {error}", self.place(index))))
    }

    fn place(&self, index: usize) -> String {
        self.0.place(index)
    }
}

struct Subset<D>(Arc<D>, Vec<usize>);

impl<D: Dataset> Dataset for Subset<D> {
    type Item = D::Item;

    fn len(&self) -> usize {
        self.1.len()
    }

    fn example(&self, index: usize) -> Result<D::Item> {
        self.0.example(*element(&self.1, index)?)
    }

    fn place(&self, index: usize) -> String {
        self.0
            .place(element(&self.1, index).map_or(usize::MAX, |&it| it))
    }
}
