//! Training a LoRA adapter.

mod chat;
mod checkpoint;
mod data;
mod example;
mod options;
mod record;
mod sketch;

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use checkpoint::{Progress, fingerprint};
pub use data::Dataset;
use example::{Batch, Example};
pub use options::FinetuneOptions;
use serde_json::Value;
use sketch::Sketch;
use tensorjack_nn::{AdamW, Batcher, CausalLm, Gradients, LayerNorm, Module, Optimizer, RmsNorm};
use tensorjack_nn::{eval_mode, save_lora, train_mode};

use crate::Error;
use crate::ids::window_len;
use crate::tokenizer::Tokenizer;

const DEFAULT_CONTEXT: usize = 256;

/// One step of training.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// It counts from 1.
    pub number: usize,
    /// The mean loss over the step's tokens, before the update.
    pub loss: f32,
    /// The time that it took, without that of a checkpoint.
    pub seconds: f64,
}

/// A run that trains a model's LoRA adapter, and saves it in PEFT's format beside a checkpoint.
pub struct Finetune<'a, M> {
    model: &'a mut M,
    options: FinetuneOptions,
    examples: Vec<Example>,
    optimizer: AdamW,
    progress: Progress,
    /// The step of this run's checkpoint on disk.
    saved_step: Option<usize>,
    /// Keeps other runs out of the folder.
    _lock: File,
}

impl<'a, M: CausalLm> Finetune<'a, M> {
    /// Tokenizes the data, makes the folder, and takes up its checkpoint if `options` say so.
    ///
    /// The model needs an adapter, from [`LoraConfig`](tensorjack_nn::LoraConfig) or
    /// [`load_lora`](tensorjack_nn::load_lora).
    pub fn new(
        model: &'a mut M,
        tokenizer: &Tokenizer,
        data: &Dataset,
        options: FinetuneOptions,
    ) -> Result<Self, Error> {
        options.check()?;
        crate::error::ensure!(
            model
                .parameters()
                .iter()
                .any(|it| it.name().contains("lora_")),
            "the model has no LoRA adapter to train; attach one first"
        );
        let context = window_len(options.context, DEFAULT_CONTEXT, model)?;
        let examples = data.examples(tokenizer, context)?;
        let pairs = examples
            .iter()
            .flat_map(|example| example.ids.iter().zip(&example.targets));
        let words = pairs.flat_map(|(&id, target)| [id, target.unwrap_or(u32::MAX)]);
        let mut settings = options.settings(context);
        settings.insert("data".into(), fingerprint(words));
        settings.insert("model".into(), model_fingerprint(model)?);

        let (out, checkpoint) = (&options.out, options.checkpoint());
        fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
        // Better to learn this now than at the first checkpoint.
        tempfile::tempfile_in(out).with_context(|| format!("cannot write to {}", out.display()))?;
        let lock = lock(out)?;
        // Another run may have ended there meanwhile.
        options.check()?;
        eval_mode(model);
        let progress = Progress::new(
            settings,
            Sketch::of_base(model)?,
            Sketch::of_adapter(model)?,
        );
        let mut run = Self {
            model,
            examples,
            optimizer: AdamW::new().with_weight_decay(options.weight_decay),
            options,
            progress,
            saved_step: None,
            _lock: lock,
        };
        if run.options.resume && checkpoint.exists() {
            run.resume()
                .with_context(|| format!("cannot resume from {}", checkpoint.display()))?;
        }
        Ok(run)
    }

    /// The loss of each step that the checkpoint had taken. A new run has none.
    pub fn resumed_losses(&self) -> &[f32] {
        &self.progress.losses
    }

    /// Takes the remaining steps, calling `on_step` after each, and gives the losses of the whole run.
    pub fn run(mut self, on_step: impl FnMut(Step)) -> Result<Vec<f32>, Error> {
        let result = self.train(on_step);
        eval_mode(self.model);
        result.with_context(|| match self.saved_step {
            Some(step) => {
                format!(
                    "training stopped, and {} holds step {step}",
                    self.options.out.display()
                )
            }
            None => "training stopped before its first checkpoint".into(),
        })?;
        Ok(self.progress.losses)
    }

    fn resume(&mut self) -> Result<()> {
        let (path, prefix) = (self.options.checkpoint(), self.options.name_prefix);
        self.progress
            .resume(&path, prefix, self.model, &mut self.optimizer)?;
        let (done, steps) = (self.progress.losses.len(), self.options.steps);
        ensure!(
            done <= steps,
            "it is at step {done}, past {prefix}steps {steps}"
        );
        self.saved_step = Some(done);
        Ok(())
    }

    fn train(&mut self, mut on_step: impl FnMut(Step)) -> Result<()> {
        let FinetuneOptions {
            steps,
            seed,
            save_every,
            batch_size,
            no_shuffle,
            ..
        } = self.options;
        let mut batcher = Batcher::new(
            self.examples.len(),
            batch_size,
            (!no_shuffle).then_some(seed),
        )?;
        batcher.seek(self.progress.position);
        let (first_step, schedule) = (self.progress.losses.len(), self.options.schedule());
        for step in first_step..steps {
            let start = Instant::now();
            train_mode(self.model, seed, step as u64);
            let (loss, gradients) = self.gradients(&mut batcher, step + 1)?;
            let elapsed = start.elapsed();
            // Only now is the last step's adapter known to give a finite loss.
            if step > first_step && step.is_multiple_of(save_every) {
                self.save()?;
            }
            let start = Instant::now();
            self.optimizer
                .step(self.model, &gradients, schedule.rate(step))?;
            self.model.device().synchronize()?;
            self.progress.position = batcher.position();
            self.progress.losses.push(loss);
            on_step(Step {
                number: step + 1,
                loss,
                seconds: (elapsed + start.elapsed()).as_secs_f64(),
            });
        }
        eval_mode(self.model);
        let batch = self.next_batch(&mut batcher)?;
        let loss: f32 = self.model.loss(&batch.ids, &batch.targets)?.item()?;
        self.check_finite("the loss after step", steps, loss.into())?;
        self.save()
    }

    fn next_batch(&self, batcher: &mut Batcher) -> Result<Batch> {
        let chosen: Vec<_> = batcher
            .next_batch()
            .into_iter()
            .map(|index| &self.examples[index])
            .collect();
        Batch::new(&chosen, self.model)
    }

    /// The mean loss over all tokens of a step's batches, and its clipped gradients.
    fn gradients(&mut self, batcher: &mut Batcher, step: usize) -> Result<(f32, Gradients)> {
        let batches = (0..self.options.accumulate)
            .map(|_| self.next_batch(batcher))
            .collect::<Result<Vec<_>>>()?;
        let tokens: usize = batches.iter().map(Batch::learned).sum();
        let (mut loss, mut gradients) = (0.0, Gradients::new());
        for batch in &batches {
            let share = batch.learned() as f64 / tokens as f64;
            let part = gradients.accumulate(self.model, |model| {
                model.loss(&batch.ids, &batch.targets)?.mul(share)
            })?;
            loss += part.item::<f32>()?;
        }
        self.check_finite("the loss at step", step, loss.into())?;
        let clip = self.options.clip;
        let norm = gradients.clip_norm(if clip > 0.0 { clip } else { f64::INFINITY })?;
        self.check_finite("the norm of the gradients at step", step, norm)?;
        Ok((loss, gradients))
    }

    /// The checkpoint goes first, since the adapter can be made again from it.
    fn save(&mut self) -> Result<()> {
        self.progress
            .save(&self.options.checkpoint(), self.model, &self.optimizer)?;
        self.saved_step = Some(self.progress.losses.len());
        Ok(save_lora(
            self.model,
            &self.options.out,
            &self.options.base_model,
        )?)
    }

    fn check_finite(&self, what: &str, step: usize, value: f64) -> Result<()> {
        ensure!(
            value.is_finite(),
            "{what} {step} is {value}, which is not finite; try a lower {}lr",
            self.options.name_prefix
        );
        Ok(())
    }
}

fn lock(folder: &Path) -> Result<File> {
    // Only Unix locks a folder itself, which leaves no file behind.
    let file = if cfg!(unix) {
        File::open(folder)
    } else {
        File::create(folder.join(".lock"))
    };
    let file = file.with_context(|| format!("cannot open {}", folder.display()))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => bail!("another run is using {}", folder.display()),
        Err(TryLockError::Error(error)) => {
            tracing::warn!(
                "cannot keep other runs out of {}: {error}",
                folder.display()
            );
        }
    }
    Ok(file)
}

/// The norms' weights tell models apart, are small, and are the same in every format and at every path.
fn model_fingerprint(model: &impl Module) -> Result<Value> {
    let rms = model
        .find::<RmsNorm>()
        .into_iter()
        .flat_map(Module::parameters);
    let layer = model
        .find::<LayerNorm>()
        .into_iter()
        .flat_map(Module::parameters);
    let mut weights = Vec::new();
    for parameter in rms.chain(layer) {
        weights.extend(parameter.tensor()?.to_vec::<f32>()?);
    }
    Ok(fingerprint(weights.into_iter().map(f32::to_bits)))
}
