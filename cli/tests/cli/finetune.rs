//! `finetune`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

const TEXT: &str = "the heat at the théâtre, 12 times over, and then the heat once more\n";

fn finetune(model: &TinyModel, data: (&str, &str), out: &str, flags: &str) -> Command {
    fs::write(model.file(data.0), data.1).unwrap();
    let mut command = model.command(&["finetune"]);
    command
        .args(flags.split_whitespace())
        .arg("--data")
        .arg(model.file(data.0))
        .arg("--out")
        .arg(model.file(out));
    command
}

pub fn on_text(model: &TinyModel, out: &str, flags: &str) -> Command {
    finetune(
        model,
        ("data.txt", TEXT),
        out,
        &format!("--context 8 {flags}"),
    )
}

fn adapter(model: &TinyModel, out: &str) -> Vec<u8> {
    fs::read(model.file(out).join("adapter_model.safetensors")).unwrap()
}

pub fn losses(result: &Value) -> Vec<f64> {
    serde_json::from_value(result["losses"].clone()).unwrap()
}

/// Asserts exit status 2, with `words` after whatever progress came first.
#[track_caller]
fn assert_stops(mut command: Command, words: &str) {
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(2) && log.contains(words),
        "expected {words:?} in: {log}"
    );
}

/// The base model's loss at each token of the parts that are marked as learned.
fn base_losses(model: &TinyModel, parts: &[(&str, bool)]) -> Vec<f64> {
    let marked = parts
        .iter()
        .flat_map(|&(text, learned)| model.encode(text).into_iter().map(move |id| (id, learned)));
    let (ids, learned): (Vec<_>, Vec<_>) = marked.unzip();
    let logits = model.logits(&ids);
    let loss = |at: usize| {
        let row: Vec<f64> = logits[at - 1].iter().copied().map(f64::from).collect();
        row.iter().map(|logit| logit.exp()).sum::<f64>().ln() - row[ids[at] as usize]
    };
    (1..ids.len()).filter(|&at| learned[at]).map(loss).collect()
}

#[test]
fn each_kind_of_record_learns_its_own_tokens_however_they_are_batched() {
    let model = TinyModel::new();
    let template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}";
    model.set("tokenizer_config.json", "chat_template", template.into());
    let turns = [
        ("user", "x"),
        ("assistant", "yz"),
        ("user", "w"),
        ("assistant", "v"),
    ];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    let records = [
        json!({"text": "abc", "id": 1}),
        json!({"text": ""}),
        json!({"prompt": "why?", "completion": "so", "text": null}),
        json!({"messages": messages}),
        json!({"prompt": messages[..3], "completion": messages[3..]}),
    ];
    let expected = [
        base_losses(&model, &[("abc</s>", true)]),
        base_losses(&model, &[("why?", false), ("so</s>", true)]),
        base_losses(
            &model,
            &[
                ("u:x</s>a:", false),
                ("yz</s>", true),
                ("u:w</s>a:", false),
                ("v</s>", true),
            ],
        ),
        base_losses(
            &model,
            &[("u:x</s>a:yz</s>u:w</s>a:", false), ("v</s>", true)],
        ),
    ]
    .concat();
    let expected = expected.iter().sum::<f64>() / expected.len() as f64;

    let data = records.map(|record| format!("{record}\r\n\r\n")).concat();
    let run = |flags| {
        losses(
            &finetune(
                &model,
                ("data", &data),
                "out",
                &format!("--overwrite --steps 3 --lr 0.01 {flags}"),
            )
            .json(),
        )
    };
    let (together, apart) = (run("--batch-size 4"), run("--accumulate 4"));
    assert!(
        (together[0] - expected).abs() < 1e-5,
        "{together:?} does not start at {expected}"
    );
    assert!(
        together[2] < together[0] && (together[2] - apart[2]).abs() < 1e-4,
        "{together:?} and {apart:?}"
    );
}

#[test]
fn the_adapter_lowers_perplexity_over_a_float_or_a_packed_base() {
    let model = TinyModel::sentencepiece();
    for weights in ["f32", "nf4"] {
        on_text(
            &model,
            weights,
            &format!(
                "--weights {weights} --steps 30 --lr 0.02 --targets all-linear --batch-size 4"
            ),
        )
        .text();
        let score = |adapter: &[&str]| {
            let mut command = model.command(&[
                "perplexity",
                "--context",
                "9",
                "--weights",
                weights,
                "--text",
                "data.txt",
            ]);
            command.args(adapter).current_dir(model.path()).json()["perplexity"]
                .as_f64()
                .unwrap()
        };
        assert!(score(&["--adapter", weights]) < score(&[]) / 4.0);
    }
}

#[test]
fn a_run_that_is_killed_and_resumed_ends_as_one_that_was_not() {
    let model = TinyModel::new();
    let flags = "--steps 40 --save-every 3 --dropout 0.3 --warmup 4 --cosine --batch-size 2 --weight-decay 0.1 --resume";
    let whole = on_text(&model, "whole", flags).json();
    for lines in [1, 6, 9] {
        let mut child = on_text(&model, "killed", flags)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        assert!(
            BufReader::new(child.stderr.as_mut().unwrap())
                .lines()
                .take(lines)
                .count()
                > 0
        );
        child.kill().unwrap();
        child.wait().unwrap();
    }
    let resumed = on_text(&model, "killed", flags).json();
    assert!(resumed["step_seconds"].as_array().unwrap().len() < 40);
    assert_eq!(losses(&resumed), losses(&whole));
    assert!(adapter(&model, "killed") == adapter(&model, "whole"));
}

#[test]
fn a_checkpoint_of_version_1_resumes() {
    let model = TinyModel::new();
    let flags = "--rank 1 --targets 1.self_attn.v_proj --lr 0.05 --dropout 0.2 --steps 6 --resume";
    fs::create_dir(model.file("old")).unwrap();
    fs::write(
        model.file("old/checkpoint.safetensors"),
        include_bytes!("data/checkpoint-v1.safetensors"),
    )
    .unwrap();
    let (resumed, whole) = (
        on_text(&model, "old", flags).json(),
        on_text(&model, "new", flags).json(),
    );
    assert_eq!(resumed["step_seconds"].as_array().unwrap().len(), 3);
    assert!(
        losses(&resumed)
            .iter()
            .zip(losses(&whole))
            .all(|(a, b)| (a - b).abs() < 1e-4),
        "{resumed} and {whole}"
    );
}

#[test]
fn earlier_work_is_neither_replaced_nor_mixed_with_other_settings() {
    let model = TinyModel::new();
    on_text(&model, "out", "--steps 2").text();
    let before = adapter(&model, "out");
    on_text(&model, "out", "--steps 3").assert_refused("pass --resume");
    on_text(&model, "out", "--resume --steps 1").assert_refused("past --steps 1");
    on_text(&model, "out", "--resume --seed 1").assert_refused("had --seed 0, and this one has 1");
    assert_stops(
        on_text(&model, "out", "--resume --dtype bf16"),
        r#"had --dtype "f32""#,
    );
    finetune(
        &model,
        ("other.txt", "other text"),
        "out",
        "--context 8 --resume",
    )
    .assert_refused("another --data");
    fs::write(model.file("out/checkpoint.safetensors"), "damaged").unwrap();
    on_text(&model, "out", "--resume").assert_refused("cannot resume from");
    assert!(adapter(&model, "out") == before);
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_at_its_last_good_checkpoint() {
    let model = TinyModel::new();
    // The first step has a rate of zero, and the second ruins the adapter.
    let flags = |steps| format!("--steps {steps} --warmup 1 --lr 1e39 --save-every 1");
    on_text(&model, "good", &flags(1)).text();
    for (out, steps) in [("midway", 5), ("at-the-end", 2)] {
        assert_stops(
            on_text(&model, out, &flags(steps)),
            "holds step 1: the loss",
        );
        assert!(adapter(&model, out) == adapter(&model, "good"));
    }
}

#[test]
fn a_bad_line_is_reported_with_its_number() {
    let model = TinyModel::new();
    for (line, words) in [
        (r#"{"text": "cut"#, "EOF while parsing a string at column"),
        (r#"["a"]"#, "expected one JSON object"),
        (r#"{"text": 5}"#, "`text` must be a string"),
        (r#"{"txet": "a"}"#, "expected `text`"),
        (r#"{"prompt": "a"}"#, "`prompt` has no `completion`"),
        (r#"{"messages": [{"role": "user"}]}"#, "message 1 needs"),
        (
            r#"{"messages": [{"role": "user", "content": "a"}]}"#,
            "no message has the role `assistant`",
        ),
    ] {
        let data = format!("{{\"text\": \"fine\"}}\n\n{line}\n");
        finetune(&model, ("data.jsonl", &data), "out", "")
            .assert_refused(&format!("data.jsonl, line 3: {words}"));
    }
    finetune(&model, ("data.txt", " \n"), "out", "").assert_refused("is empty");
    assert!(!model.file("out").exists());
}

#[test]
fn chats_are_learned_as_their_authors_meant() {
    let model = TinyModel::new();
    let template = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role[0] }}:{{ m.content or m.tool_calls[0] }}</s>\
        {% endfor %}{% if add_generation_prompt %}a:{% endif %}";
    model.set("tokenizer_config.json", "chat_template", template.into());
    let turns = r#"{"role": "human", "content": "x"}, {"role": "Assistant ", "content": null, "tool_calls": ["f"]},
        {"role": "assistant", "content": "no", "weight": 0}, {"role": "gpt", "content": "yes", "weight": 1}"#;
    let record = format!(
        "\u{feff}{{\"tools\": [{{\"b\": 1, \"a\": 2}}], \"messages\": [{}]}}\n",
        turns.replace('\n', "")
    );
    let parts = [
        (r#"[{"b": 1, "a": 2}]u:x</s>a:"#, false),
        ("f</s>", true),
        ("a:no</s>a:", false),
        ("yes</s>", true),
    ];
    let expected = base_losses(&model, &parts);
    let train = |data: &str| finetune(&model, ("data.jsonl", data), "out", "--overwrite --steps 1");
    let loss = losses(&train(&record.repeat(2)).json())[0];
    assert!((loss - expected.iter().sum::<f64>() / 6.0).abs() < 1e-5);
    assert_stops(
        train(&record.replace(": 1}", ": 0.5}")),
        "message 4: `weight` is 0.5",
    );
    let log = train(&record.replace("gpt", "helper"))
        .output()
        .unwrap()
        .stderr;
    assert!(String::from_utf8_lossy(&log).contains("\"helper\" is unknown"));
}

#[test]
fn a_chat_of_many_turns_is_not_laid_out_again_for_each() {
    let model = TinyModel::new();
    let pair = [("user", "x"), ("assistant", "y")]
        .map(|(role, content)| json!({"role": role, "content": content}));
    let train = |number: &str, answers: usize| {
        let turns = format!(
            "{{% for m in messages %}}{number}{{{{ m.role[0] }}}}:{{{{ m.content }}}}</s>{{% endfor %}}"
        );
        let template = turns + "{% if add_generation_prompt %}a:{% endif %}";
        model.set("tokenizer_config.json", "chat_template", template.into());
        let record = json!({"messages": Vec::from_iter(pair.iter().cycle().take(2 * answers))});
        finetune(
            &model,
            ("data.jsonl", &record.to_string()),
            "out",
            "--overwrite --steps 1 --no-shuffle --context 31",
        )
    };
    let expected = base_losses(&model, &[("u:x</s>a:", false), ("y</s>", true)].repeat(4));
    assert!((losses(&train("", 1000).json())[0] - expected.iter().sum::<f64>() / 8.0).abs() < 1e-5);
    assert_stops(
        train("{{ loop.index if m.role == 'user' }}", 140),
        "limited to 128 answers",
    );
}

#[test]
fn another_matrix_another_first_adapter_or_a_second_run_is_refused() {
    use tensorjack_nn::Module;
    let mut model = TinyModel::new();
    let from = |model: &TinyModel, first: &str, out: &str, flags: &str| {
        let mut command = on_text(model, out, flags);
        command.arg("--adapter").arg(model.file(first));
        command
    };
    on_text(&model, "a", "--steps 1").json();
    on_text(&model, "b", "--steps 1 --seed 1").json();
    from(&model, "a", "c", "--steps 1").json();
    assert_stops(
        from(&model, "b", "c", "--steps 2 --resume"),
        "another --adapter",
    );
    from(&model, "a", "c", "--steps 2 --resume").json();
    from(&model, "b", "b", "--steps 1 --overwrite").json();
    from(&model, "b", "b", "--steps 2 --resume").json();

    let mut first = on_text(&model, "d", "--steps 99999 --save-every 99999")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(first.stderr.as_mut().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    let second = on_text(&model, "d", "--steps 1").output().unwrap();
    first.kill().and_then(|()| first.wait()).unwrap();
    assert!(String::from_utf8_lossy(&second.stderr).contains("another run is using"));

    let matrix = model
        .llama
        .parameter_mut("model.layers.1.mlp.up_proj.weight")
        .unwrap();
    matrix.tensor_mut().unwrap().mul_assign(1.001).unwrap();
    model.llama.save(&model.file("model.safetensors")).unwrap();
    assert_stops(
        on_text(&model, "a", "--steps 2 --resume"),
        "another --model",
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_long_record_takes_little_memory() {
    let model = TinyModel::new();
    let record = json!({"text": TEXT.repeat((2 << 20) / TEXT.len())}).to_string();
    let flags = "--context 8 --steps 1 --threads 1 --backend cpu";
    let run = finetune(&model, ("data.jsonl", &record), "out", flags);
    // Tokenized whole, the record needs more than twice this.
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -d 100000 && exec "$0" "$@""#]);
    limited.arg(run.get_program()).args(run.get_args());
    assert_eq!(losses(&limited.json()).len(), 1);
}

#[test]
fn checkpointing_activations_changes_no_bit_of_the_adapter() {
    let model = TinyModel::new();
    on_text(&model, "plain", "--steps 3 --dropout 0.2").json();
    on_text(
        &model,
        "lean",
        "--steps 3 --dropout 0.2 --checkpoint-activations",
    )
    .json();
    assert!(adapter(&model, "plain") == adapter(&model, "lean"));
}

fn perplexity(model: &TinyModel, folder: &str, flags: &[&str]) -> f64 {
    let mut command = Command::new(model.command(&[]).get_program());
    command.args([
        "perplexity",
        "--backend",
        "cpu",
        "--context",
        "64",
        "--text",
        "eval.txt",
        "--model",
        folder,
    ]);
    command.args(flags).current_dir(model.path()).json()["perplexity"]
        .as_f64()
        .unwrap()
}

fn validated(model: &TinyModel, out: &str, flags: &str) -> Command {
    fs::write(model.file("eval.txt"), "the heat once").unwrap();
    let mut command = finetune(
        model,
        ("data.txt", TEXT),
        out,
        &format!("--context 16 {flags}"),
    );
    command.arg("--eval-data").arg(model.file("eval.txt"));
    command
}

#[test]
fn validation_scores_the_first_the_best_and_the_last_adapter() {
    let model = TinyModel::new();
    let flags = "--lr 0.05 --dropout 0.1 --steps 200 --eval-every 2 --patience 2";
    let result = validated(&model, "out", flags).json();
    let scores: Vec<f64> = serde_json::from_value(result["eval_losses"].clone()).unwrap();
    let (last, best) = (
        scores.len() - 1,
        result["best_step"].as_u64().unwrap() as usize / 2,
    );
    assert!(
        losses(&result).len() == 2 * last && last == best + 2 && last < 100,
        "{result}"
    );
    for (at, flags) in [
        (0, &[][..]),
        (best, &["--adapter", "out/best"]),
        (last, &["--adapter", "out"]),
    ] {
        assert!(
            (perplexity(&model, ".", flags).ln() - scores[at]).abs() < 1e-4,
            "{result}"
        );
    }
    let plain = finetune(
        &model,
        ("data.txt", TEXT),
        "plain",
        "--context 16 --lr 0.05 --dropout 0.1 --steps 6",
    )
    .json();
    assert_eq!(losses(&plain), losses(&result)[..6]);
}

#[test]
fn a_full_run_resumes_and_saves_a_model_that_loads() {
    let model = TinyModel::new();
    model.set("config.json", "torch_dtype", "bfloat16".into());
    let full = |out, flags| validated(&model, out, &format!("--full --lr 0.003 {flags}"));
    let whole = full("whole", "--steps 6").json();
    full("parts", "--steps 2").json();
    assert_eq!(
        losses(&full("parts", "--steps 6 --resume").json()),
        losses(&whole)
    );
    let (first, last) = (
        whole["eval_losses"][0].as_f64().unwrap(),
        whole["eval_losses"][1].as_f64().unwrap(),
    );
    assert!(
        last < first && (perplexity(&model, "parts", &[]).ln() - last).abs() < 1e-4,
        "{whole}"
    );
    assert!(
        fs::read_to_string(model.file("whole/config.json"))
            .unwrap()
            .contains("\"float32\"")
    );

    assert_stops(full("", "--overwrite"), "holds the model to be trained");
    assert_stops(full("new", "--weights nf4"), "cannot train nf4 weights");
    assert_stops(
        validated(&model, "whole", "--lr 0.003 --resume"),
        "had --full true",
    );
}
