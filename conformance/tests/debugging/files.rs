use std::fs;
use std::io::Write;
use std::path::Path;

use tempfile::{NamedTempFile, TempDir};
use tensorjack::observation::TensorObservationData::{Bool, I64, U64};
use tensorjack::observation::{ObservationSet, ObservationValue as Value};
use tensorjack_conformance::{Error, ObservationFile};

use crate::{floats, safetensors, set, tensor};

const JSON_V1: &str = include_str!("../samples/observations-v1.json");
const SAFETENSORS_V1: &[u8] = include_bytes!("../samples/observations-v1.safetensors");

/// What both version-1 samples hold.
fn sample() -> ObservationSet {
    set([
        ("mask", tensor(&[3], Bool(vec![true, false, true]))),
        (
            "layers.2",
            floats(&[2, 2], &[0.1, -2.5e30, f32::NAN, f32::NEG_INFINITY]),
        ),
        ("layers.10", floats(&[0, 4], &[])),
        ("ids", tensor(&[1, 2], U64(vec![7, u64::MAX]))),
        ("offsets", tensor(&[], I64(vec![i64::MIN]))),
        ("loss", Value::Float(0.1)),
        ("step", Value::Integer(-3)),
        ("count", Value::Unsigned(4)),
        ("done", Value::Boolean(true)),
        ("entrée", Value::Text("\"😀\"\n".into())),
    ])
}

/// As text, in execution order, so that NaN equals itself.
fn listing(set: &ObservationSet) -> String {
    format!("{:?}", set.iter_in_execution_order().collect::<Vec<_>>())
}

fn load(path: &Path) -> Result<ObservationSet, Error> {
    let mut file = ObservationFile::open(path)?;
    let mut set = ObservationSet::new();
    for path in file.paths().map(String::from).collect::<Vec<_>>() {
        set.insert(&path, file.read(&path)?).unwrap();
    }
    Ok(set)
}

fn load_bytes(bytes: &[u8]) -> Result<ObservationSet, Error> {
    let mut file = NamedTempFile::with_prefix("sample").unwrap();
    file.write_all(bytes).unwrap();
    load(file.path())
}

#[track_caller]
fn assert_malformed(bytes: impl AsRef<[u8]>, words: &[&str]) {
    let message = load_bytes(bytes.as_ref()).unwrap_err().to_string();
    for word in words.iter().chain(&["sample"]) {
        assert!(message.contains(word), "expected {word:?} in: {message}");
    }
}

#[test]
fn version_1_samples_still_read() {
    for bytes in [JSON_V1.as_bytes(), SAFETENSORS_V1] {
        assert_eq!(listing(&load_bytes(bytes).unwrap()), listing(&sample()));
    }
}

#[test]
fn both_formats_keep_every_kind_of_value_and_the_order() {
    let folder = TempDir::new().unwrap();
    for name in ["couche 1 é.json", "couche 1 é.SafeTensors"] {
        let path = folder.path().join(name);
        ObservationFile::save(&sample(), &path).unwrap();
        assert_eq!(listing(&load(&path).unwrap()), listing(&sample()));
    }
    let refused = ObservationFile::save(&sample(), folder.path().join("a.npz"));
    assert!(
        refused
            .unwrap_err()
            .to_string()
            .contains(".json or .safetensors")
    );
}

#[test]
fn other_readers_take_what_is_written() {
    let folder = TempDir::new().unwrap();
    let write = |name| {
        ObservationFile::save(&sample(), folder.path().join(name)).unwrap();
        fs::read(folder.path().join(name)).unwrap()
    };
    let parsed = serde_json::from_slice(&write("a.json")).unwrap();
    assert_eq!(listing(&parsed), listing(&sample()));
    let bytes = write("a.safetensors");
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(
        tensors.tensor("offsets").unwrap().data(),
        i64::MIN.to_le_bytes()
    );
}

#[test]
fn json_reads_as_editors_save_it() {
    let json: serde_json::Value = serde_json::from_str(JSON_V1).unwrap();
    let pretty = format!("\n{json:#}\n\n").replace('\n', "\r\n");
    let pretty = pretty.replace("\"kind\"", "\"unknown\": [{}], \"kind\"");
    let marked = format!("\u{feff}{pretty}");
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let variants: [Vec<u8>; 5] = [
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(&pretty, u16::to_le_bytes),
        marked.into(),
        pretty
            .replacen('{', "{\"tool\": {\"values\": 1},", 1)
            .into(),
    ];
    for bytes in variants {
        assert_eq!(listing(&load_bytes(&bytes).unwrap()), listing(&sample()));
    }
}

#[test]
fn plain_safetensors_are_widened() {
    let header = r#"{"half":{"dtype":"F16","shape":[1],"data_offsets":[0,2]},
        "brain":{"dtype":"BF16","shape":[1],"data_offsets":[2,4]},
        "short":{"dtype":"I16","shape":[1],"data_offsets":[4,6]},
        "byte":{"dtype":"U8","shape":[2],"data_offsets":[6,8]}}"#;
    let expected = set([
        ("half", floats(&[1], &[-1.875])),
        ("brain", floats(&[1], &[-1.0])),
        ("short", tensor(&[1], I64(vec![-16512]))),
        ("byte", tensor(&[2], U64(vec![128, 191]))),
    ]);
    let bytes = safetensors(header, &[0x80, 0xbf].repeat(4));
    assert_eq!(load_bytes(&bytes).unwrap(), expected);
}

#[test]
fn malformed_json_names_the_file_and_the_path() {
    let with =
        |tensor: &str| format!(r#"{{"values":{{"a.b":{{"kind":"tensor","value":{tensor}}}}}}}"#);
    let data = |values: &str| {
        with(&format!(
            r#"{{"shape":[2],"data":{{"dtype":"f32","values":[{values}]}}}}"#
        ))
    };
    assert!(load_bytes(data("1,2").as_bytes()).is_ok());
    assert_malformed(data("1,2,3"), &["`a.b`", "takes 2 values, got 3"]);
    assert_malformed(data("1,null"), &["`a.b`", "null"]);
    assert_malformed(data("1,NaN"), &["`a.b`", "need quotes"]);
    assert_malformed(data("1,2").replace("f32", "f99"), &["`a.b`", "f99"]);
    assert_malformed(
        data("").replace("[2]", "[4294967296,4294967296]"),
        &["`a.b`", "too many"],
    );
    assert_malformed(&data("1,2")[..60], &["`a.b`", "cut off"]);
    assert_malformed(with(&"[".repeat(100_000)), &["`a.b`"]);
    assert_malformed(r#"{"values":{"a.b":7}}"#, &["`a.b`", "`kind`"]);
    assert_malformed(r#"{"values":{"a":{},"a":{}}}"#, &["`a` occurs twice"]);
    assert_malformed(r#"{"values":{"":{}}}"#, &["path is empty"]);
    assert_malformed(r#"{"values":{},"order":["a"]}"#, &["`a` must be once"]);
    assert_malformed(r#"{"version":2,"values":{}}"#, &["version 2"]);
    assert_malformed(r#"{"values":{}} {}"#, &["trailing"]);
    assert_malformed("{}", &["`values`"]);
    assert_malformed("", &["empty"]);
    assert_malformed("version https://git-lfs.github.com/spec/v1\n", &["Git LFS"]);
}

#[test]
fn malformed_safetensors_name_the_file_and_the_path() {
    let entry = |dtype: &str, shape: &str, offsets: &str| {
        format!(r#""a.b":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}"#)
    };
    let file = |entries: &str| safetensors(&format!("{{{entries}}}"), &[0; 8]);
    let good = entry("F32", "[2]", "[0,8]");
    assert!(load_bytes(&file(&good)).is_ok());
    for (entries, cause) in [
        (entry("F32", "[3]", "[0,8]"), "takes 12 bytes"),
        (entry("F32", "[2]", "[8,0]"), "offsets"),
        (
            entry("U8", "[1099511627776]", "[0,1099511627776]"),
            "cut off",
        ),
        (entry("F32", "[4294967296,4294967296]", "[0,0]"), "too many"),
        (entry("F32", "[-2]", "[0,8]"), "-2"),
        (entry("F99", "[2]", "[0,8]"), "F99"),
        (entry("C64", "[1]", "[0,8]"), "C64 is not supported"),
        (entry("F32", "[1]", "[4,8]"), "do not start"),
        (format!("{good},{}", entry("F32", "[0]", "[8,8]")), "twice"),
        (
            format!(r#"{good},"__metadata__":{{"observations.order":"[]"}}"#),
            "order",
        ),
    ] {
        assert_malformed(file(&entries), &["`a.b`", cause]);
    }
    assert_malformed(
        file(r#""__metadata__":{"observations.version":"2"}"#),
        &["version 2"],
    );
    assert_malformed(file(""), &["8 bytes follow"]);
    assert_malformed(&file(&good)[..20], &["cut off"]);
    assert_malformed(u64::from(u32::MAX).to_le_bytes(), &["over the limit"]);
}

#[test]
fn no_damage_causes_a_panic_or_a_partial_read() {
    let mut state = 1_u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    for original in [JSON_V1.trim_end().as_bytes(), SAFETENSORS_V1] {
        for _ in 0..1500 {
            let mut bytes = original.to_vec();
            for _ in 0..=below(2) {
                bytes[below(original.len())] = [below(256) as u8, b'0' + below(10) as u8][below(2)];
            }
            if let Err(error) = load_bytes(&bytes) {
                assert!(error.to_string().contains("sample"), "{error}");
            }
        }
        assert!((0..original.len()).all(|len| load_bytes(&original[..len]).is_err()));
    }
}
