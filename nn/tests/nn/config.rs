//! `config.json`, as people have it.

use serde_json::json;
use tensorjack::Result;
use tensorjack_nn::LlamaConfig;

use crate::support::*;

#[test]
fn null_missing_and_harmless_keys_give_the_defaults() -> Result<()> {
    let sizes = r#""vocab_size": 9, "hidden_size": 8, "intermediate_size": 4,
        "num_hidden_layers": 1, "num_attention_heads": 2"#;
    let with = |keys: &str| LlamaConfig::from_json(&format!("\u{feff}{{{sizes}, {keys}}}"));
    let explicit = with(
        r#""num_key_value_heads": 2, "head_dim": 4, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
        "rope_theta": 10000, "attention_bias": false, "mlp_bias": false, "hidden_act": "silu""#,
    )?;
    for keys in [
        r#""unknown": {"key": [1]}"#,
        r#""num_key_value_heads": null, "head_dim": null, "rope_scaling": null, "rope_parameters": null,
        "rope_theta": null, "mlp_bias": null, "sliding_window": null, "architectures": null"#,
        r#""model_type": "mistral", "sliding_window": 2048, "partial_rotary_factor": 1.0, "head_dim": 4.0,
        "num_key_value_heads": null, "max_position_embeddings": 2048"#,
        r#""sliding_window": 4, "use_sliding_window": false, "rope_scaling": {}, "rope_interleaved": false"#,
    ] {
        assert_eq!(with(keys)?, explicit, "{keys}");
    }
    let mistral = r#""model_type": "mistral", "num_attention_heads": 16, "head_dim": 2"#;
    let its_defaults =
        r#""num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072"#;
    assert_eq!(with(mistral)?, with(&format!("{mistral}, {its_defaults}"))?);
    assert_ne!(
        with(mistral)?,
        with(&format!(r#"{mistral}, "sliding_window": null"#))?
    );
    let stretched = with(r#""rope_scaling": {"type": "linear", "factor": 4}"#)?;
    assert_eq!(stretched.context_length(), 2048);
    Ok(())
}

#[test]
fn settings_that_are_wrong_or_not_implemented_are_refused_by_name() {
    for (changes, words) in [
        (json!({"model_type": "gemma"}), "gemma"),
        (
            json!({"architectures": ["LlamaForSequenceClassification"]}),
            "SequenceClassification",
        ),
        (json!({"hidden_act": "mish"}), "hidden_act is \"mish\""),
        (
            json!({"model_type": "gemma3_text", "use_bidirectional_attention": true}),
            "use_bidirectional_attention",
        ),
        (
            json!({"model_type": "gpt2", "add_cross_attention": true}),
            "add_cross_attention",
        ),
        (
            json!({"model_type": "mixtral", "num_experts_per_tok": 9}),
            "num_experts_per_tok is 9",
        ),
        (
            json!({"model_type": "mistral", "sliding_window": 0}),
            "sliding_window is 0",
        ),
        (
            json!({"model_type": "gemma2", "layer_types": ["full_attention"]}),
            "1 entries for 2 layers",
        ),
        (
            json!({"model_type": "phi3", "partial_rotary_factor": 0.2}),
            "rotates 3 of 16",
        ),
        (json!({"sliding_window": 512}), "sliding_window is 512"),
        (
            json!({"layer_types": ["full_attention", "sliding_attention"]}),
            "sliding_attention",
        ),
        (
            json!({"partial_rotary_factor": 0.5}),
            "partial_rotary_factor",
        ),
        (
            json!({"rope_parameters": {"partial_rotary_factor": 0.5}}),
            "partial_rotary_factor",
        ),
        (
            json!({"rope_parameters": {"full_attention": {"rope_theta": 7}}}),
            "in rope_parameters, full_attention",
        ),
        (json!({"rope_interleaved": true}), "rope_interleaved"),
        (
            json!({"quantization_config": {"bits": 4}}),
            "quantization_config",
        ),
        (
            json!({"rope_scaling": {"rope_type": "mrope"}}),
            "in rope_scaling, rope_type is \"mrope\"",
        ),
        (
            json!({"rope_scaling": {"factor": 2}}),
            "rope_type is missing",
        ),
        (
            json!({"rope_scaling": {"type": "llama3", "factor": 2}}),
            "low_freq_factor is missing",
        ),
        (
            json!({"rope_scaling": {"type": "linear", "factor": 0}}),
            "rope_scaling",
        ),
        (json!({"rope_theta": -1}), "rope_theta is -1"),
        (json!({"rms_norm_eps": -1}), "rms_norm_eps is -1"),
        (json!({"hidden_size": null}), "hidden_size is missing"),
        (
            json!({"hidden_size": "32"}),
            "hidden_size is \"32\"; expected a whole number",
        ),
        (json!({"vocab_size": 1e30}), "vocab_size"),
        (
            json!({"num_attention_heads": 0, "head_dim": null}),
            "num_attention_heads is 0",
        ),
        (
            json!({"num_key_value_heads": 3}),
            "not a multiple of num_key_value_heads",
        ),
        (json!({"head_dim": 7}), "head_dim is 7"),
    ] {
        assert_refused(LlamaConfig::from_json(&config_with(&changes)), words);
    }
    assert_refused(
        LlamaConfig::from_json(&"[".repeat(100_000)),
        "recursion limit",
    );
}
