//! Whether a layer is being trained, and the seeds that it may then draw with.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::random::derive;
use crate::{Dropout, Module, impl_module};

/// The switch that [`train_mode`] and [`eval_mode`] reach. A layer that acts otherwise in training
/// holds one among its children. It starts in eval mode.
#[derive(Debug, Default)]
pub struct Mode {
    seed: Option<u64>,
    draws: AtomicU64,
}
impl_module!(Mode {});

impl Mode {
    /// Whether [`train_mode`] was the last to set it.
    pub fn is_training(&self) -> bool {
        self.seed.is_some()
    }

    /// In training, a new seed for each call, for [`Tensor::rand`](tensorjack::Tensor::rand) and its like.
    pub fn next_seed(&self) -> Option<u64> {
        Some(derive(
            self.seed?,
            self.draws.fetch_add(1, Ordering::Relaxed),
        ))
    }
}

impl Clone for Mode {
    fn clone(&self) -> Self {
        Self {
            seed: self.seed,
            draws: self.draws.load(Ordering::Relaxed).into(),
        }
    }
}

/// Turns on dropout, batch statistics and every other [`Mode`] in `model`. What they draw depends
/// only on `seed` and `step`.
///
/// Call it before each step, and a run resumed at any step draws what it would have drawn.
pub fn train_mode(model: &mut impl Module, seed: u64, step: u64) {
    set_modes(model, Some(derive(seed, step)));
}

/// Undoes [`train_mode`].
pub fn eval_mode(model: &mut impl Module) {
    set_modes(model, None);
}

fn set_modes(model: &mut impl Module, seed: Option<u64>) {
    let mut indices = 0..;
    let mut set = |mode: &mut Mode| {
        let seed = seed
            .zip(indices.next())
            .map(|(seed, index)| derive(seed, index));
        *mode = Mode {
            seed,
            draws: 0.into(),
        };
    };
    // Dropout layers are numbered first, so that other modes in a model do not change their masks.
    model
        .find_mut::<Dropout>()
        .into_iter()
        .for_each(|layer| set(layer.mode_mut()));
    model.find_mut::<Mode>().into_iter().for_each(set);
    // This brings the statistics up to date.
    model.parameters_mut();
}
