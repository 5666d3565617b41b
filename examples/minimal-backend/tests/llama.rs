//! A small Llama, which knows nothing of this backend, runs on its primitives alone.

use tensorjack::{Result, Tensor};
use tensorjack_nn::{Builder, KvCache, Llama, LlamaConfig, Module};

const CONFIG: &str = r#"{
    "model_type": "llama", "vocab_size": 12, "hidden_size": 16, "intermediate_size": 24,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5, "max_position_embeddings": 32, "tie_word_embeddings": false
}"#;

const IDS: [u32; 6] = [3, 1, 4, 1, 5, 9];

/// The last position's logits from `transformers` 5.27 in f64, with the same weights.
const LOGITS: [f32; 12] = [
    0.096824, 0.918546, -0.096161, 0.898623, -0.481427, -0.083147, 0.540207, 0.431761, 0.203115,
    -0.096522, -0.315708, 0.226472,
];

#[test]
fn decoding_gives_the_logits_of_transformers() -> Result<()> {
    let device = minimal_backend::device()?;
    let mut llama = Llama::new(
        LlamaConfig::from_json(CONFIG)?,
        &Builder::seeded(0, &device),
    )?;
    for parameter in llama.parameters_mut() {
        let phase: usize = parameter.name().bytes().map(usize::from).sum();
        let weight = |i: usize| (0.5 * ((i * i + phase) as f64).sin()) as f32;
        let shape = parameter.value().shape();
        let values = (0..shape.iter().product()).map(weight).collect();
        parameter.assign(Tensor::from_vec(values, shape, &device)?)?;
    }

    let ids = Tensor::from_vec(IDS.into(), [1, IDS.len()], &device)?;
    let mut cache = KvCache::with_capacity(IDS.len());
    llama.next_logits(&ids.slice(1, ..-1, 1)?, &mut cache)?;
    let logits = llama
        .next_logits(&ids.slice(1, -1.., 1)?, &mut cache)?
        .to_vec::<f32>()?;

    assert_eq!(logits.len(), LOGITS.len());
    assert!(
        logits
            .iter()
            .zip(LOGITS)
            .all(|(ours, theirs)| (ours - theirs).abs() < 1e-5),
        "{logits:?}"
    );
    Ok(())
}
