//! The settings of a run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value, json};
use tensorjack_nn::Schedule;

use super::checkpoint;
use crate::error::{Result, ensure};

const MAX_BATCH: usize = 1 << 12;

/// The settings of a [`Finetune`](crate::Finetune). Start from [`new`](Self::new), and set fields.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FinetuneOptions {
    /// The folder for the adapter and the checkpoint.
    pub out: PathBuf,
    /// What the adapter's config names as its base model.
    pub base_model: String,
    /// Optimizer steps in the whole run; 100.
    pub steps: usize,
    /// The learning rate of AdamW; 5e-4.
    pub lr: f64,
    /// Steps over which the learning rate rises from zero; none.
    pub warmup: usize,
    /// Whether the learning rate falls along a cosine, to zero at the last step.
    pub cosine: bool,
    /// AdamW's weight decay; none.
    pub weight_decay: f64,
    /// The largest norm of a step's gradients, or 0 for no limit; 1.
    pub clip: f64,
    /// The most tokens in an example; 256, or the model's context if that is less.
    pub context: Option<usize>,
    /// Examples in a batch, up to 4,096; 1.
    pub batch_size: usize,
    /// Batches in a step, up to 4,096, which take no more memory than one; 1.
    pub accumulate: usize,
    /// Seeds the order of examples, and dropout; 0.
    pub seed: u64,
    /// Whether to take the examples in the file's order.
    pub no_shuffle: bool,
    /// Steps between checkpoints; 10.
    pub save_every: usize,
    /// Whether to go on from the checkpoint in the folder, if it has one.
    pub resume: bool,
    /// Whether to replace an adapter or a checkpoint that is in the folder.
    pub overwrite: bool,
    /// Whatever else a resumed run must repeat, by name, such as the adapter's alpha.
    pub other_settings: BTreeMap<String, Value>,
    /// What messages put before a setting's name: `--` for a program whose flags have these names.
    pub name_prefix: &'static str,
}

impl FinetuneOptions {
    /// The defaults that each field gives, for a run that writes to the folder `out`.
    pub fn new(out: impl Into<PathBuf>) -> Self {
        Self {
            out: out.into(),
            base_model: String::new(),
            steps: 100,
            lr: 5e-4,
            warmup: 0,
            cosine: false,
            weight_decay: 0.0,
            clip: 1.0,
            context: None,
            batch_size: 1,
            accumulate: 1,
            seed: 0,
            no_shuffle: false,
            save_every: 10,
            resume: false,
            overwrite: false,
            other_settings: BTreeMap::new(),
            name_prefix: "",
        }
    }

    /// Refuses a setting out of range, and a folder with earlier work that would be lost.
    ///
    /// A run checks this too. Call it first to learn it before a model is downloaded.
    pub fn check(&self) -> Result<()> {
        let prefix = self.name_prefix;
        for (name, count, most) in [
            ("steps", self.steps, u32::MAX as usize),
            ("context", self.context.unwrap_or(1), u32::MAX as usize),
            ("batch-size", self.batch_size, MAX_BATCH),
            ("accumulate", self.accumulate, MAX_BATCH),
            ("save-every", self.save_every, u32::MAX as usize),
        ] {
            ensure!(
                (1..=most).contains(&count),
                "{prefix}{name} is {count}; expected 1 to {most}"
            );
        }
        for (name, amount) in [
            ("lr", self.lr),
            ("weight-decay", self.weight_decay),
            ("clip", self.clip),
        ] {
            ensure!(
                amount.is_finite() && amount >= 0.0,
                "{prefix}{name} is {amount}; expected a number that is not negative"
            );
        }
        ensure!(
            !(self.resume && self.overwrite),
            "{prefix}resume and {prefix}overwrite exclude each other"
        );
        let out = self.out.display();
        if self.checkpoint().exists() {
            ensure!(
                self.resume || self.overwrite,
                "{out} holds an earlier run; pass {prefix}resume to go on with it, or {prefix}overwrite to replace it"
            );
        } else {
            ensure!(
                self.overwrite || !self.out.join("adapter_model.safetensors").exists(),
                "{out} holds an adapter and no checkpoint; pass {prefix}overwrite to replace it"
            );
        }
        Ok(())
    }

    pub(super) fn checkpoint(&self) -> PathBuf {
        self.out.join(checkpoint::FILE)
    }

    pub(super) fn schedule(&self) -> Schedule {
        let schedule = Schedule::new(self.lr).with_warmup(self.warmup);
        if self.cosine {
            schedule.with_cosine_decay(self.steps)
        } else {
            schedule
        }
    }

    /// What a resumed run must repeat. Without `cosine` it may go on for more steps.
    pub(super) fn settings(&self, context: usize) -> BTreeMap<String, Value> {
        let own = [
            ("lr", json!(self.lr)),
            ("warmup", json!(self.warmup)),
            ("cosine", json!(self.cosine)),
            ("steps", json!(self.cosine.then_some(self.steps))),
            ("weight-decay", json!(self.weight_decay)),
            ("clip", json!(self.clip)),
            ("context", json!(context)),
            ("batch-size", json!(self.batch_size)),
            ("accumulate", json!(self.accumulate)),
            ("seed", json!(self.seed)),
            ("no-shuffle", json!(self.no_shuffle)),
        ];
        let own = own.into_iter().map(|(name, value)| (name.into(), value));
        self.other_settings.clone().into_iter().chain(own).collect()
    }
}
