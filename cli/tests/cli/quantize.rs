//! `quantize`, and running the files that it writes.

use std::fs;

use serde_json::json;
use tensorjack_nn::gguf::{Value, read_metadata};

use crate::support::*;

const GENERATE: [&str; 5] = [
    "generate",
    "--prompt",
    "the  theater</s>thé 123 🙂\n",
    "--max-tokens",
    "20",
];

fn quantize(model: &TinyModel, weights: &str) -> std::process::Command {
    let mut command = model.command(&["quantize", "--weights", weights]);
    command.arg("--out").arg(model.file("out.gguf"));
    command
}

#[test]
fn the_file_alone_runs_as_its_folder_does() {
    for (model, weights) in [
        (TinyModel::new(), "q4_0"),
        (TinyModel::sentencepiece(), "q8_0"),
    ] {
        quantize(&model, weights).text();
        let file = model.file("out.gguf");
        // Writing over the file that is being read must work too.
        on_model(&file, &["quantize"])
            .arg("--out")
            .arg(&file)
            .text();
        for chat in [None, Some("--chat")] {
            let from_folder = model
                .command(&GENERATE)
                .args(["--weights", weights])
                .args(chat)
                .json();
            assert_eq!(
                on_model(&file, &GENERATE).args(chat).json(),
                from_folder,
                "{weights}"
            );
        }
    }
}

#[test]
fn what_gguf_cannot_hold_is_refused_and_the_old_file_stays() {
    let model = TinyModel::new();
    fs::write(model.file("out.gguf"), "old").unwrap();
    quantize(&model, "nf4").assert_refused("nf4");
    model.set(
        "tokenizer.json",
        "pre_tokenizer",
        json!({"type": "Whitespace"}),
    );
    quantize(&model, "q8_0").assert_refused("Whitespace");
    assert_eq!(fs::read(model.file("out.gguf")).unwrap(), b"old");
}

#[test]
fn a_tokenizer_that_cannot_be_read_is_named() {
    let model = TinyModel::new();
    quantize(&model, "f16").text();
    let file = model.file("out.gguf");
    let whole = read_metadata(&file).unwrap();
    let text = |text: &str| Value::String(text.into());
    for (key, value, words) in [
        ("model", text("rwkv"), "rwkv"),
        ("pre", text("unheard-of"), "unheard-of"),
        (
            "tokens",
            Value::U8(1),
            "tokenizer.ggml.tokens has the wrong type",
        ),
        (
            "token_type",
            Value::Array(vec![]),
            "one entry for each token",
        ),
        ("merges", Value::Array(vec![text("one")]), "not two tokens"),
        (
            "merges",
            Value::Array(vec![text("x yz")]),
            "cannot read the tokenizer",
        ),
    ] {
        let mut metadata = whole.clone();
        metadata.insert(format!("tokenizer.ggml.{key}"), value);
        model.llama.save_gguf(&file, metadata).unwrap();
        on_model(&file, &GENERATE).assert_refused(words);
    }
}

#[test]
fn the_models_own_files_are_not_written_over() {
    let model = TinyModel::new();
    let weights = model.file("model.safetensors");
    let before = fs::read(&weights).unwrap();
    model
        .command(&["quantize"])
        .arg("--out")
        .arg(&weights)
        .assert_refused("this command reads it");
    assert!(fs::read(&weights).unwrap() == before);
}

#[test]
fn what_sentencepiece_does_to_a_text_is_kept_or_refused() {
    let model = TinyModel::sentencepiece();
    let ended = json!({"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 1]});
    model.set("tokenizer.json", "post_processor", ended);
    quantize(&model, "f32").text();
    let from_file = on_model(&model.file("out.gguf"), &GENERATE).json();
    assert_eq!(ids(&from_file["prompt_tokens"]).last(), Some(&1));
    assert_eq!(from_file, model.command(&GENERATE).json());
    model.set("tokenizer.json", "normalizer", json!({"type": "Lowercase"}));
    quantize(&model, "f32").assert_refused("Lowercase");
}

/// The first release wrote each file from a random model, and `generate` on it gave the JSON.
#[test]
fn files_of_the_first_release_give_its_results() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/data/gguf-v1");
    for name in ["bpe", "spm"] {
        let expected: serde_json::Value = read_json(folder.join(format!("{name}.json"))).unwrap();
        let flags = [
            "generate",
            "--chat",
            "--exact-activations",
            "--max-tokens",
            "20",
        ];
        let mut command = on_model(&folder.join(format!("{name}.gguf")), &flags);
        let result = command
            .args(["--prompt", "the  theater</s>thé 123 🙂"])
            .json();
        for key in ["prompt_tokens", "tokens", "text"] {
            assert_eq!(result[key], expected[key], "{name}");
        }
        for (id, logit) in expected["top_logits"].as_object().unwrap() {
            let error = result["top_logits"][id].as_f64().unwrap() - logit.as_f64().unwrap();
            assert!(error.abs() < 1e-4, "{name}");
        }
    }
}
