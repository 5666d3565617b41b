//! Typed reads of a JSON object, whose errors name the key.

use serde_json::Value;

/// Settings of related models that change the result unless they are unset.
const MUST_BE_UNSET: [&str; 15] = [
    "quantization_config",
    "quantization",
    "rope_interleaved",
    "num_local_experts",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "attention_multiplier",
    "attention_chunk_size",
    "clip_qkv",
    "use_qk_norm",
    "qk_layernorm",
    "alibi",
    "use_bidirectional_attention",
    "add_cross_attention",
    "per_layer_config",
];

/// Those that change it unless they are unset or 1.
const MUST_BE_ONE: [&str; 5] = [
    "partial_rotary_factor",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "logit_scale",
];

/// A JSON object, in which null counts as missing.
#[derive(Clone, Copy)]
pub(super) struct Keys<'a>(pub(super) &'a Value);

impl<'a> Keys<'a> {
    pub(super) fn get<T>(
        self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        match &self.0[key] {
            Value::Null => Ok(None),
            value => read(value)
                .map(Some)
                .ok_or_else(|| format!("{key} is {:.200}; expected {expected}", value.to_string())),
        }
    }

    pub(super) fn size(self, key: &str) -> Result<Option<usize>, String> {
        self.get(key, "a whole number", |value| {
            value
                .as_f64()
                .filter(|size| *size >= 0.0 && size.fract() == 0.0)
                .map(|size| size as usize)
        })
    }

    pub(super) fn number(self, key: &str) -> Result<Option<f64>, String> {
        self.get(key, "a number", Value::as_f64)
    }

    pub(super) fn flag(self, key: &str) -> Result<Option<bool>, String> {
        self.get(key, "true or false", Value::as_bool)
    }

    pub(super) fn text(self, key: &str) -> Result<Option<&'a str>, String> {
        self.get(key, "a string", Value::as_str)
    }

    pub(super) fn object(self, key: &str) -> Result<Option<Self>, String> {
        let object = self.get(key, "an object", Value::as_object)?;
        Ok(object
            .filter(|object| !object.is_empty())
            .map(|_| Keys(&self.0[key])))
    }

    pub(super) fn unsupported(self, key: &str) -> String {
        format!(
            "{key} is {:.200}, which is not supported",
            self.0[key].to_string()
        )
    }

    /// A list, each of whose items `read` takes.
    pub(super) fn list<T>(
        self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>, String> {
        self.get(key, expected, |list| {
            list.as_array()?.iter().map(&read).collect()
        })
    }

    /// Refuses the settings that we do not implement, except those in `known`.
    pub(super) fn refuse_settings(self, known: &[&str]) -> Result<(), String> {
        let is_set = |key: &&str| {
            let is_empty = self.0[*key].as_object().is_some_and(|it| it.is_empty());
            !known.contains(key)
                && !is_empty
                && !matches!(self.0[*key], Value::Null | Value::Bool(false))
        };
        let is_not_one = |key: &&str| is_set(key) && self.0[*key].as_f64() != Some(1.0);
        let refused = MUST_BE_UNSET
            .into_iter()
            .find(is_set)
            .or(MUST_BE_ONE.into_iter().find(is_not_one));
        refused.map_or(Ok(()), |key| Err(self.unsupported(key)))
    }
}

pub(super) fn missing(key: &str) -> String {
    format!("{key} is missing")
}
