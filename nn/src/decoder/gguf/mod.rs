//! A Llama in a GGUF file: llama.cpp's names, settings and order of rows.

mod read;
mod write;

pub(super) use read::open;

const ROPE_FACTORS: &str = "rope_freqs.weight";

/// Each module's name in `transformers` and in llama.cpp.
const MODULES: [(&str, &str); 12] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

fn gguf_name(name: &str) -> String {
    let translated = MODULES.iter().find_map(|(ours, theirs)| {
        let (before, after) = name.split_once(ours)?;
        Some(format!(
            "{}{theirs}{after}",
            before.replace("model.layers.", "blk.")
        ))
    });
    translated.unwrap_or_else(|| name.into())
}

/// llama.cpp rotates neighbours and `transformers` rotates halves, so these rows differ in order.
fn is_rotated(gguf_name: &str) -> bool {
    gguf_name.contains(".attn_q.") || gguf_name.contains(".attn_k.")
}
