//! Reading `config.json`, in the forms that releases of `transformers` have written it.

use std::path::Path;

use serde_json::{Value, json};
use tensorjack::{CoreError, Result};
use tensorjack_files::read_json;

use super::config::{DecoderConfig, Experts, check_layers};
use super::family::Family::{self, *};
use super::keys::{Keys, missing};
use super::rope_json;
use crate::settings::Activation;

/// Each `model_type`, and how the names of its classes begin.
const TYPES: [(&str, &str, Family); 12] = [
    ("llama", "Llama", Llama),
    ("mistral", "Mistral", Llama),
    ("ministral", "Ministral", Llama),
    ("mixtral", "Mixtral", Mixtral),
    ("qwen2", "Qwen2", Qwen2),
    ("qwen3", "Qwen3", Qwen3),
    ("qwen3_moe", "Qwen3Moe", Qwen3Moe),
    ("gemma2", "Gemma2", Gemma2),
    ("gemma3_text", "Gemma3", Gemma3),
    ("gemma3", "Gemma3", Gemma3),
    ("phi3", "Phi3", Phi3),
    ("gpt2", "GPT2", Gpt2),
];

/// How the names of the classes that are language models end.
const CLASS_ENDS: [&str; 5] = [
    "ForCausalLM",
    "Model",
    "TextModel",
    "LMHeadModel",
    "ForConditionalGeneration",
];

/// Keys that some families have under another name.
const ALIASES: [(Family, &str, &str); 10] = [
    (Gpt2, "hidden_size", "n_embd"),
    (Gpt2, "num_hidden_layers", "n_layer"),
    (Gpt2, "num_attention_heads", "n_head"),
    (Gpt2, "max_position_embeddings", "n_positions"),
    (Gpt2, "intermediate_size", "n_inner"),
    (Gpt2, "rms_norm_eps", "layer_norm_epsilon"),
    (Qwen3Moe, "num_local_experts", "num_experts"),
    (Mixtral, "num_local_experts", "num_experts"),
    (Gemma3, "sliding_window_pattern", "_sliding_window_pattern"),
    (Mixtral, "moe_intermediate_size", "intermediate_size"),
];

/// What `transformers` takes for a key that is absent, where that is not what it takes for null.
fn defaults(model_type: &str) -> Value {
    match model_type {
        "mistral" | "ministral" => json!({"num_key_value_heads": 8,
            "max_position_embeddings": 131_072, "sliding_window": 4096}),
        "mixtral" => json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}),
        "qwen2" => json!({"num_key_value_heads": 32, "max_position_embeddings": 32_768,
            "sliding_window": 4096}),
        "qwen3" => json!({"num_key_value_heads": 32, "max_position_embeddings": 32_768,
            "sliding_window": 4096, "head_dim": 128}),
        "qwen3_moe" => json!({"num_key_value_heads": 4, "max_position_embeddings": 32_768,
            "sliding_window": 4096, "num_local_experts": 128, "num_experts_per_tok": 8,
            "moe_intermediate_size": 768}),
        "gemma2" => {
            json!({"num_key_value_heads": 4, "max_position_embeddings": 8192, "head_dim": 256,
            "sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
            "tie_word_embeddings": true})
        }
        // Beside a vision tower, even the sizes are left out where they are these.
        "gemma3" | "gemma3_text" => json!({"vocab_size": 262_208, "hidden_size": 2304,
            "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
            "num_key_value_heads": 4, "max_position_embeddings": 131_072, "head_dim": 256,
            "sliding_window": 4096, "rope_theta": 1e6, "tie_word_embeddings": true}),
        "phi3" => json!({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
        "gpt2" => json!({"max_position_embeddings": 1024, "rms_norm_eps": 1e-5,
            "tie_word_embeddings": true}),
        _ => json!({}),
    }
}

pub(super) fn read(path: &Path) -> Result<DecoderConfig> {
    parse(&read_json(path)?)
        .map_err(|problem| CoreError::invalid_config(format!("{}: {problem}", path.display())))
}

pub(super) fn parse(json: &Value) -> Result<DecoderConfig, String> {
    if !json.is_object() {
        return Err("expected a JSON object".into());
    }
    let outer = Keys(json);
    let (model_type, family) = identify(outer)?;
    let known: &[_] = match family {
        Mixtral | Qwen3Moe => &["num_local_experts"],
        Gemma2 | Gemma3 => &["attn_logit_softcapping", "final_logit_softcapping"],
        Phi3 => &["partial_rotary_factor"],
        Llama | Qwen2 | Qwen3 | Gpt2 => &[],
    };
    outer.refuse_settings(known)?;
    let given = outer.object("text_config")?.filter(|_| family == Gemma3);
    let given = given.unwrap_or(outer);
    given.refuse_settings(known)?;
    if given.flag("is_causal")? == Some(false) {
        return Err(given.unsupported("is_causal"));
    }
    let mut all = defaults(model_type);
    for (_, key, alias) in ALIASES.into_iter().filter(|it| it.0 == family) {
        if let Some(value) = given.0.get(alias) {
            all[key] = value.clone();
        }
    }
    for (key, value) in given.0.as_object().into_iter().flatten() {
        all[key] = value.clone();
    }
    build(Keys(&all), family, model_type)
}

fn identify(keys: Keys<'_>) -> Result<(&'static str, Family), String> {
    let of_class = |class: &str| {
        let class = class.replace("LLaMA", "Llama");
        let is_its = |start| {
            class
                .strip_prefix(start)
                .is_some_and(|end| CLASS_ENDS.contains(&end))
        };
        TYPES.into_iter().find(|&(_, start, _)| is_its(start))
    };
    let classes = keys.list("architectures", "a list of names", Value::as_str)?;
    let classes = classes.unwrap_or_default();
    let found = match keys.text("model_type")? {
        Some(name) => TYPES.into_iter().find(|it| it.0 == name).ok_or_else(|| {
            let known = TYPES.map(|it| it.0).join(", ");
            format!(
                "{}; expected one of {known}",
                keys.unsupported("model_type")
            )
        })?,
        None => classes
            .first()
            .and_then(|it| of_class(it))
            .unwrap_or(TYPES[0]),
    };
    if classes
        .iter()
        .any(|it| of_class(it).is_none_or(|it| it.2 != found.2))
    {
        return Err(keys.unsupported("architectures"));
    }
    Ok((found.0, found.2))
}

fn build(keys: Keys<'_>, family: Family, model_type: &str) -> Result<DecoderConfig, String> {
    let required = |key| keys.size(key)?.ok_or_else(|| missing(key));
    let is_set = |key| keys.flag(key).map(|flag| flag == Some(true));
    let (hidden_size, heads) = (required("hidden_size")?, required("num_attention_heads")?);
    let head_dim = keys.size("head_dim")?.unwrap_or(hidden_size / heads.max(1));
    let layers = check_layers(required("num_hidden_layers")?)?;
    let context_length = keys.size("max_position_embeddings")?.unwrap_or(2048);
    let (rope, sliding_rope) = rope_json::read(keys, family, head_dim, context_length)?;
    let (window, sliding) = window(keys, family, layers)?;
    // For this type, transformers drops keys from the cache but does not mask them.
    let is_windowed = window.is_some_and(|it| it < context_length) && sliding.contains(&true);
    if model_type == "llama" && is_windowed && keys.flag("use_sliding_window")? != Some(false) {
        return Err(format!(
            "{} for a llama",
            keys.unsupported("sliding_window")
        ));
    }
    let (qkv_bias, output_bias, mlp_bias) = match (family, is_set("attention_bias")?) {
        (Llama, bias) => (bias, bias, is_set("mlp_bias")?),
        (Qwen3 | Qwen3Moe | Gemma2 | Gemma3, bias) => (bias, bias, false),
        (Qwen2, _) => (true, false, false),
        (Gpt2, _) => (true, true, true),
        (Mixtral | Phi3, _) => (false, false, false),
    };
    let squared_divisor = match family {
        Gemma2 | Gemma3 => keys.number("query_pre_attn_scalar")?.unwrap_or(256.0),
        Gpt2 if keys.flag("scale_attn_weights")? == Some(false) => 1.0,
        _ => head_dim as f64,
    };
    let (activation_key, usual) = match family {
        Gemma2 | Gemma3 => ("hidden_activation", Activation::GeluTanh),
        Gpt2 => ("activation_function", Activation::GeluTanh),
        _ => ("hidden_act", Activation::Silu),
    };
    let config = DecoderConfig {
        family,
        vocab_size: required("vocab_size")?,
        hidden_size,
        intermediate_size: match keys.size("intermediate_size")? {
            None if family == Gpt2 => hidden_size.saturating_mul(4),
            _ => required("intermediate_size")?,
        },
        layers,
        heads,
        key_heads: keys.size("num_key_value_heads")?.unwrap_or(heads),
        head_dim,
        context_length,
        norm_eps: keys.number("rms_norm_eps")?.unwrap_or(1e-6),
        activation: (keys
            .text(activation_key)?
            .map_or(Some(usual), Activation::named))
        .ok_or_else(|| keys.unsupported(activation_key))?,
        rope,
        sliding_rope,
        sliding,
        window: window.filter(|_| model_type != "llama"),
        attention_scale: 1.0 / squared_divisor.sqrt(),
        scales_by_depth: family == Gpt2 && is_set("scale_attn_by_inverse_layer_idx")?,
        // Gemma 3 has the key, and transformers does not apply it.
        attention_cap: match family {
            Gemma2 => keys.number("attn_logit_softcapping")?,
            _ => None,
        },
        logit_cap: match family {
            Gemma2 | Gemma3 => keys.number("final_logit_softcapping")?,
            _ => None,
        },
        experts: experts(keys, family, layers)?,
        qkv_bias,
        output_bias,
        mlp_bias,
        tied: keys.flag("tie_word_embeddings")?,
    };
    config.finish()
}

/// The window, and which layers have it.
fn window(
    keys: Keys<'_>,
    family: Family,
    layers: usize,
) -> Result<(Option<usize>, Vec<bool>), String> {
    let is_off = match family {
        Qwen2 | Qwen3 | Qwen3Moe => keys.flag("use_sliding_window")? != Some(true),
        _ => family == Gpt2,
    };
    let window = if is_off {
        None
    } else {
        keys.size("sliding_window")?
    };
    let is_sliding = |kind: &Value| match kind.as_str()? {
        "full_attention" => Some(false),
        "sliding_attention" => Some(true),
        _ => None,
    };
    let listed = keys.list(
        "layer_types",
        "full_attention or sliding_attention for each layer",
        is_sliding,
    )?;
    let (first, period) = match family {
        Qwen2 | Qwen3 => (keys.size("max_window_layers")?.unwrap_or(28), 0),
        Gemma2 => (0, 2),
        Gemma3 => (0, keys.size("sliding_window_pattern")?.unwrap_or(6)),
        _ => (0, 0),
    };
    let usual = |layer: usize| layer >= first && !(layer + 1).is_multiple_of(period);
    let sliding = match listed {
        Some(listed) if listed.len() != layers => {
            return Err(format!(
                "layer_types has {} entries for {layers} layers",
                listed.len()
            ));
        }
        Some(listed) if window.is_none() && listed.contains(&true) => {
            return Err(
                "layer_types has sliding_attention, and no sliding_window is in use".into(),
            );
        }
        Some(listed) => listed,
        None => (0..layers).map(usual).collect(),
    };
    Ok((window, sliding))
}

fn experts(keys: Keys<'_>, family: Family, layers: usize) -> Result<Option<Experts>, String> {
    if !matches!(family, Mixtral | Qwen3Moe) {
        return Ok(None);
    }
    let required = |key| keys.size(key)?.ok_or_else(|| missing(key));
    let step = keys.size("decoder_sparse_step")?.unwrap_or(1);
    let mut mixed: Vec<_> = (1..=layers).map(|it| it.is_multiple_of(step)).collect();
    let dense = keys.list("mlp_only_layers", "a list of layers", Value::as_u64)?;
    for layer in dense.into_iter().flatten().filter(|&it| it < layers as u64) {
        mixed[layer as usize] = false;
    }
    Ok(Some(Experts {
        count: required("num_local_experts")?,
        used: required("num_experts_per_tok")?,
        width: required("moe_intermediate_size")?,
        normalizes: family == Mixtral || keys.flag("norm_topk_prob")? == Some(true),
        layers: mixed,
    }))
}
