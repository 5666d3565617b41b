//! The steps that convolve, pool or normalize images.

use serde::Deserialize;
use tensorjack::op::{VisionOp, Window};
use tensorjack::{ConvOptions, CoreError, Pool1dOptions, PoolOptions, Result, Tensor};

use super::spelling::{one, usual_eps, wrong_count, yes};

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Conv1d(Convolution),
    Conv2d(Convolution),
    Conv2dRelu(Convolution),
    ConvTranspose2d(Convolution),
    MaxPool2d(Pooling),
    AvgPool2d(Pooling),
    Conv3d(Convolution),
    ConvTranspose1d(Convolution),
    MaxPool1d(Pooling),
    AvgPool1d(Pooling),
    GroupNorm {
        num_groups: usize,
        #[serde(default = "usual_eps")]
        eps: f64,
    },
    BatchNorm {
        #[serde(default = "usual_eps")]
        eps: f64,
    },
    BatchNormTraining {
        #[serde(default = "usual_eps")]
        eps: f64,
    },
}

pub(super) fn invoke(op: &str, call: &Call, args: &[&Tensor]) -> Result<Vec<Tensor>> {
    let invalid = |message: String| CoreError::invalid_argument(op, message);
    let result = match (call, args) {
        (Call::Conv1d(conv), [x, weight] | [x, weight, _]) => x.conv1d(
            weight,
            args.get(2).copied(),
            conv_options(conv).map_err(invalid)?,
        ),
        (Call::Conv2d(conv), [x, weight] | [x, weight, _]) => x.conv2d(
            weight,
            args.get(2).copied(),
            conv_options(conv).map_err(invalid)?,
        ),
        (Call::Conv2dRelu(conv), [x, ..]) => {
            let [stride, padding, dilation] =
                [&conv.stride, &conv.padding, &conv.dilation].map(|it| it.get().map_err(invalid));
            let window = Window {
                stride: stride?,
                padding: padding?,
                dilation: dilation?,
            };
            let op = VisionOp::Conv2dRelu {
                window,
                groups: conv.groups,
            };
            return Tensor::apply(&op.into(), args, x.device());
        }
        (Call::ConvTranspose2d(conv), [x, weight] | [x, weight, _]) => {
            let (options, more) = (
                conv_options(conv).map_err(invalid)?,
                conv.output_padding.get().map_err(invalid)?,
            );
            x.conv_transpose2d(weight, args.get(2).copied(), options, more)
        }
        (Call::MaxPool2d(pool), [x]) => x.max_pool2d(pool_options(pool).map_err(invalid)?),
        (Call::AvgPool2d(pool), [x]) => x.avg_pool2d(pool_options(pool).map_err(invalid)?),
        (&Call::BatchNorm { eps }, [x, mean, var, weight, bias]) => {
            x.batch_norm(mean, var, weight, bias, eps)
        }
        (&Call::BatchNormTraining { eps }, [x, weight, bias]) => {
            return Ok(x.batch_norm_training(weight, bias, eps)?.into());
        }
        (Call::Conv3d(conv), [x, weight] | [x, weight, _]) => x.conv3d(
            weight,
            args.get(2).copied(),
            conv_options(conv).map_err(invalid)?,
        ),
        (Call::ConvTranspose1d(conv), [x, weight] | [x, weight, _]) => {
            let [more] = conv.output_padding.get().map_err(invalid)?;
            x.conv_transpose1d(
                weight,
                args.get(2).copied(),
                conv_options(conv).map_err(invalid)?,
                more,
            )
        }
        (Call::MaxPool1d(pool), [x]) => x.max_pool1d(pool1d_options(pool).map_err(invalid)?),
        (Call::AvgPool1d(pool), [x]) => x.avg_pool1d(pool1d_options(pool).map_err(invalid)?),
        (&Call::GroupNorm { num_groups, eps }, [x] | [x, _] | [x, _, _]) => {
            x.group_norm(num_groups, args.get(1).copied(), args.get(2).copied(), eps)
        }
        _ => Err(wrong_count(op, args)),
    };
    Ok(vec![result?])
}

/// One size for every spatial dim, or one for each.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a size or a list of sizes")]
pub(crate) enum Sizes {
    All(usize),
    Each(Vec<usize>),
}

impl Sizes {
    pub fn get<const N: usize>(&self) -> Result<[usize; N], String> {
        match self {
            Self::All(size) => Ok([*size; N]),
            Self::Each(sizes) if sizes.len() == 1 => Ok([sizes[0]; N]),
            Self::Each(sizes) => sizes
                .as_slice()
                .try_into()
                .map_err(|_| format!("expected {N} window sizes, got {sizes:?}")),
        }
    }

    fn zeros() -> Self {
        Self::All(0)
    }

    fn ones() -> Self {
        Self::All(1)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Convolution {
    #[serde(default = "Sizes::ones")]
    pub stride: Sizes,
    #[serde(default = "Sizes::zeros")]
    pub padding: Sizes,
    #[serde(default = "Sizes::zeros")]
    pub output_padding: Sizes,
    #[serde(default = "Sizes::ones")]
    pub dilation: Sizes,
    #[serde(default = "one")]
    pub groups: usize,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Pooling {
    pub kernel_size: Sizes,
    pub stride: Option<Sizes>,
    #[serde(default = "Sizes::zeros")]
    pub padding: Sizes,
    #[serde(default = "Sizes::ones")]
    pub dilation: Sizes,
    #[serde(default)]
    pub ceil_mode: bool,
    #[serde(default = "yes")]
    pub count_include_pad: bool,
}

impl Pooling {
    pub fn stride(&self) -> &Sizes {
        self.stride.as_ref().unwrap_or(&self.kernel_size)
    }
}

fn conv_options<const AXES: usize>(conv: &Convolution) -> Result<ConvOptions<AXES>, String> {
    let options = ConvOptions::new()
        .with_stride(conv.stride.get()?)
        .with_padding(conv.padding.get()?);
    Ok(options
        .with_dilation(conv.dilation.get()?)
        .with_groups(conv.groups))
}

fn pool_options(pool: &Pooling) -> Result<PoolOptions, String> {
    let options = PoolOptions::new(pool.kernel_size.get()?).with_stride(pool.stride().get()?);
    let options = options
        .with_padding(pool.padding.get()?)
        .with_dilation(pool.dilation.get()?);
    Ok(options
        .with_ceil_mode(pool.ceil_mode)
        .with_count_include_pad(pool.count_include_pad))
}

fn pool1d_options(pool: &Pooling) -> Result<Pool1dOptions, String> {
    let size = |sizes: &Sizes| sizes.get().map(|[size]| size);
    Ok(Pool1dOptions::new(size(&pool.kernel_size)?)
        .with_stride(size(pool.stride())?)
        .with_padding(size(&pool.padding)?)
        .with_dilation(size(&pool.dilation)?)
        .with_ceil_mode(pool.ceil_mode)
        .with_count_include_pad(pool.count_include_pad))
}
