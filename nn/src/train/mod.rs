//! The parts of a training loop.

mod batcher;
mod gradients;
mod loss;
mod optimizer;
mod schedule;

pub use batcher::Batcher;
pub use gradients::Gradients;
pub use optimizer::{AdamW, Optimizer, Sgd};
pub use schedule::Schedule;

use tensorjack::{CoreError, Result};

/// Fails unless `value` is finite and not negative.
fn check_amount(name: &str, value: f64) -> Result<()> {
    if value.is_finite() && value >= 0.0 {
        return Ok(());
    }
    Err(CoreError::invalid_config(format!(
        "{name} must be finite and not negative, got {value}"
    )))
}
