//! A decoder in a GGUF file: llama.cpp's names, settings and order of rows.

mod read;
mod settings;
mod write;

pub(super) use read::{center_norms, open};

use super::family::Family;

const ROPE_FACTORS: &str = "rope_freqs.weight";
const SHORT_FACTORS: &str = "rope_factors_short.weight";
const LONG_FACTORS: &str = "rope_factors_long.weight";

/// A Mixtral is a `llama` that has experts.
const ARCHITECTURES: [(&str, Family); 8] = [
    ("llama", Family::Llama),
    ("qwen2", Family::Qwen2),
    ("qwen3", Family::Qwen3),
    ("qwen3moe", Family::Qwen3Moe),
    ("gemma2", Family::Gemma2),
    ("gemma3", Family::Gemma3),
    ("phi3", Family::Phi3),
    ("gpt2", Family::Gpt2),
];

/// Each module's name in `transformers` and in llama.cpp.
const MODULES: [(&str, &str); 31] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("transformer.wte", "token_embd"),
    ("transformer.wpe", "position_embd"),
    ("transformer.ln_f", "output_norm"),
    ("ln_1", "attn_norm"),
    ("attn.c_attn", "attn_qkv"),
    ("attn.c_proj", "attn_output"),
    ("ln_2", "ffn_norm"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
];

fn architecture(family: Family) -> &'static str {
    let found = ARCHITECTURES.iter().find(|it| it.1 == family);
    found.map_or("llama", |it| it.0)
}

fn gguf_name(family: Family, name: &str) -> String {
    let (names, (module, kind)) = (family.names(), name.rsplit_once('.').unwrap_or_default());
    let layers = format!("{}.{}.", names.model, names.layers);
    let translated = MODULES.iter().find_map(|&(ours, theirs)| {
        let before = module.strip_suffix(ours)?.replace(&layers, "blk.");
        let is_after = names.attention.norm_after == Some(ours);
        let theirs = if is_after {
            "post_attention_norm"
        } else {
            theirs
        };
        Some(format!("{before}{theirs}.{kind}"))
    });
    translated.unwrap_or_else(|| name.into())
}

/// For a `llama`, llama.cpp rotates neighbours and `transformers` halves, so these rows differ in order.
fn is_rotated(family: Family, gguf_name: &str) -> bool {
    architecture(family) == "llama"
        && (gguf_name.contains(".attn_q.") || gguf_name.contains(".attn_k."))
}

fn is_experts(gguf_name: &str) -> bool {
    gguf_name.ends_with("_exps.weight")
}

/// No key holds it: llama.cpp knows the largest Gemmas by their depth.
fn attention_scale(family: Family, layers: usize, hidden_per_head: usize, head_dim: usize) -> f64 {
    let is_27b = matches!(
        (family, layers),
        (Family::Gemma2, 46) | (Family::Gemma3, 62)
    );
    1.0 / (if is_27b { hidden_per_head } else { head_dim } as f64).sqrt()
}

/// Which layers have the window, if every `period`th has not. 0 means all.
fn sliding_layers(family: Family, layers: usize, period: Option<usize>) -> Vec<bool> {
    let period = period.unwrap_or(match family {
        Family::Gemma2 => 2,
        Family::Gemma3 => 6,
        _ => 0,
    });
    (1..=layers).map(|it| !it.is_multiple_of(period)).collect()
}
