//! The lookup table.

use tensorjack::{DType, Result, Tensor};

use super::AdapterSlot;
use super::layer::{impl_layer, run_layer};
use crate::{Builder, Init, Parameter, impl_module};

/// A table of vectors, float or quantized, looked up by id.
#[derive(Debug)]
pub struct Embedding {
    weight: Parameter,
    slot: AdapterSlot,
    dtype: DType,
    scale: Option<f64>,
}
impl_module!(Embedding { weight, slot });
impl_layer!(Embedding);

impl Embedding {
    /// A table with the parameter `weight`, of `[count, width]`.
    pub fn new(builder: &Builder, count: usize, width: usize) -> Result<Self> {
        Ok(Self {
            weight: builder.matrix("weight", [count, width], Init::Normal(1.0))?,
            slot: AdapterSlot::embedding(builder.path()),
            dtype: builder.options().dtype,
            scale: None,
        })
    }

    /// Multiplies what is looked up.
    pub(crate) fn with_scale(self, scale: Option<f64>) -> Self {
        Self { scale, ..self }
    }

    /// Maps ids of any shape to `[..., width]`, in the dtype of the builder's options.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        run_layer(self.slot.path(), || {
            let vectors = Tensor::embedding(&self.weight, ids, self.dtype)?;
            let vectors = self.slot.adapt(ids, vectors)?;
            match self.scale {
                Some(scale) => vectors.mul(scale),
                None => Ok(vectors),
            }
        })
    }

    /// The table, for an output layer that is tied to it.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }
}
