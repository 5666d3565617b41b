//! What a model gets from `tensorjack-text`, for five methods.

use std::fs;
use std::sync::Arc;

use own_decoder::Decoder;
use serde_json::{Value, json};
use tempfile::TempDir;
use tensorjack::Tensor;
use tensorjack::observation::{Capture, ObservationRequest};
use tensorjack_nn::{Builder, CausalLm, LoraConfig, load_lora};
use tensorjack_text::{Dataset, Finetune, FinetuneOptions, Generator, Perplexity, Tokenizer};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What follows `the` differs each time, so only attention can tell.
const TEXT: &str = "the cat sat on the mat by the door";
const WORDS: [&str; 8] = ["?", "the", "cat", "sat", "on", "mat", "by", "door"];

fn model() -> Result<Decoder> {
    let builder = Builder::seeded(1, &tensorjack_cpu::device()?);
    Ok(Decoder::new(&builder, WORDS.len())?)
}

fn tokenizer() -> Result<Tokenizer> {
    let vocab: Value = WORDS.into_iter().zip(0..).collect();
    let json = json!({
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "?"},
        "pre_tokenizer": {"type": "Whitespace"},
    });
    let folder = TempDir::new()?;
    fs::write(folder.path().join("tokenizer.json"), json.to_string())?;
    Ok(Tokenizer::from_folder(folder)?)
}

fn upload(ids: &[u32], model: &Decoder) -> Result<Tensor> {
    Ok(Tensor::from_vec(
        ids.to_vec(),
        [1, ids.len()],
        model.device(),
    )?)
}

#[test]
fn each_generation_is_that_of_passes_with_no_cache() -> Result {
    let (model, tokenizer) = (model()?, tokenizer()?);
    let mut generator = Generator::new(&model, &tokenizer).with_max_tokens(6);
    // Each prompt shares more or less with what the generator has cached.
    for prompt in ["the cat", "the cat", TEXT, "the cat sat by", "door"] {
        let generation = generator.complete(prompt)?;
        let (mut ids, mut best) = (generation.prompt().to_vec(), generation.top_logits(1).pop());
        let start = ids.len();
        for token in generation {
            let logits = model.forward(&upload(&ids, &model)?)?.slice(1, -1.., 1)?;
            if let Some((id, logit)) = best.take() {
                assert!((logits.to_vec::<f32>()?[id as usize] - logit).abs() < 1e-5);
            }
            ids.push(logits.argmax(-1, false)?.item()?);
            assert_eq!(Some(&token?.id), ids.last(), "{prompt}");
        }
        assert_eq!(ids.len(), start + 6);
    }
    Ok(())
}

#[test]
fn an_adapter_learns_a_text_and_loads_into_a_new_model() -> Result {
    let (folder, tokenizer) = (TempDir::new()?, tokenizer()?);
    let (data, out) = (
        folder.path().join("data.txt"),
        folder.path().join("adapter"),
    );
    fs::write(&data, TEXT)?;
    let data = Dataset::read(data)?;
    let mut options = FinetuneOptions::new(&out);
    (options.steps, options.lr, options.save_every) = (60, 1e-2, 60);
    let mut trained = model()?;
    let refused = Finetune::new(&mut trained, &tokenizer, &data, options.clone()).err();
    assert!(refused.is_some_and(|error| error.to_string().contains("no LoRA adapter")));
    LoraConfig::new(4).attach(&mut trained, 0)?;
    let losses = Finetune::new(&mut trained, &tokenizer, &data, options)?
        .run(|_| {})?
        .losses;

    let mut model = model()?;
    let score = |model: &Decoder| Perplexity::measure(model, &tokenizer, TEXT, None, |_| {});
    assert!((score(&model)?.perplexity.ln() - f64::from(losses[0])).abs() < 1e-5);
    assert!(losses[0] > 1.5, "{losses:?}");
    load_lora(&mut model, &out)?;
    assert!(score(&model)?.perplexity < 1.1, "{losses:?}");
    let mut generator = Generator::new(&model, &tokenizer).with_max_tokens(7);
    let mut text = String::from("the cat");
    for token in generator.complete(&text)? {
        text += &token?.text;
    }
    assert_eq!(text, TEXT);
    Ok(())
}

#[test]
fn its_layers_are_observed_under_their_paths() -> Result {
    let (model, capture) = (model()?, Arc::new(Capture::new(ObservationRequest::all())));
    model.forward(&upload(&[1, 2], &model)?.with_interceptor(capture.clone()))?;
    let report = capture.take();
    for path in ["embedding", "blocks.1.query", "norm", "head"] {
        assert!(report.observations().get(path).is_some(), "{path}");
    }
    Ok(())
}
