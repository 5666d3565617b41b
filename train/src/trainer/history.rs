//! What a run has measured.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::score::LOSS;

/// One step of training.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// It counts from 1.
    pub number: usize,
    /// The mean over the step's batches, before the update.
    pub loss: f32,
    /// Those of the step's [`Score`](crate::Score)s.
    pub metrics: BTreeMap<String, f64>,
    /// The learning rate.
    pub rate: f64,
    /// The norm of the gradients, before clipping.
    pub gradient_norm: f32,
    /// The mean time of the steps that were read together, without checkpoints and validation.
    pub seconds: f64,
}

/// One pass over the validation data.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Validation {
    /// The steps taken before it. The first is at 0.
    pub step: usize,
    /// The mean over all its batches.
    pub loss: f32,
    /// Those of its [`Score`](crate::Score)s.
    pub metrics: BTreeMap<String, f64>,
}

impl Validation {
    pub(super) fn get(&self, name: &str) -> Option<f64> {
        match name {
            LOSS => Some(self.loss.into()),
            _ => self.metrics.get(name).copied(),
        }
    }
}

/// What a [`Trainer`](crate::Trainer) tells its listener.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A step's numbers have been read.
    Step(&'a Step),
    /// The model has been validated.
    Validation(&'a Validation),
}

/// A run from its first step, across any resumptions.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct History {
    /// One for each step.
    pub losses: Vec<f32>,
    /// In order.
    pub validations: Vec<Validation>,
    /// The step of the model in the folder `best`.
    pub best_step: Option<usize>,
}

impl History {
    /// The validations of a model that has been trained.
    pub(super) fn trials(&self) -> impl Iterator<Item = &Validation> {
        self.validations.iter().filter(|it| it.step > 0)
    }

    pub(super) fn trials_since_best(&self) -> usize {
        self.trials()
            .filter(|it| Some(it.step) > self.best_step)
            .count()
    }
}
