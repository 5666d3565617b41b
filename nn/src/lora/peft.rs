//! Adapters in the folder format of Hugging Face's PEFT.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use tensorjack::{CoreError, Result};
use tensorjack_files::{failed, malformed, read_json, write_atomically};

use super::{Lora, ends_in, install};
use crate::{Builder, Checkpoint, Linear, Llama, Module, save_safetensors};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT's two wrappers put before a parameter's name.
const PREFIX: &str = "base_model.model.";

/// Settings that make an adapter compute something other than plain LoRA.
const VARIANTS: [&str; 10] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "target_parameters",
    "trainable_token_indices",
];
/// Ways to start that change the base weights, so that the adapter is wrong on the originals.
const BASE_CHANGING_STARTS: [&str; 5] = ["pissa", "olora", "corda", "loftq", "lora_ga"];

/// Writes the model's LoRA adapters to `folder`, which is made if need be, as Python's `peft` reads them.
///
/// `base_model` is the name or path of the model that they belong on. A write that fails
/// leaves both of the old files.
pub fn save_lora(model: &impl Module, folder: impl AsRef<Path>, base_model: &str) -> Result<()> {
    let (folder, adapters, layers) = (
        folder.as_ref(),
        model.find::<Lora>(),
        model.find::<Linear>(),
    );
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
        .filter(|layer| targets.iter().any(|name| ends_in(layer.path(), name)))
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
    let is_language_model = matches!(model.find::<Llama>()[..], [llama] if llama.parameters().len() == model.parameters().len());
    let config = json!({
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
    let parameters = adapters.iter().flat_map(|lora| lora.parameters());
    let tensors = parameters.map(|each| Ok((format!("{PREFIX}{}", each.name()), each.tensor()?)));

    fs::create_dir_all(folder).map_err(|error| failed("create", folder, error))?;
    let metadata = BTreeMap::from([("format".into(), "pt".into())]);
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    // Both are written before either is replaced: new weights under an old alpha would load, and be wrong.
    write_atomically(folder.join(CONFIG), |file| {
        writeln!(file, "{config:#}")?;
        file.flush()?;
        save_safetensors(folder.join(WEIGHTS), tensors, &metadata)
    })
}

/// Freezes `model` and gives it the LoRA adapters in a PEFT `folder`, in place of any that it had.
///
/// Anything in the folder that would not take effect is an error, such as DoRA, a saved module, or
/// a tensor for a layer that the model lacks. The model is then unchanged.
pub fn load_lora(model: &mut impl Module, folder: impl AsRef<Path>) -> Result<()> {
    let folder = folder.as_ref();
    if !folder.is_dir() {
        return Err(malformed(
            folder,
            format_args!("expected a folder with {CONFIG} and {WEIGHTS}"),
        ));
    }
    let (config_path, weights_path) = (folder.join(CONFIG), folder.join(WEIGHTS));
    let config = Config::read(&config_path)?;
    if !weights_path.exists() && folder.join("adapter_model.bin").exists() {
        return Err(malformed(
            folder,
            format_args!("there is no {WEIGHTS}; save the adapter as safetensors"),
        ));
    }
    let checkpoint = Checkpoint::open(&weights_path)?;
    let mut unused: BTreeSet<String> = checkpoint.names().map(Into::into).collect();
    let mut layers = model.find::<Linear>();
    layers.retain(|layer| {
        let found = ["A", "B"]
            .map(|half| unused.remove(&format!("{PREFIX}{}.lora_{half}.weight", layer.path())));
        found.contains(&true) || config.promises(layer.path())
    });
    if let Some(name) = unused.first() {
        return Err(malformed(
            &weights_path,
            format_args!("tensor {name} is not LoRA for a linear layer of this model"),
        ));
    }
    let Some(device) = layers.first().map(|layer| layer.weight().value().device()) else {
        return Err(malformed(&weights_path, "it has no tensors"));
    };
    let builder = Builder::from_checkpoint(
        checkpoint.with_naming(|name| format!("{PREFIX}{name}")),
        device,
    );
    let adapters = layers.into_iter().map(|layer| {
        let (rank, alpha) = config
            .size_of(layer.path())
            .map_err(|problem| malformed(&config_path, problem))?;
        let mut lora = Lora::new(
            &builder,
            layer,
            rank,
            alpha,
            config.lora_dropout.unwrap_or(0.0),
        )?;
        lora.move_to(layer.weight().value().device())?;
        Ok(lora)
    });
    let adapters = adapters.collect::<Result<_>>()?;
    install(model, adapters);
    Ok(())
}

#[derive(Deserialize)]
struct Config {
    r: usize,
    lora_alpha: f64,
    lora_dropout: Option<f64>,
    rank_pattern: Option<BTreeMap<String, usize>>,
    alpha_pattern: Option<BTreeMap<String, f64>>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Config {
    fn read(path: &Path) -> Result<Self> {
        let value: Value = read_json(path)?;
        if let Some(kind) = value["peft_type"]
            .as_str()
            .filter(|kind| !kind.eq_ignore_ascii_case("lora"))
        {
            return Err(malformed(
                path,
                format_args!("peft_type is {kind}, and only LORA is supported"),
            ));
        }
        if let Some(key) = ["r", "lora_alpha"]
            .into_iter()
            .find(|&key| !value[key].is_number())
        {
            return Err(malformed(path, format_args!("`{key}` must be a number")));
        }
        let config: Self = serde_json::from_value(value).map_err(|error| malformed(path, error))?;
        if let Some(variant) = VARIANTS.into_iter().find(|&key| config.is_set(key)) {
            return Err(malformed(
                path,
                format_args!("{variant} is set, and only plain LoRA is supported"),
            ));
        }
        let start = config
            .others
            .get("init_lora_weights")
            .and_then(Value::as_str)
            .unwrap_or("")
            .to_lowercase();
        if BASE_CHANGING_STARTS
            .iter()
            .any(|known| start.starts_with(known))
        {
            return Err(malformed(
                path,
                format_args!(
                    "init_lora_weights is {start}, which changes the base model; convert the adapter to plain LoRA"
                ),
            ));
        }
        Ok(config)
    }

    fn is_set(&self, key: &str) -> bool {
        match self.others.get(key) {
            None | Some(Value::Null | Value::Bool(false)) => false,
            Some(Value::Array(items)) => !items.is_empty(),
            Some(_) => true,
        }
    }

    /// Whether the settings plainly say that this layer is adapted. A pattern leaves it to the tensors.
    fn promises(&self, path: &str) -> bool {
        let targets = self.others.get("target_modules").and_then(Value::as_array);
        let named = targets
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .any(|target| ends_in(path, target));
        named && !self.is_set("layers_to_transform") && !self.is_set("exclude_modules")
    }

    /// The rank, and the alpha that gives the layer's scale when divided by it.
    fn size_of(&self, path: &str) -> Result<(usize, f64), String> {
        let rank = exception(self.rank_pattern.as_ref(), path)?.unwrap_or(self.r);
        let alpha = exception(self.alpha_pattern.as_ref(), path)?.unwrap_or(self.lora_alpha);
        if rank == 0 {
            return Err("the rank must be above 0".into());
        }
        Ok((
            rank,
            if self.is_set("use_rslora") {
                alpha * (rank as f64).sqrt()
            } else {
                alpha
            },
        ))
    }
}

/// The value for `path` in one of PEFT's patterns, whose keys are regular expressions for its end.
fn exception<T: Copy + PartialEq>(
    pattern: Option<&BTreeMap<String, T>>,
    path: &str,
) -> Result<Option<T>, String> {
    let mut found = None;
    for (key, &value) in pattern.into_iter().flatten() {
        let name = key.trim_start_matches('^').replace("\\.", ".");
        if !name
            .chars()
            .all(|letter| letter.is_alphanumeric() || "._-".contains(letter))
        {
            return Err(format!(
                "the pattern `{key}` is not supported; name the layers in full"
            ));
        }
        let applies = if key.starts_with('^') {
            path == name
        } else {
            ends_in(path, &name)
        };
        if applies && found.replace(value).is_some_and(|other| other != value) {
            return Err(format!("two patterns give {path} different values"));
        }
    }
    Ok(found)
}
