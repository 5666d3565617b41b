//! All that a run needs to go on, in one file, so that replacing it is one atomic step.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tensorjack_nn::{CausalLm, Checkpoint, Optimizer, save_safetensors};

use super::sketch::Sketch;

pub const FILE: &str = "checkpoint.safetensors";

const VERSION: u64 = 1;
/// The header's note that holds [`Progress`] as JSON.
const NOTE: &str = "tensorjack.finetune";
const OPTIMIZER: &str = "optimizer.";

/// What is not a tensor. Shuffling and dropout follow from the seed, the position and the step.
#[derive(Serialize, Deserialize)]
pub struct Progress {
    version: u64,
    /// Whatever changes the result, by name.
    settings: BTreeMap<String, Value>,
    /// Of the frozen matrices, and of the adapter before training. The first release has neither.
    base: Option<Sketch>,
    start: Option<Sketch>,
    /// How many examples have been used.
    pub position: u64,
    /// One for each step taken.
    pub losses: Vec<f32>,
}

impl Progress {
    pub fn new(settings: BTreeMap<String, Value>, base: Sketch, start: Sketch) -> Self {
        Self {
            version: VERSION,
            settings,
            base: Some(base),
            start: Some(start),
            position: 0,
            losses: Vec::new(),
        }
    }

    pub fn save(
        &self,
        path: &Path,
        model: &dyn CausalLm,
        optimizer: &impl Optimizer,
    ) -> Result<()> {
        let mut tensors: Vec<_> = optimizer
            .state()?
            .into_iter()
            .map(|(name, tensor)| (format!("{OPTIMIZER}{name}"), tensor))
            .collect();
        for parameter in model
            .parameters()
            .into_iter()
            .filter(|parameter| !parameter.is_frozen())
        {
            tensors.push((parameter.name().into(), parameter.tensor()?.clone()));
        }
        Ok(save_safetensors(
            path,
            tensors,
            &BTreeMap::from([(NOTE.into(), serde_json::to_string(self)?)]),
        )?)
    }

    /// Takes up the run in the file, which must have had the same settings. Errors put `prefix`
    /// before their names.
    pub fn resume<M: CausalLm>(
        &mut self,
        path: &Path,
        prefix: &str,
        model: &mut M,
        optimizer: &mut impl Optimizer,
    ) -> Result<()> {
        let checkpoint = Checkpoint::open(path)?;
        let note = checkpoint
            .metadata()
            .get(NOTE)
            .context("it is not a checkpoint of `finetune`")?;
        let version = &serde_json::from_str::<Value>(note)?["version"];
        ensure!(
            *version == VERSION,
            "it has version {version}, and this release reads version {VERSION}"
        );
        let mut saved: Self = serde_json::from_str(note)?;
        if self.settings.contains_key("dtype") {
            // The first release always computed in f32, and did not say so.
            saved.settings.entry("dtype".into()).or_insert("f32".into());
        }
        for (name, now) in &self.settings {
            match saved.settings.get(name).unwrap_or(&Value::Null) {
                then if then == now => {}
                _ if name == "data" || name == "model" => {
                    bail!("its run had another {prefix}{name}")
                }
                then => bail!("its run had {prefix}{name} {then}, and this one has {now}"),
            }
        }

        let differ = |then: &Option<Sketch>, now: &Option<Sketch>| {
            then.as_ref()
                .zip(now.as_ref())
                .is_some_and(|(then, now)| !then.is_near(now))
        };
        ensure!(
            !differ(&saved.base, &self.base),
            "its run had another {prefix}model"
        );

        let (device, mut state) = (model.device().clone(), BTreeMap::new());
        for parameter in model
            .parameters_mut()
            .into_iter()
            .filter(|parameter| !parameter.is_frozen())
        {
            let name = parameter.name();
            let has_state = checkpoint
                .shape(&format!("{OPTIMIZER}{name}.step"))
                .is_some();
            ensure!(has_state, "it has no optimizer state for {name}");
            parameter.assign(checkpoint.tensor(name, &device)?)?;
        }
        // A run that saves over the adapter that it began with finds its own there.
        ensure!(
            !differ(&saved.start, &self.start)
                || !differ(&Some(Sketch::of_adapter(model)?), &self.start),
            "its run had another {prefix}adapter"
        );
        for name in checkpoint.names() {
            if let Some(key) = name.strip_prefix(OPTIMIZER) {
                state.insert(key.into(), checkpoint.tensor(name, &device)?);
            }
        }
        optimizer.load_state(state)?;
        *self = saved;
        Ok(())
    }
}

/// FNV-1a, to notice that an input has changed. The standard hasher may differ between releases.
pub fn fingerprint(words: impl IntoIterator<Item = u32>) -> Value {
    let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = words
        .into_iter()
        .flat_map(u32::to_le_bytes)
        .fold(0xcbf2_9ce4_8422_2325, mix);
    format!("{hash:016x}").into()
}
