//! Layers that change an image's size, and have no parameters.

use tensorjack::{InterpolateOptions, Pool1dOptions, PoolOptions, Result, Tensor};

use super::layer::impl_layer;
use crate::{Builder, Lambda, impl_module};

/// Pooling, as the `Tensor` method of the same name does it.
#[derive(Debug)]
pub struct Pool(Lambda);
impl_module!(Pool {});

impl Pool {
    /// See [`Tensor::max_pool1d`].
    pub fn max1d(builder: &Builder, options: Pool1dOptions) -> Self {
        Self(Lambda::new(builder, move |x| x.max_pool1d(options)))
    }

    /// See [`Tensor::avg_pool1d`].
    pub fn avg1d(builder: &Builder, options: Pool1dOptions) -> Self {
        Self(Lambda::new(builder, move |x| x.avg_pool1d(options)))
    }

    /// See [`Tensor::max_pool2d`].
    pub fn max2d(builder: &Builder, options: PoolOptions) -> Self {
        Self(Lambda::new(builder, move |x| x.max_pool2d(options)))
    }

    /// See [`Tensor::avg_pool2d`].
    pub fn avg2d(builder: &Builder, options: PoolOptions) -> Self {
        Self(Lambda::new(builder, move |x| x.avg_pool2d(options)))
    }

    /// See [`Tensor::adaptive_avg_pool2d`].
    pub fn adaptive_avg2d(builder: &Builder, output_size: [usize; 2]) -> Self {
        Self(Lambda::new(builder, move |x| {
            x.adaptive_avg_pool2d(output_size)
        }))
    }

    /// Pools `[batch, channels, ...]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

/// Enlarges each dim after the channels.
#[derive(Debug)]
pub struct Upsample(Lambda);
impl_module!(Upsample {});
impl_layer!(Pool, Upsample);

impl Upsample {
    /// A layer that multiplies those sizes by `factor`.
    pub fn new(builder: &Builder, factor: usize, options: InterpolateOptions) -> Self {
        Self(Lambda::new(builder, move |x| {
            let sizes = x
                .shape()
                .iter()
                .skip(2)
                .map(|size| size.saturating_mul(factor));
            x.interpolate(Vec::from_iter(sizes), options)
        }))
    }

    /// See [`Tensor::interpolate`].
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}
