//! BERT and ResNet, against what `transformers` computes. `data/make_tiny_encoders.py` makes the files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};
use tempfile::TempDir;
use tensorjack::observation::{
    Capture, ObservationRequest, ObservationValue, PROCESSOR_OUTPUT_OBSERVATION_PATH,
    TensorObservationData,
};
use tensorjack::{DType, Result, Tensor};
use tensorjack_nn::{
    Bert, BertConfig, Checkpoint, Module, ResNet, ResNetConfig, WeightOptions, save_safetensors,
};

use crate::support::{assert_close, assert_refused, batch_of_one, device, read_json};

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/nn/data")
        .join(name)
}

fn load_bert(folder: &Path) -> Result<Bert> {
    Bert::load(folder, WeightOptions::new(), &device())
}

fn config_with(model: &str, key: &str, value: &Value) -> String {
    let mut config: Value = read_json(data(model).join("config.json")).unwrap();
    config[key] = value.clone();
    config.to_string()
}

/// A copy of a model whose tensors are renamed, or with `None`, left out.
fn renamed(model: &str, rename: impl Fn(&str) -> Option<String>) -> Result<TempDir> {
    let (folder, checkpoint) = (TempDir::new()?, Checkpoint::open(data(model))?);
    fs::copy(
        data(model).join("config.json"),
        folder.path().join("config.json"),
    )?;
    let read = |name| Some((rename(name)?, checkpoint.tensor(name, &device()).unwrap()));
    let tensors = checkpoint.names().filter_map(read);
    save_safetensors(
        folder.path().join("model.safetensors"),
        tensors,
        &BTreeMap::new(),
    )?;
    Ok(folder)
}

/// Asserts that `run` passes PyTorch's points in PyTorch's order, with its shapes and values.
fn assert_observes_as_pytorch<T>(model: &str, run: impl Fn(&Tensor) -> Result<T>) -> Result<()> {
    let expected = Checkpoint::open(data(model).join("expected.safetensors"))?;
    let capture = Arc::new(Capture::new(ObservationRequest::all()));
    let input = expected.tensor(PROCESSOR_OUTPUT_OBSERVATION_PATH, &device())?;
    run(&input.with_interceptor(capture.clone()))?;
    let observed = capture.take().into_observations();

    let order: Vec<String> =
        serde_json::from_str(&expected.metadata()["observations.order"]).unwrap();
    let paths: Vec<_> = observed
        .iter_in_execution_order()
        .map(|(path, _)| path)
        .collect();
    assert_eq!(paths, order[1..]);
    for (path, value) in observed.iter() {
        let ObservationValue::Tensor(tensor) = value else {
            panic!("{path} is not a tensor")
        };
        let TensorObservationData::F32(values) = tensor.data() else {
            panic!("{path} is not f32")
        };
        let expected = expected.tensor(path, &device())?;
        assert_eq!(tensor.shape(), expected.shape(), "{path}");
        assert_close(values, &expected.to_vec()?, (model, path));
    }
    Ok(())
}

#[test]
fn bert_matches_transformers_at_every_module() -> Result<()> {
    let model = load_bert(&data("tiny-bert"))?;
    assert_observes_as_pytorch("tiny-bert", |ids| model.forward(ids, None, None))
}

#[test]
fn bert_takes_token_types_and_ignores_padding() -> Result<()> {
    let batch = Checkpoint::open(data("tiny-bert/padded.safetensors"))?;
    let [ids, types, mask, hidden, pooled] = ["ids", "types", "mask", "hidden", "pooled"]
        .map(|name| batch.tensor(name, &device()).unwrap());
    let model = load_bert(&data("tiny-bert"))?;
    let output = model.forward(&ids, Some(&types), Some(&mask))?;
    assert_close(&output.hidden_states.to_vec()?, &hidden.to_vec()?, "hidden");
    assert_close(
        &output.pooled.unwrap().to_vec()?,
        &pooled.to_vec()?,
        "pooled",
    );

    assert_refused(
        model.forward(&ids, None, Some(&mask.cast(DType::F32)?)),
        "must be bool",
    );
    assert_refused(
        model.forward(&ids, Some(&types.narrow(1, 0, 1)?), None),
        "token_types",
    );
    assert_refused(
        model.forward(&batch_of_one(&[5; 9]), None, None),
        "context of 8",
    );
    assert_refused(model.forward(&batch_of_one(&[]), None, None), "not empty");
    Ok(())
}

#[test]
fn bert_loads_a_prefix_and_tensorflow_names_and_no_pooler() -> Result<()> {
    let old = renamed("tiny-bert", |name| {
        let name = name.replace("LayerNorm.weight", "LayerNorm.gamma");
        Some(format!(
            "bert.{}",
            name.replace("LayerNorm.bias", "LayerNorm.beta")
        ))
    })?;
    let model = load_bert(old.path())?;
    assert_observes_as_pytorch("tiny-bert", |ids| model.forward(ids, None, None))?;

    let bare = renamed("tiny-bert", |name| {
        (!name.starts_with("pooler")).then(|| name.into())
    })?;
    let output = load_bert(bare.path())?.forward(&batch_of_one(&[2, 3]), None, None)?;
    assert!(output.pooled.is_none());
    Ok(())
}

#[test]
fn resnets_match_transformers_at_every_module() -> Result<()> {
    for name in ["tiny-resnet", "tiny-resnet-early", "tiny-resnet-basic"] {
        let model = ResNet::load(data(name), &device())?;
        assert_observes_as_pytorch(name, |pixels| model.forward(pixels))?;
    }
    Ok(())
}

#[test]
fn resnet_refuses_other_channels_and_freezes_its_statistics() -> Result<()> {
    let mut model = ResNet::load(data("tiny-resnet"), &device())?;
    model.set_frozen(false);
    let gray = Tensor::zeros([1, 1, 8, 8], DType::F32, &device())?;
    assert_refused(model.forward(&gray), "[batch, 3, height, width]");
    for parameter in model.parameters() {
        assert_eq!(parameter.is_frozen(), parameter.name().contains("running_"));
    }
    Ok(())
}

#[test]
fn a_missing_tensor_is_named() -> Result<()> {
    let without = |model, lost| renamed(model, |name| (name != lost).then(|| name.into()));
    let lost = "encoder.layer.1.attention.self.key.bias";
    assert_refused(load_bert(without("tiny-bert", lost)?.path()), lost);
    let lost = "classifier.1.weight";
    assert_refused(ResNet::load(without("tiny-resnet", lost)?, &device()), lost);
    Ok(())
}

#[test]
fn settings_that_change_the_meaning_are_refused_by_name() {
    for (key, value) in [
        ("model_type", json!("roberta")),
        ("position_embedding_type", json!("relative_key")),
        ("is_decoder", json!(true)),
        ("pruned_heads", json!({"0": [1]})),
        ("hidden_act", json!("mish")),
        ("quantization_config", json!({"bits": 4})),
        ("num_attention_heads", json!(0)),
        ("num_attention_heads", json!(5)),
        ("hidden_size", json!("12")),
        ("num_hidden_layers", json!(u64::MAX)),
        ("layer_norm_eps", json!(-1)),
    ] {
        assert_refused(
            BertConfig::from_json(&config_with("tiny-bert", key, &value)),
            key,
        );
    }
    for (key, value) in [
        ("layer_type", json!("preactivation")),
        ("depths", json!([1])),
        ("depths", json!([1, u64::MAX])),
        ("depths", json!([1, 0])),
        ("hidden_sizes", json!([8, -1])),
    ] {
        assert_refused(
            ResNetConfig::from_json(&config_with("tiny-resnet", key, &value)),
            key,
        );
    }
}

#[test]
fn null_and_unknown_settings_change_nothing() -> Result<()> {
    let read = |key, value| BertConfig::from_json(&config_with("tiny-bert", key, &value));
    let plain = read("hidden_act", json!("gelu"))?;
    assert_eq!(read("hidden_act", Value::Null)?, plain);
    assert_eq!(read("pruned_heads", json!({}))?, plain);
    assert_eq!(read("a_later_key", json!([1]))?, plain);
    Ok(())
}
