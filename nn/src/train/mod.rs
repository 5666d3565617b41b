//! The parts of a training loop.

mod batcher;
mod gradients;
mod loss_scale;
mod optimizer;
mod reduce;
mod schedule;

pub use batcher::Batcher;
pub use gradients::Gradients;
pub use loss_scale::LossScale;
pub use optimizer::{Adafactor, Adagrad, Adam, AdamW, Groups, Lion, Muon, Optimizer, RmsProp, Sgd};
pub use schedule::{Plateau, Schedule};
