//! The settings of a run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value, json};
use tensorjack_collective::Communicator;
use tensorjack_nn::Schedule;
use tensorjack_train::TrainerOptions;

use super::Dataset;
use crate::ModelFiles;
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
    /// Whether to train the model's own weights, and not an adapter. Lower the learning rate for it.
    pub full: bool,
    /// Where the model came from, so that a full run saves its config and tokenizer with it; nowhere.
    pub source: Option<ModelFiles>,
    /// What to validate on. The folder `best` then has what gave the lowest loss; nothing.
    pub eval_data: Option<Dataset>,
    /// Steps between validations; those between checkpoints.
    pub eval_every: Option<usize>,
    /// Stops after this many validations in a row that do not beat the best; never.
    pub patience: Option<usize>,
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
    /// Those that share each batch: see [`TrainerOptions::ranks`]; one alone.
    pub ranks: Communicator,
    /// Whether each parameter's optimizer state is on only one of the ranks.
    pub shard_optimizer: bool,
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
            full: false,
            source: None,
            eval_data: None,
            eval_every: None,
            patience: None,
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
            ranks: Communicator::default(),
            shard_optimizer: false,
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
            ("context", self.context.unwrap_or(1), u32::MAX as usize),
            ("batch-size", self.batch_size, MAX_BATCH),
            (
                "eval-every",
                self.eval_every.unwrap_or(1),
                u32::MAX as usize,
            ),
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
        self.for_trainer(0).check()?;
        let (out, is_ours) = (
            self.out.display(),
            self.overwrite || self.checkpoint().exists(),
        );
        let (what, files): (_, &[_]) = match self.full {
            true => (
                "a model",
                &["config.json", "model.safetensors", "model.gguf"],
            ),
            false => ("an adapter", &["adapter_model.safetensors"]),
        };
        if let Some(source) = self.source.as_ref().filter(|_| self.full) {
            ensure!(
                !source.is_saved_over_in(&self.out),
                "{out} holds the model to be trained; pass another {prefix}out"
            );
        }
        ensure!(
            is_ours || !files.iter().any(|file| self.out.join(file).exists()),
            "{out} holds {what} and no checkpoint; pass {prefix}overwrite to replace it"
        );
        Ok(())
    }

    pub(super) fn checkpoint(&self) -> PathBuf {
        self.out.join("checkpoint.safetensors")
    }

    pub(super) fn for_trainer(&self, context: usize) -> TrainerOptions {
        let mut schedule = Schedule::new(self.lr).with_warmup(self.warmup);
        if self.cosine {
            schedule = schedule.with_cosine_decay(self.steps);
        }
        let mut options = TrainerOptions::new(&self.out, self.steps, schedule);
        options.accumulate = self.accumulate;
        options.clip = (self.clip > 0.0).then_some(self.clip);
        // No token may choose an expert.
        options.allow_unused = self.full;
        options.seed = self.seed;
        // A step is long, so a wait after each costs nothing.
        options.log_every = 1;
        options.save_every = self.save_every;
        options.validate_every = self.eval_every.or(Some(self.save_every));
        options.patience = self.patience;
        options.resume = self.resume;
        options.overwrite = self.overwrite;
        options.progress = false;
        options.ranks = self.ranks.clone();
        options.shard_optimizer = self.shard_optimizer;
        options.settings = self.settings(context);
        options.name_prefix = self.name_prefix;
        options
    }

    /// What a resumed run must repeat. Without `cosine` it may go on for more steps.
    fn settings(&self, context: usize) -> BTreeMap<String, Value> {
        let own = [
            ("full", json!(self.full.then_some(true))),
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
