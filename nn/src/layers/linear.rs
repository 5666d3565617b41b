//! The fully connected layer.

use std::fmt::Debug;

use tensorjack::{Result, Tensor};

use crate::{Builder, Init, Module, Parameter};

/// A trainable change to a [`Linear`] layer that leaves its weight alone, such as LoRA.
pub trait Adapter: Module + Debug + Send + Sync {
    /// The layer's new output, given its input `x` and its own `output`.
    fn adapt(&self, x: &Tensor, output: Tensor) -> Result<Tensor>;
}

/// `x * weightᵀ + bias`, with a float or a quantized weight.
#[derive(Debug)]
pub struct Linear {
    path: String,
    weight: Parameter,
    bias: Option<Parameter>,
    adapter: Option<Box<dyn Adapter>>,
}

impl Linear {
    /// A layer with the parameters `weight`, of `[outputs, inputs]`, and if asked for, `bias`.
    pub fn new(builder: &Builder, inputs: usize, outputs: usize, bias: bool) -> Result<Self> {
        let init = Init::for_fan_in(inputs);
        Ok(Self {
            path: builder.path().into(),
            weight: builder.matrix("weight", [outputs, inputs], init)?,
            bias: bias
                .then(|| builder.parameter("bias", [outputs], init))
                .transpose()?,
            adapter: None,
        })
    }

    /// Maps `[..., inputs]` to `[..., outputs]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(Parameter::tensor).transpose()?;
        let mut output = x.linear(&self.weight, bias)?;
        if let Some(adapter) = &self.adapter {
            output = adapter.adapt(x, output)?;
        }
        output.observe(&self.path)
    }

    /// The layer's path in its model.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The matrix of `[outputs, inputs]`.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// Attaches or removes an adapter, and returns the one before. Its parameters count as the layer's.
    pub fn set_adapter(&mut self, adapter: Option<Box<dyn Adapter>>) -> Option<Box<dyn Adapter>> {
        std::mem::replace(&mut self.adapter, adapter)
    }

    pub(crate) fn has_adapter(&self) -> bool {
        self.adapter.is_some()
    }
}

impl Module for Linear {
    fn children(&self) -> Vec<&dyn Module> {
        let mut children: Vec<&dyn Module> = vec![&self.weight, &self.bias];
        children.extend(
            self.adapter
                .as_deref()
                .map(|adapter| adapter as &dyn Module),
        );
        children
    }

    fn children_mut(&mut self) -> Vec<&mut dyn Module> {
        let mut children: Vec<&mut dyn Module> = vec![&mut self.weight, &mut self.bias];
        children.extend(
            self.adapter
                .as_deref_mut()
                .map(|adapter| adapter as &mut dyn Module),
        );
        children
    }
}
