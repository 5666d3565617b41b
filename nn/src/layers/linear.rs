//! The fully connected layer.

use std::fmt::Debug;

use tensorjack::{CoreError, Result, Tensor};

use super::layer::{impl_layer, run_layer};
use crate::checkpoint::Arrangement;
use crate::{Builder, Init, Module, Parameter, ParameterValue, impl_module};

/// A trainable change to a [`Linear`] layer that leaves its weight alone, such as LoRA.
pub trait Adapter: Module + Debug + Send + Sync {
    /// The layer's new output, given its input `x` and its own `output`.
    fn adapt(&self, x: &Tensor, output: Tensor) -> Result<Tensor>;

    /// A copy, for a clone of the layer. Without one, using that clone is an error.
    fn try_clone(&self) -> Option<Box<dyn Adapter>> {
        None
    }
}

/// Stands for an adapter that has no copy, so that a clone does not quietly go without.
#[derive(Debug)]
struct Uncopied;
impl_module!(Uncopied {});

impl Adapter for Uncopied {
    fn adapt(&self, _: &Tensor, _: Tensor) -> Result<Tensor> {
        Err(CoreError::not_implemented(
            "`Adapter::try_clone`, for the adapter of a layer that was cloned",
        ))
    }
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
        let weight = builder.matrix("weight", [outputs, inputs], init)?;
        let bias = bias.then(|| builder.parameter("bias", [outputs], init));
        Ok(Self::from_parameters(builder, weight, bias.transpose()?))
    }

    /// As [`new`](Self::new), for files that hold the weight as `[inputs, outputs]`, as GPT-2's do.
    /// It is saved that way too.
    pub fn transposed(
        builder: &Builder,
        inputs: usize,
        outputs: usize,
        bias: bool,
    ) -> Result<Self> {
        Self::new(
            &builder.clone().with_arrangement(Arrangement::Transposed),
            inputs,
            outputs,
            bias,
        )
    }

    /// The layer at the path of `builder` that has this weight, of `[outputs, inputs]`, and this bias.
    pub fn from_tensors(
        builder: &Builder,
        weight: impl Into<ParameterValue>,
        bias: Option<Tensor>,
    ) -> Result<Self> {
        let weight = Parameter::new(builder.full_name("weight"), weight);
        let (shape, given) = (weight.value().shape(), bias.as_ref().map(Tensor::shape));
        if shape.len() != 2 || given.is_some_and(|it| it != &shape[..1]) {
            return Err(CoreError::dim_mismatch(format!(
                "{} must be [outputs, inputs] and its bias [outputs], got {shape:?} and {given:?}",
                weight.name()
            )));
        }
        let bias = bias.map(|it| Parameter::new(builder.full_name("bias"), it));
        Ok(Self::from_parameters(builder, weight, bias))
    }

    pub(super) fn from_parameters(
        builder: &Builder,
        weight: Parameter,
        bias: Option<Parameter>,
    ) -> Self {
        Self {
            path: builder.path().into(),
            weight,
            bias,
            adapter: None,
        }
    }

    /// Maps `[..., inputs]` to `[..., outputs]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(Parameter::tensor).transpose()?;
        run_layer(&self.path, || {
            let output = x.linear(&self.weight, bias)?;
            match &self.adapter {
                Some(adapter) => adapter.adapt(x, output),
                None => Ok(output),
            }
        })
    }

    /// The outputs that this rank computes, which go unobserved if they are not all of them.
    pub(crate) fn forward_own(&self, x: &Tensor) -> Result<Tensor> {
        match self.weight.value().shard() {
            None => self.forward(x),
            Some(shard) if self.adapter.is_some() => shard.split.pick(&self.forward(x)?),
            Some(shard) => {
                shard.project_own(x, self.bias.as_ref().map(Parameter::tensor).transpose()?)
            }
        }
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

impl_layer!(Linear);

impl Clone for Linear {
    fn clone(&self) -> Self {
        let copy = |it: &dyn Adapter| it.try_clone().unwrap_or_else(|| Box::new(Uncopied));
        Self {
            path: self.path.clone(),
            weight: self.weight.clone(),
            bias: self.bias.clone(),
            adapter: self.adapter.as_deref().map(copy),
        }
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
