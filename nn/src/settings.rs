//! Reading and checking settings.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tensorjack::{CoreError, Result, Tensor};
use tensorjack_files::read_json;

/// A JSON object, in which null counts as missing. Errors name the key.
pub(crate) struct Settings(Value);

type Parse<T> = fn(&Settings) -> Result<T, String>;

impl Settings {
    pub(crate) fn parse_text<T>(json: &str, parse: Parse<T>) -> Result<T> {
        let json = serde_json::from_str(json.trim_start_matches('\u{feff}'));
        json.map_err(|error| format!("bad JSON: {error}"))
            .and_then(|json| Self::parse(json, parse))
            .map_err(CoreError::invalid_config)
    }

    pub(crate) fn parse_folder<T>(folder: &Path, parse: Parse<T>) -> Result<T> {
        let path = folder.join("config.json");
        Self::parse(read_json(&path)?, parse)
            .map_err(|problem| CoreError::invalid_config(format!("{}: {problem}", path.display())))
    }

    fn parse<T>(json: Value, parse: Parse<T>) -> Result<T, String> {
        if !json.is_object() {
            return Err("expected a JSON object".into());
        }
        let settings = Self(json);
        settings.require("quantization_config", Value::Null)?;
        parse(&settings)
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T, String> {
        match &self.0[key] {
            Value::Null => Ok(default),
            value => T::deserialize(value).map_err(|error| format!("{key}: {error}")),
        }
    }

    /// Refuses any setting of `key` but the one that is implemented.
    pub(crate) fn require(&self, key: &str, only: impl Into<Value>) -> Result<(), String> {
        if self.0[key].is_null() || self.0[key] == only.into() {
            Ok(())
        } else {
            Err(self.unsupported(key))
        }
    }

    pub(crate) fn unsupported(&self, key: &str) -> String {
        format!("{key} is {}, which is not supported", self.0[key])
    }

    pub(crate) fn activation(&self, default: &str) -> Result<Activation, String> {
        Activation::named(&self.get("hidden_act", default.to_owned())?)
            .ok_or_else(|| self.unsupported("hidden_act"))
    }
}

/// Fails unless `value` is finite and not negative.
pub(crate) fn check_amount(name: &str, value: f64) -> Result<()> {
    if value.is_finite() && value >= 0.0 {
        return Ok(());
    }
    Err(CoreError::invalid_config(format!(
        "{name} must be finite and not negative, got {value}"
    )))
}

pub(crate) fn check_share(name: &str, value: f64) -> Result<()> {
    if !(0.0..=1.0).contains(&value) {
        return Err(CoreError::invalid_config(format!(
            "{name} must be from 0 to 1, got {value}"
        )));
    }
    Ok(())
}

/// Far above any real model, and low enough that no product of two sizes overflows.
pub(crate) const MAX_SIZE: usize = 1 << 24;

/// Fails unless each named size is from 1 to [`MAX_SIZE`].
pub(crate) fn check_sizes(sizes: &[(&str, usize)]) -> Result<(), String> {
    match sizes
        .iter()
        .find(|(_, size)| !(1..=MAX_SIZE).contains(size))
    {
        Some((name, size)) => Err(format!("{name} is {size}; expected 1 to {MAX_SIZE}")),
        None => Ok(()),
    }
}

/// What `hidden_act` can name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activation {
    Identity,
    Gelu,
    GeluTanh,
    Relu,
    Silu,
}

impl Activation {
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "gelu" | "gelu_python" => Self::Gelu,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Self::GeluTanh,
            "relu" => Self::Relu,
            "silu" | "swish" => Self::Silu,
            _ => return None,
        })
    }

    pub(crate) fn apply(self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Identity => Ok(x.clone()),
            Self::Gelu => x.gelu(),
            Self::GeluTanh => x.gelu_tanh(),
            Self::Relu => x.relu(),
            Self::Silu => x.silu(),
        }
    }
}
