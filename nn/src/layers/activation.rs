//! Activations that have parameters.

use tensorjack::{Result, Tensor};

use super::layer::{impl_layer, run_layer};
use crate::{Builder, Init, Parameter, impl_module};

/// A leaky ReLU whose slopes are learned.
#[derive(Debug, Clone)]
pub struct PRelu {
    path: String,
    weight: Parameter,
}
impl_module!(PRelu { weight });
impl_layer!(PRelu);

impl PRelu {
    /// A layer with the parameter `weight`: one slope, or one for each channel.
    pub fn new(builder: &Builder, slopes: usize) -> Result<Self> {
        Ok(Self {
            path: builder.path().into(),
            weight: builder.parameter("weight", [slopes], Init::Constant(0.25))?,
        })
    }

    /// See [`Tensor::prelu`].
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        run_layer(&self.path, || x.prelu(&self.weight.like(x)?))
    }
}
