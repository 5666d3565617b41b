//! `tensorjack finetune`.

mod args;
#[path = "../../../../text/src/finetune/checkpoint.rs"]
mod checkpoint;
#[path = "../../../../text/src/finetune/data.rs"]
mod data;
#[path = "../../../../text/src/finetune/example.rs"]
mod example;
#[path = "../../../../text/src/finetune/record.rs"]
mod record;

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tensorjack::op::Activations;
use tensorjack_nn::{AdamW, Batcher, Gradients, Llama, Module, Optimizer, RmsNorm};
use tensorjack_nn::{eval_mode, load_lora, save_lora, train_mode};

use crate::{Outcome, output};
pub use args::Args;
use checkpoint::{Progress, fingerprint};
use data::Data;
use example::{Batch, Example};

const DEFAULT_CONTEXT: usize = 256;

pub fn run(args: Args) -> Result<Outcome> {
    let data = Data::read(&args.data)?;
    let resumes = check_folder(&args)?;
    let mut run = Run::new(&args, data)?;
    fs::create_dir_all(&args.out)
        .with_context(|| format!("cannot create {}", args.out.display()))?;
    // Better to learn this now than at the first checkpoint.
    tempfile::tempfile_in(&args.out)
        .with_context(|| format!("cannot write to {}", args.out.display()))?;
    if resumes {
        let path = args.out.join(checkpoint::FILE);
        run.resume()
            .with_context(|| format!("cannot resume from {}", path.display()))?;
    }
    let step_seconds = run.train().map_err(|error| match run.saved_step {
        Some(step) => error.context(format!(
            "training stopped, and {} holds step {step}",
            args.out.display()
        )),
        None => error.context("training stopped before its first checkpoint"),
    })?;

    let (losses, out) = (&run.progress.losses, args.out.display());
    if args.json {
        let backend = run.model.device().to_string();
        output::json(
            &json!({"losses": losses, "step_seconds": step_seconds, "adapter": out.to_string(), "backend": backend}),
        )?;
    } else if let (Some(first), Some(last)) = (losses.first(), losses.last()) {
        output::line(format_args!(
            "loss {first:.4} at step 1 and {last:.4} at step {}; the adapter is in {out}",
            losses.len()
        ))?;
    }
    Ok(Outcome::Success)
}

/// Whether there is a run to take up. Earlier work is replaced only when that is asked for.
fn check_folder(args: &Args) -> Result<bool> {
    let (has, out) = (|file| args.out.join(file).exists(), args.out.display());
    match (has(checkpoint::FILE), has("adapter_model.safetensors")) {
        _ if args.overwrite => {}
        (true, _) if args.resume => return Ok(true),
        (true, _) => bail!(
            "{out} holds an earlier run; pass --resume to go on with it, or --overwrite to replace it"
        ),
        (false, true) => {
            bail!("{out} holds an adapter and no checkpoint; pass --overwrite to replace it")
        }
        (false, false) if args.resume => output::note(format_args!(
            "{out} has no checkpoint, so the run starts at step 1"
        )),
        (false, false) => {}
    }
    Ok(false)
}

struct Run<'a> {
    args: &'a Args,
    model: Llama,
    examples: Vec<Example>,
    optimizer: AdamW,
    progress: Progress,
    /// The step of this run's checkpoint on disk.
    saved_step: Option<usize>,
}

impl<'a> Run<'a> {
    fn new(args: &'a Args, data: Data) -> Result<Self> {
        let device = args.backend.open()?;
        let files = args.model.fetch()?;
        let tokenizer = files.tokenizer()?;
        let mut model = args.model.load(&files, Activations::Exact, &device)?;
        let longest = model.config().context_length();
        let context = args.context.unwrap_or(DEFAULT_CONTEXT.min(longest));
        ensure!(
            context <= longest,
            "a --context of {context} is more than the model's context of {longest}"
        );
        let examples = data.examples(&args.data, &tokenizer, context)?;
        match &args.adapter {
            Some(folder) => load_lora(&mut model, folder)?,
            None => args.lora().attach(&mut model, args.seed)?,
        }

        let mut settings = args.settings(context);
        let pairs = examples
            .iter()
            .flat_map(|example| example.ids.iter().zip(&example.targets));
        settings.insert(
            "data".into(),
            fingerprint(pairs.flat_map(|(&id, target)| [id, target.unwrap_or(u32::MAX)])),
        );
        settings.insert("model".into(), model_fingerprint(&model)?);
        let optimizer = AdamW::new().with_weight_decay(args.weight_decay);
        Ok(Self {
            args,
            model,
            examples,
            optimizer,
            progress: Progress::new(settings),
            saved_step: None,
        })
    }

    fn resume(&mut self) -> Result<()> {
        self.progress.resume(
            &self.args.out.join(checkpoint::FILE),
            &mut self.model,
            &mut self.optimizer,
        )?;
        let (done, steps) = (self.progress.losses.len(), self.args.steps);
        ensure!(done <= steps, "it is at step {done}, past --steps {steps}");
        output::note(format_args!("resuming after step {done}"));
        self.saved_step = Some(done);
        Ok(())
    }

    /// Takes the remaining steps, and gives the time of each, without that of its checkpoint.
    fn train(&mut self) -> Result<Vec<f64>> {
        let args = self.args;
        let mut batcher = Batcher::new(
            self.examples.len(),
            args.batch_size,
            (!args.no_shuffle).then_some(args.seed),
        )?;
        batcher.seek(self.progress.position);
        let first_step = self.progress.losses.len();
        let bar = output::progress(args.steps as u64, "{wide_bar} step {pos}/{len} {eta} {msg}")
            .with_position(first_step as u64);
        let mut step_seconds = Vec::new();
        for step in first_step..args.steps {
            let start = Instant::now();
            train_mode(&mut self.model, args.seed, step as u64);
            let (loss, gradients) = self.gradients(&mut batcher, step + 1)?;
            let mut elapsed = start.elapsed();
            // Only now is the last step's adapter known to give a finite loss.
            if step > first_step && step.is_multiple_of(args.save_every) {
                self.save()?;
            }
            let start = Instant::now();
            self.optimizer
                .step(&mut self.model, &gradients, args.schedule().rate(step))?;
            self.model.device().synchronize()?;
            elapsed += start.elapsed();
            step_seconds.push(elapsed.as_secs_f64());
            self.progress.position = batcher.position();
            self.progress.losses.push(loss);

            bar.set_message(format!("loss {loss:.4}"));
            bar.inc(1);
            if bar.is_hidden() {
                output::note(format_args!(
                    "step {}/{} loss {loss:.4}",
                    step + 1,
                    args.steps
                ));
            }
        }
        eval_mode(&mut self.model);
        let batch = self.next_batch(&mut batcher)?;
        let loss: f32 = self.model.loss(&batch.ids, &batch.targets)?.item()?;
        check_finite("the loss after step", args.steps, loss.into())?;
        self.save()?;
        Ok(step_seconds)
    }

    fn next_batch(&self, batcher: &mut Batcher) -> Result<Batch> {
        let chosen: Vec<_> = batcher
            .next_batch()
            .into_iter()
            .map(|index| &self.examples[index])
            .collect();
        Batch::new(&chosen, &self.model)
    }

    /// The mean loss over all tokens of a step's batches, and its clipped gradients.
    fn gradients(&mut self, batcher: &mut Batcher, step: usize) -> Result<(f32, Gradients)> {
        let batches = (0..self.args.accumulate)
            .map(|_| self.next_batch(batcher))
            .collect::<Result<Vec<_>>>()?;
        let tokens: usize = batches.iter().map(Batch::learned).sum();
        let (mut loss, mut gradients) = (0.0, Gradients::new());
        for batch in &batches {
            let share = batch.learned() as f64 / tokens as f64;
            let part = gradients.accumulate(&mut self.model, |model| {
                model.loss(&batch.ids, &batch.targets)?.mul(share)
            })?;
            loss += part.item::<f32>()?;
        }
        check_finite("the loss at step", step, loss.into())?;
        let norm = gradients.clip_norm(if self.args.clip > 0.0 {
            self.args.clip
        } else {
            f64::INFINITY
        })?;
        check_finite("the norm of the gradients at step", step, norm)?;
        Ok((loss, gradients))
    }

    /// The checkpoint goes first, since the adapter can be made again from it.
    fn save(&mut self) -> Result<()> {
        let Args { out, model, .. } = self.args;
        self.progress
            .save(&out.join(checkpoint::FILE), &self.model, &self.optimizer)?;
        self.saved_step = Some(self.progress.losses.len());
        Ok(save_lora(&self.model, out, &model.model.to_string_lossy())?)
    }
}

fn check_finite(what: &str, step: usize, value: f64) -> Result<()> {
    ensure!(
        value.is_finite(),
        "{what} {step} is {value}, which is not finite; try a lower --lr"
    );
    Ok(())
}

/// The norms' weights tell models apart, are small, and are the same in every format and at every path.
fn model_fingerprint(model: &Llama) -> Result<Value> {
    let mut weights = Vec::new();
    for parameter in model
        .find::<RmsNorm>()
        .into_iter()
        .flat_map(Module::parameters)
    {
        weights.extend(parameter.tensor()?.to_vec::<f32>()?);
    }
    Ok(fingerprint(weights.into_iter().map(f32::to_bits)))
}
