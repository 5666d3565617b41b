//! Each family through the commands, beside the tokens and logits of `transformers`.

use std::fs;
use std::path::Path;

use serde_json::json;
use tensorjack_nn::Checkpoint;

use crate::support::*;

/// A copy of each of `tensorjack-nn`'s models, whose tokens are their ids as words, and its record.
fn families() -> impl Iterator<Item = (TinyModel, Checkpoint)> {
    let all = Path::new(env!("CARGO_MANIFEST_DIR")).join("../nn/tests/nn/data/families");
    let folders: Vec<_> = all
        .read_dir()
        .unwrap()
        .map(|it| it.unwrap().path())
        .collect();
    assert_eq!(folders.len(), 9);
    folders.into_iter().map(|folder| {
        let model = TinyModel::new();
        model.become_family(&folder);
        (
            model,
            Checkpoint::open(folder.join("expected.safetensors")).unwrap(),
        )
    })
}

fn check_generation(backend: &str) {
    for (model, record) in families() {
        let get = |name| record.tensor(name, model.llama.device()).unwrap();
        let (greedy, logits) = (
            get("greedy").to_vec::<i32>().unwrap(),
            get("logits").to_vec::<f32>().unwrap(),
        );
        let words =
            |len| String::from_iter((0..len).map(|i| format!("{} ", (7 * i * i + 3 * i + 1) % 40)));
        let flags = [
            "generate",
            "--json",
            "--backend",
            backend,
            "--max-tokens",
            "12",
        ];
        let text = model
            .command(&flags)
            .args(["--prompt", &words(12), "--prompt", &words(24)])
            .text();
        let results: Vec<serde_json::Value> = text
            .lines()
            .map(|it| serde_json::from_str(it).unwrap())
            .collect();
        assert_eq!(results[0]["tokens"], json!(greedy[12..]), "{record:?}");
        for (id, logit) in results[1]["top_logits"].as_object().unwrap() {
            let expected = logits[23 * 40 + id.parse::<usize>().unwrap()];
            assert!(
                (logit.as_f64().unwrap() - f64::from(expected)).abs() < 1e-4,
                "{record:?}"
            );
        }
    }
}

#[test]
fn each_generates_on_the_cpu() {
    check_generation("cpu");
}

#[cfg(feature = "wgpu")]
#[test]
fn each_generates_on_wgpu() {
    if tensorjack(["devices", "--backend", "wgpu"])
        .output()
        .unwrap()
        .status
        .success()
    {
        check_generation("wgpu");
    } else {
        eprintln!("skipped: wgpu has no adapter");
    }
}

#[test]
fn each_trains_its_usual_layers_or_all_over_packed_weights() {
    for (model, record) in families() {
        fs::write(model.file("data.txt"), "1 2 3 4 5 6 7 8 9 10 11 12").unwrap();
        for targets in [&[][..], &["--targets", "all-linear"]] {
            let mut command = model.command(&[
                "finetune",
                "--steps",
                "4",
                "--lr",
                "0.01",
                "--weights",
                "q8_0",
                "--overwrite",
            ]);
            command.arg("--data").arg(model.file("data.txt"));
            let result = command
                .arg("--out")
                .arg(model.file("out"))
                .args(targets)
                .json();
            let loss = |step: usize| result["losses"][step].as_f64().unwrap();
            assert!(loss(3) < loss(0), "{record:?}: {result}");
        }
    }
}
