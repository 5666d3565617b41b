//! The types and their JSON. Capture needs a backend, so `tensorjack-nn` tests it.

use alloc::string::ToString;
use alloc::vec::Vec;
use alloc::{format, vec};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{from_str, to_string};

use super::ObservationSelector::{Exact, Prefix};
use super::TensorObservationData::{Bool, F32, I64, U64};
use super::*;

fn tensor(shape: &[usize], data: TensorObservationData) -> ObservationValue {
    ObservationValue::Tensor(TensorObservation::new(shape.into(), data).unwrap())
}

fn set_of<const N: usize>(entries: [(&str, ObservationValue); N]) -> ObservationSet {
    let mut set = ObservationSet::new();
    for (path, value) in entries {
        set.insert(path, value).unwrap();
    }
    set
}

fn counts<const N: usize>(paths: [&str; N]) -> ObservationSet {
    set_of(paths.map(|path| (path, ObservationValue::Unsigned(path.len() as u64))))
}

fn execution_order(set: &ObservationSet) -> Vec<&str> {
    set.iter_in_execution_order()
        .map(|(path, _)| path)
        .collect()
}

/// The JSON that eredu-core writes after it has read ours as a `Theirs`.
fn through_eredu<Theirs: Serialize + DeserializeOwned>(ours: &impl Serialize) -> String {
    to_string(&from_str::<Theirs>(&to_string(ours).unwrap()).unwrap()).unwrap()
}

#[test]
fn every_kind_of_value_passes_through_eredu_unchanged() {
    let ours = set_of([
        ("a", tensor(&[2, 2], F32(vec![0.1, -0.0, f32::MAX, 1e-45]))),
        ("b", tensor(&[2], I64(vec![i64::MIN, 7]))),
        ("c", tensor(&[], U64(vec![u64::MAX]))),
        ("d", tensor(&[1, 2], Bool(vec![true, false]))),
        ("e", ObservationValue::Float(0.1)),
        ("f", ObservationValue::Integer(-3)),
        ("g", ObservationValue::Unsigned(u64::MAX)),
        ("h", ObservationValue::Boolean(true)),
        ("i", ObservationValue::Text("NaN".into())),
    ]);
    let theirs = through_eredu::<eredu_core::ObservationSet>(&ours);
    assert_eq!(theirs, to_string(&ours).unwrap());
    assert_eq!(from_str::<ObservationSet>(&theirs).unwrap(), ours);

    let reordered = counts(["z", "a"]);
    let theirs = through_eredu::<eredu_core::ObservationSet>(&reordered);
    assert_eq!(from_str::<ObservationSet>(&theirs).unwrap(), reordered);
}

#[test]
fn requests_pick_what_eredu_picks() {
    let ours = ObservationRequest::selected([Prefix("layers.2".into()), Exact("head".into())]);
    let json = through_eredu::<eredu_core::ObservationRequest>(&ours.clone().with_summaries());
    assert_eq!(json, to_string(&ours).unwrap());
    assert_eq!(from_str::<ObservationRequest>(&json).unwrap(), ours);
    let theirs: eredu_core::ObservationRequest = from_str(&json).unwrap();
    let paths = [
        ("layers.2", true),
        ("layers.2.mlp", true),
        ("layers.20", false),
        ("layers", false),
        ("head", true),
        ("head.bias", false),
    ];
    for (path, picked) in paths {
        assert_eq!(
            (ours.matches(path), theirs.matches(path)),
            (picked, picked),
            "{path}"
        );
        assert!(ObservationRequest::all().matches(path));
    }
}

#[test]
fn well_known_paths_are_eredus() {
    macro_rules! agree {
        ($($name:ident),*) => {$(assert_eq!($name, eredu_core::observation::$name);)*};
    }
    agree!(
        MODEL_LOGITS_OBSERVATION_PATH,
        PROCESSOR_OUTPUT_OBSERVATION_PATH,
        VISION_PROJECTOR_OUTPUT_OBSERVATION_PATH,
        AUDIO_PROJECTOR_OUTPUT_OBSERVATION_PATH,
        MODALITY_MERGE_OUTPUT_OBSERVATION_PATH
    );
}

#[test]
fn nan_infinity_and_execution_order_survive_json() {
    let set = set_of([
        ("z", tensor(&[3], F32(vec![f32::NAN, f32::INFINITY, 1.5]))),
        ("a", ObservationValue::Float(f64::NEG_INFINITY)),
    ]);
    let json = concat!(
        r#"{"values":{"a":{"kind":"float","value":"-Infinity"},"z":{"kind":"tensor","value":"#,
        r#"{"shape":[3],"data":{"dtype":"f32","values":["NaN","Infinity",1.5]}}}},"order":["z","a"]}"#,
    );
    assert_eq!(to_string(&set).unwrap(), json);
    let read: ObservationSet = from_str(json).unwrap();
    assert_eq!(format!("{read:?}"), format!("{set:?}"));
}

#[test]
fn reading_validates_and_names_the_path() {
    let flag = r#"{"kind":"boolean","value":true}"#;
    let floats = |shape: &str, values: &str| {
        let data = format!(r#"{{"dtype":"f32","values":{values}}}"#);
        format!(
            r#"{{"values":{{"p":{{"kind":"tensor","value":{{"shape":{shape},"data":{data}}}}}}}}}"#
        )
    };
    for (json, message) in [
        (
            floats("[2,2]", "[1,2,3]"),
            "`p`: shape [2, 2] takes 4 values, got 3",
        ),
        (
            floats("[4294967295,4294967295,4294967295]", "[]"),
            "`p`: the shape has too many elements",
        ),
        (floats("[1]", "[1e300]"), "`p`: 1e300 is too large for f32"),
        (floats("[1]", "[null]"), "`p`: invalid type: null"),
        (floats("[1]", "[true]"), "`p`: invalid type: boolean"),
        (format!(r#"{{"values":{{"":{flag}}}}}"#), "path is empty"),
        (
            format!(r#"{{"values":{{"p":{flag},"p":{flag}}}}}"#),
            "`p` occurs twice",
        ),
        (
            format!(r#"{{"values":{{"p":{flag}}},"order":["p","p"]}}"#),
            "`p` must be once",
        ),
        (
            format!(r#"{{"values":{{"p":{flag}}},"order":[]}}"#),
            "`p` must be once",
        ),
    ] {
        let error = from_str::<ObservationSet>(&json).unwrap_err().to_string();
        assert!(error.contains(message), "{json} gave {error}");
    }
}

#[test]
fn extend_appends_or_changes_nothing() {
    let mut set = counts(["m", "c"]);
    assert_eq!(
        set.extend(counts(["a", "m"])),
        Err(ObservationError::DuplicatePath("m".into()))
    );
    assert_eq!((set.len(), execution_order(&set)), (2, vec!["m", "c"]));

    set.extend(counts(["y", "x"]).prefixed("b").unwrap())
        .unwrap();
    assert_eq!(execution_order(&set), ["m", "c", "b.y", "b.x"]);
    assert!(
        set.iter()
            .map(|(path, _)| path)
            .eq(["b.x", "b.y", "c", "m"])
    );
    assert_eq!(set.prefixed(""), Err(ObservationError::EmptyPath));
}
