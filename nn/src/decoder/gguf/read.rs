//! Loading a decoder's settings and tensors.

use std::collections::BTreeMap;
use std::path::Path;

use tensorjack::{DType, Result};
use tensorjack_files::malformed;

use super::{
    ARCHITECTURES, LONG_FACTORS, ROPE_FACTORS, SHORT_FACTORS, attention_scale, gguf_name,
    is_experts, is_rotated, sliding_layers,
};
use crate::checkpoint::{Encoding, Stored};
use crate::decoder::config::{Experts, check_layers};
use crate::decoder::family::Family::{self, *};
use crate::decoder::rope::{Rope, Scaling};
use crate::gguf::{self, Metadata, Value};
use crate::settings::Activation;
use crate::{Checkpoint, Decoder, DecoderConfig, Module, RmsNorm};

type Tensors = BTreeMap<String, Stored>;

pub(crate) fn open(path: &Path) -> Result<(DecoderConfig, Checkpoint)> {
    let mut file = gguf::read(path)?;
    let config = read_config(&file.metadata, &mut file.tensors)
        .map_err(|problem| malformed(path, problem))?;
    let family = config.family;
    for (name, stored) in &mut file.tensors {
        if is_rotated(family, name) {
            stored.mark_interleaved(config.head_dim);
        } else if is_experts(name) {
            stored.flatten_stack();
        }
    }
    let checkpoint = Checkpoint::new(path, file.tensors).without_arrangements();
    Ok((
        config,
        checkpoint.with_naming(move |name| gguf_name(family, name)),
    ))
}

/// Takes away the 1 that such a file has added to each weight of a Gemma's norms.
pub(crate) fn center_norms(model: &mut Decoder) -> Result<()> {
    if model.config.family.is_gemma() {
        for weight in model
            .find_mut::<RmsNorm>()
            .into_iter()
            .flat_map(Module::parameters_mut)
        {
            weight.assign(weight.tensor()?.sub(1.0)?)?;
        }
    }
    Ok(())
}

/// The metadata under an architecture's name.
#[derive(Clone, Copy)]
struct Settings<'a>(&'a Metadata, &'a str);

impl<'a> Settings<'a> {
    fn get<T>(
        self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let key = format!("{}.{key}", self.1);
        let value = self.0.get(&key);
        value
            .map(|value| read(value).ok_or_else(|| format!("{key} is not {expected}")))
            .transpose()
    }

    fn size(self, key: &str) -> Result<Option<usize>, String> {
        self.get(key, "a whole number", |value| {
            value.as_u64()?.try_into().ok()
        })
    }

    fn number(self, key: &str) -> Result<Option<f64>, String> {
        self.get(key, "a number", Value::as_f64)
    }

    fn flag(self, key: &str) -> Result<Option<bool>, String> {
        self.get(key, "true or false", Value::as_bool)
    }

    fn required(self, key: &str) -> Result<usize, String> {
        self.size(key)?.ok_or_else(|| self.missing(key))
    }

    fn missing(self, key: &str) -> String {
        format!("{}.{key} is missing", self.1)
    }

    fn unsupported(self, key: &str, value: impl std::fmt::Display) -> String {
        format!("{}.{key} is {value}, which is not supported", self.1)
    }
}

fn identify(metadata: &Metadata) -> Result<(Settings<'_>, Family), String> {
    let name = metadata.get("general.architecture").and_then(Value::as_str);
    let name = name.ok_or("general.architecture is missing")?;
    let Some(&(_, family)) = ARCHITECTURES.iter().find(|it| it.0 == name) else {
        let known = ARCHITECTURES.map(|it| it.0).join(", ");
        return Err(format!(
            "the architecture {name} is not supported; expected one of {known}"
        ));
    };
    let settings = Settings(metadata, name);
    match (family, settings.size("expert_count")?.unwrap_or(0)) {
        (Qwen3Moe, _) | (_, 0) => Ok((settings, family)),
        (Llama, _) => Ok((settings, Mixtral)),
        (_, count) => Err(settings.unsupported("expert_count", count)),
    }
}

/// Takes the tensors that hold settings out of `tensors`.
fn read_config(metadata: &Metadata, tensors: &mut Tensors) -> Result<DecoderConfig, String> {
    let (settings, family) = identify(metadata)?;
    let hidden_size = settings.required("embedding_length")?;
    let heads = settings.required("attention.head_count")?;
    let hidden_per_head = hidden_size / heads.max(1);
    let head_dim = settings
        .size("attention.key_length")?
        .unwrap_or(hidden_per_head);
    let context_length = settings.required("context_length")?;
    let layers = check_layers(settings.required("block_count")?)?;
    let width_of = |key, may_differ: bool| match settings.size(key)? {
        Some(width) if width != 0 && may_differ => Ok(width),
        Some(width) if width != 0 && width != head_dim => Err(settings.unsupported(key, width)),
        _ => Ok(head_dim),
    };
    width_of("attention.value_length", false)?;
    let rotated = width_of("rope.dimension_count", family == Phi3)?;
    if settings.flag("attention.causal")? == Some(false) {
        return Err(settings.unsupported("attention.causal", false));
    }
    let rope = (family != Gpt2).then(|| read_rope(settings, tensors, rotated, context_length));
    let sliding_theta = settings.number("rope.freq_base_swa")?.unwrap_or(10_000.0);
    let (window, sliding) = read_window(settings, family, layers)?;
    let embedding = tensors
        .get("token_embd.weight")
        .ok_or("tensor token_embd.weight is missing")?;
    let has_bias = |parts: &[&str]| {
        let mut biases = tensors.keys().filter_map(|name| name.strip_suffix(".bias"));
        biases.any(|module| parts.iter().any(|part| module.ends_with(part)))
    };
    let (eps_key, activation) = match family {
        Gpt2 => ("attention.layer_norm_epsilon", Activation::GeluTanh),
        Gemma2 | Gemma3 => ("attention.layer_norm_rms_epsilon", Activation::GeluTanh),
        _ => ("attention.layer_norm_rms_epsilon", Activation::Silu),
    };
    let cap = |key, of_gemma2| match (family, settings.number(key)?) {
        (Gemma2, None) => Ok::<_, String>(Some(of_gemma2)),
        (Gemma2 | Gemma3, cap) => Ok(cap.filter(|&cap| cap != 0.0)),
        _ => Ok(None),
    };
    let intermediate_size = settings.required("feed_forward_length")?;
    let experts = matches!(family, Mixtral | Qwen3Moe).then(|| {
        let used = settings.required("expert_used_count")?;
        let usual = intermediate_size / if family == Mixtral { 1 } else { used.max(1) };
        Ok::<_, String>(Experts {
            count: settings.required("expert_count")?,
            used,
            width: settings
                .size("expert_feed_forward_length")?
                .unwrap_or(usual),
            normalizes: true,
            layers: vec![true; layers],
        })
    });
    let config = DecoderConfig {
        family,
        vocab_size: embedding.shape().first().copied().unwrap_or(0),
        hidden_size,
        intermediate_size,
        layers,
        heads,
        key_heads: settings.size("attention.head_count_kv")?.unwrap_or(heads),
        head_dim,
        context_length,
        norm_eps: settings
            .number(eps_key)?
            .ok_or_else(|| settings.missing(eps_key))?,
        activation,
        rope: rope.transpose()?,
        sliding_rope: (family == Gemma3).then(|| Rope::plain(sliding_theta, rotated)),
        sliding,
        window,
        attention_scale: attention_scale(family, layers, hidden_per_head, head_dim),
        scales_by_depth: false,
        attention_cap: cap("attn_logit_softcapping", 50.0)?.filter(|_| family == Gemma2),
        logit_cap: cap("final_logit_softcapping", 30.0)?,
        experts: experts.transpose()?,
        qkv_bias: has_bias(&["attn_q", "attn_k", "attn_v", "attn_qkv"]),
        output_bias: has_bias(&["attn_output"]),
        mlp_bias: has_bias(&["ffn_gate", "ffn_up", "ffn_down"]),
        tied: Some(!tensors.contains_key("output.weight")),
    };
    config.finish()
}

fn read_window(
    settings: Settings<'_>,
    family: Family,
    layers: usize,
) -> Result<(Option<usize>, Vec<bool>), String> {
    let window = settings.size("attention.sliding_window")?;
    let window = window.or((family == Gemma2).then_some(4096));
    let Some(window) = window.filter(|&window| window != 0) else {
        return Ok((None, vec![false; layers]));
    };
    let expected = "a period, or a flag for each layer";
    let listed = settings.get("attention.sliding_window_pattern", expected, |value| {
        let Some(flags) = value.as_array() else {
            return Some(sliding_layers(
                family,
                layers,
                Some(value.as_u64()? as usize),
            ));
        };
        let flags: Option<Vec<_>> = flags.iter().map(Value::as_bool).collect();
        flags.filter(|flags| flags.len() == layers)
    })?;
    let sliding = listed.unwrap_or_else(|| sliding_layers(family, layers, None));
    Ok((Some(window), sliding))
}

fn read_rope(
    settings: Settings<'_>,
    tensors: &mut Tensors,
    width: usize,
    context: usize,
) -> Result<Rope, String> {
    let factor = settings
        .number("rope.scaling.factor")?
        .or(settings.number("rope.scale_linear")?);
    let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
    let kind = settings
        .get("rope.scaling.type", "a string", Value::as_str)?
        .unwrap_or("linear");
    let trained_context =
        (settings.number("rope.scaling.original_context_length")?).unwrap_or(context as f64);
    let mut magnitude = settings.number("rope.scaling.attn_factor")?.unwrap_or(1.0);
    let scaling = match kind {
        "none" | "longrope" => Scaling::None,
        "linear" if factor == 1.0 => Scaling::None,
        "linear" => Scaling::Linear(factor),
        "yarn" => {
            magnitude *= Rope::yarn_magnitude(factor, 1.0);
            Scaling::Yarn {
                factor,
                trained_context,
                low_turns: settings
                    .number("rope.scaling.yarn_beta_slow")?
                    .unwrap_or(1.0),
                high_turns: settings
                    .number("rope.scaling.yarn_beta_fast")?
                    .unwrap_or(32.0),
                round: settings.flag("rope.scaling.yarn_truncate")?.unwrap_or(true),
            }
        }
        _ => return Err(settings.unsupported("rope.scaling.type", kind)),
    };
    let mut factors = |name| {
        let read = |stored: Stored| {
            let is_f32 = *stored.encoding() == Encoding::Dense(DType::F32);
            let bytes = stored
                .bytes()
                .ok()
                .filter(|_| is_f32 && scaling == Scaling::None);
            let bytes = bytes.ok_or_else(|| {
                format!("{name} is supported only in F32, and with no other scaling")
            })?;
            let (numbers, _) = bytes.as_chunks();
            Ok::<Vec<_>, String>(numbers.iter().copied().map(f32::from_le_bytes).collect())
        };
        tensors.remove(name).map(read).transpose()
    };
    let scaling = match [
        factors(ROPE_FACTORS)?,
        factors(SHORT_FACTORS)?,
        factors(LONG_FACTORS)?,
    ] {
        [Some(factors), ..] => Scaling::Listed(factors),
        [None, Some(short), Some(long)] => Scaling::Long {
            short,
            long,
            threshold: trained_context as usize,
        },
        [None, None, None] if kind != "longrope" => scaling,
        _ => {
            return Err(format!(
                "LongRoPE needs both {SHORT_FACTORS} and {LONG_FACTORS}"
            ));
        }
    };
    Ok(Rope {
        theta: settings.number("rope.freq_base")?.unwrap_or(10_000.0),
        width,
        scaling,
        magnitude,
    })
}
