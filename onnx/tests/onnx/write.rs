//! Small models, written as text.

use std::path::Path;

use prost::Message;
use tensorjack::{Device, Result};
use tensorjack_onnx::Model;

use crate::proto::{self, kind};

pub const F32: i32 = 1;
pub const I64: i32 = 7;

/// From `results = Op operands name=integer`.
pub fn node(line: &str) -> proto::Node {
    let (results, call) = line.split_once(" = ").unwrap();
    let mut words = call.split(' ');
    let (domain, op_type) = words
        .next()
        .map(|it| it.rsplit_once('.').unwrap_or(("", it)))
        .unwrap();
    let (attributes, inputs): (Vec<_>, Vec<_>) = words.partition(|it| it.contains('='));
    let attribute = |(name, value): (&str, &str)| proto::Attribute {
        name: name.into(),
        int: value.parse().unwrap(),
        kind: kind::INT,
        ..Default::default()
    };
    proto::Node {
        inputs: inputs.into_iter().map(Into::into).collect(),
        outputs: results.split(' ').map(Into::into).collect(),
        domain: domain.into(),
        op_type: op_type.into(),
        attributes: attributes
            .iter()
            .filter_map(|it| it.split_once('='))
            .map(attribute)
            .collect(),
        ..Default::default()
    }
}

pub fn floats(name: &str, dims: &[i64], values: &[f32]) -> proto::Tensor {
    let raw = values.iter().flat_map(|it| it.to_le_bytes()).collect();
    proto::Tensor {
        name: name.into(),
        dims: dims.into(),
        element_type: F32,
        raw,
        ..Default::default()
    }
}

pub fn ints(name: &str, values: &[i64]) -> proto::Tensor {
    let raw = values.iter().flat_map(|it| it.to_le_bytes()).collect();
    proto::Tensor {
        element_type: I64,
        raw,
        ..floats(name, &[values.len() as i64], &[])
    }
}

/// Its output is `y`, of floats.
pub fn graph(
    inputs: &[(&str, i32)],
    initializers: Vec<proto::Tensor>,
    nodes: &[&str],
) -> proto::Graph {
    let port = |&(name, element_type): &(&str, i32)| proto::ValueInfo {
        name: name.into(),
        kind: Some(proto::Type {
            tensor: Some(proto::TensorType {
                element_type,
                shape: None,
            }),
        }),
    };
    proto::Graph {
        nodes: nodes.iter().copied().map(node).collect(),
        initializers,
        inputs: inputs.iter().map(port).collect(),
        outputs: vec![port(&("y", F32))],
        ..Default::default()
    }
}

pub fn branch(mut node: proto::Node, bodies: [proto::Graph; 2]) -> proto::Node {
    for (name, body) in ["then_branch", "else_branch"].into_iter().zip(bodies) {
        node.attributes.push(proto::Attribute {
            name: name.into(),
            graph: Some(body.into()),
            ..Default::default()
        });
    }
    node
}

pub fn model(graph: proto::Graph) -> proto::Model {
    proto::Model {
        graph: Some(graph),
        opsets: vec![proto::Opset {
            domain: String::new(),
            version: 18,
        }],
        functions: Vec::new(),
    }
}

pub fn load_in(folder: &Path, model: &proto::Model, device: &Device) -> Result<Model> {
    let file = tempfile::NamedTempFile::new_in(folder)?;
    std::fs::write(&file, model.encode_to_vec())?;
    Model::load(&file, device)
}

pub fn load(model: &proto::Model, device: &Device) -> Result<Model> {
    load_in(&std::env::temp_dir(), model, device)
}
