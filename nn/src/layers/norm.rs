//! Norms over the last dim.

use tensorjack::{Result, Tensor};

use super::layer::{impl_layer, run_layer};
use crate::settings::check_amount;
use crate::{Builder, Init, Parameter, impl_module};

/// `x / sqrt(mean(x²) + eps) * weight`.
#[derive(Debug, Clone)]
pub struct RmsNorm {
    path: String,
    weight: Parameter,
    eps: f64,
    is_zero_centered: bool,
}
impl_module!(RmsNorm { weight });

impl RmsNorm {
    /// A norm with the parameter `weight`, of `[width]`.
    pub fn new(builder: &Builder, width: usize, eps: f64) -> Result<Self> {
        Self::build(builder, width, eps, false)
    }

    /// One that multiplies by `1 + weight`.
    pub(crate) fn zero_centered(builder: &Builder, width: usize, eps: f64) -> Result<Self> {
        Self::build(builder, width, eps, true)
    }

    fn build(builder: &Builder, width: usize, eps: f64, is_zero_centered: bool) -> Result<Self> {
        check_amount("a norm's eps", eps)?;
        let init = Init::Constant(if is_zero_centered { 0.0 } else { 1.0 });
        Ok(Self {
            path: builder.path().into(),
            weight: builder.parameter("weight", [width], init)?,
            eps,
            is_zero_centered,
        })
    }

    /// Normalizes `[..., width]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let weight = match self.weight.tensor()? {
            weight if self.is_zero_centered => weight.add(1.0)?.cast(x.dtype())?,
            weight => weight.cast(x.dtype())?,
        };
        run_layer(&self.path, || x.rms_norm(Some(&weight), self.eps))
    }
}

/// `(x - mean) / sqrt(variance + eps) * weight + bias`.
#[derive(Debug, Clone)]
pub struct LayerNorm {
    path: String,
    weight: Parameter,
    bias: Parameter,
    eps: f64,
}
impl_module!(LayerNorm { weight, bias });
impl_layer!(RmsNorm, LayerNorm);

impl LayerNorm {
    /// A norm with the parameters `weight` and `bias`, of `[width]`.
    pub fn new(builder: &Builder, width: usize, eps: f64) -> Result<Self> {
        check_amount("a norm's eps", eps)?;
        Ok(Self {
            path: builder.path().into(),
            weight: builder.parameter("weight", [width], Init::Constant(1.0))?,
            bias: builder.parameter("bias", [width], Init::Constant(0.0))?,
            eps,
        })
    }

    /// Normalizes `[..., width]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (self.weight.like(x)?, self.bias.like(x)?);
        run_layer(&self.path, || {
            x.layer_norm(Some(&weight), Some(&bias), self.eps)
        })
    }
}
