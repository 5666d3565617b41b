//! Optimizers, with PyTorch's arithmetic.

mod adafactor;
mod adagrad;
mod adam;
mod groups;
mod lion;
mod memory;
mod muon;
mod rmsprop;
mod rule;
mod sgd;

use std::collections::BTreeMap;

use tensorjack::{Result, Tensor};

use crate::{Gradients, Module};
pub use adafactor::Adafactor;
pub use adagrad::Adagrad;
pub use adam::{Adam, AdamW};
pub use groups::Groups;
pub use lion::Lion;
pub use muon::Muon;
pub use rmsprop::RmsProp;
pub use sgd::Sgd;

/// Moves parameters against their gradients.
///
/// Those here update a half-precision parameter through a master copy in `f32`, so that
/// steps below its precision still add up.
pub trait Optimizer {
    /// Updates each parameter that has a gradient and is not frozen, in place where it can.
    fn step(
        &mut self,
        model: &mut dyn Module,
        gradients: &Gradients,
        learning_rate: f64,
    ) -> Result<()>;

    /// All that it remembers between steps, as named tensors for a checkpoint.
    fn state(&self) -> Result<BTreeMap<String, Tensor>>;

    /// Goes on from a [`state`](Self::state). On an error nothing has changed.
    fn load_state(&mut self, state: BTreeMap<String, Tensor>) -> Result<()>;
}
