//! Convolution layers.

use tensorjack::{ConvOptions, Result, Tensor};

use crate::{Builder, Init, Parameter, impl_module};

/// The parameters of a convolution of any rank.
#[derive(Debug)]
struct Filters {
    path: String,
    weight: Parameter,
    bias: Option<Parameter>,
}
impl_module!(Filters { weight, bias });

impl Filters {
    fn new(builder: &Builder, shape: &[usize], bias: bool) -> Result<Self> {
        let init = Init::for_fan_in(shape[1..].iter().copied().fold(1, usize::saturating_mul));
        Ok(Self {
            path: builder.path().into(),
            weight: builder.parameter("weight", shape, init)?,
            bias: bias
                .then(|| builder.parameter("bias", [shape[0]], init))
                .transpose()?,
        })
    }

    fn apply(
        &self,
        convolve: impl FnOnce(&Tensor, Option<&Tensor>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(Parameter::tensor).transpose()?;
        convolve(self.weight.tensor()?, bias)?.observe(&self.path)
    }
}

/// A convolution over `[batch, channels, length]`.
#[derive(Debug)]
pub struct Conv1d {
    filters: Filters,
    options: ConvOptions<1>,
}
impl_module!(Conv1d { filters });

impl Conv1d {
    /// A layer with the parameters `weight`, whose `shape` is `[outputs, inputs / groups, length]`,
    /// and if asked for, `bias`.
    pub fn new(
        builder: &Builder,
        shape: [usize; 3],
        bias: bool,
        options: ConvOptions<1>,
    ) -> Result<Self> {
        Ok(Self {
            filters: Filters::new(builder, &shape, bias)?,
            options,
        })
    }

    /// See [`Tensor::conv1d`].
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.filters
            .apply(|weight, bias| x.conv1d(weight, bias, self.options))
    }
}

/// A convolution over `[batch, channels, height, width]`.
#[derive(Debug)]
pub struct Conv2d {
    filters: Filters,
    options: ConvOptions<2>,
}
impl_module!(Conv2d { filters });

impl Conv2d {
    /// A layer with the parameters `weight`, whose `shape` is
    /// `[outputs, inputs / groups, height, width]`, and if asked for, `bias`.
    pub fn new(
        builder: &Builder,
        shape: [usize; 4],
        bias: bool,
        options: ConvOptions<2>,
    ) -> Result<Self> {
        Ok(Self {
            filters: Filters::new(builder, &shape, bias)?,
            options,
        })
    }

    /// See [`Tensor::conv2d`].
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.filters
            .apply(|weight, bias| x.conv2d(weight, bias, self.options))
    }
}
