//! A language model, a BERT or a ResNet with one input: what the debugging commands run.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use tensorjack::op::Activations;
use tensorjack::{DType, Device, Tensor};
use tensorjack_nn::{Bert, CausalLm, ImageProcessor, KvCache, ResNet, WeightFormat};
use tensorjack_text::ModelFiles;

use crate::model::ModelArgs;

/// The model and its input. Add them to a command with `#[command(flatten)]`.
#[derive(clap::Args)]
pub struct WorkloadArgs {
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct InputArgs {
    /// The text to give a language model or a BERT
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The JPEG or PNG to give a ResNet
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
}

impl WorkloadArgs {
    pub fn load(&self, activations: Activations, device: &Device) -> Result<Workload> {
        let files = self.model.fetch_any()?;
        let (path, weights) = (files.path(), self.model.weights);
        self.model.set_threads()?;
        let (input, model) = match files.model_type()?.as_deref() {
            Some("resnet") => {
                let Some(image) = &self.input.image else {
                    bail!("{} is a ResNet; give it an --image", self.name());
                };
                ensure!(
                    matches!(
                        weights,
                        WeightFormat::Stored | WeightFormat::Float(DType::F32)
                    ),
                    "--weights {weights} is not supported for a ResNet, which runs in f32"
                );
                ensure!(
                    self.model.dtype == DType::F32,
                    "--dtype {} is not supported for a ResNet, which runs in f32",
                    self.model.dtype
                );
                let pixels = ImageProcessor::load(path)?.pixels(image, device)?;
                (pixels, Model::ResNet(ResNet::load(path, device)?.into()))
            }
            Some("bert") => {
                let options = self.model.options(activations);
                let ids = self.encode(&files, device)?;
                (ids, Model::Bert(Bert::load(path, options, device)?.into()))
            }
            _ => {
                files.check_config()?;
                let ids = self.encode(&files, device)?;
                (
                    ids,
                    Model::Decoder(self.model.load(&files, activations, device)?),
                )
            }
        };
        Ok(Workload { model, input })
    }

    /// The image and the model's own files, which no output may replace.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let model = self.model.fetch_any()?;
        let mut files = model.files();
        files.extend(self.input.image.clone());
        Ok(files)
    }

    fn name(&self) -> std::path::Display<'_> {
        self.model.model.display()
    }

    fn encode(&self, files: &ModelFiles, device: &Device) -> Result<Tensor> {
        let Some(prompt) = &self.input.prompt else {
            bail!("{} is a text model; give it a --prompt", self.name());
        };
        let ids = files.tokenizer()?.encode(prompt, true)?;
        let len = ids.len();
        ensure!(len > 0, "the prompt is empty, and this model needs a token");
        Ok(Tensor::from_vec(ids, [1, len], device)?)
    }
}

enum Model {
    Decoder(Box<dyn CausalLm>),
    Bert(Box<Bert>),
    ResNet(Box<ResNet>),
}

pub struct Workload {
    model: Model,
    /// Token ids or pixels.
    pub input: Tensor,
}

impl Workload {
    /// One pass over the whole input, as `transformers` makes it.
    pub fn forward(&self) -> Result<()> {
        let input = &self.input;
        let output = match &self.model {
            Model::Decoder(decoder) => decoder.forward(input)?,
            Model::Bert(bert) => bert.forward(input, None, None)?.hidden_states,
            Model::ResNet(resnet) => resnet.forward(input)?,
        };
        Ok(output.device().synchronize()?)
    }

    /// The model as it is used: a decoder fills its cache, then decodes `steps` tokens, which takes
    /// other kernels.
    pub fn infer(&self, steps: usize) -> Result<()> {
        let Model::Decoder(decoder) = &self.model else {
            return self.forward();
        };
        let (mut cache, context) = (KvCache::with_capacity(0), decoder.context_length());
        let mut logits = decoder.next_logits(&self.input, &mut cache)?;
        for _ in 0..steps.min(context - cache.len()) {
            logits = decoder.next_logits(&logits.argmax(-1, true)?, &mut cache)?;
        }
        Ok(logits.device().synchronize()?)
    }
}
