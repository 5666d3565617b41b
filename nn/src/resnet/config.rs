//! A ResNet's sizes and settings.

use serde_json::Map;
use tensorjack::{CoreError, Result, ValidatableConfig};

use crate::settings::{Activation, Settings, check_sizes};

/// The sizes and settings of a [`ResNet`](super::ResNet).
#[derive(Debug, Clone, PartialEq)]
pub struct ResNetConfig {
    pub(super) channels: usize,
    pub(super) stem_width: usize,
    /// The width of each stage, and its number of blocks.
    pub(super) stages: Vec<(usize, usize)>,
    pub(super) bottleneck: bool,
    pub(super) activation: Activation,
    pub(super) downsample_in_first_stage: bool,
    pub(super) downsample_in_bottleneck: bool,
    /// `None` for a backbone with no classifier.
    pub(super) labels: Option<usize>,
}

impl ResNetConfig {
    /// Reads the text of a `config.json`. A setting that is not implemented is refused by name.
    pub fn from_json(json: &str) -> Result<Self> {
        Settings::parse_text(json, Self::parse)
    }

    /// The number of channels in an image.
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// What a file leaves out has the value that `transformers` gives it.
    pub(super) fn parse(settings: &Settings) -> Result<Self, String> {
        settings.require("model_type", "resnet")?;
        let bottleneck = match &*settings.get("layer_type", "bottleneck".to_owned())? {
            "bottleneck" => true,
            "basic" => false,
            _ => return Err(settings.unsupported("layer_type")),
        };
        let widths: Vec<usize> = settings.get("hidden_sizes", vec![256, 512, 1024, 2048])?;
        let depths: Vec<usize> = settings.get("depths", vec![3, 4, 6, 3])?;
        if widths.is_empty() || widths.len() != depths.len() {
            return Err(format!(
                "hidden_sizes {widths:?} and depths {depths:?} must each have an entry for every stage"
            ));
        }
        let names = settings.get::<Option<Map<_, _>>>("id2label", None)?;
        let labels = settings.get("num_labels", names.map_or(2, |names| names.len()))?;
        let config = Self {
            channels: settings.get("num_channels", 3)?,
            stem_width: settings.get("embedding_size", 64)?,
            stages: widths.into_iter().zip(depths).collect(),
            bottleneck,
            activation: settings.activation("relu")?,
            downsample_in_first_stage: settings.get("downsample_in_first_stage", false)?,
            downsample_in_bottleneck: settings.get("downsample_in_bottleneck", false)?,
            labels: Some(labels),
        };
        config.check().map(|()| config)
    }

    /// What is wrong, in the words of `config.json`.
    fn check(&self) -> Result<(), String> {
        check_sizes(&[
            ("num_channels", self.channels),
            ("embedding_size", self.stem_width),
            // A backbone's file may list no labels.
            ("num_labels", self.labels.unwrap_or(0).max(1)),
        ])?;
        self.stages.iter().try_for_each(|&(width, depth)| {
            check_sizes(&[
                ("an entry of hidden_sizes", width),
                ("an entry of depths", depth),
            ])
        })
    }
}

impl ValidatableConfig for ResNetConfig {
    fn validate(&self) -> Result<()> {
        self.check().map_err(CoreError::invalid_config)
    }
}
