//! Safetensors checkpoints, as people have them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;
use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Quantize, Result, Tensor};
use tensorjack_nn::{
    Builder, Checkpoint, Init, LayerNorm, WeightFormat, WeightOptions, save_safetensors,
};

use crate::support::*;

fn save(path: impl AsRef<Path>, tensors: &[(String, Tensor)]) -> Result<()> {
    save_safetensors(path, tensors.iter().cloned(), &BTreeMap::new())
}

/// The tiny model, with each tensor renamed or, for `None`, left out.
fn renamed(changes: Value, rename: impl Fn(&str) -> Option<&str>) -> Result<TempDir> {
    let folder = folder_with(&changes);
    let tensors = tiny_tensors()
        .into_iter()
        .filter_map(|(name, tensor)| Some((rename(&name)?.into(), tensor)));
    save(
        folder.path().join("model.safetensors"),
        &tensors.collect::<Vec<_>>(),
    )?;
    Ok(folder)
}

#[test]
fn every_dtype_survives_a_round_trip_through_views() -> Result<()> {
    let folder = TempDir::new()?;
    let values = Tensor::arange(0, 15, 1, DType::F32, &device())?.reshape([3, 5])?;
    let mut tensors = vec![
        ("scalar".into(), values.sum_all()?),
        ("empty".into(), values.narrow(0, 0, 0)?),
    ];
    for &dtype in DType::ALL {
        tensors.push((format!("é {dtype}"), values.cast(dtype)?.transpose(0, 1)?));
    }
    let (path, notes) = (
        folder.path().join("a.safetensors"),
        BTreeMap::from([("k".into(), "v".into())]),
    );
    save_safetensors(&path, tensors.clone(), &notes)?;
    let checkpoint = Checkpoint::open(&path)?;
    assert_eq!(
        (checkpoint.names().count(), checkpoint.metadata()),
        (tensors.len(), &notes)
    );
    for (name, tensor) in &tensors {
        let read = checkpoint.tensor(name, &device())?;
        assert_eq!(
            (read.spec(), read.to_bytes()?),
            (tensor.spec(), tensor.to_bytes()?),
            "{name}"
        );
    }
    assert_refused(
        save(&path, &[tensors[0].clone(), tensors[0].clone()]),
        "two tensors as scalar",
    );
    Ok(())
}

#[test]
fn shards_load_like_one_file_and_a_missing_one_is_named() -> Result<()> {
    let (folder, tensors) = (folder_with(&json!({})), tiny_tensors());
    let path = |name: &str| folder.path().join(name);
    fs::remove_file(path("model.safetensors"))?;
    assert_refused(load(&folder), "there is no model.safetensors");

    let mut weight_map = BTreeMap::new();
    for (index, shard) in tensors.chunks(13).enumerate() {
        let file = format!("part-{index}.safetensors");
        save(path(&file), shard)?;
        weight_map.extend(shard.iter().map(|(name, _)| (name.clone(), file.clone())));
    }
    let index = json!({"metadata": {}, "weight_map": weight_map}).to_string();
    fs::write(path("model.safetensors.index.json"), &index)?;
    assert_close(&logits(&load(&folder)?), &expected().logits, "sharded");

    fs::remove_file(path("part-1.safetensors"))?;
    assert_refused(load(&folder), "shard part-1.safetensors is missing");
    fs::write(
        path("model.safetensors.index.json"),
        index.replace("part-1", "../part-1"),
    )?;
    assert_refused(load(&folder), "outside the model's folder");
    Ok(())
}

#[test]
fn a_tied_model_loads_from_either_of_its_two_names() -> Result<()> {
    let tied = json!({"tie_word_embeddings": true});
    fn headless(name: &str) -> Option<&str> {
        Some(name).filter(|&name| name != "lm_head.weight")
    }
    let reference = logits(&load(renamed(tied.clone(), headless)?)?);
    for folder in [
        renamed(json!({"tie_word_embeddings": null}), headless)?,
        renamed(tied.clone(), |name| name.strip_prefix("model."))?,
        renamed(tied, |name| {
            if name.contains("embed_tokens") {
                Some("lm_head.weight")
            } else {
                headless(name)
            }
        })?,
    ] {
        assert_eq!(logits(&load(folder)?), reference);
    }
    assert_refused(
        load(renamed(json!({}), headless)?),
        "tensor lm_head.weight is missing",
    );
    Ok(())
}

#[test]
fn a_tensor_of_another_shape_is_named() {
    let words =
        "model.layers.0.mlp.gate_proj.weight has shape [64, 32], and the model needs [48, 32]";
    assert_refused(load(folder_with(&json!({"intermediate_size": 48}))), words);
}

#[test]
fn prefixes_and_old_norm_names_are_found_and_unused_tensors_reported() -> Result<()> {
    let folder = TempDir::new()?;
    let pair = |name: &str, values: [f32; 2]| {
        (
            name.into(),
            Tensor::from_vec(values.into(), [2], &device()).unwrap(),
        )
    };
    let ids = (
        "bert.ids".into(),
        Tensor::zeros([2], DType::I64, &device())?,
    );
    let tensors = [
        pair("bert.norm.gamma", [2.0, 3.0]),
        pair("bert.norm.beta", [10.0, 20.0]),
        pair("cls.bias", [0.0; 2]),
        ids,
    ];
    save(folder.path().join("model.safetensors"), &tensors)?;
    let checkpoint = Checkpoint::open(&folder)?.with_naming(|name| format!("bert.{name}"));
    let builder = Builder::from_checkpoint(checkpoint, &device());
    let norm = LayerNorm::new(&builder.child("norm"), 2, 0.0)?;
    assert_close(
        &norm.forward(&pair("x", [5.0, 9.0]).1)?.to_vec()?,
        &[8.0, 23.0],
        "norm",
    );
    assert_refused(
        builder.parameter("ids", [2], Init::Constant(0.0)),
        "bert.ids is i64",
    );
    assert_eq!(
        builder.report_unused(|name| name.ends_with("ids")),
        ["cls.bias"]
    );
    Ok(())
}

#[test]
fn a_large_matrix_converted_in_parts_equals_one_converted_whole() -> Result<()> {
    let (folder, shape) = (TempDir::new()?, [1100, 1024]);
    let matrix = Tensor::randn(shape, 3, DType::BF16, &device())?;
    save(
        folder.path().join("model.safetensors"),
        &[("w".into(), matrix.clone())],
    )?;
    let builder = Builder::from_checkpoint(Checkpoint::open(&folder)?, &device());
    for (format, whole) in [
        (WeightFormat::Float(DType::F16), matrix.cast(DType::F16)?),
        (
            WeightFormat::Quantized(QuantFormat::Q4_0),
            QuantFormat::Q4_0
                .quantize(&matrix, &device())?
                .dequantize()?,
        ),
    ] {
        let builder = builder.with_options(WeightOptions::new().with_format(format));
        let loaded = builder.matrix("w", shape, Init::Constant(0.0))?;
        assert!(
            loaded.value().to_dense()?.to_bytes()? == whole.to_bytes()?,
            "{format}"
        );
    }
    Ok(())
}

#[test]
fn a_broken_file_is_named_with_the_cause() -> Result<()> {
    let folder = folder_with(&json!({}));
    let path = folder.path().join("model.safetensors");
    let whole = fs::read(&path)?;
    for (bytes, words) in [
        (&whole[..0], "empty"),
        (&whole[..5], "cut off"),
        (&whole[..500], "cut off"),
        (&whole[..whole.len() - 1], "cut off"),
        (&[0xff; 64], "limit"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
            "Git LFS",
        ),
    ] {
        fs::write(&path, bytes)?;
        assert_refused(load(&folder), words);
        assert_refused(load(&folder), "model.safetensors");
    }
    Ok(())
}

#[test]
fn damaged_headers_never_panic() -> Result<()> {
    let folder = folder_with(&json!({}));
    let path = folder.path().join("model.safetensors");
    let whole = fs::read(&path)?;
    let mut refused = 0;
    for seed in 0..300 {
        fs::write(&path, damaged(&whole, 3000, seed))?;
        refused += usize::from(load(&folder).is_err());
    }
    assert!(
        refused > 200,
        "the damage should reach the header, and {refused} files were refused"
    );
    Ok(())
}

#[test]
fn bytes_load_as_their_file_does_and_errors_give_their_name() -> Result<()> {
    let folder = TempDir::new()?;
    let (path, x) = (
        folder.path().join("x"),
        Tensor::arange(0, 5, 1, DType::F32, &device())?,
    );
    save(&path, &[("x".into(), x.clone())])?;
    let bytes = std::fs::read(path)?;
    let loaded = Checkpoint::from_bytes("whole", bytes.clone())?.tensor("x", &device())?;
    assert_eq!(loaded.to_vec::<f32>()?, x.to_vec::<f32>()?);
    for len in [0, 5, bytes.len() - 1] {
        let error = Checkpoint::from_bytes("cut.safetensors", bytes[..len].to_vec()).unwrap_err();
        assert!(error.to_string().contains("cut.safetensors"), "{error}");
    }
    Ok(())
}
