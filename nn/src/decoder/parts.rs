//! Small parts that vary by family.

use tensorjack::observation::Capture;
use tensorjack::{Result, Tensor};

use super::config::DecoderConfig;
use super::family::Family;
use crate::checkpoint::Arrangement;
use crate::{Builder, Layer, LayerNorm, Linear, RmsNorm, impl_module};

#[derive(Debug)]
pub(super) struct Norm {
    layer: Box<dyn Layer>,
}
impl_module!(Norm { layer });

impl Norm {
    pub(super) fn new(builder: &Builder, config: &DecoderConfig, width: usize) -> Result<Self> {
        let eps = config.norm_eps;
        let layer: Box<dyn Layer> = match config.family {
            Family::Gpt2 => Box::new(LayerNorm::new(builder, width, eps)?),
            gemma if gemma.is_gemma() => Box::new(RmsNorm::zero_centered(builder, width, eps)?),
            _ => Box::new(RmsNorm::new(builder, width, eps)?),
        };
        Ok(Self { layer })
    }

    pub(super) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.layer.forward(x)
    }
}

/// A layer's projection. As in `transformers` and llama.cpp, a file may leave out any of the biases.
pub(super) fn projection(
    builder: Builder,
    config: &DecoderConfig,
    [inputs, outputs]: [usize; 2],
    bias: bool,
) -> Result<Linear> {
    let builder = builder.with_arrangement(match config.family {
        Family::Gpt2 => Arrangement::Transposed,
        _ => Arrangement::AsHeld,
    });
    Linear::new(&builder, inputs, outputs, bias && builder.has_bias())
}

/// Observations are of whole values, so every rank then gathers each one.
pub(super) fn is_captured(x: &Tensor) -> bool {
    x.interceptors::<Capture>().next().is_some()
}

/// Squeezes `x` smoothly between minus and plus `cap`.
pub(super) fn soft_cap(x: &Tensor, cap: f64) -> Result<Tensor> {
    x.div(cap)?.tanh()?.mul(cap)
}

pub(super) fn observe_if_named(x: Tensor, path: Option<&str>) -> Result<Tensor> {
    match path {
        Some(path) => x.observe(path),
        None => Ok(x),
    }
}
