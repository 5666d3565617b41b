use std::collections::BTreeMap;
use std::fs;

use tempfile::tempdir;
use tensorjack::{AttentionOptions, DType, Result, Tensor};
use tensorjack_graph::Graph;
use tensorjack_nn::{Checkpoint, save_safetensors};

use crate::{assert_close, assert_fails, cpu, normal};

/// `data/graph-v1.safetensors` is this, recorded.
fn function(x: &[Tensor]) -> Result<Vec<Tensor>> {
    let weight = normal(&[4, 4], 1);
    let rows = Tensor::embedding(&weight, &x[1], DType::F32)?
        .add(&x[0])?
        .rms_norm(None, 1e-5)?;
    let heads = rows
        .linear(&weight, None)?
        .reshape([1, 3, 2, 2])?
        .transpose(1, 2)?;
    let mixed = heads.attention(&heads, &heads, AttentionOptions::new().with_causal(true))?;
    Ok(vec![
        mixed
            .pad([[0, 0], [0, 0], [0, 0], [0, 1]], f64::NEG_INFINITY)?
            .softmax(-1)?
            .topk(2, -1, true)?
            .0,
    ])
}

fn inputs() -> Result<[Tensor; 2]> {
    Ok([
        normal(&[3, 4], 0),
        Tensor::from_vec(vec![2_u32, 0, 3], [3], &cpu())?,
    ])
}

#[test]
fn a_new_file_and_one_of_version_1_replay() -> Result<()> {
    let (folder, inputs) = (tempdir()?, inputs()?);
    let [new, old] = ["new", "old"].map(|name| folder.path().join(name));
    Graph::record(&inputs.each_ref(), function)?.save(&new)?;
    assert_eq!(Checkpoint::open(&new)?.names().count(), 1);
    fs::write(&old, include_bytes!("data/graph-v1.safetensors"))?;
    for path in [new, old] {
        let outputs = Graph::load(path, &cpu())?
            .plan(&cpu())?
            .run(&inputs.each_ref())?;
        assert_close(&outputs[0], &function(&inputs)?[0]);
    }
    Ok(())
}

#[test]
fn a_damaged_file_is_refused() -> Result<()> {
    let folder = tempdir()?;
    let [path, changed] = ["graph", "changed"].map(|name| folder.path().join(name));
    Graph::record(&inputs()?.each_ref(), function)?.save(&path)?;
    let file = Checkpoint::open(&path)?;
    for (from, to, words) in [
        (r#""version":1"#, r#""version":2"#, "has version 2"),
        ("rms_norm", "new_norm", "op of a later release"),
        ("[3,4]", "[3,5]", "op 1: add"),
        ("[3,4]", "[4294967296,4294967296]", "4294967296"),
        (
            r#""inputs":[3,0]"#,
            r#""inputs":[9,0]"#,
            "value 9 is used before it is made",
        ),
        (
            r#""outputs":[4]"#,
            r#""outputs":[0]"#,
            "op 1 does not make the values [0]",
        ),
    ] {
        let note = BTreeMap::from_iter(
            file.metadata()
                .iter()
                .map(|(key, text)| (key.clone(), text.replace(from, to))),
        );
        save_safetensors(&changed, [("2", file.tensor("2", &cpu())?)], &note)?;
        assert_fails(Graph::load(&changed, &cpu()), words);
    }
    save_safetensors(&changed, [("2", normal(&[1], 0))], &BTreeMap::new())?;
    assert_fails(Graph::load(&changed, &cpu()), "not a recorded graph");
    let steep = Graph::record(&[&normal(&[1], 0)], |x| {
        Ok(vec![x[0].leaky_relu(f64::INFINITY)?])
    });
    assert!(steep.and_then(|graph| graph.save(&path)).is_err());
    Ok(())
}
