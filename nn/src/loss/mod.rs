//! Losses that are more than one op. The elementwise ones are methods of `Tensor`.

mod cross_entropy;
mod ctc;

pub use cross_entropy::CrossEntropy;
pub use ctc::ctc_loss;
