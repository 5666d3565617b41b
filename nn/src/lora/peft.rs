//! Adapters in the folder format of Hugging Face's PEFT.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tensorjack::{CoreError, DType, Result, Tensor};
use tensorjack_files::{failed, malformed, read_json, write_atomically};

use super::peft_config::Config;
use super::target::{Kind, Target};
use super::{Lora, ends_in, install};
use crate::checkpoint::Arrangement;
use crate::warning::warning;
use crate::{Builder, CausalLm, Checkpoint, Decoder, Module, ParameterValue, save_safetensors};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const OLDER_WEIGHTS: &str = "adapter_model.bin";
/// What PEFT's two wrappers put before a parameter's name.
const PREFIX: &str = "base_model.model.";

/// Notes in the weights, if saving them changes the settings: the new ones, and the old.
const NEW_SETTINGS: &str = "tensorjack.settings";
const OLD_SETTINGS: &str = "tensorjack.replaced_settings";

/// Writes the model's LoRA adapters to `folder`, which is made if need be, as Python's `peft` reads them.
///
/// `base_model` is the name or path of the model that they belong on. However a write ends,
/// [`load_lora`] finds the old adapter or the new one.
pub fn save_lora(model: &impl Module, folder: impl AsRef<Path>, base_model: &str) -> Result<()> {
    let (folder, adapters, layers) = (folder.as_ref(), model.find::<Lora>(), Target::all(model));
    let Some(first) = adapters.first() else {
        return Err(CoreError::invalid_config(
            "the model has no LoRA adapter to save",
        ));
    };
    // Short names, unless they would take in layers that have no adapter.
    let mut targets: BTreeSet<_> = adapters
        .iter()
        .filter_map(|lora| lora.path.rsplit('.').next())
        .collect();
    if layers
        .iter()
        .filter(|layer| targets.iter().any(|name| ends_in(layer.path, name)))
        .count()
        != adapters.len()
    {
        targets = adapters.iter().map(|lora| lora.path.as_str()).collect();
    }
    let exceptions = |setting: fn(&Lora) -> Value| -> BTreeMap<_, _> {
        adapters
            .iter()
            .map(|lora| (&lora.path, setting(lora)))
            .filter(|(_, value)| *value != setting(first))
            .collect()
    };
    // PEFT declares alpha an integer, and other readers hold it to that.
    let alpha = |lora: &Lora| {
        if lora.alpha.fract() == 0.0 {
            json!(lora.alpha as i64)
        } else {
            json!(lora.alpha)
        }
    };
    let is_language_model = is_wholly::<Decoder>(model) || is_wholly::<Box<dyn CausalLm>>(model);
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": is_language_model.then_some("CAUSAL_LM"),
        "base_model_name_or_path": base_model,
        "r": first.rank,
        "lora_alpha": alpha(first),
        "lora_dropout": first.dropout.probability(),
        "target_modules": targets,
        "rank_pattern": exceptions(|lora| json!(lora.rank)),
        "alpha_pattern": exceptions(alpha),
        "bias": "none",
        "inference_mode": true,
    });
    if (layers.iter()).any(|layer| matches!(layer.weight.arrangement(), Arrangement::Transposed)) {
        config["fan_in_fan_out"] = true.into();
    }
    let parameters = adapters.iter().flat_map(|lora| lora.parameters());
    let own = parameters.map(|each| Ok((format!("{PREFIX}{}", each.name()), each.tensor()?)));
    let bases = layers
        .iter()
        .filter(|it| it.weight.is_from_adapter())
        .map(|layer| {
            let [wrapped, bare] = base_names(layer);
            let is_adapted = adapters.iter().any(|lora| lora.path == layer.path);
            Ok((
                if is_adapted { wrapped } else { bare },
                layer.weight.tensor()?,
            ))
        });
    let tensors = own.chain(bases).collect::<Result<Vec<_>>>()?;

    fs::create_dir_all(folder).map_err(|error| failed("create", folder, error))?;
    let mut metadata = BTreeMap::from([("format".into(), "pt".into())]);
    // A kill between the two replacements would leave new weights under an old alpha.
    if let Ok(old) = read_json::<Value>(folder.join(CONFIG))
        && old != config
    {
        metadata.insert(NEW_SETTINGS.into(), config.to_string());
        metadata.insert(OLD_SETTINGS.into(), old.to_string());
    }
    write_atomically(folder.join(CONFIG), |file| {
        writeln!(file, "{config:#}")?;
        file.flush()?;
        save_safetensors(folder.join(WEIGHTS), tensors, &metadata)
    })
}

fn is_wholly<T: Module>(model: &impl Module) -> bool {
    matches!(model.find::<T>()[..], [part] if part.parameters().len() == model.parameters().len())
}

/// What PEFT calls a layer's own weight, with an adapter around it and without.
fn base_names(layer: &Target<'_>) -> [String; 2] {
    ["base_layer.weight", "weight"].map(|name| format!("{PREFIX}{}.{name}", layer.path))
}

/// Freezes `model` and gives it the LoRA adapters in a PEFT `folder`, in place of any that it had.
///
/// Anything in the folder that would not take effect is an error, such as DoRA, a saved module, or
/// a tensor for a layer that the model lacks. The model is then unchanged.
///
/// With an adapter on the embedding or on `lm_head`, PEFT also saves their matrices. As there, those
/// replace the model's own.
pub fn load_lora(model: &mut impl Module, folder: impl AsRef<Path>) -> Result<()> {
    let folder = folder.as_ref();
    if !folder.is_dir() {
        return Err(malformed(
            folder,
            format_args!("expected a folder with {CONFIG} and {WEIGHTS}"),
        ));
    }
    let is_older = !folder.join(WEIGHTS).exists() && folder.join(OLDER_WEIGHTS).exists();
    let weights_path = folder.join(if is_older { OLDER_WEIGHTS } else { WEIGHTS });
    let config_path = folder.join(CONFIG);
    let settings: Value = read_json(&config_path)?;
    let mut config = Config::parse(settings.clone(), &config_path)?;
    let checkpoint = Checkpoint::open(&weights_path)?;
    let note = |key| serde_json::from_str::<Value>(checkpoint.metadata().get(key)?).ok();
    if let Some(new) = note(NEW_SETTINGS).filter(|_| note(OLD_SETTINGS) == Some(settings)) {
        warning!(
            "{} is that of an earlier adapter, since a save was cut short; using the settings in {WEIGHTS}",
            config_path.display()
        );
        config = Config::parse(new, &weights_path)?;
    }
    let mut unused: BTreeSet<String> = checkpoint.names().map(Into::into).collect();
    let mut layers = Target::all(model);
    let bases = changed_bases(&layers, &checkpoint, &mut unused)?;
    layers.retain(|layer| {
        let halves = layer.kind.matrices();
        let found = halves.map(|half| unused.remove(&format!("{PREFIX}{}.{half}", layer.path)));
        found.contains(&true) || config.promises(layer.path)
    });
    if let Some(name) = unused.first() {
        return Err(malformed(
            &weights_path,
            format_args!("tensor {name} is not LoRA for a linear layer of this model"),
        ));
    }
    let Some(device) = layers.first().map(|layer| layer.weight.value().device()) else {
        return Err(malformed(&weights_path, "it has no tensors"));
    };
    let builder = Builder::from_checkpoint(
        checkpoint.with_naming(|name| format!("{PREFIX}{name}")),
        device,
    );
    let adapters = layers.iter().map(|layer| {
        let (rank, alpha) = config
            .size_of(layer.path)
            .map_err(|problem| malformed(&config_path, problem))?;
        let dropout = config.lora_dropout.unwrap_or(0.0);
        let mut lora = Lora::new(&builder, layer, rank, alpha, dropout)?;
        lora.move_to(layer.weight.value().device())?;
        Ok(lora)
    });
    let adapters = adapters.collect::<Result<_>>()?;
    for (name, matrix) in bases {
        model.parameter_mut(&name)?.assign_from_adapter(matrix)?;
    }
    install(model, adapters);
    Ok(())
}

/// The embedding and output matrices in the file that are not the model's own, by parameter.
fn changed_bases(
    layers: &[Target<'_>],
    checkpoint: &Checkpoint,
    unused: &mut BTreeSet<String>,
) -> Result<BTreeMap<String, Tensor>> {
    let mut changed = BTreeMap::new();
    let is_outer = |it: &&Target<'_>| it.kind != Kind::Linear || ends_in(it.path, "lm_head");
    for layer in layers.iter().filter(is_outer) {
        for name in base_names(layer).iter().filter(|&name| unused.remove(name)) {
            let held = layer.weight.value();
            let (_, stored) = checkpoint.arranged(name, &held.shape(), &Arrangement::AsHeld)?;
            let saved = stored.upload(held.device())?.to_dense()?;
            let is_same = match held {
                ParameterValue::Dense(held) => are_equal(held, &saved)?,
                _ => false,
            };
            if !is_same {
                changed.insert(layer.weight.name().into(), saved);
            }
        }
    }
    Ok(changed)
}

/// Compares a few rows at a time, since the two may have different dtypes.
fn are_equal(first: &Tensor, second: &Tensor) -> Result<bool> {
    const ROWS: usize = 4096;
    let len = first.size(0)?;
    for start in (0..len).step_by(ROWS) {
        let rows = |all: &Tensor| {
            all.narrow(0, start, ROWS.min(len - start))?
                .cast(DType::F32)
        };
        if rows(first)?.to_vec::<f32>()? != rows(second)?.to_vec::<f32>()? {
            return Ok(false);
        }
    }
    Ok(true)
}
