//! A recording that crosses backends, which only this crate links together.

use tensorjack::{DeviceConfig, Result, Tensor};
use tensorjack_graph::Graph;
use tensorjack_nn::KvCache;
use tensorjack_wgpu as _;

use crate::support::*;

#[test]
fn a_llama_step_from_the_cpu_replays_on_wgpu() -> Result<()> {
    let Ok(wgpu) = tensorjack::get_device(&DeviceConfig::new().with_backend("wgpu")) else {
        eprintln!("skipped: wgpu has no adapter");
        return Ok(());
    };
    let model = TinyModel::new();
    let ids = |ids: &[u32]| Tensor::from_vec(ids.to_vec(), [1, ids.len()], model.llama.device());
    let mut cache = KvCache::with_capacity(8);
    model.llama.next_logits(&ids(&[5, 9, 7])?, &mut cache)?;
    let step = Graph::record(&[&ids(&[0])?], |ids| {
        Ok(vec![model.llama.next_logits(&ids[0], &mut cache)?])
    })?;
    step.save(model.file("step.safetensors"))?;

    let plan = Graph::load(model.file("step.safetensors"), &wgpu)?.plan(&wgpu)?;
    for token in [11, 12] {
        let logits = plan.run(&[&ids(&[token])?.to_device(&wgpu)?])?[0].to_vec::<f32>()?;
        let expected = &model.logits(&[5, 9, 7, token])[3];
        assert_eq!(logits.len(), expected.len());
        assert!(
            logits
                .iter()
                .zip(expected)
                .all(|(a, b)| (a - b).abs() < 1e-4)
        );
    }
    Ok(())
}
