//! The ResNet family of image classifiers.

mod block;
mod config;

use std::path::Path;

use tensorjack::observation::MODEL_LOGITS_OBSERVATION_PATH;
use tensorjack::{CoreError, Device, PoolOptions, Result, Tensor, ValidatableConfig};

use crate::settings::Settings;
use crate::{Builder, Checkpoint, Linear, impl_module};
use block::{Block, ConvLayer};
pub use config::ResNetConfig;

/// A ResNet whose batch norms use their stored statistics. Parameters and observations have the
/// names that `transformers` uses.
///
/// ```no_run
/// use tensorjack::{DType, DeviceConfig, Tensor};
/// use tensorjack_nn::ResNet;
///
/// let device = tensorjack::get_device(&DeviceConfig::from_env())?;
/// let model = ResNet::load("resnet-50", &device)?;
/// let pixels = Tensor::zeros([1, 3, 224, 224], DType::F32, &device)?;
/// let label: u32 = model.forward(&pixels)?.argmax(-1, false)?.item()?;
/// # Ok::<(), tensorjack::CoreError>(())
/// ```
#[derive(Debug)]
pub struct ResNet {
    config: ResNetConfig,
    stem: Stem,
    stages: Vec<Stage>,
    encoder_path: String,
    pooler_path: String,
    classifier: Option<Classifier>,
}
impl_module!(ResNet {
    stem,
    stages,
    classifier
});

impl ResNet {
    /// Loads a folder with `config.json` and safetensors, in `f32`. Warns of unused tensors.
    ///
    /// It may hold a `ResNetForImageClassification`, or a `ResNetModel`, which has no classifier.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let mut config = Settings::parse_folder(folder.as_ref(), ResNetConfig::parse)?;
        let checkpoint = Checkpoint::open(folder)?;
        if checkpoint.names().any(|name| name.starts_with("embedder.")) {
            config.labels = None;
        }
        let builder = Builder::from_checkpoint(checkpoint, device);
        let model = Self::new(config, &builder)?;
        builder.report_unused(|_| false);
        Ok(model)
    }

    /// A model with the parameters that `builder` gives.
    pub fn new(config: ResNetConfig, builder: &Builder) -> Result<Self> {
        config.validate()?;
        let backbone = match config.labels {
            Some(_) => builder.child("resnet"),
            None => builder.clone(),
        };
        let stem = Stem::new(&backbone.child("embedder"), &config)?;
        let encoder = backbone.child("encoder");
        let (mut stages, mut width) = (Vec::new(), config.stem_width);
        for (index, &(outputs, depth)) in config.stages.iter().enumerate() {
            let stage = encoder.child("stages").child(index);
            let downsamples = index > 0 || config.downsample_in_first_stage;
            let block = |place| {
                let inputs = std::mem::replace(&mut width, outputs);
                let stride = if downsamples && place == 0 { 2 } else { 1 };
                let builder = stage.child("layers").child(place);
                Block::new(&builder, [inputs, outputs], stride, &config)
            };
            stages.push(Stage {
                path: stage.path().into(),
                blocks: (0..depth).map(block).collect::<Result<_>>()?,
            });
        }
        let classifier = |labels| Classifier::new(builder, &backbone, width, labels);
        Ok(Self {
            stem,
            stages,
            encoder_path: encoder.path().into(),
            pooler_path: backbone.child("pooler").path().into(),
            classifier: config.labels.map(classifier).transpose()?,
            config,
        })
    }

    /// The model's sizes and settings.
    pub fn config(&self) -> &ResNetConfig {
        &self.config
    }

    /// Maps normalized pixels of `[batch, channels, height, width]` to logits of `[batch, labels]`,
    /// or with no classifier, to pooled features of `[batch, features]`.
    pub fn forward(&self, pixels: &Tensor) -> Result<Tensor> {
        let (shape, channels) = (pixels.shape(), self.config.channels);
        if !matches!(*shape, [_, found, _, _] if found == channels) {
            let problem = format!("expected [batch, {channels}, height, width], got {shape:?}");
            return Err(CoreError::invalid_argument("resnet", problem));
        }
        let mut x = self.stem.forward(pixels)?;
        for stage in &self.stages {
            for block in &stage.blocks {
                x = block.forward(&x)?;
            }
            x = x.observe(&stage.path)?;
        }
        let features = x.observe(&self.encoder_path)?;
        let pooled = features.mean([2, 3], true)?.observe(&self.pooler_path)?;
        let pooled = pooled.flatten(1, 3)?;
        let Some(classifier) = &self.classifier else {
            return Ok(pooled);
        };
        // The backbone's own output is the features before pooling, which nothing more uses.
        features.observe(&classifier.backbone_path)?;
        classifier.forward(&pooled)
    }
}

#[derive(Debug)]
struct Stem {
    path: String,
    pooler_path: String,
    layer: ConvLayer,
}
impl_module!(Stem { layer });

impl Stem {
    fn new(builder: &Builder, config: &ResNetConfig) -> Result<Self> {
        let (embedder, widths) = (
            builder.child("embedder"),
            [config.channels, config.stem_width],
        );
        Ok(Self {
            path: builder.path().into(),
            pooler_path: builder.child("pooler").path().into(),
            layer: ConvLayer::new(&embedder, widths, 7, 2, Some(config.activation))?,
        })
    }

    fn forward(&self, pixels: &Tensor) -> Result<Tensor> {
        let window = PoolOptions::new([3, 3])
            .with_stride([2, 2])
            .with_padding([1, 1]);
        let pooled = self.layer.forward(pixels)?.max_pool2d(window)?;
        pooled.observe(&self.pooler_path)?.observe(&self.path)
    }
}

#[derive(Debug)]
struct Stage {
    path: String,
    blocks: Vec<Block>,
}
impl_module!(Stage { blocks });

#[derive(Debug)]
struct Classifier {
    path: String,
    backbone_path: String,
    flatten_path: String,
    linear: Linear,
}
impl_module!(Classifier { linear });

impl Classifier {
    fn new(model: &Builder, backbone: &Builder, width: usize, labels: usize) -> Result<Self> {
        let builder = model.child("classifier");
        Ok(Self {
            path: builder.path().into(),
            backbone_path: backbone.path().into(),
            flatten_path: builder.child(0).path().into(),
            linear: Linear::new(&builder.child(1), width, labels, true)?,
        })
    }

    fn forward(&self, pooled: &Tensor) -> Result<Tensor> {
        let logits = self.linear.forward(&pooled.observe(&self.flatten_path)?)?;
        logits
            .observe(&self.path)?
            .observe(MODEL_LOGITS_OBSERVATION_PATH)
    }
}
