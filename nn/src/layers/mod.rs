//! Layers. Each knows its path in the model, and offers its output for observation under it.

mod conv;
mod dropout;
mod embedding;
mod linear;
mod norm;
mod slot;

pub use conv::{Conv1d, Conv2d};
pub use dropout::{Dropout, eval_mode, train_mode};
pub use embedding::Embedding;
pub use linear::{Adapter, Linear};
pub use norm::{LayerNorm, RmsNorm};
pub(crate) use slot::AdapterSlot;
