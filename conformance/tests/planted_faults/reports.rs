//! What a report says about a fault, and what it saves.

use std::path::Path;
use std::sync::Weak;
use std::time::Duration;

use serde_json::json;
use tensorjack::DType::{BF16, F16, F32, F64, I64, U8};
use tensorjack::op::{Op, TransformerOp};
use tensorjack::{CoreError, Device};
use tensorjack_conformance::{CaseFile, Report, Suite};

use crate::accelerator::{self, Bug};
use crate::faulty::{Faulty, Kernel};
use crate::{failed, sound};

fn run(filter: &str, device: &Device) -> Report {
    Suite::new().with_filter(filter).run(device)
}

fn counts(report: &Report) -> [usize; 3] {
    [
        report.passed_count(),
        failed(report),
        report.unsupported_count(),
    ]
}

/// Whether each case of a file has no fault, run in order on `device`.
fn replay(file: &Path, device: &Device) -> Vec<bool> {
    let file = CaseFile::open(file).unwrap();
    let cases = file.cases().map(Result::unwrap);
    cases
        .map(|case| case.replay(device, None).fault().is_none())
        .collect()
}

#[test]
fn a_report_leads_with_the_kernel_that_the_failures_share() {
    let report = run(
        "/f32/pitched-transposed/grown-1",
        &accelerator::device(Some(Bug::TransposePitch)),
    );
    assert!(failed(&report) > 50);
    let suspects = &json!(report)["suspects"];
    assert_eq!(suspects.as_array().unwrap().len(), 1, "{suspects}");
    assert_eq!(
        [&suspects[0]["kernel"], &suspects[0]["failed"]],
        [&json!("Copy"), &json!(failed(&report))]
    );
    let text = report.to_string();
    let lines: Vec<_> = text
        .lines()
        .skip_while(|line| !line.starts_with("SUSPECT"))
        .collect();
    assert!(lines[0].starts_with("SUSPECT Copy: "), "{text}");
    assert_eq!(lines[2], "  ran Copy");
}

/// Keeps the `eps` of the first call of each shape.
const STALE_EPS: Kernel = |c| {
    let mut plans = c.backend.plans.lock().unwrap();
    let op = plans.entry(c.x().shape().into()).or_insert(c.op.clone());
    c.run(op.clone())
};

fn stale() -> Device {
    Faulty::device("rms_norm", STALE_EPS, &[])
}

#[test]
fn a_failure_that_needs_an_earlier_case_is_saved_with_it() {
    let folder = tempfile::tempdir().unwrap();
    let report = Suite::new()
        .with_filter("transformer/rms_norm/f32/contiguous/")
        .with_fresh_replay(|file| Some(replay(file, &stale()).iter().all(|&passed| passed)))
        .with_failure_folder(folder.path())
        .run(&stale());
    let first = &json!(report)["failures"][0];
    assert_eq!(
        first["name"],
        "transformer/rms_norm/f32/contiguous/large-eps"
    );
    assert!(
        first["note"]
            .as_str()
            .unwrap()
            .starts_with("it passes when replayed alone: "),
        "{first}"
    );
    let file = Path::new(first["file"].as_str().unwrap());
    assert_eq!(replay(file, &stale()), [true, false]);
    assert_eq!(replay(file, &sound()), [true, true]);
}

#[test]
fn with_no_fresh_replay_the_history_is_sought_on_the_same_device() {
    // Uses the `eps` of the call before, if that had the same shape.
    let lagging: Kernel = |c| {
        let mut plans = c.backend.plans.lock().unwrap();
        let last = plans.remove(c.x().shape()).unwrap_or(c.op.clone());
        *plans = [(c.x().shape().into(), c.op.clone())].into();
        c.run(last)
    };
    let report = run(
        "transformer/rms_norm/f32/contiguous/",
        &Faulty::device("rms_norm", lagging, &[]),
    );
    let text = report.to_string();
    assert!(
        text.contains("large-eps")
            && text.contains("leaves something behind\n  after transformer/"),
        "{text}"
    );
}

/// What `conformance_tests!` defines, for one test's sake.
mod stale_backend {
    pub fn run(test: &str) {
        let device = Ok::<_, String>(super::stale());
        tensorjack_conformance::__run_test(
            test,
            device,
            tensorjack_conformance::Suite::new(),
            module_path!(),
            Some(env!("CARGO_TARGET_TMPDIR")),
        );
    }

    mod conformance {
        #[test]
        #[ignore = "the test of the harness runs it, in a new process"]
        fn replay() {
            super::run("replay");
        }
    }
}

#[test]
fn the_harness_replays_in_a_new_process() {
    let panic =
        std::panic::catch_unwind(|| stale_backend::run("transformer/rms_norm/f32/contiguous"));
    let report = panic.unwrap_err().downcast::<String>().unwrap();
    assert!(
        report.contains("an earlier case leaves something behind"),
        "{report}"
    );
}

#[test]
fn a_history_names_what_changed_and_saves_its_calls() {
    let folder = tempfile::tempdir().unwrap();
    let suite = Suite::new().with_filter("history/rms_norm/f32/contiguous/new-attributes-3x5x16");
    let report = suite.with_failure_folder(folder.path()).run(&stale());
    let first = &json!(report)["failures"][0];
    assert!(
        first["message"].as_str().unwrap().contains("one with eps="),
        "{first}"
    );
    let passed = replay(Path::new(first["file"].as_str().unwrap()), &stale());
    assert_eq!(
        passed.iter().position(|passed| !passed),
        Some(passed.len() - 1)
    );
    assert!(passed.len() > 1);
}

#[test]
fn a_large_failure_shrinks_to_its_threshold_and_is_saved_as_a_tile() {
    let wraps: Kernel = |c| {
        let y = c.right()?.flatten(0, -1)?;
        match y.numel().checked_sub(1 << 16) {
            Some(past) => y.slice_scatter(&y.narrow(0, 0, past)?, 0, 1 << 16),
            None => Ok(y),
        }
    };
    let (device, folder) = (
        Faulty::device("neg", wraps, &[]),
        tempfile::tempdir().unwrap(),
    );
    let suite = Suite::new().with_filter("/neg/f32/contiguous/address-of-16");
    let report = suite.with_failure_folder(folder.path()).run(&device);
    // 819 matrices of 80 are the most that fit 16 bits.
    let text = report.to_string();
    assert!(
        text.contains("x0: f32 [820, 5, 16] in tiles of [3, 5, 16]")
            && text.contains("which is element 65536"),
        "{text}"
    );
    let summary = json!(report);
    let file = Path::new(summary["failures"][0]["file"].as_str().unwrap());
    assert!(file.metadata().unwrap().len() < 20_000);
    assert_eq!(
        [replay(file, &device), replay(file, &sound())],
        [[false], [true]]
    );
}

#[test]
fn a_write_past_an_output_meets_a_guard() {
    let overruns: Kernel = |c| {
        let allocations = c.backend.allocations.lock().unwrap();
        let mut live = allocations.iter().filter_map(Weak::upgrade);
        let is_input = |memory: &_| std::sync::Arc::ptr_eq(memory, &c.memory[0]);
        if let Some(next) = live.next_back().filter(|memory| !is_input(memory)) {
            let mut contents = next.contents.lock().unwrap();
            *contents = contents.slice_scatter(&contents.narrow(0, 0, 1)?.zeros_like()?, 0, 0)?;
        }
        c.right()
    };
    let report = run(
        "elementwise/exp/f32/contiguous/63",
        &Faulty::device("exp", overruns, &[]),
    );
    let message = report.failures().next().unwrap().message();
    assert_eq!(
        message,
        "exp wrote outside its output: a guard of 252 bytes changed from byte 0"
    );
}

#[test]
fn a_case_over_the_stated_limit_is_unsupported_above_the_minimum() {
    let limited = |max_buffer_bytes| {
        Faulty {
            max_buffer_bytes,
            ..Faulty::new("", |c| c.right())
        }
        .open()
    };
    let giant = "elementwise/add/f32/contiguous/giant";
    assert_eq!(counts(&run(giant, &limited(64 << 20))), [0, 0, 1]);
    assert_eq!(
        counts(&run(
            "/gather/f32/contiguous/position-of-24",
            &limited(64 << 20)
        )),
        [0, 0, 1]
    );
    assert_eq!(
        counts(&run(
            "elementwise/add/f32/contiguous/70001",
            &limited(1 << 16)
        )),
        [0, 1, 0]
    );
    // A limit that the device did not state excuses nothing.
    let refuses: Kernel = |_| Err(CoreError::oom("no room"));
    assert_eq!(
        counts(&run(giant, &Faulty::device("add", refuses, &[]))),
        [0, 1, 0]
    );
}

#[test]
fn unsupported_cases_are_counted_by_what_they_lack() {
    let device = Faulty {
        lacks: &[F16, F64],
        max_buffer_bytes: 64 << 20,
        ..Faulty::new("", |c| c.right())
    };
    let suite = Suite::new().with_filter("elementwise/add/f");
    let names = suite.names();
    let report = suite.run(&device.open()).to_string();
    let lines: Vec<_> = (report.lines())
        .filter_map(|line| line.strip_prefix("UNSUPPORTED "))
        .collect();
    assert_eq!(lines.len(), 3, "{report}");
    for (part, cause) in [
        ("/f16/", "f16 is unsupported"),
        ("/f64/", "f64 is unsupported"),
        ("/f32/contiguous/giant", "67108864"),
    ] {
        let alike: Vec<_> = names.iter().filter(|name| name.contains(part)).collect();
        let start = format!("{} like {}: ", alike.len(), alike[0]);
        let is_its = |line: &&str| line.starts_with(&start) && line.contains(cause);
        assert!(lines.iter().any(is_its), "{start}\n{report}");
    }
}

#[test]
fn a_stored_dtype_must_move_and_need_not_compute() {
    let storing = |op, kernel| {
        Faulty {
            lacks: &[BF16],
            stores: &[BF16],
            ..Faulty::new(op, kernel)
        }
        .open()
    };
    let device = storing("", |c| c.right());
    assert_eq!(counts(&run("/cast/bf16/stepped/3x", &device)), [1, 0, 0]);
    assert_eq!(counts(&run("/maximum/bf16/stepped/3x", &device)), [0, 0, 1]);
    assert!(run("/bf16/offset/", &device).passed());
    let declines = storing("cast", |_| {
        Err(CoreError::unsupported("cast", BF16, "faulty"))
    });
    assert_eq!(counts(&run("/cast/bf16/stepped/3x", &declines)), [0, 1, 0]);
}

#[test]
fn chains_use_only_the_dtypes_that_a_device_has() {
    let core = Faulty::device("", |c| c.right(), &[U8, I64, F16, BF16, F64]);
    assert_eq!(counts(&run("/chain/f32/", &core)), [30, 0, 0]);
}

#[test]
fn known_failures_are_reported_and_fail_once_they_pass() {
    let device = Faulty::device(
        "exp",
        |c| c.right()?.mul(if c.x().numel() == 63 { 2 } else { 1 }),
        &[],
    );
    let with = |list| {
        Suite::new()
            .with_filter("elementwise/exp/f32/contiguous/")
            .with_known_failures(list)
    };
    let all = with("").unwrap().names().len();
    let list = "# Ours\r\n\r\n/exp/f32/contiguous/63\tthe tail is doubled\r\n";
    let report = with(list).unwrap().run(&device);
    assert!(report.passed());
    assert_eq!(counts(&report), [all - 1, 0, 0]);
    let known: Vec<_> = report
        .known_failures()
        .map(|(it, why)| (it.name(), why))
        .collect();
    assert_eq!(
        known,
        [("elementwise/exp/f32/contiguous/63", "the tail is doubled")]
    );
    assert!(
        report
            .to_string()
            .contains("KNOWN the tail is doubled: 1 failed")
    );

    let mended = with(list).unwrap().run(&sound());
    assert_eq!(counts(&mended), [all - 1, 1, 0]);
    assert!(
        mended
            .to_string()
            .contains("63: it passes, and `/exp/f32/contiguous/63` lists it")
    );

    for (list, words) in [
        ("\n/exp/", "line 2: `/exp/` needs a reason"),
        ("/epx/ typo", "no case's name contains `/epx/`"),
    ] {
        assert!(with(list).unwrap_err().to_string().contains(words));
    }
}

#[test]
fn random_cases_find_a_size_that_no_fixed_case_has() {
    let at_some_widths: Kernel = |c| match c.op {
        Op::Transformer(TransformerOp::Softmax { .. })
            if c.x().dtype() == F32 && (2..5).contains(&c.x().numel()) =>
        {
            c.right()?.mul(2)
        }
        _ => c.right(),
    };
    let device = Faulty::device("softmax", at_some_widths, &[]);
    assert!(run("transformer/softmax/f32/", &device).passed());
    // Each run ends at its failure, long before its time.
    let random = |filter: &str| {
        let suite = Suite::new().with_random(1, Duration::from_secs(600));
        suite.with_filter(filter).with_fail_fast(true)
    };
    let report = random("/softmax/f32/").run(&device);
    let name = report.failures().next().unwrap().name();
    assert_eq!(counts(&random(name).run(&device)), [0, 1, 0]);
    assert_eq!(counts(&random(name).run(&sound())), [1, 0, 0]);
}
