//! Llama's values, against `transformers`.

use std::sync::Arc;

use serde_json::json;
use tensorjack::observation::{Capture, ObservationRequest};
use tensorjack::op::Activations;
use tensorjack::{DType, Result, Tensor};
use tensorjack_nn::{Builder, KvCache, Llama, LlamaConfig, Module, ParameterValue, WeightOptions};

use tempfile::TempDir;
use tensorjack_nn::save_safetensors;

use crate::support::*;

const VOCABULARY: usize = 40;

#[test]
fn logits_match_transformers() -> Result<()> {
    assert_close(&logits(&load(tiny_llama())?), &expected().logits, "logits");
    Ok(())
}

#[test]
fn rope_scaling_and_tying_match_transformers() -> Result<()> {
    for Variant {
        changes,
        last_logits,
    } in expected().variants
    {
        let folder = folder_with(&changes);
        if changes["tie_word_embeddings"] == true {
            assert_close(
                &logits(&load(&folder)?),
                &expected().logits,
                "a head of its own",
            );
            save_without(&folder, "lm_head")?;
        }
        let all = logits(&load(&folder)?);
        assert_close(&all[all.len() - VOCABULARY..], &last_logits, changes);
    }
    Ok(())
}

fn save_without(folder: &TempDir, part: &str) -> Result<()> {
    let kept = tiny_tensors()
        .into_iter()
        .filter(|(name, _)| !name.contains(part));
    save_safetensors(
        folder.path().join("model.safetensors"),
        kept,
        &Default::default(),
    )
}

#[test]
fn a_bias_that_the_file_lacks_is_zero() -> Result<()> {
    let (folder, mut zeroed) = (folder_with(&json!({})), load(tiny_llama())?);
    for bias in zeroed
        .parameters_mut()
        .into_iter()
        .filter(|it| it.name().contains("o_proj.bias"))
    {
        bias.assign(bias.tensor()?.zeros_like()?)?;
    }
    save_without(&folder, "o_proj.bias")?;
    let file = folder.path().join("model.gguf");
    load(&folder)?.save_gguf(&file, Default::default())?;
    for path in [folder.path(), &file] {
        assert_close(&logits(&load(path)?), &logits(&zeroed), path);
    }
    Ok(())
}

#[test]
fn a_growing_cache_gives_the_same_logits_as_none() -> Result<()> {
    let (model, Expected { ids, logits, .. }) = (load(tiny_llama())?, expected());
    let mut cache = KvCache::with_capacity(2);
    for end in [3, 4, 5, 9, 10, 14] {
        let next = model.next_logits(&batch_of_one(&ids[cache.len()..end]), &mut cache)?;
        assert_close(
            &next.to_vec()?,
            &logits[(end - 1) * VOCABULARY..][..VOCABULARY],
            end,
        );
    }
    Ok(())
}

#[test]
fn a_cache_can_be_forked_and_rewound() -> Result<()> {
    let (model, Expected { ids, logits, .. }) = (load(tiny_llama())?, expected());
    let mut cache = KvCache::with_capacity(32);
    model.next_logits(&batch_of_one(&ids[..8]), &mut cache)?;
    let mut fork = cache.clone();
    fork.truncate(2);
    model.next_logits(&batch_of_one(&[9, 9, 9]), &mut fork)?;
    fork.truncate(2);
    for mut cache in [cache, fork] {
        let next = model.next_logits(&batch_of_one(&ids[cache.len()..]), &mut cache)?;
        assert_close(
            &next.to_vec()?,
            &logits[logits.len() - VOCABULARY..],
            "last logits",
        );
    }
    Ok(())
}

#[test]
fn a_long_batch_fed_in_chunks_equals_each_row_fed_whole() -> Result<()> {
    const LEN: usize = 1030;
    let model = load(tiny_llama())?;
    let ids: Vec<u32> = (0..2 * LEN as u32)
        .map(|index| (index * index / 7) % 40)
        .collect();
    let batch = Tensor::from_vec(ids.clone(), [2, LEN], &device())?;
    let chunked = model
        .next_logits(&batch, &mut KvCache::default())?
        .to_vec::<f32>()?;
    for (row, chunked) in ids.chunks(LEN).zip(chunked.chunks(VOCABULARY)) {
        let whole = model.forward(&batch_of_one(row))?.narrow(1, LEN - 1, 1)?;
        assert_close(chunked, &whole.to_vec()?, "last logits");
    }
    Ok(())
}

#[test]
fn bad_input_is_refused_and_leaves_the_cache_usable() -> Result<()> {
    let Expected { ids, logits, .. } = expected();
    let model = load(folder_with(&json!({"max_position_embeddings": 6})))?;
    let mut cache = KvCache::with_capacity(usize::MAX);
    model.next_logits(&batch_of_one(&ids[..4]), &mut cache)?;
    let two_rows = batch_of_one(&[1, 2]).reshape([2, 1])?;
    for (bad, words) in [
        (
            batch_of_one(&ids[4..7]),
            "7 tokens are more than the model's context of 6",
        ),
        (batch_of_one(&[]), "not empty"),
        (batch_of_one(&[40]), "out of range"),
        (two_rows, "another model or batch size"),
    ] {
        assert_refused(model.next_logits(&bad, &mut cache), words);
    }
    let next = model.next_logits(&batch_of_one(&ids[4..6]), &mut cache)?;
    assert_close(
        &next.to_vec()?,
        &logits[5 * VOCABULARY..][..VOCABULARY],
        "after errors",
    );
    Ok(())
}

#[test]
fn modules_are_observed_under_the_names_of_transformers() -> Result<()> {
    let model = load(folder_with(
        &json!({"num_hidden_layers": 1, "tie_word_embeddings": true}),
    ))?;
    let capture = Arc::new(Capture::new(ObservationRequest::all()));
    model.forward(&batch_of_one(&[1, 2, 3]).with_interceptor(capture.clone()))?;
    let seen = capture.take().into_observations();
    let paths: Vec<_> = seen
        .iter_in_execution_order()
        .map(|(path, _)| path.replace("model.layers.0", "@"))
        .collect();
    let expected = "model.embed_tokens @.input_layernorm @.self_attn.q_proj @.self_attn.k_proj \
        @.self_attn.v_proj @.self_attn.o_proj @.self_attn @.post_attention_layernorm @.mlp.gate_proj \
        @.mlp.act_fn @.mlp.up_proj @.mlp.down_proj @.mlp @ model.norm model lm_head model.logits";
    assert_eq!(paths.join(" "), expected);
    Ok(())
}

#[test]
fn four_bit_formats_spare_the_output_and_rows_that_do_not_fit() -> Result<()> {
    let config = config_with(&json!({"hidden_size": 64, "intermediate_size": 96}));
    let names = [
        "model.embed_tokens",
        "model.layers.1.mlp.up_proj",
        "model.layers.1.mlp.down_proj",
        "lm_head",
    ];
    for (format, expected) in [
        ("bf16", ["bf16", "bf16", "bf16", "bf16"]),
        ("q4_0", ["q4_0", "q4_0", "q4_0", "q8_0"]),
        ("nf4", ["f32", "nf4", "f32", "f32"]),
    ] {
        let options = WeightOptions::new()
            .with_format(format.parse()?)
            .with_activations(Activations::Int8);
        let builder = Builder::seeded(0, &device()).with_options(options);
        let mut model = Llama::new(LlamaConfig::from_json(&config)?, &builder)?;
        let held = names.map(|name| {
            match model
                .parameter_mut(&format!("{name}.weight"))
                .unwrap()
                .value()
            {
                ParameterValue::Quantized(matrix) if matrix.activations() == Activations::Int8 => {
                    matrix.format().name()
                }
                other => other.to_dense().unwrap().dtype().name(),
            }
        });
        assert_eq!(held, expected);
    }
    Ok(())
}

#[test]
fn a_model_within_another_is_observed_under_its_own_path() -> Result<()> {
    let config = LlamaConfig::from_json(&config_with(&json!({"tie_word_embeddings": true})))?;
    let model = Llama::new(config, &Builder::seeded(0, &device()).child("teacher"))?;
    let capture = Arc::new(Capture::new(ObservationRequest::all()));
    model.forward(&batch_of_one(&[1]).with_interceptor(capture.clone()))?;
    let seen = capture.take().into_observations();
    let paths: Vec<_> = seen
        .iter_in_execution_order()
        .map(|(path, _)| path)
        .collect();
    assert_eq!(
        paths[paths.len() - 3..],
        ["teacher.model", "teacher.lm_head", "teacher.model.logits"]
    );
    Ok(())
}

#[test]
fn a_half_dtype_reaches_every_layer_and_the_cache_and_keeps_the_logits_near() -> Result<()> {
    let ids = expected().ids;
    for (dtype, epsilon) in [(DType::BF16, 2f32.powi(-8)), (DType::F16, 2f32.powi(-11))] {
        for format in ["stored", "bf16", "f16", "q8_0"] {
            let options = WeightOptions::new().with_format(format.parse()?);
            let wide = logits(&Llama::load(tiny_llama(), options, &device())?);
            let model = Llama::load(tiny_llama(), options.with_dtype(dtype), &device())?;
            assert_eq!(model.hidden_states(&batch_of_one(&ids))?.dtype(), dtype);

            let mut cache = KvCache::with_capacity(2);
            model.next_logits(&batch_of_one(&ids[..9]), &mut cache)?;
            let last = model.next_logits(&batch_of_one(&ids[9..]), &mut cache)?;
            let wide = &wide[wide.len() - VOCABULARY..];
            let pairs = last.to_vec::<f32>()?.into_iter().zip(wide);
            let error = pairs.fold(0.0, |worst, (a, b)| (a - b).abs().max(worst));
            let scale = wide.iter().fold(0.0, |peak, x| x.abs().max(peak));
            let share = error / (epsilon * scale);
            assert!((0.1..10.0).contains(&share), "{dtype}, {format}: {share}");

            cache.truncate(0);
            let other = load(tiny_llama())?.next_logits(&batch_of_one(&ids), &mut cache);
            assert_refused(other, dtype.name());
        }
    }
    let options = WeightOptions::new().with_dtype(DType::I32);
    assert_refused(
        Llama::load(tiny_llama(), options, &device()),
        "cannot compute in i32",
    );
    Ok(())
}

#[test]
fn a_cache_refuses_a_model_with_other_layers() -> Result<()> {
    let deep = load(tiny_llama())?;
    let shallow = load(folder_with(&json!({"num_hidden_layers": 1})))?;
    for (first, second) in [(&deep, &shallow), (&shallow, &deep)] {
        let mut cache = KvCache::default();
        first.next_logits(&batch_of_one(&[1, 2]), &mut cache)?;
        let refused = second.next_logits(&batch_of_one(&[3]), &mut cache);
        assert_refused(refused, "another model");
        assert_eq!(cache.len(), 2);
    }
    Ok(())
}
