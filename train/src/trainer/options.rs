//! The settings of a run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;
use tensorjack_collective::Communicator;
use tensorjack_nn::{Plateau, Schedule};

use super::folder;
use super::score::LOSS;
use crate::Error;
use crate::error::ensure;

/// The settings of a [`Trainer`](crate::Trainer). Start from [`new`](Self::new), and set fields.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TrainerOptions {
    /// The folder for the checkpoint, the models and the logs.
    pub out: PathBuf,
    /// Optimizer steps in the whole run. A resumed run may have more.
    pub steps: usize,
    /// The learning rate of each step.
    pub schedule: Schedule,
    /// Follows the validations, and its rate multiplies the schedule's, so start it at 1; none.
    pub plateau: Option<Plateau>,
    /// Batches in a step, up to 4,096, which take no more memory than one; 1.
    pub accumulate: usize,
    /// The largest norm of a step's gradients; no limit.
    pub clip: Option<f64>,
    /// Whether a step may skip a parameter, as a mixture of experts does; no.
    pub allow_unused: bool,
    /// Seeds dropout; 0.
    pub seed: u64,
    /// Steps between waits for the device, to read their losses and metrics; 10.
    pub log_every: usize,
    /// Steps between checkpoints; 100. Each validation and the last step make one too.
    pub save_every: usize,
    /// Steps between validations; an epoch's. One also comes before the first step, and after the last.
    pub validate_every: Option<usize>,
    /// The metric that picks the best model; `loss`.
    pub monitor: String,
    /// Whether a higher value of it is better; no.
    pub maximize: bool,
    /// Stops after this many validations in a row that do not beat the best; never.
    #[doc(alias = "early_stopping")]
    pub patience: Option<usize>,
    /// Whether to go on from the checkpoint in the folder, if it has one; no.
    pub resume: bool,
    /// Whether to replace an earlier run in the folder; no.
    pub overwrite: bool,
    /// Whether to show a bar on a terminal, with the cargo feature `progress`; yes.
    pub progress: bool,
    /// Those that share each batch's examples and sum their gradients; one alone. Each needs the same
    /// model, data and options, and only rank 0 writes. A run may resume on another number of ranks.
    #[doc(alias = "data_parallel")]
    pub ranks: Communicator,
    /// Whether each parameter's optimizer state is on only one of the ranks; no.
    #[doc(alias = "ZeRO")]
    pub shard_optimizer: bool,
    /// What a resumed run must repeat, by name, beyond the order of batches and the seed.
    pub settings: BTreeMap<String, Value>,
    /// The same for digests of inputs, which messages do not quote. A resumed run may add one.
    pub fingerprints: BTreeMap<String, String>,
    /// What messages put before a setting's name: `--` for a program whose flags have these names.
    pub name_prefix: &'static str,
}

impl TrainerOptions {
    /// The defaults that each field gives.
    pub fn new(out: impl Into<PathBuf>, steps: usize, schedule: Schedule) -> Self {
        Self {
            out: out.into(),
            steps,
            schedule,
            plateau: None,
            accumulate: 1,
            clip: None,
            allow_unused: false,
            seed: 0,
            log_every: 10,
            save_every: 100,
            validate_every: None,
            monitor: LOSS.into(),
            maximize: false,
            patience: None,
            resume: false,
            overwrite: false,
            progress: true,
            ranks: Communicator::default(),
            shard_optimizer: false,
            settings: BTreeMap::new(),
            fingerprints: BTreeMap::new(),
            name_prefix: "",
        }
    }

    /// Refuses a setting out of range, and a folder with earlier work that would be lost.
    ///
    /// A trainer checks this too. Call it first to learn it before the data is read.
    pub fn check(&self) -> Result<(), Error> {
        let (prefix, many) = (self.name_prefix, u32::MAX as usize);
        for (name, count, most) in [
            ("steps", self.steps, many),
            ("accumulate", self.accumulate, 1 << 12),
            ("log-every", self.log_every, many),
            ("save-every", self.save_every, many),
            ("validate-every", self.validate_every.unwrap_or(1), many),
            ("patience", self.patience.unwrap_or(1), many),
        ] {
            ensure!(
                (1..=most).contains(&count),
                "{prefix}{name} is {count}; expected 1 to {most}"
            );
        }
        let clip = self.clip.unwrap_or(1.0);
        ensure!(
            clip > 0.0,
            "{prefix}clip is {clip}; expected a number above 0"
        );
        ensure!(
            !(self.resume && self.overwrite),
            "{prefix}resume and {prefix}overwrite exclude each other"
        );
        folder::check_is_free(self)
    }

    /// Lower is better.
    pub(super) fn cost(&self, validation: &crate::Validation) -> Option<f64> {
        let value = validation.get(&self.monitor)?;
        Some(if self.maximize { -value } else { value })
    }
}
