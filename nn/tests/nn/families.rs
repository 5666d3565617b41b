//! Each family of decoders, beside what `transformers` and `peft` compute.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use tempfile::TempDir;
use tensorjack::observation::{
    Capture, ObservationRequest, ObservationValue, TensorObservationData,
};
use tensorjack::{DType, Result, Tensor};
use tensorjack_nn::{
    CausalLm, Checkpoint, Decoder, Gradients, KvCache, Module, WeightFormat, WeightOptions,
};
use tensorjack_nn::{load_lora, save_lora, save_safetensors};

use crate::support::{assert_close, assert_refused, batch_of_one, device, load};

pub const FAMILIES: [&str; 9] = [
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "phi3",
    "gpt2",
    "mixtral",
    "qwen3_moe",
];

pub fn folder(family: &str) -> PathBuf {
    crate::support::tiny_llama()
        .with_file_name("families")
        .join(family)
}

fn recorded(family: &str) -> Checkpoint {
    Checkpoint::open(folder(family).join("expected.safetensors")).unwrap()
}

fn expected(family: &str, name: &str) -> Vec<f32> {
    let tensor = recorded(family).tensor(name, &device()).unwrap();
    tensor.cast(DType::F32).unwrap().to_vec().unwrap()
}

pub fn ids(len: u32) -> Vec<u32> {
    (0..len).map(|i| (7 * i * i + 3 * i + 1) % 40).collect()
}

fn logits(model: &Decoder) -> Vec<f32> {
    model
        .forward(&batch_of_one(&ids(24)))
        .unwrap()
        .to_vec()
        .unwrap()
}

fn last_logits(model: &Decoder, ids: &[u32]) -> Result<Vec<f32>> {
    model
        .forward(&batch_of_one(ids))?
        .narrow(1, ids.len() - 1, 1)?
        .to_vec()
}

/// A folder with a family's config, and no weights yet.
fn with_config(family: &str) -> (TempDir, PathBuf) {
    let copy = TempDir::new().unwrap();
    fs::copy(
        folder(family).join("config.json"),
        copy.path().join("config.json"),
    )
    .unwrap();
    let weights = copy.path().join("model.safetensors");
    (copy, weights)
}

#[test]
fn logits_and_greedy_tokens_match_past_the_window() -> Result<()> {
    for family in FAMILIES {
        let model = load(folder(family))?;
        assert_close(&logits(&model), &expected(family, "logits"), family);
        let (mut text, mut cache) = (ids(12), KvCache::default());
        while text.len() < 24 {
            let next = model.next_logits(&batch_of_one(&text[cache.len()..]), &mut cache)?;
            assert_close(
                &next.to_vec()?,
                &last_logits(&model, &text)?,
                (family, text.len()),
            );
            text.push(next.argmax(-1, false)?.item()?);
        }
        let text: Vec<_> = text.into_iter().map(|id| id as f32).collect();
        assert_eq!(text, expected(family, "greedy"), "{family}");
    }
    Ok(())
}

#[test]
fn every_module_is_observed_with_its_name_shape_and_values() -> Result<()> {
    for family in FAMILIES {
        let (capture, recorded) = (
            Arc::new(Capture::new(ObservationRequest::all())),
            recorded(family),
        );
        load(folder(family))?.forward(&batch_of_one(&ids(3)).with_interceptor(capture.clone()))?;
        let seen = capture.take().into_observations();
        // The angles depend on no input, and the experts' one activation runs in an order of its own.
        let paths = recorded.names().filter_map(|it| it.strip_prefix('@'));
        let paths = paths.filter(|it| !it.contains("rotary_emb") && !it.contains("experts.act_fn"));
        assert_eq!(
            BTreeSet::from_iter(seen.iter().map(|it| it.0)),
            paths.collect(),
            "{family}"
        );
        for (path, value) in seen.iter() {
            let (name, ObservationValue::Tensor(tensor)) = (format!("@{path}"), value) else {
                panic!("{path} is no tensor");
            };
            assert_eq!(
                Some(tensor.shape()),
                recorded.shape(&name),
                "{family}: {path}"
            );
            let TensorObservationData::F32(values) = tensor.data() else {
                panic!("{path} is not f32");
            };
            assert_close(values, &expected(family, &name), (family, path));
        }
    }
    Ok(())
}

#[test]
fn gradients_match() -> Result<()> {
    let targets: Vec<_> = ids(24)
        .into_iter()
        .skip(1)
        .map(Some)
        .chain([None])
        .collect();
    for family in FAMILIES {
        let mut model = Decoder::load(
            folder(family),
            WeightOptions::new().with_format("f32".parse()?),
            &device(),
        )?;
        let (table, mut gradients) = (model.parameters()[0].name().to_owned(), Gradients::new());
        gradients.accumulate(&mut model, |model| {
            model.loss(&batch_of_one(&ids(24)), &targets)
        })?;
        let (_, gradient) = gradients.iter().find(|(name, _)| *name == table).unwrap();
        assert_close(&gradient.to_vec()?, &expected(family, "gradient"), family);
    }
    Ok(())
}

#[test]
fn a_window_slides_alike_in_pieces_of_any_size_and_goes_back_only_as_far_as_it_can() -> Result<()> {
    for family in ["mistral", "gemma2", "phi3"] {
        let (model, text, mut cache) = (load(folder(family))?, ids(1000), KvCache::default());
        for len in [[3, 1, 70, 2, 600, 60].as_slice(), &[1; 70], &[9]].concat() {
            let end = cache.len() + len;
            let next = model.next_logits(&batch_of_one(&text[end - len..end]), &mut cache)?;
            if len > 1 || end % 16 == 0 {
                assert_close(
                    &next.to_vec()?,
                    &last_logits(&model, &text[..end])?,
                    (family, end),
                );
            }
        }
        for (len, is_possible) in [(cache.len() - 2, true), (100, false), (0, true)] {
            assert_eq!(cache.can_truncate(len), is_possible, "{family} to {len}");
            cache.truncate(len);
            match model.next_logits(&batch_of_one(&text[len..=len]), &mut cache) {
                Ok(next) if is_possible => assert_close(
                    &next.to_vec()?,
                    &last_logits(&model, &text[..=len])?,
                    family,
                ),
                refused => assert_refused(refused, "cannot go back to 100 positions"),
            }
        }
    }
    Ok(())
}

#[test]
fn rows_of_unequal_lengths_get_the_logits_that_each_gets_alone() -> Result<()> {
    for family in FAMILIES {
        let model = load(folder(family))?;
        let mut texts = [ids(14), vec![5], ids(30).split_off(9)];
        let mut caches = [(); 3].map(|()| KvCache::default());
        for (text, cache) in texts.iter().zip(&mut caches) {
            model.next_logits(&batch_of_one(text), cache)?;
        }
        for new in [&[1, 2, 3][..], &[4, 5, 6, 7, 8, 9], &[9, 8, 7]] {
            let ids = batch_of_one(new).reshape([3, new.len() / 3])?;
            let next = model.next_logits_batch(&ids, &mut caches.each_mut())?;
            for (row, (text, new)) in texts.iter_mut().zip(new.chunks(new.len() / 3)).enumerate() {
                text.extend(new);
                assert_close(
                    &next.select(0, row)?.to_vec()?,
                    &last_logits(&model, text)?,
                    (family, row),
                );
            }
        }
        let one_row = model.next_logits_batch(&batch_of_one(&[1]), &mut caches.each_mut());
        assert_refused(one_row, "for each of 3 caches");
    }
    Ok(())
}

#[test]
fn files_from_llama_cpp_load_and_are_saved_again() -> Result<()> {
    for family in FAMILIES {
        let (theirs, (_copy, ours)) = (folder(family).join("model.gguf"), with_config(family));
        let model = load(&theirs)?;
        assert_close(&logits(&model), &expected(family, "gguf_logits"), family);
        model.save_gguf(&ours, Default::default())?;
        assert_close(&logits(&load(&ours)?), &logits(&model), family);
    }
    Ok(())
}

#[test]
fn a_setting_survives_gguf_or_is_refused_by_name() -> Result<()> {
    for family in FAMILIES {
        let (model, (_copy, file)) = (load(folder(family))?, with_config(family));
        let saved = model.save_gguf(&file, Default::default());
        match family {
            "mistral" | "gpt2" => assert_refused(saved, "with this activation function"),
            "qwen3" => assert_refused(saved, "a qwen3 with attention_bias"),
            "qwen3_moe" => assert_refused(saved, "norm_topk_prob off"),
            _ => assert_close(
                &logits(&saved.and_then(|()| load(&file))?),
                &logits(&model),
                family,
            ),
        }
    }
    Ok(())
}

#[test]
fn packed_weights_compute_as_their_saved_values_do() -> Result<()> {
    for family in FAMILIES {
        let packed = WeightOptions::new().with_format("q4_0".parse::<WeightFormat>()?);
        let (model, (copy, weights)) = (
            Decoder::load(folder(family), packed, &device())?,
            with_config(family),
        );
        assert!(logits(&model) != logits(&load(folder(family))?));
        model.save(&weights)?;
        let unpacked = load(&copy)?;
        assert_close(&logits(&model), &logits(&unpacked), family);
        assert_close(
            &last_logits(&model, &[3])?,
            &last_logits(&unpacked, &[3])?,
            family,
        );
    }
    Ok(())
}

#[test]
fn experts_may_be_fused_in_the_file() -> Result<()> {
    let (source, (copy, weights)) = (Checkpoint::open(folder("mixtral"))?, with_config("mixtral"));
    let get = |name: &str| source.tensor(name, &device()).unwrap();
    let others = source.names().filter(|it| !it.contains(".experts."));
    let mut tensors: Vec<_> = others
        .map(|it| (it.replace("block_sparse_moe", "mlp"), get(it)))
        .collect();
    for layer in ["model.layers.0", "model.layers.1"] {
        let stack = |w| {
            Tensor::stack(
                &[0, 1, 2]
                    .map(|e| get(&format!("{layer}.block_sparse_moe.experts.{e}.{w}.weight"))),
                0,
            )
        };
        tensors.push((
            format!("{layer}.mlp.experts.gate_up_proj"),
            Tensor::cat(&[stack("w1")?, stack("w3")?], 1)?,
        ));
        tensors.push((format!("{layer}.mlp.experts.down_proj"), stack("w2")?));
    }
    save_safetensors(weights, tensors, &Default::default())?;
    assert_close(
        &logits(&load(&copy)?),
        &expected("mixtral", "logits"),
        "fused",
    );
    Ok(())
}

#[test]
fn adapters_on_embeddings_heads_and_transposed_layers_load_and_save() -> Result<()> {
    for family in ["mistral", "gemma2", "gpt2"] {
        let (mut source, again) = (folder(family).join("adapter"), TempDir::new()?);
        for _ in 0..2 {
            let mut model = load(folder(family))?;
            load_lora(&mut model, &source)?;
            assert_close(&logits(&model), &expected(family, "adapted_logits"), family);
            save_lora(&model, &again, family)?;
            source = again.path().into();
        }
    }
    Ok(())
}
