//! Named parameters and their initial values.

use tempfile::TempDir;
use tensorjack::quant::QuantFormat;
use tensorjack::{DType, Device, Quantize, Result, Tensor};
use tensorjack_nn::*;

use crate::support::*;

struct Net {
    table: Box<Embedding>,
    layers: Vec<Linear>,
    norm: Option<LayerNorm>,
}
impl_module!(Net {
    table,
    layers,
    norm
});

fn net(seed: u64) -> Result<Net> {
    let root = Builder::seeded(seed, &device());
    let layer = |index: usize| Linear::new(&root.child("layers").child(index), 64, 64, index == 0);
    Ok(Net {
        table: Embedding::new(&root.child("table"), 64, 64)?.into(),
        layers: vec![layer(0)?, layer(1)?],
        norm: Some(LayerNorm::new(&root.child("norm"), 64, 1e-5)?),
    })
}

fn values(module: &impl Module) -> Vec<Vec<f32>> {
    module
        .parameters()
        .iter()
        .map(|each| each.tensor().unwrap().to_vec().unwrap())
        .collect()
}

#[test]
fn parameters_are_listed_frozen_assigned_and_moved() -> Result<()> {
    let mut net = net(0)?;
    let trained = |net: &Net| {
        let names = net
            .parameters()
            .into_iter()
            .filter(|each| !each.is_frozen())
            .map(|each| each.name());
        names.collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        trained(&net),
        "table.weight layers.0.weight layers.0.bias layers.1.weight norm.weight norm.bias"
    );
    net.set_frozen(true);
    net.find_mut::<Linear>()
        .into_iter()
        .for_each(|layer| layer.set_frozen(false));
    let weight = net.parameter_mut("layers.1.weight")?;
    weight.assign(QuantFormat::Q8_0.quantize(weight.tensor()?, &device())?)?;
    assert_refused(
        weight.assign(Tensor::zeros([64], DType::F32, &device())?),
        "layers.1.weight has shape [64, 64]",
    );
    assert_refused(weight.tensor(), "layers.1.weight is quantized");
    assert_eq!(trained(&net), "layers.0.weight layers.0.bias");
    assert_refused(
        net.parameter_mut("layers.1.bias"),
        "no parameter layers.1.bias",
    );

    let other = Device::new(device().backend().clone());
    net.move_to(&other)?;
    assert!(
        net.parameters()
            .iter()
            .all(|each| *each.value().device() == other)
    );
    Ok(())
}

#[test]
fn saved_parameters_are_restored_all_or_none() -> Result<()> {
    let folder = TempDir::new()?;
    let (path, saved, mut restored) = (folder.path().join("net.safetensors"), net(1)?, net(2)?);
    saved.table.save(&path)?;
    assert_refused(
        restored.restore(&Checkpoint::open(&path)?),
        "layers.0.weight is missing",
    );
    assert_eq!(values(&restored), values(&net(2)?));
    assert_ne!(values(&restored), values(&saved));
    saved.save(&path)?;
    restored.restore(&Checkpoint::open(&path)?)?;
    assert_eq!(values(&restored), values(&saved));
    Ok(())
}

#[test]
fn initial_values_are_distributed_as_in_pytorch() -> Result<()> {
    let [table, first, bias, second, scale, shift] = values(&net(3)?).try_into().unwrap();
    let spread =
        |values: &[f32]| (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt();
    assert!((spread(&table) - 1.0).abs() < 0.05);
    // Uniform within 1 / sqrt(64) of zero.
    assert!((spread(&first) * 8.0 * 3_f32.sqrt() - 1.0).abs() < 0.05);
    assert!(first.iter().chain(&bias).all(|x| x.abs() <= 0.125) && spread(&bias) > 0.05);
    assert_ne!(first, second);
    assert_eq!((scale, shift), (vec![1.0; 64], vec![0.0; 64]));
    Ok(())
}

#[test]
fn settings_that_would_give_nan_are_refused() {
    let root = Builder::seeded(0, &device());
    assert_refused(RmsNorm::new(&root, 4, -1.0), "eps must be");
    assert_refused(LayerNorm::new(&root, 4, f64::NAN), "eps must be");
    assert_refused(
        root.parameter("w", [4], Init::Uniform(f64::INFINITY)),
        "bound of w",
    );
    assert_refused(
        root.parameter("w", [4], Init::Normal(f64::NAN)),
        "deviation of w",
    );
}
