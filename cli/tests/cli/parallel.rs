//! `--parallel`.

use std::fs::{self, File};
use std::process::Command;

use serde_json::Value;

use crate::finetune::{losses, on_text};
use crate::support::*;

/// `command` on this many ranks of `mpirun`, or as it is for none.
fn launched(ranks: usize, command: Command) -> Command {
    if ranks == 0 {
        return command;
    }
    let mut job = Command::new("mpirun");
    job.args(
        "--allow-run-as-root --oversubscribe --mca btl self,tcp --mca btl_tcp_if_include lo -n"
            .split(' '),
    )
    .arg(ranks.to_string())
    .arg(command.get_program())
    .args(command.get_args());
    job.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    job
}

/// The ranks of `mpirun`, and the flags.
fn modes() -> Vec<(usize, &'static str)> {
    let mut modes = vec![
        (0, "--parallel layerwise --memory-limit 150KB"),
        (0, "--parallel pipeline --devices cpu,cpu"),
        (0, "--parallel tensor --devices cpu,cpu,cpu"),
    ];
    if cfg!(feature = "mpi") {
        modes.extend([(3, "--parallel pipeline"), (2, "--parallel tensor")]);
    }
    modes
}

#[test]
fn every_mode_observes_what_a_resident_run_does() {
    let (model, mut modes) = (TinyModel::new(), modes());
    #[cfg(feature = "wgpu")]
    if tensorjack(["devices", "--backend", "wgpu"])
        .output()
        .unwrap()
        .status
        .success()
    {
        modes.extend([
            (0, "--parallel pipeline --devices cpu,wgpu"),
            (0, "--parallel tensor --devices wgpu,cpu"),
        ]);
    }
    let observe = |(ranks, flags): (usize, &str), out: &str| {
        let mut command = model.command(&["observe", "--prompt", "the heat"]);
        command
            .args(flags.split_whitespace())
            .arg("--out")
            .arg(model.file(out));
        launched(ranks, command).text();
        read_json::<Value>(model.file(out)).unwrap()["order"].clone()
    };
    let order = observe((0, ""), "resident.json");
    assert!(order.as_array().unwrap().len() > 20);
    for mode in modes.drain(..) {
        assert_eq!(observe(mode, "other.json"), order, "{mode:?}");
        tensorjack(["diff"])
            .args(["resident.json", "other.json"].map(|it| model.file(it)))
            .text();
    }
}

#[test]
fn every_mode_says_the_same_once() {
    let model = TinyModel::new();
    fs::write(model.file("turns"), "the heat\nat the\n").unwrap();
    let chat = |(ranks, flags): (usize, &str)| {
        let mut command = model.command(&[
            "chat",
            "--max-tokens",
            "5",
            "--temperature",
            "1",
            "--seed",
            "3",
        ]);
        command.args(flags.split_whitespace());
        launched(ranks, command)
            .stdin(File::open(model.file("turns")).unwrap())
            .text()
    };
    let expected = chat((0, ""));
    modes()
        .into_iter()
        .for_each(|mode| assert_eq!(chat(mode), expected, "{mode:?}"));
    // With no seed, ranks that drew their own would stop at different tokens.
    let flags =
        "--parallel tensor --devices cpu,cpu --temperature 5 --stop e --stop t --max-tokens 80";
    model
        .command(&["generate", "--prompt", "a"])
        .args(flags.split(' '))
        .json();
}

#[test]
fn finetune_follows_one_process() {
    let model = TinyModel::new();
    let run = |ranks: usize, flags: &str| {
        let flags = format!("--steps 4 --batch-size 3 --lr 0.01 --overwrite {flags}");
        losses(&launched(ranks, on_text(&model, "out", &flags)).json())
    };
    let (expected, mut modes) = (
        run(0, ""),
        vec![
            (0, "--parallel data --devices cpu,cpu --shard-optimizer"),
            (0, "--parallel layerwise"),
        ],
    );
    modes.extend(cfg!(feature = "mpi").then_some((2, "--parallel data")));
    for (ranks, flags) in modes {
        let found = run(ranks, flags);
        assert!(
            found.len() == 4
                && found
                    .iter()
                    .zip(&expected)
                    .all(|(a, b)| (a - b).abs() < 1e-4),
            "{flags}: {found:?}, not {expected:?}"
        );
    }
}

#[test]
fn what_cannot_run_is_refused() {
    let model = TinyModel::new();
    for (flags, words) in [
        (
            "--memory-limit 150KB",
            "--parallel layerwise --memory-limit SIZE",
        ),
        ("--parallel tensor", "needs --devices"),
        ("--parallel data --devices cpu,cpu", "is for finetune"),
        ("--parallel layerwise --devices cpu,cpu", "one device"),
        ("--parallel tensor --devices cpu,nothing", "nothing"),
        (
            "--parallel tensor --devices cpu,cpu,cpu,cpu,cpu",
            "too few rows or heads",
        ),
    ] {
        model
            .command(&["generate", "--prompt", "a"])
            .args(flags.split(' '))
            .assert_refused(words);
    }
}
