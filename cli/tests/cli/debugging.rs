//! `observe`, `diff`, `shadow` and `profile`. `data/make_images.py` makes the images.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;
use tensorjack_conformance::ObservationFile;
use tensorjack_nn::{Checkpoint, Module};

use crate::support::{Run, TinyModel, on_model, read_json, tensorjack};

/// A model that comes with what PyTorch observes in it.
fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../nn/tests/nn/data")
        .join(name)
}

fn images() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/data/images")
}

fn observe(model: &Path, args: &[&str], out: &Path) -> Command {
    let mut command = on_model(model, &["observe"]);
    command.args(args).arg("--out").arg(out);
    command
}

fn diff(expected: &Path, actual: &Path) -> Command {
    let mut command = tensorjack(["diff"]);
    command.args([expected, actual]);
    command
}

/// The report of a diff that ends with exit status 1.
#[track_caller]
fn difference(diff: &mut Command) -> Value {
    let output = diff.arg("--json").output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn scale(model: &mut TinyModel, module: &str, factor: f64) {
    let weight = model
        .llama
        .parameter_mut(&format!("{module}.weight"))
        .unwrap();
    weight
        .assign(weight.tensor().unwrap().mul(factor).unwrap())
        .unwrap();
    model.llama.save(&model.file("model.safetensors")).unwrap();
}

/// A copy of the tiny ResNet, with other settings for its images.
fn resnet_with(processor: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(fixture("tiny-resnet").join(file), folder.path().join(file)).unwrap();
    }
    fs::write(
        folder.path().join("preprocessor_config.json"),
        processor.to_string(),
    )
    .unwrap();
    folder
}

#[test]
fn bert_and_resnet_do_not_diverge_from_pytorch() {
    let (folder, image) = (TempDir::new().unwrap(), fixture("tiny-resnet/input.png"));
    for (name, input, out) in [
        ("tiny-bert", ["--prompt", "The cats sat"], "é 1.json"),
        (
            "tiny-resnet",
            ["--image", image.to_str().unwrap()],
            "é 1.safetensors",
        ),
    ] {
        let (model, out) = (fixture(name), folder.path().join(out));
        let saved = observe(&model, &input, &out).json();
        let report = diff(&model.join("expected.safetensors"), &out).json();
        assert_eq!(
            [
                &report["first_divergence"],
                &report["missing"],
                &report["compared"]
            ],
            [&Value::Null, &json!([]), &saved["saved"]]
        );
    }
}

#[test]
fn images_become_the_pixels_that_transformers_makes() -> tensorjack::Result<()> {
    let device = tensorjack_cpu_core::device()?;
    let expected = Checkpoint::open(images().join("pixels.safetensors"))?;
    let settings: Value = read_json(images().join("settings.json"))?;
    for name in expected.names() {
        let model = resnet_with(&settings[name]);
        let out = model.path().join("out.safetensors");
        let mut command = observe(model.path(), &["--select", "model.processor"], &out);
        command.arg("--image").arg(images().join(name)).text();
        let actual = Checkpoint::open(out)?.tensor("model.processor.output", &device)?;
        let expected = expected.tensor(name, &device)?;
        assert_eq!(actual.shape(), expected.shape(), "{name}");
        assert_eq!(actual.to_vec::<f32>()?, expected.to_vec::<f32>()?, "{name}");
    }
    Ok(())
}

#[test]
fn a_weight_that_is_one_percent_off_is_named() {
    let folder = TempDir::new().unwrap();
    let [right, wrong] = ["right.json", "wrong.safetensors"].map(|name| folder.path().join(name));
    let prompt = ["--prompt", "the 12"];
    observe(TinyModel::new().path(), &prompt, &right).text();
    for module in [
        "model.embed_tokens",
        "model.layers.0.self_attn.k_proj",
        "model.layers.1.mlp.down_proj",
        "lm_head",
    ] {
        let mut model = TinyModel::new();
        scale(&mut model, module, 1.01);
        observe(model.path(), &prompt, &wrong).text();
        assert_eq!(
            difference(&mut diff(&right, &wrong))["first_divergence"],
            module
        );
    }
    diff(&right, &wrong).args(["--rtol", "0.02"]).text();
    diff(&right, &wrong)
        .args(["--rtol", "0", "--atol", "1"])
        .text();
}

#[test]
fn replacing_a_point_keeps_its_error_from_later_layers() {
    const MODULE: &str = "model.layers.0.mlp.up_proj";
    let mut model = TinyModel::new();
    let [right, wrong] = ["right.json", "wrong.json"].map(|name| model.file(name));
    observe(model.path(), &["--prompt", "the"], &right).text();
    scale(&mut model, MODULE, 2.0);
    let replace = |path| {
        [
            "--prompt",
            "the",
            "--replace",
            path,
            "--reference",
            right.to_str().unwrap(),
        ]
    };
    observe(model.path(), &replace(MODULE), &wrong).text();
    let report = difference(&mut diff(&right, &wrong));
    let comparisons = report["comparisons"].as_array().unwrap().iter();
    let diverging: Vec<_> = comparisons
        .filter(|each| each["diverges"] == true)
        .collect();
    assert_eq!(
        (diverging.len(), &diverging[0]["path"]),
        (1, &json!(MODULE))
    );
    observe(model.path(), &replace("model.layers.9"), &wrong).assert_refused("`model.layers.9`");
}

#[test]
fn selectors_summaries_and_budgets_say_what_they_left_out() {
    let model = TinyModel::new();
    let out = model.file("out.json");
    let run = |args: &[&str]| {
        let report = observe(model.path(), args, &out)
            .args(["--prompt", "the"])
            .json();
        let file = ObservationFile::open(&out).unwrap();
        (file.paths().collect::<Vec<_>>().join(" "), report)
    };
    let (paths, report) = run(&[
        "--select",
        "lm_head",
        "--select",
        "model.norm",
        "--select",
        "model.lay",
    ]);
    assert_eq!(
        (&*paths, &report["unmatched"]),
        ("model.norm lm_head", &json!(["model.lay"]))
    );
    let (paths, _) = run(&["--select", "lm_head", "--summaries"]);
    assert_eq!(
        paths,
        "lm_head.min lm_head.max lm_head.mean lm_head.nan_count"
    );
    let (paths, report) = run(&[
        "--select",
        "lm_head",
        "--select",
        "model.norm",
        "--max-bytes",
        "256",
    ]);
    assert_eq!(
        (&*paths, &report["over_budget"]),
        ("model.norm", &json!(["lm_head"]))
    );

    let before = fs::read(&out).unwrap();
    let nothing = observe(model.path(), &["--prompt", "the", "--select", "x"], &out)
        .output()
        .unwrap();
    assert_eq!(
        (nothing.status.code(), fs::read(&out).unwrap()),
        (Some(2), before)
    );
}

#[test]
fn unused_tensors_are_reported() {
    let model = resnet_with(&json!({"size": 8}));
    let config = model.path().join("config.json");
    let shallower = fs::read_to_string(&config)
        .unwrap()
        .replace("[1, 2]", "[1, 1]");
    fs::write(config, shallower).unwrap();
    let image = images().join("420.jpg");
    let mut command = observe(
        model.path(),
        &["--image", image.to_str().unwrap()],
        &model.path().join("out.json"),
    );
    let warning = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(
        warning.contains("unused tensors: resnet.encoder.stages.1.layers.1."),
        "{warning}"
    );
}

#[test]
fn observe_refuses_bad_input_and_spares_the_model() {
    let (llama, resnet) = (TinyModel::new(), resnet_with(&json!({"size": 8})));
    let (out, image) = (llama.file("out.json"), llama.file("image.jpg"));
    let (prompt, with_image) = (["--prompt", "a"], ["--image", image.to_str().unwrap()]);
    observe(llama.path(), &with_image, &out).assert_refused("--prompt");
    observe(resnet.path(), &prompt, &out).assert_refused("--image");
    observe(llama.path(), &["--prompt", ""], &out).assert_refused("empty");
    observe(llama.path(), &["--prompt", &"1".repeat(200)], &out).assert_refused("context");
    for (file, cause) in [
        ("out.txt", ".json or .safetensors"),
        ("no/out.json", "folder does not exist"),
        ("model.safetensors", "reads it"),
    ] {
        observe(llama.path(), &prompt, &llama.file(file)).assert_refused(cause);
    }

    let [jpeg, png] = ["420.jpg", "alpha.png"].map(|name| fs::read(images().join(name)).unwrap());
    for (bytes, cause) in [
        (&b"GIF89a"[..], "image.jpg: it is not a JPEG or a PNG"),
        (&jpeg[..jpeg.len() - 200], "image.jpg: bad JPEG"),
        (
            include_bytes!("data/images/damaged.jpg"),
            "image.jpg: bad JPEG",
        ),
        (&png[..png.len() - 60], "image.jpg: bad PNG"),
    ] {
        fs::write(&image, bytes).unwrap();
        observe(resnet.path(), &with_image, &out).assert_refused(cause);
    }
    fs::write(&image, png).unwrap();
    for (key, value) in [
        ("image_processor_type", json!("ViTImageProcessor")),
        ("size", json!({"height": 8, "width": 8})),
        ("crop_pct", json!(0)),
        ("resample", json!(0)),
        ("image_std", json!([1, 1])),
    ] {
        observe(resnet_with(&json!({key: value})).path(), &with_image, &out).assert_refused(key);
    }
    llama.set("config.json", "model_type", json!("mamba"));
    observe(llama.path(), &prompt, &out).assert_refused("mamba");
    assert!(!out.exists());
}

#[test]
fn diff_has_a_status_for_each_outcome() {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, path: &str, shape: usize| {
        let tensor = json!({"shape": [shape], "data": {"dtype": "f32", "values": [1.5]}});
        let file = folder.path().join(name);
        let json = json!({"values": {path: {"kind": "tensor", "value": tensor}}});
        fs::write(&file, json.to_string()).unwrap();
        file
    };
    let (ours, theirs) = (write("ours.json", "a.x", 1), write("theirs.json", "b.x", 1));
    let apart = difference(&mut diff(&ours, &theirs));
    assert_eq!(
        [&apart["compared"], &apart["missing"]],
        [&json!(0), &json!(["a.x", "b.x"])]
    );

    let page = folder.path().join("page.html");
    diff(&ours, &theirs)
        .args(["--rename", "a=b", "--html"])
        .arg(&page)
        .text();
    assert!(
        fs::read_to_string(page)
            .unwrap()
            .contains("no divergence in 1 paths")
    );
    diff(&ours, &theirs)
        .arg("--html")
        .arg(&ours)
        .assert_refused("reads it");
    diff(&ours, &write("bad.json", "c.x", 2)).assert_refused("bad.json: `c.x`: shape [2]");
    diff(&ours, &folder.path().join("absent.json")).assert_refused("absent.json");
}

#[test]
fn shadow_and_profile_see_the_prompt_and_each_new_token() {
    let model = TinyModel::new();
    let out = model.file("failure.jsonl");
    let shadow = |tokens| {
        let mut command = model.command(&["shadow", "--prompt", "the 12", "--new-tokens", tokens]);
        let report = command.args(["--against", "cpu", "--out"]).arg(&out).json();
        assert_eq!(report["failed"], 0);
        report["ops"].as_u64().unwrap()
    };
    // Two layers of seven, and the head.
    const LINEARS: u64 = 15;
    assert!(shadow("1") > shadow("0") + LINEARS && !out.exists());

    let profile = model
        .command(&["profile", "--prompt", "the 12", "--new-tokens", "2"])
        .json();
    let mut ops = profile["ops"].as_array().unwrap().iter();
    assert_eq!(
        ops.find(|op| op["name"] == "linear").unwrap()["calls"],
        3 * LINEARS
    );
}
