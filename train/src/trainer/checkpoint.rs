//! All that a run needs to go on, in one file, so that replacing it is one atomic step.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tensorjack::{Device, Tensor};
use tensorjack_nn::{Checkpoint, Module, Optimizer, Parameter, save_safetensors};

use super::{History, TrainerOptions, Validation};
use crate::Error;
use crate::error::ensure;

const VERSION: u64 = 1;
/// The header's note that holds [`Note`] as JSON.
const NOTE: &str = "tensorjack.train";
/// In the first release, `finetune` wrote this one instead.
const FINETUNE_NOTE: &str = "tensorjack.finetune";
const OPTIMIZER: &str = "optimizer.";
/// A tensor, since a header has no room for those of a long run.
const LOSSES: &str = "trainer.losses";

#[derive(Serialize, Deserialize)]
struct Note {
    version: u64,
    settings: BTreeMap<String, Value>,
    #[serde(default)]
    order: BTreeMap<String, Value>,
    optimizer_tensors: Option<usize>,
    #[serde(default)]
    validations: Vec<Validation>,
    best_step: Option<usize>,
    /// Only in [`FINETUNE_NOTE`].
    #[serde(default, skip_serializing)]
    losses: Vec<f32>,
}

/// What is neither the model nor the optimizer. Batches and dropout follow from the step.
pub struct Progress {
    pub history: History,
    pub notes: BTreeMap<String, String>,
    /// The caller's settings and fingerprints.
    settings: BTreeMap<String, Value>,
    /// The trainer's own.
    order: BTreeMap<String, Value>,
}

fn changes(parameter: &Parameter) -> bool {
    !parameter.is_frozen() || parameter.is_statistic()
}

/// Whether the file is the checkpoint of a run that wrote a best model.
pub fn has_a_best(path: &Path) -> bool {
    let note = |file: Checkpoint| serde_json::from_str::<Note>(file.metadata().get(NOTE)?).ok();
    Checkpoint::open(path)
        .ok()
        .and_then(note)
        .is_some_and(|note| note.best_step.is_some())
}

impl Progress {
    pub fn new(options: &TrainerOptions, loader: [(&str, Value); 4]) -> Self {
        let own = [
            ("accumulate", options.accumulate.into()),
            ("seed", options.seed.into()),
        ];
        let order = loader
            .into_iter()
            .chain(own)
            .map(|(name, value)| (name.into(), value));
        let digests = options
            .fingerprints
            .clone()
            .into_iter()
            .map(|(name, it)| (name, it.into()));
        Self {
            history: History::default(),
            notes: BTreeMap::new(),
            settings: digests.chain(options.settings.clone()).collect(),
            order: order.collect(),
        }
    }

    /// What makes this run what it is.
    pub fn identity(&self) -> Value {
        serde_json::json!([self.settings, self.order])
    }

    pub fn save(
        &self,
        path: &Path,
        model: &dyn Module,
        state: BTreeMap<String, Tensor>,
        device: &Device,
    ) -> Result<(), Error> {
        let mut tensors: Vec<_> = state
            .into_iter()
            .map(|(name, tensor)| (format!("{OPTIMIZER}{name}"), tensor))
            .collect();
        let note = Note {
            version: VERSION,
            settings: self.settings.clone(),
            order: self.order.clone(),
            optimizer_tensors: Some(tensors.len()),
            validations: self.history.validations.clone(),
            best_step: self.history.best_step,
            losses: Vec::new(),
        };
        for parameter in model.parameters().into_iter().filter(|it| changes(it)) {
            tensors.push((parameter.name().into(), parameter.tensor()?.clone()));
        }
        let losses = &self.history.losses;
        tensors.push((
            LOSSES.into(),
            Tensor::from_vec(losses.clone(), [losses.len()], device)?,
        ));
        let mut notes = self.notes.clone();
        notes.insert(
            NOTE.into(),
            serde_json::to_string(&note).map_err(Error::new)?,
        );
        Ok(save_safetensors(path, tensors, &notes)?)
    }

    /// Takes up the run in the file. On an error, the model and the optimizer are as they were.
    pub fn resume(
        &mut self,
        path: &Path,
        options: &TrainerOptions,
        model: &mut dyn Module,
        optimizer: &mut dyn Optimizer,
        device: &Device,
    ) -> Result<(), Error> {
        let file = Checkpoint::open(path)?;
        let note = self.read_note(&file, model, device)?;
        self.compare(&note, options)?;
        let (done, steps, prefix) = (note.losses.len(), options.steps, options.name_prefix);
        ensure!(
            done <= steps,
            "it is at step {done}, past {prefix}steps {steps}"
        );

        let mut parameters = model.parameters_mut();
        parameters.retain(|it| changes(it));
        let mut values = BTreeMap::new();
        for parameter in &parameters {
            let (name, held) = (parameter.name(), parameter.tensor()?);
            let saved = file.tensor(name, held.device())?;
            ensure!(
                saved.spec() == held.spec(),
                "its {name} is {saved:?}, and the model's is {held:?}"
            );
            values.insert(name.to_owned(), saved);
        }
        let mut state = BTreeMap::new();
        for name in file
            .names()
            .filter(|&name| name != LOSSES && !values.contains_key(name))
        {
            let key = name.strip_prefix(OPTIMIZER);
            let key = key.ok_or_else(|| {
                Error::new(format_args!(
                    "it has {name}, which this model does not train"
                ))
            })?;
            state.insert(key.into(), file.tensor(name, device)?);
        }
        ensure!(
            note.optimizer_tensors == Some(state.len()),
            "part of its optimizer state is missing"
        );
        optimizer.load_state(state)?;
        for parameter in parameters {
            parameter.assign(values[parameter.name()].clone())?;
        }

        self.settings.extend(note.settings);
        self.notes = file.metadata().clone();
        self.notes.remove(NOTE);
        self.history = History {
            losses: note.losses,
            validations: note.validations,
            best_step: note.best_step,
        };
        Ok(())
    }

    fn read_note(
        &self,
        file: &Checkpoint,
        model: &dyn Module,
        device: &Device,
    ) -> Result<Note, Error> {
        let own = file.metadata().get(NOTE);
        let text = own.or(file.metadata().get(FINETUNE_NOTE));
        let text = text.ok_or_else(|| Error::new("it is not a training checkpoint"))?;
        let version = &serde_json::from_str::<Value>(text).map_err(Error::new)?["version"];
        ensure!(
            *version == VERSION,
            "it has version {version}, and this release reads version {VERSION}"
        );
        let mut note: Note = serde_json::from_str(text).map_err(Error::new)?;
        if own.is_some() {
            note.losses = file.tensor(LOSSES, device)?.to_vec()?;
            return Ok(note);
        }
        // That release always ran AdamW in f32, and said neither.
        if self.settings.contains_key("dtype") {
            note.settings.entry("dtype".into()).or_insert("f32".into());
        }
        note.optimizer_tensors = Some(
            3 * model
                .parameters()
                .into_iter()
                .filter(|it| changes(it))
                .count(),
        );
        Ok(note)
    }

    fn compare(&self, saved: &Note, options: &TrainerOptions) -> Result<(), Error> {
        let prefix = options.name_prefix;
        let then = |name| saved.settings.get(name);
        let mut named = options
            .settings
            .iter()
            .map(|(name, now)| (name, then(name).unwrap_or(&Value::Null), now));
        let same = |(name, then, now): (&String, &Value, &Value)| {
            ensure!(
                then == now,
                "its run had {prefix}{name} {then}, and this one has {now}"
            );
            Ok(())
        };
        named.try_for_each(same)?;
        for (name, now) in &options.fingerprints {
            ensure!(
                then(name).is_none_or(|then| then == now),
                "its run had another {prefix}{name}"
            );
        }
        let mut own = self
            .order
            .iter()
            .filter_map(|(name, now)| Some((name, saved.order.get(name)?, now)));
        own.try_for_each(same)
    }
}
