//! What a step of a decoder costs. A device's counters see every thread, so this test has its own process.

use tensorjack::{Result, Tensor};
use tensorjack_nn::{Builder, Gradients, KvCache, Llama, LlamaConfig, LoraConfig};

const LAYERS: usize = 6;

#[derive(Debug, PartialEq)]
struct Cost {
    bytes_allocated: usize,
    launches: usize,
    bytes_uploaded: usize,
    downloads: usize,
}

/// The cost of one step after `context` tokens, in a cache just large enough.
fn step_cost(model: &Llama, context: usize) -> Result<Cost> {
    let device = model.device();
    let mut cache = KvCache::with_capacity(context + 2);
    let mut feed = |len: usize| {
        let ids = Tensor::from_vec(vec![3_u32; len], [1, len], device)?;
        model
            .next_logits(&ids, &mut cache)?
            .argmax(-1, false)?
            .item::<u32>()
    };
    feed(context)?;
    // A backend may repack weights at their first use with one row.
    feed(1)?;
    let before = device.counters();
    feed(1)?;
    let after = device.counters();
    Ok(Cost {
        bytes_allocated: after.bytes_allocated.unwrap() - before.bytes_allocated.unwrap(),
        launches: after.launches - before.launches,
        bytes_uploaded: after.bytes_uploaded - before.bytes_uploaded,
        downloads: after.downloads - before.downloads,
    })
}

#[test]
fn steps_copy_and_hold_no_more_than_they_need() -> Result<()> {
    let config = LlamaConfig::from_json(&format!(
        r#"{{"vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": {LAYERS},
            "num_attention_heads": 4, "num_key_value_heads": 2}}"#
    ))?;
    let model = Llama::new(config, &Builder::seeded(0, &tensorjack_cpu::device()?))?;
    let short = step_cost(&model, 10)?;
    // Every copy is into a new buffer, so a copy of the cache would show as an allocation.
    assert_eq!(step_cost(&model, 1000)?, short);
    assert_eq!(
        (short.bytes_uploaded, short.downloads),
        (size_of::<u32>(), 1)
    );
    assert!(
        (LAYERS..=20 * LAYERS).contains(&short.launches),
        "{short:?}"
    );

    // A mixture reads nothing back, and copies no expert: those of one layer take 1.5 MiB.
    let sizes = r#""vocab_size": 50, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2"#;
    let build = |keys: &str| {
        let config = LlamaConfig::from_json(&format!("{{{sizes}, {keys}}}"))?;
        Llama::new(config, &Builder::seeded(0, model.device()))
    };
    let mixed = step_cost(&build(r#""model_type": "mixtral""#)?, 10)?;
    assert_eq!(
        (mixed.bytes_uploaded, mixed.downloads),
        (size_of::<u32>(), 1)
    );
    assert!(mixed.bytes_allocated < 64 << 10, "{mixed:?}");

    // Beyond its angles, which take 64 bytes a position, a window's cache does not grow.
    let windowed = build(r#""model_type": "mistral", "sliding_window": 100"#)?;
    let held_after = |len: usize| {
        let (before, mut cache) = (model.device().counters(), KvCache::with_capacity(len));
        windowed.next_logits(
            &Tensor::from_vec(vec![3_u32; len], [1, len], model.device())?,
            &mut cache,
        )?;
        let bytes = model.device().counters().bytes_in_use.unwrap() - before.bytes_in_use.unwrap();
        Ok::<_, tensorjack::CoreError>(bytes - 64 * len)
    };
    assert_eq!(
        [held_after(200)?, held_after(3000)?],
        [2 * 2 * (100 + 64) * 32 * 4; 2]
    );

    // The loss keeps no logits for the backward pass. Here they take 128 MiB.
    let mut wide = build(r#""vocab_size": 32768"#)?;
    LoraConfig::new(1)
        .with_targets(["q_proj"])
        .attach(&mut wide, 0)?;
    let ids = Tensor::from_vec(vec![3_u32; 1024], [16, 64], model.device())?;
    Gradients::new().accumulate(&mut wide, |wide| {
        let loss = wide.loss(&ids, &[Some(1); 1024])?;
        assert!(model.device().counters().bytes_in_use.unwrap() < 48 << 20);
        Ok(loss)
    })?;

    // Checkpointing keeps a layer's input, where a plain step keeps many times that.
    let config = LlamaConfig::from_json(&format!(
        "{{{}}}",
        sizes.replace("layers\": 2", "layers\": 4")
    ))?;
    let mut deep = Llama::new(config, &Builder::seeded(0, model.device()))?;
    LoraConfig::new(2)
        .with_targets(["q_proj", "v_proj"])
        .with_dropout(0.1)
        .attach(&mut deep, 0)?;
    let mut step = |checkpoints| {
        let in_use = || model.device().counters().bytes_in_use.unwrap();
        let (before, mut kept, mut gradients) = (in_use(), 0, Gradients::new());
        if checkpoints {
            tensorjack_nn::CausalLm::checkpoint_activations(&mut deep)?;
        }
        tensorjack_nn::train_mode(&mut deep, 0, 0);
        gradients.accumulate(&mut deep, |deep| {
            let hidden = deep.hidden_states(&ids)?;
            kept = in_use() - before;
            hidden.narrow(2, 0, 1)?.sum_all()
        })?;
        let values = gradients.iter().map(|it| it.1.to_vec::<f32>());
        Ok::<_, tensorjack::CoreError>((kept, values.collect::<Result<Vec<_>>>()?))
    };
    let (plain, checkpointed) = (step(false)?, step(true)?);
    assert!(plain.1 == checkpointed.1);
    assert!(
        4 * checkpointed.0 < plain.0,
        "{} and {}",
        checkpointed.0,
        plain.0
    );
    Ok(())
}
