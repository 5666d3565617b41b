//! A tiny Llama, and what `transformers` computes from it. `data/make_tiny_llama.py` makes both.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;
use tensorjack::{DType, Device, Result, Tensor};
use tensorjack_nn::{Checkpoint, Llama, WeightOptions};

#[derive(Deserialize)]
pub struct Expected {
    pub ids: Vec<u32>,
    pub logits: Vec<f32>,
    pub variants: Vec<Variant>,
}

#[derive(Deserialize)]
pub struct Variant {
    pub changes: Value,
    pub last_logits: Vec<f32>,
}

pub fn device() -> Device {
    tensorjack_cpu::device().unwrap()
}

pub fn tiny_llama() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/nn/data/tiny-llama")
}

/// What `data/make_layers.py` records from PyTorch.
pub fn pytorchs_record() -> Checkpoint {
    Checkpoint::open(tiny_llama().with_file_name("layers.safetensors")).unwrap()
}

pub fn recorded(name: &str) -> Tensor {
    pytorchs_record().tensor(name, &device()).unwrap()
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.cast(DType::F32).unwrap().to_vec().unwrap()
}

pub fn expected() -> Expected {
    read_json(tiny_llama().join("expected.json")).unwrap()
}

/// The text of the tiny model's `config.json`, with the keys of `changes` replaced.
pub fn config_with(changes: &Value) -> String {
    let mut config: Value = read_json(tiny_llama().join("config.json")).unwrap();
    for (key, value) in changes.as_object().unwrap() {
        config[key] = value.clone();
    }
    config.to_string()
}

/// A copy of the tiny model's folder, with changes to its config.
pub fn folder_with(changes: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config_with(changes)).unwrap();
    fs::copy(
        tiny_llama().join("model.safetensors"),
        folder.path().join("model.safetensors"),
    )
    .unwrap();
    folder
}

pub fn tiny_tensors() -> Vec<(String, Tensor)> {
    let checkpoint = Checkpoint::open(tiny_llama()).unwrap();
    let read = |name: &str| (name.into(), checkpoint.tensor(name, &device()).unwrap());
    checkpoint.names().map(read).collect()
}

pub fn load(path: impl AsRef<Path>) -> Result<Llama> {
    Llama::load(path, WeightOptions::new(), &device())
}

pub fn batch_of_one(ids: &[u32]) -> Tensor {
    Tensor::from_vec(ids.to_vec(), [1, ids.len()], &device()).unwrap()
}

/// Every position's logits for the recorded ids.
pub fn logits(model: &Llama) -> Vec<f32> {
    model
        .forward(&batch_of_one(&expected().ids))
        .unwrap()
        .to_vec()
        .unwrap()
}

/// The logits are near 2 in size, and are recorded to five places.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], what: impl Debug) {
    assert_eq!(actual.len(), expected.len(), "{what:?}");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() < 1e-4,
            "{what:?}: element {index} is {actual}, not {expected}"
        );
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    let Err(error) = result else {
        panic!("expected an error with {words:?}")
    };
    assert!(
        error.to_string().contains(words),
        "expected {words:?} in: {error}"
    );
}

/// Seeded damage to the first `span` bytes of a file: a few bytes, or a count that is extreme.
pub fn damaged(original: &[u8], span: usize, seed: u64) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut below = |bound: usize| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state >> 16) as usize % bound
    };
    let mut bytes = original.to_vec();
    for _ in 0..=below(2) {
        let at = below(span);
        match below(4) {
            0 => bytes[at] ^= 1 << below(8),
            1 => bytes[at] = below(256) as u8,
            2 => bytes[at] = b'0' + below(10) as u8,
            _ => {
                let extreme = [0, 1, u32::MAX.into(), 1 << 62, u64::MAX][below(5)];
                bytes[at..at + 8].copy_from_slice(&extreme.to_le_bytes());
            }
        }
    }
    bytes
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: impl AsRef<Path>) -> std::io::Result<T> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}
