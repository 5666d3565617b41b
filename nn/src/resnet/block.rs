//! One residual block, and the layers that it is made of.

use tensorjack::{ConvOptions, Result, Tensor};

use super::ResNetConfig;
use crate::settings::Activation;
use crate::{BatchNorm, Builder, Conv2d, impl_module};

#[derive(Debug)]
pub(super) struct Block {
    path: String,
    branch_path: String,
    shortcut_path: String,
    activation_path: String,
    branch: Vec<ConvLayer>,
    /// `None` where the input already has the output's shape.
    shortcut: Option<ConvLayer>,
    activation: Activation,
}
impl_module!(Block { branch, shortcut });

impl Block {
    pub(super) fn new(
        builder: &Builder,
        [inputs, outputs]: [usize; 2],
        stride: usize,
        config: &ResNetConfig,
    ) -> Result<Self> {
        let (branch, shortcut) = (builder.child("layer"), builder.child("shortcut"));
        let layer = |index: usize, widths, kernel, stride, activation| {
            ConvLayer::new(
                &branch.child(index),
                widths,
                kernel,
                stride,
                Some(activation),
            )
        };
        // Within the branch, `transformers` uses ReLU whatever `hidden_act` says.
        let layers = if config.bottleneck {
            let narrow = outputs / 4;
            let (first, second) = if config.downsample_in_bottleneck {
                (stride, 1)
            } else {
                (1, stride)
            };
            vec![
                layer(0, [inputs, narrow], 1, first, Activation::Relu)?,
                layer(1, [narrow, narrow], 3, second, Activation::Relu)?,
                layer(2, [narrow, outputs], 1, 1, Activation::Identity)?,
            ]
        } else {
            vec![
                layer(0, [inputs, outputs], 3, stride, Activation::Relu)?,
                layer(1, [outputs, outputs], 3, 1, Activation::Identity)?,
            ]
        };
        Ok(Self {
            path: builder.path().into(),
            branch_path: branch.path().into(),
            shortcut_path: shortcut.path().into(),
            activation_path: builder.child("activation").path().into(),
            branch: layers,
            shortcut: (inputs != outputs || stride != 1)
                .then(|| ConvLayer::new(&shortcut, [inputs, outputs], 1, stride, None))
                .transpose()?,
            activation: config.activation,
        })
    }

    pub(super) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut layers = self.branch.iter();
        let branch = layers.try_fold(x.clone(), |x, layer| layer.forward(&x))?;
        let branch = branch.observe(&self.branch_path)?;
        let residual = match &self.shortcut {
            Some(shortcut) => shortcut.forward(x)?,
            None => x.observe(&self.shortcut_path)?,
        };
        let active = self.activation.apply(&branch.add(&residual)?)?;
        active.observe(&self.activation_path)?.observe(&self.path)
    }
}

/// A convolution, a batch norm, and perhaps an activation with its path.
#[derive(Debug)]
pub(super) struct ConvLayer {
    path: String,
    convolution: Conv2d,
    normalization: BatchNorm,
    activation: Option<(Activation, String)>,
}
impl_module!(ConvLayer {
    convolution,
    normalization
});

impl ConvLayer {
    pub(super) fn new(
        builder: &Builder,
        [inputs, outputs]: [usize; 2],
        kernel: usize,
        stride: usize,
        activation: Option<Activation>,
    ) -> Result<Self> {
        let options = ConvOptions::new()
            .with_stride([stride; 2])
            .with_padding([kernel / 2; 2]);
        let shape = [outputs, inputs, kernel, kernel];
        let convolution = Conv2d::new(&builder.child("convolution"), shape, false, options)?;
        // PyTorch's defaults, which a ResNet's configuration has no way to change.
        let mut normalization =
            BatchNorm::new(&builder.child("normalization"), outputs, 1e-5, 0.1)?;
        normalization.set_fixed_statistics(true);
        Ok(Self {
            path: builder.path().into(),
            convolution,
            normalization,
            activation: activation.map(|kind| (kind, builder.child("activation").path().into())),
        })
    }

    pub(super) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut x = self.normalization.forward(&self.convolution.forward(x)?)?;
        if let Some((activation, path)) = &self.activation {
            x = activation.apply(&x)?.observe(path)?;
        }
        x.observe(&self.path)
    }
}
