use std::fs;

use serde_json::json;
use tempfile::TempDir;
use tensorjack::observation::TensorObservationData::{I64, U64};
use tensorjack::observation::{ObservationSet, ObservationValue as Value};
use tensorjack_conformance::{Comparison, Diff, DiffReport, ObservationFile};

use crate::{floats, safetensors, set, tensor};

fn compare(diff: Diff, expected: Value, actual: Value) -> Comparison {
    let report = diff.compare_sets(&set([("x", expected)]), &set([("x", actual)]));
    report.unwrap().comparisons()[0].clone()
}

fn diverges(expected: Value, actual: Value) -> bool {
    compare(Diff::new(), expected, actual).diverges()
}

fn numbers<const N: usize>(values: [(&str, f32); N]) -> ObservationSet {
    set(values.map(|(path, value)| (path, floats(&[1], &[value]))))
}

fn first(report: &DiffReport) -> Option<&str> {
    report.first_divergence().map(Comparison::path)
}

#[test]
fn a_divergence_has_its_worst_element_relative_error_and_cosine() {
    let expected = floats(&[2, 2], &[3.0, 0.0, 0.0, 4.0]);
    let found = compare(
        Diff::new(),
        expected,
        floats(&[2, 2], &[3.0, 0.0, 12.0, 4.0]),
    );
    assert_eq!(found.worst_index(), Some(&[1, 0][..]));
    assert_eq!(found.relative_error(), Some(12.0 / 5.0));
    assert_eq!(found.cosine(), Some(5.0 / 13.0));
    assert!(
        found.to_string().contains("[1, 0] is 12.0, expected 0.0"),
        "{found}"
    );
}

#[test]
fn an_outlier_hides_no_error_and_a_zero_excuses_noise() {
    let base: Vec<_> = (0..64)
        .map(|i| ((i * 37 % 64) as f32 - 32.0) / 16.0)
        .collect();
    let with = |changes: &[(usize, f32)]| {
        let mut values = base.clone();
        changes.iter().for_each(|&(at, value)| values[at] = value);
        floats(&[4, 16], &values)
    };
    let expected = || with(&[(3, 30_000.0), (4, 1.0), (5, 1e-7)]);
    assert!(!diverges(
        expected(),
        with(&[(3, 30_001.0), (4, 1.0001), (5, -1e-4)])
    ));
    assert!(diverges(
        expected(),
        with(&[(3, 30_300.0), (4, 1.0), (5, 1e-7)])
    ));
    // The outlier is off by more, and is still within its tolerance.
    let beside = with(&[(3, 30_001.0), (4, 1.01), (5, 1e-7)]);
    let found = compare(Diff::new(), expected(), beside);
    assert_eq!(
        (found.diverges(), found.worst_index()),
        (true, Some(&[0, 4][..]))
    );
}

#[test]
fn each_row_has_the_noise_of_its_own_scale() {
    let rows = |large, small| floats(&[2, 4], &[1e3, -2e3, 3e3, large, 1.0, -2.0, 3.0, small]);
    assert!(!diverges(rows(0.0, 0.0), rows(0.1, 0.0)));
    assert!(diverges(rows(0.0, 0.0), rows(0.0, 0.1)));
}

#[test]
fn one_percent_shows_at_any_scale() {
    for scale in [1e-20, 1e-6, 1.0, 1e20] {
        let scaled = |factor: f32| floats(&[3], &[1.0, -2.0, 0.0].map(|x| x * scale * factor));
        assert!(diverges(scaled(1.0), scaled(1.01)) && !diverges(scaled(1.0), scaled(1.0001)));
    }
}

#[test]
fn a_given_atol_is_that_of_allclose() {
    let off_by = |rtol, atol, error: f32| {
        let diff = Diff::new().with_rtol(rtol).with_atol(atol);
        let values = |small| floats(&[3], &[100.0, 100.0, small]);
        compare(diff, values(2.0), values(2.0 + error)).diverges()
    };
    assert!(!off_by(0.25, 0.5, 1.0) && off_by(0.25, 0.5, 1.01));
    assert!(!off_by(0.0, 0.0, 0.0) && off_by(0.0, 0.0, 1e-6));
    for bad in [-1.0, f64::NAN] {
        let refused = Diff::new()
            .with_atol(bad)
            .compare_sets(&numbers([]), &numbers([]));
        assert!(refused.unwrap_err().to_string().contains("atol"));
    }
}

#[test]
fn nan_and_infinity_match_only_themselves() {
    let special = [1.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    for (i, expected) in special.into_iter().enumerate() {
        for (j, actual) in special.into_iter().enumerate() {
            let beside_one = |value| floats(&[2], &[1.0, value]);
            assert_eq!(diverges(beside_one(expected), beside_one(actual)), i != j);
        }
    }
}

#[test]
fn shapes_integers_and_text_must_be_equal() {
    assert!(diverges(
        floats(&[1, 2], &[1.0; 2]),
        floats(&[2], &[1.0; 2])
    ));
    let ids = |id| tensor(&[1], U64(vec![id]));
    assert!(!diverges(ids(50_000), tensor(&[1], I64(vec![50_000]))));
    assert!(diverges(ids(50_000), ids(50_001)) && diverges(ids(u64::MAX), ids(u64::MAX - 1)));
    assert!(diverges(ids(1), floats(&[1], &[1.0])));
    let text = |text: &str| Value::Text(text.into());
    assert!(diverges(text("a"), text("b")) && !diverges(text("a"), text("a")));
    assert!(diverges(Value::Float(1.0), Value::Float(1.01)));
    assert!(!diverges(floats(&[3, 0], &[]), floats(&[3, 0], &[])));
}

#[test]
fn the_first_divergence_and_the_first_nan_are_in_execution_order() {
    let expected = numbers([("z", 1.0), ("m", 1.0), ("a", 1.0), ("gone", 1.0)]);
    let actual = numbers([("z", 1.0), ("m", 2.0), ("new", f32::NAN), ("a", f32::NAN)]);
    let report = Diff::new().compare_sets(&expected, &actual).unwrap();
    assert_eq!(
        (first(&report), report.first_nan()),
        (Some("m"), Some("new"))
    );
    let json = json!(report);
    assert_eq!(
        [
            &json["first_divergence"],
            &json["compared"],
            &json["missing"]
        ],
        [&json!("m"), &json!(3), &json!(["gone", "new"])]
    );
}

#[test]
fn a_file_with_no_order_takes_the_other_files_or_else_counts() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    let header = r#"{"l.10":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},
        "l.9":{"dtype":"F32","shape":[1],"data_offsets":[4,8]},
        "stem":{"dtype":"F32","shape":[1],"data_offsets":[8,12]}}"#;
    fs::write(path("plain.safetensors"), safetensors(header, &[0; 12])).unwrap();
    let sorted = json!(numbers([("l.10", 1.0), ("l.9", 1.0), ("stem", 1.0)]));
    fs::write(path("sorted.json"), sorted.to_string()).unwrap();
    let ordered = numbers([("stem", 2.0), ("l.9", 2.0), ("l.10", 2.0)]);
    ObservationFile::save(&ordered, path("ordered.json")).unwrap();
    for (names, expected) in [
        (["plain.safetensors", "ordered.json"], "stem"),
        (["sorted.json", "ordered.json"], "stem"),
        (["plain.safetensors", "sorted.json"], "l.9"),
    ] {
        let [mut a, mut b] = names.map(|name| ObservationFile::open(path(name)).unwrap());
        let report = Diff::new().compare_files(&mut a, &mut b).unwrap();
        assert_eq!(first(&report), Some(expected), "{names:?}");
    }
}

#[test]
fn nothing_in_common_fails_until_whole_prefixes_are_renamed() {
    let expected = numbers([("bert.a", 1.0), ("berth.b", 1.0), ("h.1.c", 1.0)]);
    let actual = numbers([("a", 1.0), ("b", 1.0), ("layers.1.c", 1.0)]);
    let run = |diff: Diff| diff.compare_sets(&expected, &actual);
    let apart = run(Diff::new()).unwrap();
    assert!(!apart.passed() && first(&apart).is_none());

    let report = run(Diff::new()
        .with_rename("bert.", "")
        .with_rename("layers", "h"))
    .unwrap();
    let paths: Vec<_> = report.comparisons().iter().map(Comparison::path).collect();
    assert_eq!((report.passed(), paths), (true, vec!["a", "h.1.c"]));
    assert_eq!(
        [report.only_expected(), report.only_actual()],
        [["berth.b"], ["b"]]
    );
    for (from, to, cause) in [("a", "b", "both `a` and `b`"), ("ber", "x", "`ber`")] {
        let message = run(Diff::new().with_rename(from, to))
            .unwrap_err()
            .to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn the_page_plots_each_path_and_keeps_names_as_text() {
    let name = "</title><script>\"";
    let side = |value, own| {
        let mut side = numbers([("equal", 1.0), (name, value), (own, 1.0)]);
        side.insert("text", Value::Text(format!("<script>{value}")))
            .unwrap();
        side
    };
    let report = Diff::new().compare_sets(&side(0.0, "<script>a"), &side(f32::NAN, "<script>b"));
    let file = tempfile::NamedTempFile::new().unwrap();
    report.unwrap().save_html(&file).unwrap();
    let page = fs::read_to_string(&file).unwrap();
    assert!(!page.contains("<script") && page.contains("&#60;/title&#62;&#60;script&#62;&#34;"));
    assert_eq!(page.matches(r#"<rect class="diverges""#).count(), 2);
    assert_eq!(page.matches(r#"<rect class="within""#).count(), 1);
}

#[test]
fn a_small_mistake_is_reported_where_the_error_jumps() {
    let expected = numbers([
        ("a", 1.0),
        ("b", 1.0),
        ("norm", 1.0),
        ("c", 1.0),
        ("d", 1.0),
    ]);
    let report = |norm, last| {
        let actual = numbers([
            ("a", 1.0),
            ("b", 1.0000002),
            ("norm", norm),
            ("c", 1.000005),
            ("d", last),
        ]);
        Diff::new().compare_sets(&expected, &actual).unwrap()
    };
    let grown = report(1.0001, 1.01);
    assert_eq!(
        (first(&grown), grown.first_jump().map(Comparison::path)),
        (Some("d"), Some("norm"))
    );
    assert!(grown.to_string().contains("first jumps at norm, to 1.0e-4"));
    assert!(!report(1.0, 1.01).to_string().contains("jumps"));
    assert!(report(1.000002, 1.00002).first_jump().is_none());
}

#[test]
fn comparing_few_paths_says_so_and_suggests_the_rename() {
    let under = |prefix: &str| {
        let paths = ["h.0.mlp", "h.1.mlp", "ln_f"].map(|it| format!("{prefix}{it}"));
        numbers([
            (&paths[0], 1.0),
            (&paths[1], 1.0),
            (&paths[2], 1.0),
            ("logits", 1.0),
        ])
    };
    for (expected, actual, hint) in [
        ("transformer.", "model.", "model=transformer"),
        ("transformer.", "", "transformer="),
        ("", "a.b.", "a.b="),
    ] {
        let report = Diff::new()
            .compare_sets(&under(expected), &under(actual))
            .unwrap()
            .to_string();
        assert!(
            report.ends_with(&format!(
                "only 1 of 4 paths were compared; try --rename {hint}"
            )),
            "{report}"
        );
    }
}
