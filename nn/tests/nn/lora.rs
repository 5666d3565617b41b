//! LoRA, and PEFT's files.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;
use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Result, Tensor, ValidatableConfig};
use tensorjack_nn::*;

use crate::support::*;

/// A folder as PEFT writes it, of rank 4, for a layer `block.dense` from 64 to 3. All of A is 0.5 and of B is 0.25.
fn peft_folder(changes: &Value, names: &[&str]) -> TempDir {
    let folder = TempDir::new().unwrap();
    let mut config = json!({
        "peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["dense"], "use_dora": false, "modules_to_save": null,
    });
    config
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    fs::write(
        folder.path().join("adapter_config.json"),
        config.to_string(),
    )
    .unwrap();
    let tensors = names.iter().map(|name| {
        let (shape, value) = if name.contains("lora_A") {
            ([4, 64], 0.5)
        } else {
            ([3, 4], 0.25)
        };
        (
            format!("base_model.model.block.{name}.weight"),
            Tensor::full(shape, value, DType::BF16, &device()).unwrap(),
        )
    });
    save_safetensors(
        folder.path().join("adapter_model.safetensors"),
        tensors,
        &BTreeMap::new(),
    )
    .unwrap();
    folder
}

const PAIR: [&str; 2] = ["dense.lora_A", "dense.lora_B"];

/// What the adapter in `folder` adds to the layer's output for ones, which is 32 times its scale.
fn effect(folder: &Path) -> Result<f32> {
    let mut layer = Linear::new(
        &Builder::seeded(0, &device()).child("block").child("dense"),
        64,
        3,
        true,
    )?;
    let x = Tensor::ones([64], DType::F32, &device())?;
    let before = layer.forward(&x)?;
    load_lora(&mut layer, folder)?;
    Ok(layer
        .forward(&x)?
        .sub(&before)?
        .mean_all()?
        .item::<f32>()?
        .round())
}

#[test]
fn the_scale_follows_pefts_settings() -> Result<()> {
    for (changes, scale) in [
        (json!({}), 2.0),
        (json!({"lora_dropout": null, "rank_pattern": null}), 2.0),
        (json!({"use_rslora": true}), 4.0),
        (
            json!({"r": 2, "rank_pattern": {"block\\.dense": 4}, "alpha_pattern": {"dense": 12, "ense": 1}}),
            3.0,
        ),
    ] {
        assert_eq!(
            effect(peft_folder(&changes, &PAIR).path())?,
            32.0 * scale,
            "{changes}"
        );
    }
    Ok(())
}

#[test]
fn an_adapter_that_would_not_take_full_effect_is_refused() {
    for (changes, names, words) in [
        (json!({"use_dora": true}), &PAIR[..], "use_dora"),
        (json!({"peft_type": "IA3"}), &PAIR, "only LORA"),
        (
            json!({"init_lora_weights": "pissa_niter_4"}),
            &PAIR,
            "is pissa_niter_4, which is not known to leave the base model",
        ),
        (
            json!({"init_lora_weights": "astra"}),
            &PAIR,
            "init_lora_weights is astra",
        ),
        (json!({"alpha_pattern": {"b.*": 1}}), &PAIR, "pattern `b.*`"),
        (json!({"r": 2}), &PAIR, "has shape [4, 64]"),
        (json!({"r": "4"}), &PAIR, "`r` must be a number"),
        (json!({}), &PAIR[..1], "lora_B.weight is missing"),
        (
            json!({}),
            &[PAIR[0], PAIR[1], "other.lora_A"],
            "other.lora_A.weight is not LoRA for",
        ),
    ] {
        assert_refused(effect(peft_folder(&changes, names).path()), words);
    }
}

#[test]
fn a_new_adapter_changes_nothing_then_learns_over_a_packed_base_and_is_saved() -> Result<()> {
    let packed = WeightOptions::new().with_format(WeightFormat::Quantized(QuantFormat::Q8_0));
    let mut model = Llama::load(tiny_llama(), packed, &device())?;
    let base = logits(&model);
    assert_refused(
        LoraConfig::new(2)
            .with_targets(["q_proj", "proj"])
            .attach(&mut model, 0),
        "`proj` names no linear layer",
    );
    LoraConfig::new(2)
        .with_alpha(3.0)
        .with_targets(["q_proj", "1.mlp.down_proj"])
        .attach(&mut model, 0)?;
    assert_eq!(logits(&model), base);

    let (mut optimizer, mut losses) = (AdamW::new(), Vec::new());
    for _ in 0..20 {
        let mut gradients = Gradients::new();
        let loss = gradients.accumulate(&mut model, |model| {
            model.loss(&batch_of_one(&[1, 2]), &[Some(2), Some(3)])
        })?;
        assert_eq!(gradients.iter().count(), 6);
        optimizer.step(&mut model, &gradients, 0.03)?;
        losses.push(loss.item::<f32>()?);
    }
    assert!(losses[19] < losses[0] / 2.0, "{losses:?}");
    assert!(
        model
            .find::<Linear>()
            .iter()
            .all(|layer| matches!(layer.weight().value(), ParameterValue::Quantized(_)))
    );

    let folder = TempDir::new()?;
    save_lora(&model, folder.path(), "tiny")?;
    let config: Value = read_json(folder.path().join("adapter_config.json"))?;
    assert_eq!(config["target_modules"][1], "model.layers.1.mlp.down_proj");
    let mut fresh = Llama::load(tiny_llama(), packed, &device())?;
    load_lora(&mut fresh, folder.path())?;
    assert_eq!(logits(&fresh), logits(&model));
    Ok(())
}

#[test]
fn an_empty_list_of_targets_or_a_bad_dropout_is_refused() {
    let config = LoraConfig::new(2);
    assert_refused(
        config.clone().with_targets([""; 0]).validate(),
        "targets is empty",
    );
    assert_refused(config.with_dropout(1.0).validate(), "dropout must be");
}

#[test]
fn a_save_that_fails_on_either_file_leaves_the_other() -> Result<()> {
    let mut model = load(tiny_llama())?;
    LoraConfig::new(2).attach(&mut model, 0)?;
    let files = ["adapter_config.json", "adapter_model.safetensors"];
    for [blocked, other] in [files, [files[1], files[0]]] {
        let folder = TempDir::new()?;
        fs::create_dir(folder.path().join(blocked))?;
        fs::write(folder.path().join(other), "old")?;
        assert_refused(save_lora(&model, &folder, "tiny"), blocked);
        assert_eq!(fs::read(folder.path().join(other))?, b"old");
    }
    Ok(())
}

#[test]
fn a_save_that_is_killed_between_its_two_files_loads_as_the_new_adapter() -> Result<()> {
    let (mut model, folder) = (load(tiny_llama())?, TempDir::new()?);
    let settings = folder.path().join("adapter_config.json");
    LoraConfig::new(2).with_alpha(50.0).attach(&mut model, 0)?;
    save_lora(&model, &folder, "tiny")?;
    let old = fs::read(&settings)?;
    load_lora(&mut model, tiny_llama().with_file_name("adapter-v1"))?;
    save_lora(&model, &folder, "tiny")?;
    fs::write(&settings, old)?;
    let mut loaded = load(tiny_llama())?;
    load_lora(&mut loaded, &folder)?;
    assert_eq!(logits(&loaded), logits(&model));
    Ok(())
}

/// `finetune` wrote the folder, and `logits.json` is what Python's `peft` computes with it.
#[test]
fn an_adapter_of_version_1_loads_and_is_saved_the_same() -> Result<()> {
    let sample = tiny_llama().with_file_name("adapter-v1");
    let mut model = Box::new(load(tiny_llama())?);
    load_lora(&mut model, &sample)?;
    let (logits, last) = (
        logits(&model),
        read_json::<Vec<f32>>(sample.join("logits.json"))?,
    );
    assert_close(&logits[logits.len() - 40..], &last, "the last logits");
    let folder = TempDir::new()?;
    save_lora(&model, &folder, "tiny-llama")?;
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        assert!(
            fs::read(sample.join(file))? == fs::read(folder.path().join(file))?,
            "{file}"
        );
    }
    Ok(())
}

#[test]
fn damaged_settings_never_panic() -> Result<()> {
    let changes = json!({"rank_pattern": {"^block.dense": 4}, "alpha_pattern": {"dense": 12}});
    let folder = peft_folder(&changes, &PAIR);
    let path = folder.path().join("adapter_config.json");
    let (whole, mut refused) = (fs::read(&path)?, 0);
    for seed in 0..500 {
        fs::write(&path, damaged(&whole, whole.len() - 8, seed))?;
        refused += usize::from(effect(folder.path()).is_err());
    }
    assert!((1..500).contains(&refused), "{refused}");
    Ok(())
}

#[test]
fn half_activations_give_f32_gradients_near_those_of_f32() -> Result<()> {
    let ids = expected().ids;
    let targets: Vec<_> = ids[1..].iter().copied().map(Some).chain([None]).collect();
    let gradients = |options| {
        let mut model = Llama::load(tiny_llama(), options, &device())?;
        LoraConfig::new(4).attach(&mut model, 0)?;
        let mut gradients = Gradients::new();
        gradients.accumulate(&mut model, |model| {
            model.loss(&batch_of_one(&ids), &targets)
        })?;
        let each = gradients
            .iter()
            .map(|(_, gradient)| gradient.to_vec::<f32>());
        each.collect::<Result<Vec<_>>>().map(|all| all.concat())
    };
    for format in ["bf16", "f16", "q8_0", "nf4"] {
        let options = WeightOptions::new().with_format(format.parse()?);
        let wide = gradients(options)?;
        for (dtype, epsilon) in [(DType::BF16, 2f32.powi(-8)), (DType::F16, 2f32.powi(-11))] {
            let narrow = gradients(options.with_dtype(dtype))?;
            let error: f32 = narrow.iter().zip(&wide).map(|(a, b)| (a - b).powi(2)).sum();
            let share = (error / wide.iter().map(|x| x * x).sum::<f32>()).sqrt() / epsilon;
            assert!((0.1..20.0).contains(&share), "{dtype}, {format}: {share}");
        }
    }
    Ok(())
}
