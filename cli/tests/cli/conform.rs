//! `conform` and `replay`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Run, tensorjack};

/// A case that negates `[1, 2]`, with these further keys.
fn negation(name: &str, keys: Value) -> String {
    let mut case = json!({
        "version": 1, "name": name, "outputs": ["y"],
        "inputs": {"x": vector([1, 2])},
        "steps": [{"op": "neg", "args": ["x"], "out": ["y"]}],
    });
    case.as_object_mut()
        .unwrap()
        .extend(keys.as_object().unwrap().clone());
    case.to_string()
}

fn vector(values: [i32; 2]) -> Value {
    json!({"dtype": "i32", "shape": [2], "values": values})
}

fn replay(folder: &TempDir, lines: &[String], out: &str) -> Command {
    fs::write(folder.path().join("cases.jsonl"), lines.join("\n")).unwrap();
    let mut command = tensorjack(["replay", "cases.jsonl", "--backend", "cpu", "--out", out]);
    command.current_dir(folder);
    command
}

fn results(folder: &TempDir) -> Vec<Value> {
    let text = fs::read_to_string(folder.path().join("out.jsonl")).unwrap();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn replay_goes_on_after_a_failure_and_its_status_tells_which_kind() {
    let folder = TempDir::new().unwrap();
    let right = negation("right", json!({"expect": {"y": vector([-1, -2])}}));
    let wrong = negation("wrong", json!({"expect": {"y": vector([-1, 2])}}));
    let refused = negation(
        "refused",
        json!({"steps": [{"op": "exp", "args": ["x"], "out": ["y"]}]}),
    );
    for (first, status, words) in [
        (refused, 0, "ERROR refused: exp"),
        (wrong, 1, "y at [1] is -2, expected 2"),
        ("{".into(), 2, "line 1"),
    ] {
        let output = replay(&folder, &[first, right.clone()], "out.jsonl")
            .output()
            .unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{printed}");
        assert!(
            printed.contains(words) && printed.contains("1 passed"),
            "{printed}"
        );
        assert_eq!(results(&folder)[1]["outputs"]["y"], vector([-1, -2]));
    }
}

#[test]
fn replay_computes_gradients() {
    let folder = TempDir::new().unwrap();
    let case = negation(
        "square",
        json!({
            "inputs": {"x": {"dtype": "f32", "shape": [], "values": [3], "requires_grad": true}},
            "steps": [{"op": "mul", "args": ["x", "x"], "out": ["loss"]}, {"op": "grad", "args": ["loss", "x"], "out": ["y"]}],
        }),
    );
    replay(&folder, &[case], "out.jsonl").text();
    assert_eq!(results(&folder)[0]["outputs"]["y"]["values"], json!([6.0]));
}

#[test]
fn replay_does_not_overwrite_its_cases() {
    let (folder, case) = (TempDir::new().unwrap(), negation("kept", json!({})));
    replay(&folder, std::slice::from_ref(&case), "./cases.jsonl")
        .assert_refused("cases.jsonl: this command reads it");
    assert_eq!(
        fs::read_to_string(folder.path().join("cases.jsonl")).unwrap(),
        case
    );
}

#[test]
fn conform_reports_the_same_cases_in_each_form() {
    let folder = TempDir::new().unwrap();
    let conform = || tensorjack(["conform", "--backend", "cpu", "--filter", "/softmax/bf16/"]);
    let names = conform().arg("--list").text();
    let summary = conform()
        .args(["--html", "a.html", "--junit", "a.xml"])
        .current_dir(&folder)
        .json();
    let cpu = &summary["backends"][0];
    assert_eq!(
        json!([
            cpu["name"],
            cpu["passed"],
            cpu["failed"],
            cpu["unsupported"]
        ]),
        json!(["cpu", names.lines().count(), 0, 0])
    );
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert!(names.lines().all(|name| read("a.xml").contains(name)));
    assert!(read("a.html").contains("<th>softmax</th>"));
}

#[test]
fn conform_logs_each_case_as_it_starts() {
    let name = "elementwise/exp/f32/contiguous/63";
    let mut conform = tensorjack(["conform", "--backend", "cpu", "--filter", name]);
    let output = conform
        .env("RUST_LOG", "tensorjack_conformance=debug")
        .output();
    let log = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(log.contains(&format!("running {name}")), "{log}");
}

#[test]
fn conform_does_not_pass_with_no_cases() {
    tensorjack(["conform", "--filter", "no-such-op"]).assert_refused("no-such-op");
    tensorjack(["conform", "--filter", "/exp/", "--skip", "exp"]).assert_refused("is not skipped");
}

#[test]
fn conform_picks_thorough_and_random_cases() {
    let list = |flags: &[&str]| tensorjack(["conform", "--list"]).args(flags).text();
    let is_listed = |flags| list(flags).contains("argmax/u8/contiguous/position-of-31-bits-last");
    assert!(
        !is_listed(&[])
            && is_listed(&["--thorough"])
            && !is_listed(&["--thorough", "--skip", "limits/"])
    );
    let summary = tensorjack([
        "conform",
        "--backend",
        "cpu",
        "--seed",
        "7",
        "--seconds",
        "1",
    ])
    .json();
    assert_eq!(
        [&summary["seed"], &summary["backends"][0]["failed"]],
        [7, 0]
    );
    assert_ne!(summary["backends"][0]["passed"], 0);
}

#[test]
fn conform_fails_a_known_failure_that_passes() {
    let folder = TempDir::new().unwrap();
    let list = folder.path().join("known.txt");
    let conform = || {
        let mut command = tensorjack([
            "conform",
            "--backend",
            "cpu",
            "--filter",
            "/exp/f32/contiguous/63",
        ]);
        command.arg("--known-failures").arg(&list);
        command
    };
    fs::write(&list, "/exp/f32/contiguous/63 a dropped tail").unwrap();
    assert_eq!(conform().output().unwrap().status.code(), Some(1));
    fs::write(&list, "/exp/f32/contiguous/63").unwrap();
    conform().assert_refused("known.txt: known failures, line 1");
}
