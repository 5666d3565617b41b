//! What a decode step costs. A device's counters see every thread, so this test has its own process.

use tensorjack::{Result, Tensor};
use tensorjack_nn::{Builder, KvCache, Llama, LlamaConfig};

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
fn a_decode_step_copies_no_more_as_the_context_grows() -> Result<()> {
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
    Ok(())
}
