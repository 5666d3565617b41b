use std::fs;

use prost::Message;
use tempfile::tempdir;
use tensorjack::{Result, Tensor};
use tensorjack_onnx::Model;

use crate::write::*;
use crate::{assert_fails, cpu, proto};

fn output(model: Result<Model>) -> Result<Vec<f32>> {
    model?.run(Vec::<(&str, &Tensor)>::new())?["y"].to_vec()
}

#[test]
fn all_that_is_missing_is_listed_at_once() {
    let mut main = graph(
        &[("x", F32), ("text", 8)],
        vec![],
        &["a = Foo x", "b = Foo a", "c = my.Bar b", "d = Cast c to=17"],
    );
    main.nodes.push(branch(
        node("y = If d"),
        [
            graph(&[], vec![], &["y = Inner d"]),
            graph(&[], vec![], &["y = Abs d"]),
        ],
    ));
    assert_fails(
        load(&model(main), &cpu()),
        "needs Foo (2), Inner (1), floats of 8 bits or fewer (1), my.Bar (1), strings (1)",
    );
    let mut future = model(graph(&[("x", F32)], vec![], &["y = Abs x"]));
    future.opsets[0].version = 99;
    assert_fails(load(&future, &cpu()), "opset 99");
}

#[test]
fn nodes_may_be_out_of_order_but_not_in_a_circle() -> Result<()> {
    let with = |nodes| {
        load(
            &model(graph(
                &[("w", F32)],
                vec![floats("w", &[2], &[1.0, -2.0])],
                nodes,
            )),
            &cpu(),
        )
    };
    assert_eq!(
        output(with(&[
            "y = Sub a b",
            "b = Neg a",
            "dead = Det w",
            "a = Abs w"
        ]))?,
        [2.0, 4.0]
    );
    assert_fails(with(&["y = Abs a", "a = Neg y"]), "depends on itself");
    assert_fails(with(&["y = Abs a"]), "nothing makes the value \"a\"");
    assert_fails(
        with(&["y = Abs w", "y = Neg w"]),
        "two values are called \"y\"",
    );
    Ok(())
}

#[test]
fn every_cut_of_a_file_is_refused() -> Result<()> {
    let (folder, bytes) = (
        tempdir()?,
        model(graph(
            &[],
            vec![floats("w", &[2], &[1.0, 2.0])],
            &["y = Abs w"],
        ))
        .encode_to_vec(),
    );
    for len in 0..bytes.len() {
        let path = folder.path().join(format!("{len}.onnx"));
        fs::write(&path, &bytes[..len])?;
        assert_fails(Model::load(&path, &cpu()), &format!("{len}.onnx: "));
    }
    for (dims, words) in [
        ([1, 3], "has 8 bytes, and shape [1, 3] of f32 takes 12"),
        ([-1, 2], "has shape"),
        ([1 << 62, 8], "has shape"),
    ] {
        assert_fails(
            load(
                &model(graph(
                    &[],
                    vec![floats("w", &dims, &[1.0, 2.0])],
                    &["y = Abs w"],
                )),
                &cpu(),
            ),
            words,
        );
    }
    Ok(())
}

#[test]
fn what_is_past_a_limit_is_refused() -> Result<()> {
    let nested = |depth| {
        let leaf = || graph(&[], vec![], &["y = Abs w"]);
        let around = |inner, _| proto::Graph {
            nodes: vec![branch(node("y = If w"), [inner, leaf()])],
            ..leaf()
        };
        let initializers = vec![floats("w", &[], &[-3.0])];
        load(
            &model(proto::Graph {
                initializers,
                ..(0..depth).fold(leaf(), around)
            }),
            &cpu(),
        )
    };
    assert_eq!(output(nested(30))?, [3.0]);
    assert_fails(nested(31), "deeper than the limit of 30");
    assert_fails(nested(40), "deeper than the limit of 30");

    let calling = |callee: &dyn Fn(usize) -> String| {
        let function = |level: usize| proto::Function {
            name: format!("F{level}"),
            inputs: vec!["x".into()],
            outputs: vec!["y".into()],
            nodes: ["a = @ x", "y = @ a"]
                .map(|line| node(&line.replace('@', &callee(level))))
                .into(),
            ..Default::default()
        };
        load(
            &proto::Model {
                functions: (0..25).map(function).collect(),
                ..model(graph(&[("x", F32)], vec![], &["y = F24 x"]))
            },
            &cpu(),
        )
    };
    assert_fails(
        calling(&|level| format!("F{level}")),
        "deeper than the limit",
    );
    assert_fails(
        calling(&|level| {
            level
                .checked_sub(1)
                .map_or("Abs".into(), |below| format!("F{below}"))
        }),
        "with functions inlined, it is over the limit",
    );

    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, [8, 1].repeat(5 << 20))?;
    assert_fails(Model::load(&file, &cpu()), "over the limit of 8388608 tags");
    Ok(())
}

#[test]
fn external_data_comes_only_from_the_models_folder() -> Result<()> {
    let root = tempdir()?;
    let folder = root.path().join("model");
    fs::create_dir_all(folder.join("parts"))?;
    let bytes = Tensor::from_vec(vec![9.0_f32, -1.0, 2.0], [3], &cpu())?.to_bytes()?;
    for path in [folder.join("parts/w"), root.path().join("secret")] {
        fs::write(path, &bytes)?;
    }
    let from = |location: &str, offset: &str| {
        let entry = |(key, value): (&str, &str)| proto::Entry {
            key: key.into(),
            value: value.into(),
        };
        let external = [("location", location), ("offset", offset)]
            .map(entry)
            .into();
        let weight = proto::Tensor {
            external,
            is_external: true,
            ..floats("w", &[2], &[])
        };
        output(load_in(
            &folder,
            &model(graph(&[], vec![weight], &["y = Abs w"])),
            &cpu(),
        ))
    };
    assert_eq!(from("./parts/w", "4")?, [1.0, 2.0]);
    assert_fails(from("parts/w", "5"), "may be cut off");
    assert_fails(from("parts/gone", "0"), "parts/gone");
    let mut outside = vec![
        "../secret".into(),
        root.path().join("secret").display().to_string(),
        "parts".into(),
    ];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(root.path().join("secret"), folder.join("link"))?;
        outside.push("link".into());
    }
    for location in outside {
        assert_fails(from(&location, "0"), "not a file inside the model's folder");
    }
    Ok(())
}
