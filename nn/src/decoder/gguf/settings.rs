//! Writing a decoder's settings as llama.cpp reads them.

use super::{
    ARCHITECTURES, LONG_FACTORS, ROPE_FACTORS, SHORT_FACTORS, architecture, sliding_layers,
};
use crate::DecoderConfig;
use crate::decoder::family::Family::*;
use crate::decoder::rope::{Rope, Scaling};
use crate::gguf::{Metadata, Value};
use crate::settings::Activation;
use crate::warning::warning;

type Settings = Vec<(&'static str, Value)>;

fn size(size: usize) -> Value {
    Value::U32(size as u32)
}

fn number(number: f64) -> Value {
    Value::F32(number as f32)
}

/// Replaces what `metadata` says of the model's structure and of its file. The error is a setting
/// that llama.cpp would not follow.
pub(super) fn describe(config: &DecoderConfig, metadata: &mut Metadata) -> Result<(), String> {
    let name = architecture(config.family);
    if let Some(setting) = inexpressible(config) {
        return Err(format!("a {name} with {setting}"));
    }
    let eps = match config.family {
        Gpt2 => "attention.layer_norm_epsilon",
        _ => "attention.layer_norm_rms_epsilon",
    };
    let mut settings = vec![
        ("context_length", size(config.context_length)),
        ("embedding_length", size(config.hidden_size)),
        ("feed_forward_length", size(config.intermediate_size)),
        ("block_count", size(config.layers)),
        ("attention.head_count", size(config.heads)),
        ("attention.head_count_kv", size(config.key_heads)),
        (eps, number(config.norm_eps)),
    ];
    // The rest are written only where they are not what a reader assumes.
    if !omits_vocab_size(config, metadata) {
        settings.push(("vocab_size", size(config.vocab_size)));
    }
    if config.heads * config.head_dim != config.hidden_size {
        let keys = ["attention.key_length", "attention.value_length"];
        settings.extend(keys.map(|key| (key, size(config.head_dim))));
    }
    settings.extend(
        config
            .attention_cap
            .map(|it| ("attn_logit_softcapping", number(it))),
    );
    settings.extend(
        config
            .logit_cap
            .map(|it| ("final_logit_softcapping", number(it))),
    );
    if let Some(experts) = &config.experts {
        settings.extend([
            ("expert_count", size(experts.count)),
            ("expert_used_count", size(experts.used)),
            ("expert_feed_forward_length", size(experts.width)),
        ]);
    }
    describe_rope(config, &mut settings);
    describe_window(config, &mut settings);

    metadata.retain(|key, _| {
        let (start, _) = key.split_once('.').unwrap_or_default();
        let is_structure = start == "split" || ARCHITECTURES.iter().any(|it| it.0 == start);
        !is_structure && !matches!(&**key, "general.alignment" | "general.file_type")
    });
    metadata.insert("general.architecture".into(), Value::String(name.into()));
    metadata.insert("general.quantization_version".into(), Value::U32(2));
    metadata.extend(
        settings
            .into_iter()
            .map(|(key, it)| (format!("{name}.{key}"), it)),
    );
    Ok(())
}

/// The tensors that hold how far each pair's rotation is slowed.
pub(super) fn rope_factors(config: &DecoderConfig) -> Vec<(&'static str, Vec<f32>)> {
    let Some(rope) = &config.rope else {
        return Vec::new();
    };
    match &rope.scaling {
        Scaling::Long { short, long, .. } => {
            vec![(SHORT_FACTORS, short.clone()), (LONG_FACTORS, long.clone())]
        }
        // One list can express every other kind of scaling, but only this architecture reads it.
        scaling if *scaling != Scaling::None && architecture(config.family) == "llama" => {
            let factors = (0..rope.width / 2).map(|pair| rope.slowdown(pair) as f32);
            vec![(ROPE_FACTORS, factors.collect())]
        }
        _ => Vec::new(),
    }
}

fn inexpressible(config: &DecoderConfig) -> Option<&'static str> {
    let (family, is_llama) = (config.family, architecture(config.family) == "llama");
    let (is_gemma2, experts) = (family == Gemma2, config.experts.as_ref());
    let activation = match family {
        Gemma2 | Gemma3 | Gpt2 => Activation::GeluTanh,
        _ => Activation::Silu,
    };
    let holds_rope = config.rope.iter().all(|rope| match rope.scaling {
        _ if is_llama => true,
        Scaling::None | Scaling::Linear(_) => true,
        Scaling::Long { .. } => family == Phi3,
        // llama.cpp reads no key for these, and would apply YaRN to a Gemma's sliding layers too.
        Scaling::Yarn {
            low_turns,
            high_turns,
            round,
            ..
        } => (low_turns, high_turns, round) == (1.0, 32.0, true) && family != Gemma3,
        Scaling::Llama3 { .. } | Scaling::Listed(_) => false,
    });
    let is_unscaled = |rope: &Rope| *rope == Rope::plain(rope.theta, rope.width);
    let is_wide = config.heads * config.head_dim != config.hidden_size;
    let has_usual_scale = config.attention_scale == 1.0 / (config.head_dim as f64).sqrt();
    let faults = [
        (config.activation != activation, "this activation function"),
        (
            !holds_rope || !config.sliding_rope.iter().all(is_unscaled),
            "this rope_scaling",
        ),
        (
            is_wide && matches!(family, Qwen2 | Phi3 | Gpt2),
            "this head_dim",
        ),
        (
            config.output_bias && !is_llama && family != Gpt2,
            "attention_bias",
        ),
        (family == Gpt2 && !has_usual_scale, "scale_attn_weights off"),
        (config.scales_by_depth, "scale_attn_by_inverse_layer_idx"),
        (
            is_gemma2 && config.attention_cap.is_none(),
            "no attn_logit_softcapping",
        ),
        (
            is_gemma2 && config.logit_cap.is_none(),
            "no final_logit_softcapping",
        ),
        (
            is_gemma2 && config.tied != Some(true),
            "tie_word_embeddings off",
        ),
        (
            experts.is_some_and(|it| !it.normalizes),
            "norm_topk_prob off",
        ),
        (
            experts.is_some_and(|it| it.layers.contains(&false)),
            "mlp_only_layers or a decoder_sparse_step",
        ),
    ];
    faults
        .into_iter()
        .find_map(|(is_so, setting)| is_so.then_some(setting))
}

/// Whether `metadata` is from a file that leaves readers to count its tokens. Like llama.cpp, we
/// then add no key for the count.
fn omits_vocab_size(config: &DecoderConfig, metadata: &Metadata) -> bool {
    let tokens = metadata.get("tokenizer.ggml.tokens");
    metadata.contains_key("general.architecture")
        && !metadata.contains_key(&format!("{}.vocab_size", architecture(config.family)))
        && tokens.and_then(Value::as_array).map(<[_]>::len) == Some(config.vocab_size)
}

fn describe_rope(config: &DecoderConfig, settings: &mut Settings) {
    let Some(rope) = &config.rope else {
        return;
    };
    settings.push(("rope.dimension_count", size(rope.width)));
    settings.push(("rope.freq_base", number(rope.theta)));
    settings
        .extend((config.sliding_rope.iter()).map(|it| ("rope.freq_base_swa", number(it.theta))));
    let (is_llama, mut magnitude) = (architecture(config.family) == "llama", rope.magnitude);
    let kind = |name: &str| ("rope.scaling.type", Value::String(name.into()));
    let trained = |context| ("rope.scaling.original_context_length", size(context));
    let stretch = |factor| ("rope.scaling.factor", number(factor));
    match rope.scaling {
        Scaling::Long { threshold, .. } => settings.extend([kind("longrope"), trained(threshold)]),
        _ if is_llama => {}
        Scaling::Linear(factor) => settings.extend([kind("linear"), stretch(factor)]),
        Scaling::Yarn {
            factor,
            trained_context,
            ..
        } => {
            magnitude /= Rope::yarn_magnitude(factor, 1.0);
            settings.extend([
                kind("yarn"),
                stretch(factor),
                trained(trained_context as usize),
            ]);
        }
        Scaling::None | Scaling::Llama3 { .. } | Scaling::Listed(_) => {}
    }
    if magnitude != 1.0 {
        settings.push(("rope.scaling.attn_factor", number(magnitude)));
    }
}

fn describe_window(config: &DecoderConfig, settings: &mut Settings) {
    let family = config.family;
    // Without one, a Gemma 2 would get the default, and a Gemma 3 would lose its second set of angles.
    let Some(window) = config
        .window
        .or(family.is_gemma().then_some(config.context_length))
    else {
        return;
    };
    settings.push(("attention.sliding_window", size(window)));
    if config.sliding != sliding_layers(family, config.layers, None) {
        let flags = config.sliding.iter().map(|&it| Value::Bool(it)).collect();
        settings.push(("attention.sliding_window_pattern", Value::Array(flags)));
    }
    if !family.is_gemma() {
        warning!(
            "llama.cpp ignores the sliding window of a {}, so it will differ from this model past {window} tokens",
            architecture(family)
        );
    }
}
