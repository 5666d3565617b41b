//! Telling whether a resumed run has the data and the model that it began with.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tensorjack_nn::{LayerNorm, Module, RmsNorm};

use super::FinetuneOptions;
use super::example::Example;
use super::sketch::Sketch;

/// The checkpoint's note that holds [`Start`] as JSON.
pub const NOTE: &str = "tensorjack.finetune";

/// The model before training. The first release kept no sketches.
#[derive(Serialize, Deserialize)]
pub struct Start {
    /// The first release kept its whole progress in this note, and must not take ours for that.
    version: u64,
    /// Of the frozen matrices.
    base: Option<Sketch>,
    /// Of those that are trained.
    start: Option<Sketch>,
}

impl Start {
    pub fn of(model: &impl Module) -> Result<Self> {
        Ok(Self {
            version: 2,
            base: Some(Sketch::of_base(model)?),
            start: Some(Sketch::of_adapter(model)?),
        })
    }

    /// The start in `note`, if it is this one. `model` has the checkpoint's values.
    pub fn resume(
        self,
        note: Option<&String>,
        model: &impl Module,
        options: &FinetuneOptions,
    ) -> Result<Self> {
        let saved: Self =
            serde_json::from_str(note.context("it is not a checkpoint of `finetune`")?)?;
        let differ = |then: &Option<Sketch>, now: &Option<Sketch>| {
            then.as_ref()
                .zip(now.as_ref())
                .is_some_and(|(then, now)| !then.is_near(now))
        };
        let (prefix, trained) = (
            options.name_prefix,
            if options.full { "model" } else { "adapter" },
        );
        ensure!(
            !differ(&saved.base, &self.base),
            "its run had another {prefix}model"
        );
        // A run that saves over the adapter that it began with finds its own there.
        ensure!(
            !differ(&saved.start, &self.start)
                || !differ(&Some(Sketch::of_adapter(model)?), &self.start),
            "its run had another {prefix}{trained}"
        );
        Ok(Self {
            version: self.version,
            ..saved
        })
    }
}

pub fn of_examples(examples: &[Example]) -> String {
    let pairs = examples
        .iter()
        .flat_map(|example| example.ids.iter().zip(&example.targets));
    fingerprint(pairs.flat_map(|(&id, target)| [id, target.unwrap_or(u32::MAX)]))
}

/// The norms' weights tell models apart, are small, and are the same in every format and at every path.
pub fn of_model(model: &impl Module) -> Result<String> {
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

/// FNV-1a. The standard hasher may differ between releases.
fn fingerprint(words: impl IntoIterator<Item = u32>) -> String {
    let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = words
        .into_iter()
        .flat_map(u32::to_le_bytes)
        .fold(0xcbf2_9ce4_8422_2325, mix);
    format!("{hash:016x}")
}
