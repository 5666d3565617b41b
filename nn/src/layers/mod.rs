//! Layers. Each knows its path in the model, and offers its output for observation under it.

mod embedding;
mod linear;
mod norm;

pub use embedding::Embedding;
pub use linear::{Adapter, Linear};
pub use norm::{LayerNorm, RmsNorm};
