//! Norms of `[batch, channels, ...]`. The batch norm keeps its state as any layer may, with a [`Mode`]
//! and [`Builder::statistic`].

use tensorjack::{CoreError, Result, Tensor};

use super::layer::{check_size, impl_layer, run_layer};
use crate::settings::{check_amount, check_share};
use crate::{Builder, Init, Mode, Parameter, impl_module};

/// Normalizes each channel: in training by the batch's statistics, and otherwise by their running means.
#[derive(Debug, Clone)]
pub struct BatchNorm {
    path: String,
    weight: Parameter,
    bias: Parameter,
    mean: Parameter,
    variance: Parameter,
    mode: Mode,
    eps: f64,
    momentum: f64,
    has_fixed_statistics: bool,
}
impl_module!(BatchNorm {
    weight,
    bias,
    mean,
    variance,
    mode
});

impl BatchNorm {
    /// A norm with the parameters `weight` and `bias`, and the statistics `running_mean` and
    /// `running_var`, which move by `momentum` at each batch. PyTorch's defaults are 1e-5 and 0.1.
    pub fn new(builder: &Builder, channels: usize, eps: f64, momentum: f64) -> Result<Self> {
        check_amount("a norm's eps", eps)?;
        check_share("a batch norm's momentum", momentum)?;
        Ok(Self {
            path: builder.path().into(),
            weight: builder.parameter("weight", [channels], Init::Constant(1.0))?,
            bias: builder.parameter("bias", [channels], Init::Constant(0.0))?,
            mean: builder.statistic("running_mean", [channels], Init::Constant(0.0))?,
            variance: builder.statistic("running_var", [channels], Init::Constant(1.0))?,
            mode: Mode::default(),
            eps,
            momentum,
            has_fixed_statistics: false,
        })
    }

    /// Whether training too uses the running statistics, and leaves them alone, as suits small batches.
    pub fn set_fixed_statistics(&mut self, fixed: bool) {
        self.has_fixed_statistics = fixed;
    }

    /// Normalizes an input of any rank from 2.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        run_layer(&self.path, || {
            let wide = x.cast(x.dtype().accumulator())?;
            let held = |it: &Parameter| it.tensor()?.cast(wide.dtype());
            let (weight, bias) = (held(&self.weight)?, held(&self.bias)?);
            match self.mode.is_training() && !self.has_fixed_statistics {
                true => self.by_batch(&wide, &weight, &bias),
                false => wide.batch_norm(
                    &held(&self.mean)?,
                    &held(&self.variance)?,
                    &weight,
                    &bias,
                    self.eps,
                ),
            }?
            .cast(x.dtype())
        })
    }

    fn by_batch(&self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
        check_size(x, 1, weight.numel())?;
        let count = x.numel() / weight.numel().max(1);
        if count < 2 {
            let problem = format!(
                "training needs more than one value for each channel, got shape {:?}",
                x.shape()
            );
            return Err(CoreError::invalid_argument("batch_norm", problem));
        }
        let [y, mean, variance] = x.batch_norm_training(weight, bias, self.eps)?;
        let unbiased = variance.detach()?.mul(count as f64 / (count - 1) as f64)?;
        for (running, now) in [(&self.mean, mean.detach()?), (&self.variance, unbiased)] {
            running.update(|old| old.lerp(&now.cast(old.dtype())?, self.momentum))?;
        }
        Ok(y)
    }
}

/// Normalizes groups of channels, each example apart.
#[derive(Debug, Clone)]
pub struct GroupNorm {
    path: String,
    /// The weight and the bias, or nothing.
    affine: Vec<Parameter>,
    groups: usize,
    channels: usize,
    eps: f64,
}
impl_module!(GroupNorm { affine });
impl_layer!(BatchNorm, GroupNorm);

impl GroupNorm {
    /// A norm that, if `affine`, has the parameters `weight` and `bias`, of `[channels]`.
    pub fn new(
        builder: &Builder,
        groups: usize,
        channels: usize,
        eps: f64,
        affine: bool,
    ) -> Result<Self> {
        check_amount("a norm's eps", eps)?;
        if groups == 0 || !channels.is_multiple_of(groups) {
            return Err(CoreError::invalid_config(format!(
                "{channels} channels do not make {groups} groups"
            )));
        }
        let parameter = |(name, value)| builder.parameter(name, [channels], Init::Constant(value));
        let names = [("weight", 1.0), ("bias", 0.0)]
            .into_iter()
            .filter(|_| affine);
        Ok(Self {
            path: builder.path().into(),
            affine: names.map(parameter).collect::<Result<_>>()?,
            groups,
            channels,
            eps,
        })
    }

    /// An instance norm: each channel is a group. It keeps no running statistics.
    #[doc(alias = "InstanceNorm")]
    pub fn instance(builder: &Builder, channels: usize, eps: f64, affine: bool) -> Result<Self> {
        Self::new(builder, channels, channels, eps, affine)
    }

    /// See [`Tensor::group_norm`].
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        run_layer(&self.path, || {
            check_size(x, 1, self.channels)?;
            let affine = self
                .affine
                .iter()
                .map(|it| it.like(x))
                .collect::<Result<Vec<_>>>()?;
            x.group_norm(self.groups, affine.first(), affine.get(1), self.eps)
        })
    }
}
