//! `generate` and `bench`.

use std::fs;

use serde_json::json;
use tensorjack_nn::Module;

use crate::support::*;

const GENERATE: [&str; 5] = ["generate", "--prompt", "- the é", "--max-tokens", "40"];

fn ranked(logits: &[f32]) -> Vec<u32> {
    let mut ids: Vec<u32> = (0..logits.len() as u32).collect();
    ids.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    ids
}

#[test]
fn each_token_is_the_likeliest_and_the_text_is_theirs() {
    let model = TinyModel::new();
    let result = model.command(&GENERATE).json();
    let (prompt, tokens) = (ids(&result["prompt_tokens"]), ids(&result["tokens"]));
    assert_eq!(
        (&prompt, tokens.len(), &result["backend"]),
        (&model.encode(GENERATE[2]), 40, &json!("cpu"))
    );

    let logits = &model.logits(&[&prompt[..], &tokens].concat())[prompt.len() - 1..];
    assert_eq!(
        tokens,
        logits[..40]
            .iter()
            .map(|logits| ranked(logits)[0])
            .collect::<Vec<_>>()
    );
    assert_eq!(result["top_logits"].as_object().unwrap().len(), 5);
    for id in &ranked(&logits[0])[..5] {
        let given = result["top_logits"][id.to_string()].as_f64().unwrap();
        assert!((given - f64::from(logits[0][*id as usize])).abs() < 1e-4);
    }
    let text = model.tokenizer().decode(&tokens, true).unwrap();
    assert_eq!(result["text"], text);
    assert_eq!(model.command(&GENERATE).text(), text + "\n");
}

#[test]
fn an_end_token_stops_it_whether_a_number_or_in_a_list() {
    let tokens = ids(&TinyModel::new().command(&GENERATE).json()["tokens"]);
    let (end, len) = (
        tokens[3],
        1 + tokens.iter().position(|&token| token == tokens[3]).unwrap(),
    );
    for (file, value) in [
        ("config.json", json!(end)),
        ("generation_config.json", json!([279, end])),
    ] {
        let model = TinyModel::new();
        model.set(file, "eos_token_id", value);
        assert_eq!(
            ids(&model.command(&GENERATE).json()["tokens"]),
            tokens[..len]
        );
        model.set(file, "eos_token_id", json!("two"));
        model
            .command(&GENERATE)
            .assert_refused(&format!("{file}: eos_token_id is \"two\""));
    }
}

#[test]
fn files_saved_on_windows_or_with_unknown_keys_work_like_the_clean_ones() {
    let model = TinyModel::new();
    let clean = model.command(&GENERATE).arg("--chat").json();
    for file in
        ["config.json", "tokenizer.json", "tokenizer_config.json"].map(|name| model.file(name))
    {
        let text = fs::read_to_string(&file)
            .unwrap()
            .replacen('{', r#"{"note": {"by": "me"},"#, 1);
        let text = format!("\u{feff}{text}\n\n").replace('\n', "\r\n");
        fs::write(
            file,
            text.encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>(),
        )
        .unwrap();
    }
    assert_eq!(model.command(&GENERATE).arg("--chat").json(), clean);
}

#[test]
fn chat_renders_the_template_and_adds_no_second_begin_token() {
    let model = TinyModel::sentencepiece();
    let chat = || {
        model.command(&[
            "generate",
            "--chat",
            "--prompt",
            " the ",
            "--max-tokens",
            "0",
        ])
    };
    assert_eq!(
        ids(&chat().json()["prompt_tokens"]),
        model.encode("<s>the</s>>")
    );
    model.set("tokenizer_config.json", "chat_template", json!(null));
    chat().assert_refused("no chat template");
    fs::write(
        model.file("chat_template.jinja"),
        "{{ raise_exception('a system message is needed') }}",
    )
    .unwrap();
    chat().assert_refused("a system message is needed");
}

#[test]
fn sampling_repeats_for_a_seed_and_differs_between_seeds() {
    let model = TinyModel::new();
    let sample = |seed| {
        model
            .command(&GENERATE)
            .args(["--temperature", "1", "--seed", seed])
            .json()
    };
    assert_eq!(sample("1"), sample("1"));
    assert_ne!(sample("1")["tokens"], sample("2")["tokens"]);
}

#[test]
fn the_context_bounds_the_prompt_and_the_continuation() {
    let model = TinyModel::new();
    // Settings left in a tokenizer must not cut the prompt.
    model.set(
        "tokenizer.json",
        "truncation",
        json!({"max_length": 8, "stride": 0, "strategy": "LongestFirst"}),
    );
    let generate = |len| {
        model.command(&[
            "generate",
            "--prompt",
            &"x".repeat(len),
            "--max-tokens",
            "99999999999",
        ])
    };
    assert_eq!(ids(&generate(CONTEXT - 2).json()["tokens"]).len(), 3);
    generate(CONTEXT + 1).assert_refused("97 tokens, and the model's context is 96");
    generate(0).assert_refused("the prompt is empty");
    let begun = TinyModel::sentencepiece()
        .command(&["generate", "--prompt", "", "--max-tokens", "1"])
        .json();
    assert_eq!(begun["prompt_tokens"], json!([0]));
}

#[test]
fn a_broken_model_gets_one_message() {
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        let model = TinyModel::new();
        let whole = fs::read(model.file(file)).unwrap();
        fs::write(model.file(file), &whole[..whole.len() / 2]).unwrap();
        model.command(&GENERATE).assert_refused(file);
        fs::remove_file(model.file(file)).unwrap();
        model.command(&GENERATE).assert_refused(file);
    }
    let mut model = TinyModel::new();
    on_model(&model.file("absent.gguf"), &GENERATE).assert_refused("absent.gguf does not exist");
    let weight = model.llama.parameter_mut("model.norm.weight").unwrap();
    weight.tensor_mut().unwrap().mul_assign(f32::NAN).unwrap();
    model.llama.save(&model.file("model.safetensors")).unwrap();
    model.command(&GENERATE).assert_refused("is NaN");
    model.set(
        "tokenizer.json",
        "normalizer",
        json!({"type": "Precompiled", "precompiled_charsmap": 1}),
    );
    model
        .command(&GENERATE)
        .assert_refused("tokenizer.json is not a valid tokenizer");
}

#[test]
fn bench_reports_both_speeds_within_the_context() {
    let model = TinyModel::new();
    let bench = |len| {
        model.command(&[
            "bench",
            "--weights",
            "q8_0",
            "--threads",
            "1",
            "--new-tokens",
            "4",
            "--prompt-tokens",
            len,
        ])
    };
    let report = bench("16").json();
    for key in ["prefill_tokens_per_s", "decode_tokens_per_s"] {
        assert!(report[key].as_f64().unwrap() > 0.0);
    }
    bench("97").assert_refused("context of 96");
    // Every run starts from the depth, or these would outgrow the context.
    bench("16").args(["--depth", "80"]).json();
    bench("16")
        .args(["--depth", "81"])
        .assert_refused("97 tokens are more");
}

#[test]
fn a_tokenizer_that_breaks_only_in_use_gets_one_message() {
    let model = TinyModel::new();
    let framed = json!([{"SpecialToken": {"id": "absent", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let step = json!({"type": "TemplateProcessing", "single": framed, "pair": framed, "special_tokens": {}});
    model.set("tokenizer.json", "post_processor", step);
    model
        .command(&GENERATE)
        .assert_refused("tokenizer failed on the text: it is malformed");
}

#[cfg(unix)]
#[test]
fn an_optional_file_that_is_a_broken_link_is_named() {
    for file in ["generation_config.json", "chat_template.jinja"] {
        let model = TinyModel::new();
        std::os::unix::fs::symlink("lost", model.file(file)).unwrap();
        model.command(&GENERATE).assert_refused(file);
    }
}

fn json_lines(command: &mut std::process::Command) -> Vec<serde_json::Value> {
    let text = command.arg("--json").text();
    text.lines()
        .map(|it| serde_json::from_str(it).unwrap())
        .collect()
}

#[test]
fn a_batch_gives_each_prompt_the_tokens_that_it_gets_alone() {
    let model = TinyModel::new();
    // The second runs out of context before the others end.
    let prompts = ["the", &"x".repeat(CONTEXT - 4), "- the é 12"];
    for flags in [
        "",
        "--temperature 1 --seed 3 --top-k 9 --repetition-penalty 1.5",
    ] {
        let run = |prompts: &[&str]| {
            let mut command = model.command(&["generate", "--max-tokens", "12"]);
            command.args(prompts.iter().flat_map(|it| ["--prompt", it]));
            let results = json_lines(command.args(flags.split_whitespace()));
            Vec::from_iter(
                results
                    .iter()
                    .map(|it| (ids(&it["tokens"]), it["text"].clone())),
            )
        };
        let together = run(&prompts);
        assert_eq!(together, prompts.map(|it| run(&[it])).concat());
        assert!(together[1].0.len() <= 5 && together[2].0.len() == 12);
    }
    model
        .command(&GENERATE)
        .args(["--prompt", ""])
        .assert_refused("prompt 2: the prompt is empty");
}

#[test]
fn each_flag_of_sampling_takes_effect() {
    let model = TinyModel::new();
    let run = |flags: &str| {
        model
            .command(&GENERATE)
            .args(flags.split_whitespace())
            .json()
    };
    let greedy = run("");
    for narrowest in ["--top-k 1", "--top-p 0", "--min-p 1"] {
        assert_eq!(
            run(&format!("--temperature 5 {narrowest}")),
            greedy,
            "{narrowest}"
        );
    }
    let distinct = |result: &serde_json::Value| {
        std::collections::BTreeSet::from_iter(ids(&result["tokens"])).len()
    };
    assert!(distinct(&greedy) < 40 && distinct(&run("--repetition-penalty 1000")) == 40);

    let text = greedy["text"].as_str().unwrap();
    let stop: String = text.chars().skip(5).take(3).collect();
    let stopped = model
        .command(&GENERATE)
        .args(["--stop", "never", "--stop", &stop])
        .json();
    assert_eq!(stopped["text"], text[..text.find(&stop).unwrap()]);
    assert!(ids(&stopped["tokens"]).len() < 20);
}

#[test]
fn chat_keeps_the_conversation() {
    let model = TinyModel::new();
    let template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}a:";
    model.set("tokenizer_config.json", "chat_template", template.into());
    fs::write(model.file("stdin"), "\u{feff}one\r\n\r\ntwo").unwrap();
    let mut chat = model.command(&["chat", "--system", "be", "--max-tokens", "4"]);
    let replies = json_lines(chat.stdin(fs::File::open(model.file("stdin")).unwrap()));
    let first = replies[0]["text"].as_str().unwrap();
    let whole = format!("s:be</s>u:one</s>a:{first}</s>u:two</s>a:");
    let alone = model
        .command(&["generate", "--max-tokens", "4", "--prompt", &whole])
        .json();
    assert_eq!(replies.len(), 2);
    for key in ["prompt_tokens", "tokens"] {
        assert_eq!(replies[1][key], alone[key]);
    }
}

#[test]
fn a_prompt_is_read_in_pieces_from_where_it_leaves_the_last() {
    let model = TinyModel::new();
    model.set("config.json", "max_position_embeddings", json!(2000));
    let files = tensorjack_text::ModelFiles::open(model.path()).unwrap();
    let (llama, tokenizer) = (
        files
            .load(Default::default(), model.llama.device())
            .unwrap(),
        files.tokenizer().unwrap(),
    );
    let (sender, reports) = std::sync::mpsc::channel();
    let generator = tensorjack_text::Generator::new(&llama, &tokenizer);
    let mut generator = generator.with_progress(|done, _| sender.send(done).unwrap());
    for prompt in ["x".repeat(1100), "x".repeat(1090) + "yz"] {
        generator.complete(&prompt).unwrap();
    }
    assert_eq!(
        Vec::from_iter(reports.try_iter()),
        [0, 512, 1024, 1100, 1090, 1092]
    );
}
