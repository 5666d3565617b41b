//! Data sets, a loader and a trainer for [`tensorjack_nn`]'s models. It names no backend.
//!
//! | To | Start at |
//! |---|---|
//! | Read examples | [`Dataset`], [`Records`], `ImageFolder` |
//! | Shuffle, batch and prefetch them | [`Loader`] |
//! | Train, with validation, checkpoints and logs | [`Trainer`] |
//! | Log from a loop of your own | [`TensorBoard`] |

mod data;
mod error;
mod loader;
mod tensorboard;
mod trainer;

#[cfg(feature = "image")]
pub use data::ImageFolder;
pub use data::{Dataset, Records};
pub use error::Error;
pub use loader::{Batches, Loader, Remainder};
pub use tensorboard::TensorBoard;
pub use trainer::{Event, History, Score, Step, Trainer, TrainerOptions, Validation};

#[cfg(doctest)]
#[doc = include_str!("../../docs/trainer.md")]
struct TrainerPage;
