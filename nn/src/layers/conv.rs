//! Convolution layers.

use tensorjack::{ConvOptions, Result, Tensor};

use super::layer::{impl_layer, run_layer};
use crate::{Builder, Init, Parameter, impl_module};

/// The parameters of a convolution of any rank.
#[derive(Debug, Clone)]
struct Filters {
    path: String,
    weight: Parameter,
    bias: Option<Parameter>,
}
impl_module!(Filters { weight, bias });

impl Filters {
    /// `bias` is its length, if there is one.
    fn new(builder: &Builder, shape: &[usize], bias: Option<usize>) -> Result<Self> {
        let init = Init::for_fan_in(shape[1..].iter().copied().fold(1, usize::saturating_mul));
        Ok(Self {
            path: builder.path().into(),
            weight: builder.parameter("weight", shape, init)?,
            bias: bias
                .map(|outputs| builder.parameter("bias", [outputs], init))
                .transpose()?,
        })
    }

    fn apply(
        &self,
        x: &Tensor,
        convolve: impl FnOnce(&Tensor, Option<&Tensor>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(|it| it.like(x)).transpose()?;
        run_layer(&self.path, || {
            convolve(&self.weight.like(x)?, bias.as_ref())
        })
    }
}

macro_rules! convolutions {
    ($($name:ident, $method:ident, $axes:literal, $sizes:literal;)*) => {$(
        #[doc = concat!("A convolution over `[batch, channels, ", $sizes, "]`.")]
        #[derive(Debug, Clone)]
        pub struct $name {
            filters: Filters,
            options: ConvOptions<$axes>,
        }
        impl_module!($name { filters });
        impl_layer!($name);

        impl $name {
            /// A layer with the parameters `weight` and, if asked for, `bias`. The weight's `shape` is
            #[doc = concat!("`[outputs, inputs / groups, ", $sizes, "]`.")]
            pub fn new(builder: &Builder, shape: [usize; $axes + 2], bias: bool, options: ConvOptions<$axes>) -> Result<Self> {
                let filters = Filters::new(builder, &shape, bias.then_some(shape[0]))?;
                Ok(Self { filters, options })
            }

            #[doc = concat!("See [`Tensor::", stringify!($method), "`].")]
            pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
                self.filters.apply(x, |weight, bias| x.$method(weight, bias, self.options))
            }
        }
    )*};
}
convolutions! {
    Conv1d, conv1d, 1, "length";
    Conv2d, conv2d, 2, "height, width";
    Conv3d, conv3d, 3, "depth, height, width";
}

macro_rules! transposed_convolutions {
    ($($name:ident, $method:ident, $axes:literal, $sizes:literal, $padding:ty;)*) => {$(
        #[doc = concat!("A transposed convolution over `[batch, channels, ", $sizes, "]`.")]
        #[derive(Debug, Clone)]
        pub struct $name {
            filters: Filters,
            options: ConvOptions<$axes>,
            output_padding: $padding,
        }
        impl_module!($name { filters });
        impl_layer!($name);

        impl $name {
            /// A layer with the parameters `weight` and, if asked for, `bias`. The weight's `shape` is
            #[doc = concat!("`[inputs, outputs / groups, ", $sizes, "]`.")]
            pub fn new(
                builder: &Builder,
                shape: [usize; $axes + 2],
                bias: bool,
                options: ConvOptions<$axes>,
                output_padding: $padding,
            ) -> Result<Self> {
                let outputs = shape[1].saturating_mul(options.groups());
                let filters = Filters::new(builder, &shape, bias.then_some(outputs))?;
                Ok(Self { filters, options, output_padding })
            }

            #[doc = concat!("See [`Tensor::", stringify!($method), "`].")]
            pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let (options, more) = (self.options, self.output_padding);
                self.filters.apply(x, |weight, bias| x.$method(weight, bias, options, more))
            }
        }
    )*};
}
transposed_convolutions! {
    ConvTranspose1d, conv_transpose1d, 1, "length", usize;
    ConvTranspose2d, conv_transpose2d, 2, "height, width", [usize; 2];
}
