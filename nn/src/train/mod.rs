//! The parts of a training loop.

mod batcher;
mod gradients;
mod optimizer;
mod schedule;

pub use batcher::Batcher;
pub use gradients::Gradients;
pub use optimizer::{AdamW, Optimizer, Sgd};
pub use schedule::Schedule;
