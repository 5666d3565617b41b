//! Reading PEFT's `adapter_config.json`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tensorjack::Result;
use tensorjack_files::malformed;

use super::ends_in;

/// Settings that make an adapter compute something other than plain LoRA.
const VARIANTS: [&str; 11] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "target_parameters",
    "trainable_token_indices",
];
/// Ways to start that leave the base weights alone. After any other, the adapter is wrong on the originals.
const PLAIN_STARTS: [&str; 7] = [
    "true",
    "false",
    "gaussian",
    "eva",
    "orthogonal",
    "mica",
    "nora",
];

#[derive(Deserialize)]
pub(super) struct Config {
    r: usize,
    lora_alpha: f64,
    pub(super) lora_dropout: Option<f64>,
    rank_pattern: Option<BTreeMap<String, usize>>,
    alpha_pattern: Option<BTreeMap<String, f64>>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Config {
    /// `path` is for errors to name.
    pub(super) fn parse(value: Value, path: &Path) -> Result<Self> {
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
            .and_then(Value::as_str);
        let is_plain = |start: &&str| PLAIN_STARTS.iter().any(|it| it.eq_ignore_ascii_case(start));
        if let Some(start) = start.filter(|start| !is_plain(start)) {
            return Err(malformed(
                path,
                format_args!(
                    "init_lora_weights is {start}, which is not known to leave the base model unchanged; convert the adapter to plain LoRA"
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
    pub(super) fn promises(&self, path: &str) -> bool {
        let targets = self.others.get("target_modules").and_then(Value::as_array);
        let named = targets
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .any(|target| ends_in(path, target));
        named && !self.is_set("layers_to_transform") && !self.is_set("exclude_modules")
    }

    /// The rank, and the alpha that gives the layer's scale when divided by it.
    pub(super) fn size_of(&self, path: &str) -> Result<(usize, f64), String> {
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
