use serde_json::{Value, json};
use tensorjack::Tensor;

use super::file::parse;
use crate::suite::values::Rng;
use crate::{Case, CaseFile, Error, Gradients, Replayed};

const SAMPLE: &str = include_str!("../../tests/samples/cases-v1.jsonl");

fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<Result<Case, Error>>, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Ok(CaseFile::open(&file)?.cases().collect())
}

fn replay(line: &str) -> Replayed {
    Case(parse(line).unwrap()).replay(&tensorjack_cpu::device().unwrap(), None)
}

/// One line of the sample, with `from` replaced.
fn edited(line: usize, from: &str, to: &str) -> String {
    let line = SAMPLE.lines().nth(line).unwrap();
    assert!(line.contains(from), "{from}");
    line.replacen(from, to, 1)
}

#[test]
fn the_version_1_sample_passes_and_is_written_back_as_it_was() {
    for line in SAMPLE.lines() {
        assert!(replay(line).passed(), "{:?}", replay(line));
        assert_eq!(
            json!(parse(line).unwrap()),
            serde_json::from_str::<Value>(line).unwrap()
        );
    }
}

#[test]
fn a_result_line_has_the_name_and_the_outputs() {
    let result = json!(replay(SAMPLE.lines().nth(1).unwrap()));
    let y = json!({"dtype": "f32", "shape": [2], "values": [1.0, 5.0]});
    assert_eq!(
        result,
        json!({"version": 1, "name": "strided", "outputs": {"y": y}, "passed": true})
    );
}

#[test]
fn wrong_answers_are_faults() {
    for (line, from, to, fault) in [
        (
            0,
            r#""NaN","Infinity""#,
            r#"0,"Infinity""#,
            "y at [1] is NaN, expected 0.0",
        ),
        (0, r#""Infinity""#, "65504", "y at [2] is inf"),
        (
            1,
            "[0.0,0.5]",
            "[0.5,0.125]",
            "y at [1] is 5.0, expected 5.25 (2.00 times the bound)",
        ),
        (
            1,
            r#""shape":[2],"#,
            r#""shape":[2,1],"#,
            "y is f32 [2], expected f32 [2, 1]",
        ),
        (2, "-9007199254740991", "-9007199254740990", "y at [0]"),
        (3, r#""3"]"#, r#""77"]"#, "the error does not name `77`"),
        (3, r#""shape":[3]"#, r#""shape":[2]"#, "expected an error"),
    ] {
        let result = replay(&edited(line, from, to));
        assert!(
            result.fault().is_some_and(|given| given.contains(fault)),
            "{result:?}"
        );
    }
}

#[test]
fn files_as_people_save_them_read_like_the_clean_one() {
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let marked = format!("\u{feff}{SAMPLE}");
    let forms: [Vec<u8>; 7] = [
        marked.clone().into(),
        SAMPLE.replace('\n', "\r\n\r\n  \r\n").into(),
        SAMPLE
            .replace(
                r#"{"version""#,
                r#"{"note":{"by":["me"]},"tolerance_hint":null,"version""#,
            )
            .into(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(SAMPLE, u16::to_le_bytes),
        SAMPLE.trim_end().into(),
    ];
    let contents = |bytes| {
        read(bytes)
            .unwrap()
            .into_iter()
            .map(|case| json!(case.unwrap().0))
            .collect::<Vec<_>>()
    };
    for form in forms {
        assert_eq!(contents(form), contents(SAMPLE.into()));
    }
}

#[test]
fn a_file_that_is_not_text_or_is_empty_is_named_as_such() {
    assert!(
        read(b"{}\n\xe9\n")
            .unwrap_err()
            .to_string()
            .contains("line 2 is not UTF-8")
    );
    assert!(
        read(b"\xff\xfe{\0}")
            .unwrap_err()
            .to_string()
            .contains("cut-off")
    );
    assert!(read(" \n").unwrap_err().to_string().contains("no cases"));
    let pointer = read("version https://git-lfs.github.com/spec/v1\nsize 3\n");
    assert!(pointer.unwrap_err().to_string().contains("Git LFS pointer"));
}

#[test]
fn a_bad_line_is_named_and_the_next_is_read() {
    let deep = format!(r#""keepdim":{}"#, "[".repeat(100_000));
    for (line, from, to, message) in [
        (
            0,
            r#""version":1"#,
            r#""version":2,"steps":0"#,
            "has version 2",
        ),
        (0, "neg", "negate", "unknown op `negate`"),
        (
            0,
            r#"["a"]"#,
            r#"["c"]"#,
            "neg: no input or earlier step gives `c`",
        ),
        (
            0,
            r#""outputs":["y"]"#,
            r#""outputs":["b"]"#,
            "`y` is expected",
        ),
        (
            0,
            "[3]",
            "[4294967296,4294967296]",
            "3 values do not fill shape",
        ),
        (
            0,
            "[3]",
            "[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,3]",
            "rank 17 is over the limit",
        ),
        (0, "f16", "f8", "f8"),
        (0, r#""-Infinity""#, "-Infinity", "in quotes"),
        (0, "{", "[{", "one whole JSON object on each line"),
        (1, "[1,3]", "[1,1000000000000]", "past the limit"),
        (1, "[1,3]", "[0,1]", "different values in one place"),
        (1, "[1,3]", "[1]", "do not suit"),
        (1, r#""dims":[1]"#, r#""dims":"last""#, "sum: invalid type"),
        (1, r#""keepdim":false"#, &deep, "recursion limit"),
        (
            1,
            r#""dims":[1]"#,
            r#""dim":1"#,
            "sum: unknown field `dim`, expected `dims` or `keepdim`",
        ),
        (
            0,
            r#""neg""#,
            r#""neg","alpha":2"#,
            "neg: unknown field `alpha`",
        ),
        (
            0,
            r#""where""#,
            r#""where","dim":0"#,
            "where: unknown field `dim`",
        ),
        (0, r#""rtol":0.0"#, r#""rtol":-1"#, "rtol is -1"),
        (
            2,
            r#""expect":"#,
            r#""expect":{},"was":"#,
            "`expect` is empty",
        ),
        (
            2,
            r#""expect":"#,
            r#""expect_error":[],"expect":"#,
            "not both",
        ),
        (3, "255", "256", "u8 cannot hold 256"),
        (3, "255", "0.5", "u8 cannot hold 0.5"),
    ] {
        let cases = read(format!("\n{}\n{SAMPLE}", edited(line, from, to))).unwrap();
        let error = cases[0].as_ref().unwrap_err().to_string();
        assert!(
            error.contains(", line 2: ") && error.contains(message),
            "{error}"
        );
        assert_eq!(cases.iter().flatten().count(), 4);
    }
}

#[test]
fn a_step_may_have_remarks_and_null_attributes() {
    let line = edited(
        1,
        r#""keepdim":false"#,
        r#""keepdim":null,"note":"by row","comment":1"#,
    );
    assert!(replay(&line).passed());
}

#[test]
fn the_contracts_of_a_case_with_gradients_are_checked_with_them() {
    struct OfSum;

    impl Gradients for OfSum {
        fn track(&self, _: &str, input: &Tensor) -> tensorjack::Result<Tensor> {
            Ok(input.clone())
        }

        fn grad(&self, _: &Tensor, inputs: &[&Tensor]) -> tensorjack::Result<Vec<Tensor>> {
            let ones = |x: &&Tensor| Tensor::ones(x.shape(), x.dtype(), x.device());
            inputs.iter().map(ones).collect()
        }
    }

    let case = json!({
        "version": 1, "name": "sum", "outputs": ["g"], "contracts": true,
        "inputs": {"x": {"dtype": "f32", "shape": [2], "values": [3, 4], "requires_grad": true}},
        "steps": [{"op": "sum", "args": ["x"], "out": ["y"]}, {"op": "grad", "args": ["y", "x"], "out": ["g"]}],
        "expect": {"g": {"dtype": "f32", "shape": [2], "values": [1, 1]}},
    });
    let case = Case(parse(&case.to_string()).unwrap());
    let result = case.replay(&tensorjack_cpu::device().unwrap(), Some(&OfSum));
    assert!(result.passed(), "{result:?}");
}

#[test]
fn a_result_too_large_to_hold_is_an_error() {
    let line = edited(
        3,
        r#""op":"reshape","args":["x"],"out":["y"],"shape":[3]"#,
        r#""op":"expand","args":["x"],"out":["y"],"shape":[1099511627776,2]"#,
    );
    assert!(
        replay(&line)
            .error()
            .unwrap()
            .contains("over a case's limit")
    );
}

/// Replaces one value, chosen by walking down at random.
fn mutate(value: &mut Value, rng: &mut Rng) {
    let mut children: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    if !children.is_empty() && rng.below(8) > 0 {
        let chosen = rng.below(children.len());
        return mutate(children.swap_remove(chosen), rng);
    }
    // Sizes are small or past every limit, since one between would only be slow.
    let choices = json!([
        0,
        1,
        2,
        3,
        -1,
        -2,
        17,
        0.5,
        1e300,
        i64::MIN,
        i64::MAX,
        u64::MAX,
        1u64 << 60,
        "NaN",
        "x0",
        "y",
        "bool",
        "i64",
        "u8",
        "f16",
        true,
        null,
        [],
        [0],
        [0, 0],
        [-1, -1],
        {}
    ]);
    *value = choices[rng.below(choices.as_array().unwrap().len())].clone();
}

/// One of a step's attributes, or the step if it has none.
fn attribute<'a>(step: &'a mut Value, rng: &mut Rng) -> &'a mut Value {
    let keys = step
        .as_object()
        .unwrap()
        .keys()
        .filter(|key| !["op", "args", "out"].contains(&key.as_str()));
    match &keys.cloned().collect::<Vec<_>>()[..] {
        [] => step,
        keys => &mut step[&keys[rng.below(keys.len())]],
    }
}

#[test]
fn no_mutation_of_a_case_panics() {
    let (device, mut rng) = (tensorjack_cpu::device().unwrap(), Rng::from_name("fuzz"));
    let (mut ran, mut panics) = (0, Vec::new());
    for case in crate::suite::tests::one_case_of_each_op() {
        let case = json!(case);
        for round in 0..200 {
            let mut case = case.clone();
            mutate(
                if round % 2 == 0 {
                    &mut case
                } else {
                    attribute(&mut case["steps"][0], &mut rng)
                },
                &mut rng,
            );
            let mut line = case.to_string().into_bytes();
            if round % 20 == 0 {
                let place = rng.below(line.len());
                line[place] = rng.bits() as u8;
            }
            let Ok(mutant) = parse(&String::from_utf8_lossy(&line)) else {
                continue;
            };
            ran += 1;
            let result = Case(mutant).replay(&device, None);
            panics.extend(
                result
                    .error()
                    .filter(|error| error.starts_with("panic"))
                    .map(|error| format!("{error}: {}", case["steps"])),
            );
        }
    }
    assert!(ran > 1000, "only {ran} mutants were valid");
    assert!(panics.is_empty(), "{}", panics.join("\n"));
}

#[test]
fn a_tile_repeats_through_strides_and_one_that_cannot_is_refused() {
    let case = |x: serde_json::Value| {
        let steps = json!([{"op": "neg", "args": ["x"], "out": ["y"]}]);
        let case =
            json!({"version": 1, "name": "", "inputs": {"x": x}, "steps": steps, "outputs": ["y"]});
        parse(&case.to_string()).map_err(|error| error.1)
    };
    let tiled = |tile: &[usize], strides: [usize; 2]| {
        let values = Vec::from_iter(1..=tile.iter().product());
        case(
            json!({"dtype": "i32", "shape": [3, 5], "tile": tile, "strides": strides, "offset": 2, "values": values}),
        )
    };
    let result =
        Case(tiled(&[2, 3], [1, 4]).unwrap()).replay(&tensorjack_cpu::device().unwrap(), None);
    assert_eq!(
        json!(result)["outputs"]["y"]["values"],
        json!([-1, -2, -3, -1, -2, -4, -5, -6, -4, -5, -1, -2, -3, -1, -2])
    );
    for (tile, strides, words) in [
        (&[4, 1][..], [5, 1], "does not fit"),
        (&[0, 1], [5, 1], "does not fit"),
        (&[2], [5, 1], "does not fit"),
        (&[2, 3], [2, 1], "dims that nest"),
        (&[2, 3], [0, 1], "dims that nest"),
    ] {
        assert!(
            tiled(tile, strides).unwrap_err().contains(words),
            "{tile:?}"
        );
    }
    let vast = json!({"dtype": "i32", "shape": [1u64 << 40], "tile": [1], "values": [1]});
    assert!(case(vast).unwrap_err().contains("past the limit"));
}
