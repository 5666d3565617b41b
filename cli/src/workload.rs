//! A language model, a BERT, a ResNet or an ONNX model with its input: what the debugging commands run.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use tensorjack::observation::{Capture, PROCESSOR_OUTPUT_OBSERVATION_PATH};
use tensorjack::op::Activations;
use tensorjack::{DType, Device, Tensor};
use tensorjack_nn::{Bert, CausalLm, ImageProcessor, KvCache, Placement, ResNet, WeightFormat};
use tensorjack_text::ModelFiles;

use crate::model::{ModelArgs, set_threads};
use crate::onnx;
use crate::parallel::Rank;

/// The model and its input. Add them to a command with `#[command(flatten)]`.
#[derive(clap::Args)]
pub struct WorkloadArgs {
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    pub model: ModelArgs,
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
    /// A safetensors file with each input of an ONNX model, by name
    #[arg(long, value_name = "FILE")]
    inputs: Option<PathBuf>,
}

impl WorkloadArgs {
    pub fn load(&self, activations: Activations, rank: &Rank) -> Result<Workload> {
        set_threads(self.model.threads)?;
        let device = &rank.device;
        let check_resident = || {
            ensure!(
                matches!(rank.placement, Placement::Resident),
                "--parallel is for decoders, and {} is not one",
                self.name()
            );
            Ok(())
        };
        if self.is_onnx() {
            check_resident()?;
            return self.load_onnx(device);
        }
        let files = self.model.fetch_any()?;
        let (path, weights) = (files.path(), self.model.weights);
        let (input, model) = match files.model_type()?.as_deref() {
            Some("resnet") => {
                check_resident()?;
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
                check_resident()?;
                let options = self.model.options(activations);
                let ids = self.encode(&files, device)?;
                (ids, Model::Bert(Bert::load(path, options, device)?.into()))
            }
            _ => {
                files.check_config()?;
                let ids = self.encode(&files, device)?;
                (
                    ids,
                    Model::Decoder(self.model.load(&files, activations, rank)?),
                )
            }
        };
        Ok(Workload::Native(model, input))
    }

    fn is_onnx(&self) -> bool {
        onnx::is_model(&self.model.model)
    }

    fn load_onnx(&self, device: &Device) -> Result<Workload> {
        let Some(path) = &self.input.inputs else {
            bail!("{} is an ONNX model; give it --inputs", self.name());
        };
        let is_as_stored =
            self.model.weights == WeightFormat::Stored && self.model.dtype == DType::F32;
        ensure!(
            is_as_stored,
            "--weights and --dtype are not supported for an ONNX model, which runs in its own types"
        );
        let model = tensorjack_onnx::Model::load(&self.model.model, device)?;
        let inputs = onnx::read_inputs(path, &model, device)?;
        Ok(Workload::Onnx(model.into(), inputs))
    }

    /// The input's and the model's own files, which no output may replace.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let mut files = match self.is_onnx() {
            true => vec![self.model.model.clone()],
            false => self.model.fetch_any()?.files(),
        };
        files.extend(
            [&self.input.image, &self.input.inputs]
                .into_iter()
                .flatten()
                .cloned(),
        );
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

pub enum Model {
    Decoder(Box<dyn CausalLm>),
    Bert(Box<Bert>),
    ResNet(Box<ResNet>),
}

pub enum Workload {
    /// With token ids or pixels.
    Native(Model, Tensor),
    Onnx(Box<tensorjack_onnx::Model>, onnx::Tensors),
}

impl Workload {
    /// Prefixes that select what lies under `prefix`. An ONNX model's names also part at slashes.
    pub fn prefixes(&self, prefix: &str) -> Vec<String> {
        let folder = format!("{}/", prefix.trim_end_matches('/'));
        let under = match self {
            Self::Onnx(model, _) => model
                .paths()
                .filter(|it| it.starts_with(&folder))
                .map(Into::into)
                .collect(),
            Self::Native(..) => Vec::new(),
        };
        if under.is_empty() {
            vec![prefix.trim_end_matches('.').into()]
        } else {
            under
        }
    }

    /// Has `capture` see the input and all that comes of it.
    pub fn watch(&mut self, capture: &Arc<Capture>) -> Result<()> {
        match self {
            Self::Native(_, input) => {
                *input = input
                    .with_interceptor(capture.clone())
                    .observe(PROCESSOR_OUTPUT_OBSERVATION_PATH)?
            }
            Self::Onnx(_, inputs) => inputs
                .values_mut()
                .for_each(|input| *input = input.with_interceptor(capture.clone())),
        }
        Ok(())
    }

    /// One pass over the whole input, as `transformers` makes it.
    pub fn forward(&self) -> Result<()> {
        let (model, input) = match self {
            Self::Native(model, input) => (model, input),
            Self::Onnx(model, inputs) => {
                return Ok(model
                    .run(inputs)?
                    .values()
                    .try_for_each(|it| it.device().synchronize())?);
            }
        };
        let output = match model {
            Model::Decoder(decoder) => decoder.forward(input)?,
            Model::Bert(bert) => bert.forward(input, None, None)?.hidden_states,
            Model::ResNet(resnet) => resnet.forward(input)?,
        };
        Ok(output.device().synchronize()?)
    }

    /// The model as it is used: a decoder fills its cache, then decodes `steps` tokens, which takes
    /// other kernels.
    pub fn infer(&self, steps: usize) -> Result<()> {
        let Self::Native(Model::Decoder(decoder), input) = self else {
            return self.forward();
        };
        let (mut cache, context) = (KvCache::with_capacity(0), decoder.context_length());
        let mut logits = decoder.next_logits(input, &mut cache)?;
        for _ in 0..steps.min(context - cache.len()) {
            logits = decoder.next_logits(&logits.argmax(-1, true)?, &mut cache)?;
        }
        Ok(logits.device().synchronize()?)
    }
}
