//! The training loop.

mod checkpoint;
mod folder;
mod history;
mod options;
mod ranks;
mod report;
mod run;
mod score;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use checkpoint::Progress;
pub use history::{Event, History, Step, Validation};
pub use options::TrainerOptions;
use report::Listener;
pub use score::Score;
use tensorjack::{Device, Result};
use tensorjack_nn::{Module, Optimizer, eval_mode};

use crate::error::ensure;
use crate::{Error, Loader};

type Export<'a, M> = Box<dyn FnMut(&M, &Path) -> Result<()> + 'a>;

/// Trains a model of type `M` on batches of type `B`.
///
/// Its folder gets `checkpoint.safetensors` to resume from, the last model as `model.safetensors`,
/// the best one under `best`, and TensorBoard's files under `logs`.
#[must_use]
pub struct Trainer<'a, M, B> {
    model: &'a mut M,
    optimizer: Box<dyn Optimizer + 'a>,
    loader: Loader<B>,
    validation: Option<Loader<B>>,
    export: Option<Export<'a, M>>,
    listener: Option<Listener<'a>>,
    options: TrainerOptions,
    progress: Progress,
    /// That of the first parameter to be trained.
    device: Device,
    /// The step of this run's checkpoint on disk.
    saved_step: Option<usize>,
    /// Losses are weighed by their counts over this. It is a power of two, which changes no rounding.
    unit: Option<f64>,
    /// Keeps other runs out of the folder. Rank 0 has it.
    _lock: Option<File>,
}

impl<'a, M: Module, B: Send + 'static> Trainer<'a, M, B> {
    /// Makes the folder, and takes up its checkpoint if `options` say so.
    ///
    /// A checkpoint leaves frozen parameters out, so build them as before.
    pub fn new(
        model: &'a mut M,
        optimizer: impl Optimizer + 'a,
        loader: Loader<B>,
        options: TrainerOptions,
    ) -> Result<Self, Error> {
        options.check()?;
        let trained = model.parameters().into_iter().find(|it| !it.is_frozen());
        let trained = trained
            .ok_or_else(|| Error::new("there is nothing to train: every parameter is frozen"))?;
        let (device, lock) = (
            trained.value().device().clone(),
            (options.ranks.rank() == 0)
                .then(|| folder::claim(&options.out))
                .transpose()?,
        );
        // Another run may have ended there meanwhile.
        options.check()?;
        let (ranks, prefix) = (&options.ranks, options.name_prefix);
        let examples = loader.batch_size().saturating_mul(options.accumulate);
        if examples < ranks.size() && ranks.rank() == 0 {
            tracing::warn!(
                "{} ranks share each step's examples, and it has {examples}, so some are idle; raise {prefix}batch-size",
                ranks.size()
            );
        }
        let (mut optimizer, for_state): (Box<dyn Optimizer>, _) = match options.shard_optimizer {
            true => (
                Box::new(ranks::Sharded::new(optimizer, ranks, model, &device)),
                ranks::host(),
            ),
            false => (Box::new(optimizer), device.clone()),
        };
        let mut saved_step = None;
        let mut progress = Progress::new(&options, loader.settings());
        let path = options.out.join(folder::CHECKPOINT);
        if options.resume && path.exists() {
            let resumed = progress.resume(&path, &options, model, &mut *optimizer, &for_state);
            resumed.map_err(|error| {
                error.within(format_args!("cannot resume from {}", path.display()))
            })?;
            saved_step = Some(progress.history.losses.len());
        }
        // Ranks on other hosts may have other files.
        ranks.agree(&format!(
            "step {} of {}",
            progress.history.losses.len(),
            progress.identity()
        ))?;
        ranks::broadcast(ranks, model, |it| (!it.is_frozen()).then_some(0))?;
        Ok(Self {
            unit: None,
            model,
            optimizer,
            loader,
            validation: None,
            export: None,
            listener: None,
            options,
            progress,
            device,
            saved_step,
            _lock: lock,
        })
    }

    /// Scores the model on the first epoch of `loader` from time to time, in eval mode.
    pub fn with_validation(self, loader: Loader<B>) -> Self {
        Self {
            validation: Some(loader),
            ..self
        }
    }

    /// Writes the last and the best model into the folder that it is given, in place of `model.safetensors`.
    pub fn with_export(self, export: impl FnMut(&M, &Path) -> Result<()> + 'a) -> Self {
        Self {
            export: Some(Box::new(export)),
            ..self
        }
    }

    /// Hears of each step and each validation.
    pub fn with_listener(self, listener: impl FnMut(Event<'_>) + 'a) -> Self {
        Self {
            listener: Some(Box::new(listener)),
            ..self
        }
    }

    /// The model, with the checkpoint's values if the run was resumed.
    pub fn model(&self) -> &M {
        self.model
    }

    /// What the checkpoint had measured. A new run has nothing.
    pub fn history(&self) -> &History {
        &self.progress.history
    }

    /// Text of your own that each checkpoint keeps. A resumed run starts with the checkpoint's.
    pub fn notes_mut(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.progress.notes
    }

    /// Takes the remaining steps, and leaves the last model in eval mode.
    ///
    /// A model is saved only after it has given a finite loss. When a loss or a gradient is not
    /// finite, this fails and the last good checkpoint stays; the model in memory is then spoilt.
    pub fn fit(mut self, score: impl Fn(&M, &B) -> Result<Score>) -> Result<History, Error> {
        let options = &self.options;
        ensure!(
            self.validation.is_some() || (options.patience.is_none() && options.plateau.is_none()),
            "{}patience and a plateau need validation data",
            options.name_prefix
        );
        if self.export.is_none() {
            folder::check_is_ours(options, folder::MODEL)?;
        }
        if self.validation.is_some() {
            folder::check_is_ours(options, folder::BEST)?;
        }
        let result = self.run(&score);
        eval_mode(self.model);
        result.map_err(|error| match self.saved_step {
            Some(step) => error.within(format_args!(
                "training stopped, and {} holds step {step}",
                self.options.out.display()
            )),
            None => error.within("training stopped before its first checkpoint"),
        })?;
        Ok(self.progress.history)
    }
}
