//! Proof that the suite catches bugs: a good backend gets one fault at a time.

mod accelerator;
mod blind;
mod custom_kernels;
mod faults;
mod faulty;
mod mistakes;
mod reports;
mod shadow;
mod variants;

use tensorjack::{CoreError, DType, Device};
use tensorjack_conformance::{CaseFile, Report, Suite};

use crate::faults::Fault;
use crate::faulty::{Faulty, Kernel};

fn sound() -> Device {
    Faulty::device("", |c| c.right(), &[])
}

fn failed(report: &Report) -> usize {
    report.failures().count()
}

/// Checks that the suite finds the fault, for the right reason, and that what it saves shows it.
fn find(op: &'static str, kernel: Kernel, filter: &str) -> Result<(), String> {
    let (device, folder) = (
        Faulty::device(op, kernel, &[]),
        tempfile::tempdir().unwrap(),
    );
    let report = Suite::new()
        .with_filter(filter)
        .with_fail_fast(true)
        .with_failure_folder(folder.path())
        .run(&device);
    let failure = report.failures().next().ok_or("it was missed")?;
    // An error would mean that the fault is written wrongly, and not that its result was seen.
    if ![
        "elements are wrong",
        ": element ",
        "expected an error",
        "stay in use",
        "out of range",
    ]
    .iter()
    .any(|words| failure.message().contains(words))
    {
        return Err(format!("it failed in an unplanned way: {failure}"));
    }
    let without_fault = Suite::new().with_filter(failure.name()).run(&sound());
    if failed(&without_fault) > 0 {
        return Err(format!("the case fails without it: {without_fault}"));
    }
    for file in folder.path().read_dir().unwrap() {
        let case = CaseFile::open(file.unwrap().path())
            .unwrap()
            .cases()
            .next()
            .unwrap()
            .unwrap();
        if case.replay(&device, None).fault().is_none() || !case.replay(&sound(), None).passed() {
            return Err(format!(
                "the saved case does not tell it from a sound backend: {failure}"
            ));
        }
    }
    println!("{op}: {failure}");
    Ok(())
}

fn find_all(faults: &[Fault], filter: impl Fn(&str) -> String) {
    let outcomes = faults.iter().map(|&(fault, op, kernel)| {
        find(op, kernel, &filter(op)).map_err(|why| format!("{op} {fault}: {why}"))
    });
    let problems: Vec<_> = outcomes.filter_map(Result::err).collect();
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

/// The cases of one op. Those of `linear` include its packed forms.
fn cases_of(op: &str) -> String {
    if op == "linear" {
        op.into()
    } else {
        format!("/{op}/")
    }
}

#[test]
fn faults_in_layouts_are_caught() {
    find_all(faults::LAYOUTS, cases_of);
}

#[test]
fn faults_at_sizes_are_caught() {
    find_all(faults::SIZES, cases_of);
}

#[test]
fn faults_on_special_values_are_caught() {
    find_all(faults::SPECIAL_VALUES, cases_of);
}

#[test]
fn faults_in_ties_are_caught() {
    find_all(faults::TIES, cases_of);
}

#[test]
fn faults_in_precision_are_caught() {
    find_all(faults::PRECISION, cases_of);
}

#[test]
fn faults_in_meaning_are_caught() {
    find_all(faults::MEANINGS, cases_of);
}

#[test]
fn side_effects_are_caught() {
    find_all(faults::SIDE_EFFECTS, cases_of);
}

#[test]
fn broken_contracts_are_caught() {
    find_all(faults::CONTRACTS, |_| "contracts/".into());
}

#[test]
fn a_thousandth_off_is_caught_in_every_op_with_a_bound() {
    let ops = "arange randn reciprocal sqrt rsqrt exp expm1 log log1p sin cos tanh erf sigmoid silu softplus gelu \
        div floor_divide pow sum mean prod logsumexp var cumsum scatter_add index_add matmul linear softmax \
        log_softmax layer_norm rms_norm rope attention cross_entropy conv2d conv_transpose2d avg_pool2d batch_norm \
        cross_entropy_backward layer_norm_backward rms_norm_backward max_pool2d_backward avg_pool2d_backward \
        conv2d_weight_backward";
    let off: Kernel = |c| {
        let y = c.right()?;
        if y.dtype() == DType::F32 {
            y.mul(1.001)
        } else {
            Ok(y)
        }
    };
    find_all(
        &ops.split(' ')
            .map(|op| ("is off by 0.1%", op, off))
            .collect::<Vec<_>>(),
        |op| format!("/{op}/f32/"),
    );
}

#[test]
fn half_an_f16_step_in_a_chain_is_caught() {
    let nudged: Kernel = |c| match c.right()? {
        y if y.dtype() == DType::F32 && c.x().dtype() == DType::F16 => y.mul(1.0 + 1.0 / 4096.0),
        y => Ok(y),
    };
    find("cast", nudged, "/chain/f32/").unwrap();
}

#[test]
fn a_failure_shrinks_to_one_element() {
    let device = Faulty::device("exp", |c| c.right()?.minimum(20), &[]);
    let report = Suite::new()
        .with_filter("/exp/f32/contiguous/70001")
        .run(&device);
    let failure = report.failures().next().unwrap().to_string();
    assert!(
        failure.contains("x0: f32 [1] = ") && failure.contains("y at [0] is 20.0, expected"),
        "{failure}"
    );
}

#[test]
fn a_panic_fails_its_case_and_the_run_goes_on() {
    let device = Faulty::device(
        "neg",
        |c| {
            if c.x().numel() == 63 {
                panic!("odd size")
            } else {
                c.right()
            }
        },
        &[],
    );
    let report = Suite::new().with_filter("/neg/f32/").run(&device);
    let failures: Vec<_> = report
        .failures()
        .map(|failure| (failure.name(), failure.message()))
        .collect();
    assert_eq!(
        failures,
        [("elementwise/neg/f32/contiguous/63", "panic: odd size")]
    );
    assert_eq!(
        report.passed_count() + 1,
        Suite::new().with_filter("/neg/f32/").names().len()
    );
}

#[test]
fn declining_the_core_fails_and_other_dtypes_count_as_unsupported() {
    let counts = |device: &Device, filter| {
        let report = Suite::new().with_filter(filter).run(device);
        [
            report.passed_count(),
            failed(&report),
            report.unsupported_count(),
        ]
    };
    let nothing = Faulty::device("", |c| c.right(), DType::ALL);
    for dtype in ["f32", "i32", "u32", "bool"] {
        assert_eq!(
            counts(&nothing, format!("/maximum/{dtype}/stepped/3x")),
            [0, 1, 0],
            "{dtype}"
        );
    }
    assert_eq!(
        counts(&nothing, "/maximum/f16/stepped/3x".into()),
        [0, 0, 1]
    );
    let claims_f16 = Faulty::device(
        "maximum",
        |c| Err(CoreError::unsupported("maximum", c.x().dtype(), "faulty")),
        &[],
    );
    assert_eq!(
        counts(&claims_f16, "/maximum/f16/stepped/3x".into()),
        [0, 1, 0]
    );
}

#[test]
fn decompositions_need_only_the_core() {
    let core = Faulty::device(
        "",
        |c| c.right(),
        &[DType::U8, DType::I64, DType::F16, DType::BF16, DType::F64],
    );
    for filter in [
        "/f32/offset/",
        "/i32/offset/",
        "/bool/offset/",
        "/rand/f32/",
        "/randn/f32/",
        "/eye/f32/",
        "/arange/f32/",
        "contracts/",
    ] {
        let report = Suite::new().with_filter(filter).run(&core);
        assert!(report.passed(), "{report}");
    }
}
