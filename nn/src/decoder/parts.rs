//! Small parts that vary by family.

use tensorjack::{Result, Tensor};

use super::config::DecoderConfig;
use super::family::Family;
use crate::checkpoint::Arrangement;
use crate::{Builder, LayerNorm, Linear, Module, RmsNorm};

#[derive(Debug)]
pub(super) enum Norm {
    Rms(RmsNorm),
    Layer(LayerNorm),
}

impl Norm {
    pub(super) fn new(builder: &Builder, config: &DecoderConfig, width: usize) -> Result<Self> {
        let eps = config.norm_eps;
        Ok(match config.family {
            Family::Gpt2 => Self::Layer(LayerNorm::new(builder, width, eps)?),
            gemma if gemma.is_gemma() => Self::Rms(RmsNorm::zero_centered(builder, width, eps)?),
            _ => Self::Rms(RmsNorm::new(builder, width, eps)?),
        })
    }

    pub(super) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Rms(norm) => norm.forward(x),
            Self::Layer(norm) => norm.forward(x),
        }
    }
}

impl Module for Norm {
    fn children(&self) -> Vec<&dyn Module> {
        match self {
            Self::Rms(norm) => vec![norm],
            Self::Layer(norm) => vec![norm],
        }
    }

    fn children_mut(&mut self) -> Vec<&mut dyn Module> {
        match self {
            Self::Rms(norm) => vec![norm],
            Self::Layer(norm) => vec![norm],
        }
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
