use serde_json::json;
use tensorjack::backend::DeviceKind;

use super::*;

const MARKUP: &str = "</pre><script>alert(\"x\" & 'y')</script>]]>\u{1b}";

fn report() -> Report {
    let passed = |share, route| Verdict::Passed {
        share,
        route: Some(route),
    };
    let records = [
        ("exp", DType::F32, passed(0.25, Route::Native)),
        ("exp", DType::F32, passed(0.5, Route::Native)),
        ("exp", DType::F64, Verdict::Unsupported(MARKUP.into())),
        ("silu", DType::F32, passed(0.125, Route::Decomposed)),
        (
            "silu",
            DType::F16,
            Verdict::Failed(Box::new(Failure::new("elementwise/silu", MARKUP))),
        ),
    ];
    let record = |(op, dtype, verdict)| Record {
        name: format!("elementwise/{op}"),
        op,
        dtype: Some(dtype),
        verdict,
        faulted: false,
        kernels: Vec::new(),
        time: Duration::ZERO,
    };
    Report::new(
        DeviceInfo::new(MARKUP, 0, DeviceKind::Gpu).with_description(MARKUP),
        records.map(record).into(),
    )
}

#[test]
fn unsupported_is_never_counted_as_passed() {
    let summary = json!(report());
    assert_eq!(
        [
            &summary["passed"],
            &summary["failed"],
            &summary["unsupported"]
        ],
        [3, 1, 1]
    );
    assert_eq!(
        summary["cells"][0],
        json!({"op": "exp", "dtype": "f32", "passed": 2, "failed": 0, "unsupported": 0, "route": "native", "worst_share": 0.5})
    );
    let table = report().to_string();
    let row: Vec<_> = table.lines().nth(2).unwrap().split_whitespace().collect();
    assert_eq!(
        row,
        ["elementwise", "3", "1", "1", "1", "1", "0", "0.50", "(exp)"]
    );
    assert!(
        junit::Suites(&[report()])
            .to_string()
            .contains(r#"tests="5" failures="1" errors="0" skipped="1""#)
    );
}

#[test]
fn the_page_shows_each_cell_and_links_its_failure() {
    let page = html::Page(&[report()]).to_string();
    for part in [
        r#"0 unsupported">0.50<"#,
        r#"class="decomposed""#,
        ">n/a<",
        r##"href="#0/elementwise/silu""##,
        r#"id="0/elementwise/silu""#,
    ] {
        assert!(page.contains(part), "{part}");
    }
}

#[test]
fn names_and_messages_stay_text() {
    for document in [
        html::Page(&[report()]).to_string(),
        junit::Suites(&[report()]).to_string(),
    ] {
        assert!(document.contains("&#60;script&#62;alert(&#34;x&#34; &#38; &#39;y&#39;)"));
        assert!(
            ["<script", "\"x\"", "]]>", "\u{1b}"]
                .iter()
                .all(|raw| !document.contains(raw))
        );
    }
}

#[test]
fn a_report_passes_only_with_a_passed_case_and_no_failure() {
    let passed = |kept: std::ops::Range<usize>| {
        let mut report = report();
        report.records = report.records.drain(kept).collect();
        report.passed()
    };
    assert_eq!(
        [0..4, 0..5, 2..3, 0..0].map(passed),
        [true, false, false, false]
    );
}

#[test]
fn the_page_has_the_ops_of_every_report() {
    let [mut exp, mut silu] = [report(), report()];
    exp.records.retain(|record| record.op == "exp");
    silu.records.retain(|record| record.op == "silu");
    let page = html::Page(&[exp, silu]).to_string();
    assert_eq!(page.matches("<th>exp</th>").count(), 1);
    assert_eq!(page.matches("<th>silu</th>").count(), 1);
}

#[test]
fn a_kernel_that_most_cases_run_is_not_blamed_for_two_others() {
    let mut records = Vec::new();
    for (kernels, fails, count) in [
        (&["Copy", "Unary(Exp)"][..], true, 8),
        (&["Unary(Exp)"], true, 2),
        (&["Copy", "Unary(Log)"], true, 7),
        (&["Unary(Log)"], true, 1),
        (&["Copy", "Unary(Neg)"], false, 100),
    ] {
        records.extend((0..count).map(|_| Record {
            name: String::new(),
            op: "",
            dtype: None,
            verdict: match fails {
                true => Verdict::Failed(Box::new(Failure::new("", ""))),
                false => Verdict::passed(),
            },
            faulted: fails,
            kernels: kernels.iter().map(ToString::to_string).collect(),
            time: Duration::ZERO,
        }));
    }
    assert_eq!(
        json!(suspects::suspects(&records)),
        json!([
            {"kernel": "Unary(Exp)", "failed": 10, "passed": 0},
            {"kernel": "Unary(Log)", "failed": 8, "passed": 0},
        ])
    );
    assert_eq!(suspects::ranked_failures(&records)[..3], [8, 9, 0]);
}
