//! Chat templates and tokenizers. The texts are those of `transformers`, and the ids of GGUF llama.cpp's.

use std::fs;

use serde_json::{Value, json};
use tensorjack_nn::gguf::{self, read_metadata};
use tensorjack_text::{Message, Tokenizer};

use crate::support::*;

fn tokenizer(model: &TinyModel) -> Tokenizer {
    Tokenizer::from_folder(model.path()).unwrap()
}

fn quantized(model: &TinyModel) -> Tokenizer {
    let file = model.file("out.gguf");
    model.command(&["quantize"]).arg("--out").arg(&file).text();
    Tokenizer::from_gguf(file).unwrap()
}

fn added(content: &str, special: bool, normalized: bool) -> Value {
    json!({"content": content, "special": special, "normalized": normalized})
}

#[test]
fn templates_give_the_text_of_transformers_from_a_folder_and_from_gguf() {
    let model = TinyModel::new();
    for (key, value) in [
        ("pad_token", json!("</s>")),
        ("own_token", json!("<s>")),
        ("bos_token", json!(null)),
    ] {
        model.set("tokenizer_config.json", key, value);
    }
    model.set("config.json", "bos_token_id", json!(0));
    let cases = [
        (
            "{{ messages[0] | tojson }}",
            r#"{"role": "user", "content": "<é> & 'x'\n"}"#,
        ),
        (
            "{{ 'é🙂' | tojson(ensure_ascii=true) }}",
            r#""\u00e9\ud83d\ude42""#,
        ),
        (
            "{{ {'b': [1.0, 1e-7], 'a': {}} | tojson(indent=1) }}",
            "{\n \"b\": [\n  1.0,\n  1e-07\n ],\n \"a\": {}\n}",
        ),
        (
            "{{ {'b': none, 'a': true} | tojson(sort_keys=true, separators=(',', ':')) }}",
            r#"{"a":true,"b":null}"#,
        ),
        (
            "{{ {'b': none, 'a': [true, \"it's\"]} }} {{ ['x'] | string }}",
            r#"{'b': None, 'a': [True, "it's"]} ['x']"#,
        ),
        (
            "{{ tools is none and documents is none }} {{ tools is iterable }}",
            "True False",
        ),
        (
            "{%generation%}a{%- endgeneration+%} generation",
            "a generation",
        ),
        (
            "[{{ bos_token }}|{{ pad_token }}|{{ own_token }}|{{ unk_token }}]",
            "[|</s>|<s>|]",
        ),
        (
            "{{ strftime_now('%Y') | int > 2024 }} {{ strftime_now('%d %b') | length }}",
            "True 6",
        ),
    ];
    fs::write(
        model.file("chat_template.jinja"),
        cases.map(|it| it.0).join("~"),
    )
    .unwrap();
    for tokenizer in [tokenizer(&model), quantized(&model)] {
        let text = tokenizer.chat(&[Message::new("user", "<é> & 'x'\n")], false);
        assert_eq!(
            Vec::from_iter(text.unwrap().split('~')),
            cases.map(|it| it.1)
        );
    }
}

#[test]
fn a_template_that_runs_away_is_stopped() {
    let model = TinyModel::new();
    for (inner, words) in [
        ("", "at the limit of 5010000 steps"),
        ("{{ x }}", "over the limit of 268435456 bytes"),
    ] {
        let loops =
            "{% set x = 'x' * 9999 %}{% for a in range(99999) %}{% for b in range(99999) %}";
        fs::write(
            model.file("chat_template.jinja"),
            format!("{loops}{inner}{{% endfor %}}{{% endfor %}}"),
        )
        .unwrap();
        model
            .command(&["generate", "--chat", "--prompt", "a"])
            .assert_refused(words);
    }
}

#[test]
fn tokens_that_only_the_settings_have_are_added_and_print_as_themselves() {
    let model = TinyModel::new();
    let decoder =
        json!({"265": added("<|end|>", true, false), "264": added("Zürich", false, true)});
    model.set("tokenizer_config.json", "added_tokens_decoder", decoder);
    model.set("tokenizer_config.json", "pad_token", json!("<pad>"));
    model.set(
        "tokenizer_config.json",
        "additional_special_tokens",
        json!(["<x>"]),
    );
    let expected = [model.encode("é"), vec![264, 265, 266, 267]].concat();
    for tokenizer in [tokenizer(&model), quantized(&model)] {
        assert_eq!(
            tokenizer.encode("éZürich<|end|><pad><x>", false).unwrap(),
            expected
        );
        assert_eq!(tokenizer.decode(&expected).unwrap(), "éZürich");
    }
}

#[test]
fn a_special_token_that_is_normalized_is_not_printed_and_keeps_its_text_in_gguf() {
    let model = TinyModel::sentencepiece();
    let decoder = json!({"1": added("</s>", true, true)});
    model.set("tokenizer_config.json", "added_tokens_decoder", decoder);
    let ids = [model.encode("the"), vec![1]].concat();
    for tokenizer in [tokenizer(&model), quantized(&model)] {
        assert_eq!(tokenizer.encode("the </s>", false).unwrap(), ids);
        assert_eq!(tokenizer.decode(&ids).unwrap(), "the");
    }
    let metadata = read_metadata(model.file("out.gguf")).unwrap();
    assert_eq!(
        metadata["tokenizer.ggml.tokens"].as_array().unwrap()[1].as_str(),
        Some("</s>")
    );
}

#[test]
fn a_llama_tokenizer_marks_spaces_as_its_settings_say_and_gguf_keeps_that() {
    for (key, value, expected) in [
        ("legacy", true, "▁a </s> ▁a"),
        ("legacy", false, "▁a </s> a"),
        ("add_prefix_space", false, "a </s> a"),
    ] {
        let model = TinyModel::sentencepiece();
        model.set(
            "tokenizer_config.json",
            "tokenizer_class",
            json!("LlamaTokenizerFast"),
        );
        model.set("tokenizer_config.json", key, json!(value));
        let names = model.tokenizer();
        let expected: Vec<_> = expected
            .split(' ')
            .map(|it| names.token_to_id(it).unwrap())
            .collect();
        for tokenizer in [tokenizer(&model), quantized(&model)] {
            assert_eq!(
                tokenizer.encode("a</s>a", false).unwrap(),
                expected,
                "{key} {value}"
            );
        }
    }
}

#[test]
fn gguf_names_its_way_of_cutting_text_and_the_end_of_a_turn() {
    let model = TinyModel::new();
    model.set("tokenizer.json", "normalizer", json!({"type": "NFC"}));
    let decoder =
        json!({"264": added("<|end|>", false, false), "265": added("<|im_end|>", false, false)});
    model.set("tokenizer_config.json", "added_tokens_decoder", decoder);
    assert!(quantized(&model).end_tokens().ends_with(&[264, 265]));
    let file = model.file("out.gguf");
    let mut metadata = read_metadata(&file).unwrap();
    // Only some join digits, and only some begin a text with a token.
    for (name, len) in [
        ("smaug-bpe", 1),
        ("dbrx", 1),
        ("falcon3", 2),
        ("pixtral", 3),
        ("deepseek-r1-qwen", 2),
        ("stablelm2", 2),
    ] {
        metadata.remove("tokenizer.ggml.add_bos_token");
        metadata.insert(
            "tokenizer.ggml.pre".into(),
            gguf::Value::String(name.into()),
        );
        model.llama.save_gguf(&file, metadata.clone()).unwrap();
        assert_eq!(
            Tokenizer::from_gguf(&file)
                .unwrap()
                .encode("12", true)
                .unwrap()
                .len(),
            len,
            "{name}"
        );
    }
}
