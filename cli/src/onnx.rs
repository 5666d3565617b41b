//! An ONNX model's inputs and outputs, as safetensors files in the model's own types.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tensorjack::{Device, Tensor};
use tensorjack_files::{Region, write_atomically};
use tensorjack_onnx::{ElementType, Model};

pub type Tensors = BTreeMap<String, Tensor>;

const TYPES: [(Dtype, ElementType); 13] = [
    (Dtype::BOOL, ElementType::Bool),
    (Dtype::U8, ElementType::U8),
    (Dtype::I8, ElementType::I8),
    (Dtype::U16, ElementType::U16),
    (Dtype::I16, ElementType::I16),
    (Dtype::U32, ElementType::U32),
    (Dtype::I32, ElementType::I32),
    (Dtype::U64, ElementType::U64),
    (Dtype::I64, ElementType::I64),
    (Dtype::F16, ElementType::F16),
    (Dtype::BF16, ElementType::BF16),
    (Dtype::F32, ElementType::F32),
    (Dtype::F64, ElementType::F64),
];

pub fn is_model(path: &Path) -> bool {
    path.extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("onnx"))
}

pub fn read_inputs(path: &Path, model: &Model, device: &Device) -> Result<Tensors> {
    let (file, shown) = (Region::open(path)?, path.display());
    let file = SafeTensors::deserialize(file.as_ref())
        .with_context(|| format!("{shown} is cut off, or not a safetensors file"))?;
    let read = |(name, view): (String, TensorView<'_>)| {
        let kind = TYPES.iter().find(|it| it.0 == view.dtype()).map(|it| it.1);
        let kind = kind.with_context(|| {
            format!(
                "{shown}: {name} is of the type {}, which no input can be",
                view.dtype()
            )
        })?;
        // Several types share a carrier, so the model could not tell.
        if let Some(port) = model.inputs().iter().find(|port| port.name() == name) {
            ensure!(
                kind == port.element_type(),
                "{shown}: {name} is {kind}, and the model takes {port}"
            );
        }
        let tensor = kind.upload(view.data().to_vec(), view.shape(), device);
        Ok((
            name.clone(),
            tensor.with_context(|| format!("{shown}: {name}"))?,
        ))
    };
    file.tensors().into_iter().map(read).collect()
}

pub fn write_outputs(path: &Path, model: &Model, outputs: &Tensors) -> Result<()> {
    let mut parts = BTreeMap::new();
    for port in model.outputs() {
        let (tensor, kind) = (&outputs[port.name()], port.element_type());
        let dtype = TYPES
            .iter()
            .find(|it| it.1 == kind)
            .with_context(|| format!("safetensors cannot hold {port}"))?
            .0;
        parts.insert(port.name(), (dtype, tensor.shape(), kind.download(tensor)?));
    }
    let views = parts.iter().map(|(name, (dtype, shape, bytes))| {
        Ok((name, TensorView::new(*dtype, shape.to_vec(), bytes)?))
    });
    let bytes = safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?;
    Ok(write_atomically(path, |file| Ok(file.write_all(&bytes)?))?)
}
