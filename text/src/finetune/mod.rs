//! Training a LoRA adapter, or every weight.

mod chat;
mod data;
mod example;
mod identity;
mod options;
mod record;
mod sketch;

use anyhow::Context;
pub use data::Dataset;
use example::{Batch, Example};
use identity::Start;
pub use options::FinetuneOptions;
use tensorjack_nn::{AdamW, CausalLm, eval_mode, save_lora};
use tensorjack_train::{Event, History, Loader, Remainder, Trainer};

use crate::error::{Result, ensure};
use crate::ids::{check_ids, window_len};
use crate::tokenizer::Tokenizer;

const DEFAULT_CONTEXT: usize = 256;

/// A run that trains a model's LoRA adapter and saves it in PEFT's format, or trains the whole model.
///
/// Its folder is laid out as a [`Trainer`]'s.
pub struct Finetune<'a, M> {
    trainer: Trainer<'a, M, Batch>,
}

impl<'a, M: CausalLm> Finetune<'a, M> {
    /// Tokenizes the data, makes the folder, and takes up its checkpoint if `options` say so.
    ///
    /// Unless the run is [`full`](FinetuneOptions::full), the model needs an adapter, from
    /// [`LoraConfig`](tensorjack_nn::LoraConfig) or [`load_lora`](tensorjack_nn::load_lora).
    pub fn new(
        model: &'a mut M,
        tokenizer: &Tokenizer,
        data: &Dataset,
        options: FinetuneOptions,
    ) -> Result<Self> {
        options.check()?;
        check_model(model, &options)?;
        let context = window_len(options.context, DEFAULT_CONTEXT, model)?;
        let mut settings = options.for_trainer(context);
        settings
            .fingerprints
            .insert("model".into(), identity::of_model(model)?);
        let mut load = |name: &str, data: &Dataset| -> Result<_> {
            let examples: Vec<Example> = data.examples(tokenizer, context)?;
            examples
                .iter()
                .try_for_each(|example| check_ids(&example.ids, model))?;
            settings
                .fingerprints
                .insert(name.into(), identity::of_examples(&examples));
            let device = model.device().clone();
            let collate = move |examples: Vec<_>, _| Batch::new(&examples, &device);
            Ok(Loader::new(examples, options.batch_size, collate)?.with_threads(0))
        };
        let mut loader = load("data", data)?.with_remainder(Remainder::Carry);
        if !options.no_shuffle {
            loader = loader.with_shuffle(options.seed);
        }
        let validation = options
            .eval_data
            .as_ref()
            .map(|data| load("eval-data", data))
            .transpose()?;

        eval_mode(model);
        let mut start = Start::of(model)?;
        let optimizer = AdamW::new().with_weight_decay(options.weight_decay);
        let mut trainer = Trainer::new(model, optimizer, loader, settings)?;
        if !trainer.history().losses.is_empty() {
            let note = trainer.notes_mut().remove(identity::NOTE);
            let resumed = start.resume(note.as_ref(), trainer.model(), &options);
            start = resumed.with_context(|| {
                format!("cannot resume from {}", options.checkpoint().display())
            })?;
        }
        let note = serde_json::to_string(&start).map_err(anyhow::Error::new)?;
        trainer.notes_mut().insert(identity::NOTE.into(), note);
        if let Some(validation) = validation {
            trainer = trainer.with_validation(validation);
        }
        let trainer = match options.source {
            _ if !options.full => trainer
                .with_export(move |model, folder| save_lora(model, folder, &options.base_model)),
            Some(source) => {
                trainer.with_export(move |model, folder| source.save_trained(model, folder))
            }
            None => trainer,
        };
        Ok(Self { trainer })
    }

    /// What the checkpoint had measured. A new run has nothing.
    pub fn history(&self) -> &History {
        self.trainer.history()
    }

    /// Takes the remaining steps, telling `listener` of each and of each validation.
    pub fn run(self, listener: impl FnMut(Event<'_>)) -> Result<History> {
        Ok(self
            .trainer
            .with_listener(listener)
            .fit(|model, batch| batch.score(model))?)
    }
}

fn check_model(model: &impl CausalLm, options: &FinetuneOptions) -> Result<()> {
    let (parameters, prefix) = (model.parameters(), options.name_prefix);
    let has_adapter = parameters.iter().any(|it| it.name().contains("lora_"));
    if !options.full {
        ensure!(
            has_adapter,
            "the model has no LoRA adapter to train; attach one first"
        );
        return Ok(());
    }
    ensure!(
        !has_adapter,
        "{prefix}full trains the model's own weights, and this one has a LoRA adapter"
    );
    for parameter in parameters {
        parameter
            .tensor()
            .with_context(|| format!("{prefix}full trains every weight"))?;
    }
    Ok(())
}
