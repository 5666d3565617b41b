//! The parts of a training loop.

mod batcher;
mod gradients;
#[path = "../decoder/loss.rs"]
mod loss;
mod optimizer;
mod schedule;

pub use batcher::Batcher;
pub use gradients::Gradients;
pub use optimizer::{AdamW, Optimizer, Sgd};
pub use schedule::Schedule;
